"""Annotates the testbed's problems in several ways, trains on each with `PRMTrainer`, and judges against the truth.

python -m benchmarks.closed_loop FOLDER [--seeds 0 1 2 3 4] [--only all]

FOLDER keeps the backbone and each finished run. A seed draws the problems, their samples and the order of training.
"""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.digit_reader import SOURCES, teach
from benchmarks.timing import timed
from hf_bis import PRMTrainer, PRMTrainingArguments, Problem, ProcessRewardModel, annotate, evaluate, rerank, select
from hf_bis.evaluation.intervals import mean_estimate
from hf_bis.io.text_table import format_table
from hf_bis.study.solver import Solver
from hf_bis.study.task import make_problems

QUESTIONS, FRACTION = 1000, 0.25
TRAINING = {"learning_rate": 5e-4, "rollouts_per_update": 32, "num_train_epochs": 3}
WAYS = {
    "all": {"method": "full"},
    "exact": {"method": "exact", "fraction": FRACTION},
    "fast": {"method": "fast", "fraction": FRACTION},
    "random": {"method": "full"},
}


def trained(rows: Any, seed: int, backbone: Path, head: Any = None, **options: Any) -> tuple[ProcessRewardModel, float]:
    """A model, and the seconds that training it took."""
    model = ProcessRewardModel.from_backbone(backbone, head=head)
    with tempfile.TemporaryDirectory() as folder:
        arguments = PRMTrainingArguments(
            folder, seed=seed, save_strategy="no", logging_strategy="no", **TRAINING, **options
        )
        return model, timed(PRMTrainer(model, arguments, rows).train)[0]


def scored_problems(model: ProcessRewardModel) -> list[Problem]:
    """The test problems, with true labels and the model's scores."""
    problems = make_problems(SOURCES, 200, 16, misread=0.4, seed=0)
    return [replace(each, step_scores=own) for each, own in zip(problems, model.score_many(problems), strict=True)]


def run(way: str, seed: int, backbone: Path) -> dict[str, float]:
    """One way's figures. A random subset is charged its share of `full`, since only it need be annotated."""
    solver = Solver(SOURCES, QUESTIONS, seed)
    with tempfile.TemporaryDirectory() as folder:
        annotation = annotate(solver.problems, solver, Path(folder, "annotation"), seed=seed, **WAYS[way])
        rows = annotation.dataset
        rows = select(rows, FRACTION, strategy="random", seed=seed).dataset if way == "random" else rows
        model, seconds = trained(rows, seed, backbone)
    scored = scored_problems(model)
    reranking = rerank(None, scored)
    evaluation = evaluate(None, scored, tune_on=0.3)
    return {
        "F1": evaluation.overall_f1,
        "AUC": evaluation.auc,
        "Best-of-16": reranking.accuracy,
        "a random pick": reranking.curves.accuracy["random"][-1].value,
        "tokens": annotation.cost.tokens * (FRACTION if way == "random" else 1),
        "seconds": seconds,
    }


def table(results: dict[str, list[dict[str, float]]]) -> str:
    """Means with 95% intervals over seeds, and differences paired by seed."""
    figures, means = ["F1", "AUC", "Best-of-16"], ["tokens", "seconds"]
    rows: list[list[Any]] = [["", *figures, *means]]
    for way, runs in results.items():
        sizes = [f"{mean_estimate([each[name] for each in runs]).value:,.0f}" for name in means]
        rows.append([way, *(str(mean_estimate([each[name] for each in runs])) for name in figures), *sizes])
    for first, second in [pair for pair in (("exact", "random"), ("fast", "exact")) if {*pair} <= results.keys()]:
        pairs = list(zip(results[first], results[second], strict=True))
        leads = [str(mean_estimate([one[name] - other[name] for one, other in pairs])) for name in figures]
        rows.append([f"{first} minus {second}", *leads, "", ""])
    return format_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--only", nargs="+", choices=WAYS, default=list(WAYS))
    options = parser.parse_args()
    if not (backbone := options.folder / "backbone").is_dir():
        teach(backbone)
    results: dict[str, list[dict[str, float]]] = {way: [] for way in options.only}
    for seed in options.seeds:
        for way, runs in results.items():
            if not (path := options.folder / f"{way}-{seed}.json").is_file():
                with redirect_stdout(sys.stderr):
                    path.write_text(json.dumps(run(way, seed, backbone)))
            runs.append(json.loads(path.read_text()))
    print(table(results))


if __name__ == "__main__":
    main()
