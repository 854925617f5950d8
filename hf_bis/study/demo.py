"""The whole path on a CPU: annotate, select, train, save, load and rerank."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hf_bis.annotation.annotating import annotate
from hf_bis.evaluation.benchmark import solutions_of
from hf_bis.evaluation.step_metrics import step_metrics
from hf_bis.io.atomic import write_json
from hf_bis.io.text_table import format_table
from hf_bis.judging.reranking import rerank
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.ranking.ranking import rank_scores
from hf_bis.selection.selecting import select
from hf_bis.study.solver import Solver
from hf_bis.study.task import Source, make_problems
from hf_bis.study.testbed import BACKBONE, PROCESSOR_KWARGS
from hf_bis.training.arguments import PRMTrainingArguments
from hf_bis.training.trainer import PRMTrainer

SOURCES = (
    Source("large-digits", 2, misread=0.08, wordings=3),
    Source("small-digits", 2, misread=0.09, font_size=80, clutter=3, wordings=3),
)
CANDIDATES = 16


@dataclass(frozen=True)
class DemoResult:
    """The demo's figures on problems that training did not see, and one solution with its scores."""

    figures: dict[str, float]
    example: str

    def __str__(self) -> str:
        titles = {
            "random_accuracy": "accuracy of a random candidate",
            "best_of_n_accuracy": f"accuracy of Best-of-{CANDIDATES}",
            "oracle_accuracy": "accuracy of an oracle",
            "step_auc": "step AUC",
        }
        rows = [(title, f"{self.figures[name]:.3f}") for name, title in titles.items()]
        return f"{format_table([('on unseen problems', ''), *rows])}\n\n{self.example}"


def run_demo(
    output: Path, say: Callable[[str], None], *, backbone: str = BACKBONE, questions: int = 160, seed: int = 0
) -> DemoResult:
    """Run the demo in `output`, with `questions` training pictures, telling `say` about each stage."""
    say(f"1/4 Drawing {questions} pictures, solving them, and annotating the solutions")
    solver = Solver(SOURCES, questions // len(SOURCES), seed)
    annotation = annotate(solver.problems, solver, output / f"annotation-{seed}", method="fast", rollouts=32, seed=seed)
    say(f"{annotation}\n\n2/4 Selecting by BIS")
    selection = select(annotation.dataset, 0.25, seed=seed)
    selection.write(output / "subset.parquet")
    selection.write_report(output / "report.html")
    say(f"{selection.summary}\n\n3/4 Training {backbone}")
    model = ProcessRewardModel.from_backbone(
        backbone, processor_kwargs=PROCESSOR_KWARGS if backbone == BACKBONE else None
    )
    arguments = PRMTrainingArguments(
        str(output / "model"),
        learning_rate=1e-4,
        rollouts_per_update=16,
        logging_steps=10,
        save_strategy="no",
        seed=seed,
    )
    trainer = PRMTrainer(model, arguments, selection.dataset)
    trainer.train()
    trainer.save_model()
    del trainer, model

    say(f"4/4 Loading the saved model and reranking Best-of-{CANDIDATES}")
    model = ProcessRewardModel.from_pretrained(output / "model")
    problems = make_problems(SOURCES, max(questions // 5, 2), CANDIDATES, misread=0.5, seed=seed)
    reranking = rerank(model, problems, report=output / "mistakes.html")
    problems = [
        replace(each, step_scores=own.step_scores) for each, own in zip(problems, reranking.choices, strict=True)
    ]
    correct = np.array([problem.correct for problem in problems])
    figures = {
        "step_auc": step_metrics(*solutions_of(problems)).auc,
        "best_of_n_accuracy": float(reranking.accuracy or 0),
        "random_accuracy": float(correct.mean()),
        "oracle_accuracy": float(correct.any(axis=1).mean()),
    }
    ranking = rank_scores(reranking.choices[0].step_scores, problems[0].steps)
    write_json(output / "results.json", figures)
    labels: Any = problems[0].step_labels
    shown = next((each for each in ranking if labels[each.index][:3] == [1, 1, -1]), ranking[0])
    return DemoResult(
        figures, f"A solution to the first problem, whose digits add up to {problems[0].answer}:\n{shown}"
    )
