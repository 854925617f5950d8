"""The whole path on a CPU: annotate, select, train, save, load, rerank and solve."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hf_bis.annotation.annotating import annotate
from hf_bis.data.problems import Problem
from hf_bis.evaluation.benchmark import solutions_of
from hf_bis.evaluation.step_metrics import step_metrics
from hf_bis.io.atomic import write_json
from hf_bis.io.text_table import format_table
from hf_bis.judging.reranking import rerank
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.ranking.ranking import rank_scores
from hf_bis.search.comparison import Point, comparison_table
from hf_bis.search.many import solve_many
from hf_bis.search.methods import Method
from hf_bis.search.solutions import Solution
from hf_bis.selection.selecting import select
from hf_bis.study.solver import Solver
from hf_bis.study.task import Source
from hf_bis.study.testbed import BACKBONE, PROCESSOR_KWARGS
from hf_bis.training.arguments import PRMTrainingArguments
from hf_bis.training.trainer import PRMTrainer

SOURCES = (
    Source("large-digits", 2, misread=0.08, wordings=3),
    Source("small-digits", 2, misread=0.09, font_size=80, clutter=3, wordings=3),
)
CANDIDATES = 16
METHODS: tuple[Method, ...] = ("adaptive", "beam", "best-of-n")


@dataclass(frozen=True)
class DemoResult:
    """The demo's figures on problems that training did not see, one solution with its scores, and the searches."""

    figures: dict[str, float]
    example: str
    searches: list[Point]

    def __str__(self) -> str:
        titles = {
            "random_accuracy": "accuracy of a random candidate",
            "best_of_n_accuracy": f"accuracy of Best-of-{CANDIDATES}",
            "oracle_accuracy": "accuracy of an oracle",
            "step_auc": "step AUC",
        }
        rows = [(title, f"{self.figures[name]:.3f}") for name, title in titles.items()]
        caption = "Ways to answer the same problems: accuracy in % [95% interval], and tokens a problem. A simulation."
        figures = format_table([("on unseen problems", ""), *rows])
        return "\n\n".join([figures, self.example, caption, comparison_table(self.searches)])


def careless_solver(questions: int, seed: int) -> Solver:
    """Problems that no demo trains on, whose solver misreads half of the digits."""
    return Solver([replace(each, misread=0.5) for each in SOURCES], max(questions // len(SOURCES), 1), -1 - seed)


def run_demo(
    output: Path, say: Callable[[str], None], *, backbone: str = BACKBONE, questions: int = 160, seed: int = 0
) -> DemoResult:
    """Run the demo in `output`, with `questions` training pictures, telling `say` about each stage."""
    say(f"1/5 Drawing {questions} pictures, solving them, and annotating the solutions")
    solver = Solver(SOURCES, questions // len(SOURCES), seed)
    annotation = annotate(solver.problems, solver, output / f"annotation-{seed}", method="fast", rollouts=32, seed=seed)
    say(f"{annotation}\n\n2/5 Selecting by BIS")
    selection = select(annotation.dataset, 0.25, seed=seed)
    selection.write(output / "subset.parquet")
    selection.write_report(output / "report.html")
    say(f"{selection.summary}\n\n3/5 Training {backbone}")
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

    say(f"4/5 Loading the saved model and reranking Best-of-{CANDIDATES}")
    model = ProcessRewardModel.from_pretrained(output / "model")
    solver, folder = careless_solver(questions // 4, seed), output / f"solutions-{model.fingerprint[:8]}"
    sampled = solve_many(solver.problems, solver, model, folder, method="best-of-n", n=CANDIDATES, seed=seed)
    problems = [_labelled(solver, *pair) for pair in zip(solver.problems, sampled.solutions, strict=True)]
    reranking = rerank(None, problems, report=output / "mistakes.html")
    correct = np.array([each.correct for each in reranking.choices])
    figures = {
        "step_auc": step_metrics(*solutions_of(problems)).auc,
        "best_of_n_accuracy": float(reranking.accuracy or 0),
        "random_accuracy": float(correct.mean()),
        "oracle_accuracy": float(correct.any(axis=1).mean()),
    }
    write_json(output / "results.json", figures)

    say("5/5 Solving the same problems with adaptive and beam search")
    searches = solve_many(solver.problems, solver, model, folder, method=METHODS, n=CANDIDATES, seed=seed).comparison
    return DemoResult(figures, _example(problems[0]), searches)


def _labelled(solver: Solver, problem: Problem, solution: Solution) -> Problem:
    scores = [each.step_scores for each in solution.candidates]
    problem = replace(problem, candidates=[each.steps for each in solution.candidates], step_scores=scores)
    return replace(problem, step_labels=solver.labels(problem))


def _example(problem: Problem) -> str:
    ranking = rank_scores(problem.step_scores or [], problem.steps)
    labels: Any = problem.step_labels
    shown = next((each for each in ranking if labels[each.index][:3] == [1, 1, -1]), ranking[0])
    return f"A solution to the first problem, whose digits add up to {problem.answer}:\n{shown}"
