"""Hard labels, soft labels and the Beta-Binomial head, each on `exact` and on `fast` annotation of the testbed.

python -m benchmarks.heads FOLDER [--seeds 0 1 2 3 4]

FOLDER keeps the backbone and each finished run, and may be that of `benchmarks.closed_loop`.
"""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.closed_loop import QUESTIONS, WAYS, scored_problems, trained
from benchmarks.digit_reader import SOURCES, teach
from hf_bis import annotate, evaluate, rerank
from hf_bis.evaluation.intervals import mean_estimate
from hf_bis.io.text_table import format_table
from hf_bis.study.solver import Solver
from hf_bis.study.task import make_rollouts

HEADS = {"hard": {}, "soft": {"labels": "soft"}, "beta-binomial": {"head": "beta-binomial"}}


def calibration_error(scores: Any, truths: Any) -> float:
    """The mean gap between score and truth, over ten bins of the score."""
    scores, truths = np.concatenate(scores), np.concatenate(truths)
    return float(np.abs(np.bincount(np.minimum(10 * scores, 9).astype(int), scores - truths)).sum() / len(scores))


def figures(rows: Any, seed: int, backbone: Path, options: dict[str, Any]) -> dict[str, float]:
    """Those of one model."""
    model, _ = trained(rows, seed, backbone, **options)
    problems, fresh = (
        scored_problems(model),
        make_rollouts(SOURCES, 100, 4, seed=-1).map(model.add_scores, batched=True),
    )
    rights = [np.equal(own, 1) for each in problems for own in each.step_labels]
    return {
        "F1": evaluate(None, problems, tune_on=0.3).overall_f1,
        "ECE, step is right": calibration_error([own for each in problems for own in each.step_scores], rights),
        "ECE, success rate": calibration_error(list(fresh["step_scores"]), list(fresh["mc_scores"])),
        "Best-of-16": rerank(None, problems).accuracy,
        "with discount 0.5": rerank(None, problems, discount=0.5).accuracy if model.has_uncertainty else np.nan,
    }


def run(seed: int, backbone: Path) -> dict[str, dict[str, float]]:
    """Every head on both annotations of one draw of problems."""
    solver, found = Solver(SOURCES, QUESTIONS, seed), {}
    for way in ("exact", "fast"):
        with tempfile.TemporaryDirectory() as folder:
            rows = annotate(solver.problems, solver, folder, seed=seed, **WAYS[way]).dataset
            found |= {f"{way}, {name}": figures(rows, seed, backbone, own) for name, own in HEADS.items()}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    options, runs = parser.parse_args(), []
    if not (backbone := options.folder / "backbone").is_dir():
        teach(backbone)
    for seed in options.seeds:
        if not (path := options.folder / f"heads-{seed}.json").is_file():
            with redirect_stdout(sys.stderr):
                path.write_text(json.dumps(run(seed, backbone)))
        runs.append(json.loads(path.read_text()))
    names = list(runs[0]["exact, hard"])
    rows = [[way, *(str(mean_estimate([each[way][name] for each in runs])) for name in names)] for way in runs[0]]
    print(format_table([["", *names], *rows]))


if __name__ == "__main__":
    main()
