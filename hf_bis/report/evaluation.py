"""The report of an evaluation."""

import heapq
from collections.abc import Iterator
from typing import Any

import numpy as np

from hf_bis.evaluation.benchmark import Evaluation, ThresholdedScores
from hf_bis.io.atomic import StrPath
from hf_bis.report.mistakes import MOST_SOURCES, Distribution, ImagesOf, shown_problem, shown_steps
from hf_bis.report.page import write_page

_SHOWN = 8


def write_evaluation_report(
    evaluation: Evaluation, judged: ThresholdedScores, images_of: ImagesOf, path: StrPath
) -> None:
    """The figures by source, the distributions of scores, and the most confident mistakes of both kinds."""
    steps = judged.steps
    masks = {name: steps.source == code for code, name in enumerate(steps.source_names)}
    estimates = [*evaluation.intervals.per_source.items(), ("all sources", evaluation.intervals.metrics["overall_f1"])]
    rows = [
        [name, str(estimate), *_counts(steps.right[mask], steps.scores[mask] >= judged.threshold)]
        for (name, estimate), mask in zip(estimates, [*masks.values(), slice(None)], strict=True)
    ]
    shown = {"All sources": slice(None)} | (masks if 1 < len(masks) <= MOST_SOURCES else {})
    write_page(
        "evaluation.html",
        path,
        evaluation=evaluation,
        table=[
            ["source", "macro-F1 [95% interval]", "steps", "wrong steps", "wrong, but passed", "right, but doubted"],
            *rows,
        ],
        distributions=[Distribution.of(name, steps.scores[mask], steps.right[mask]) for name, mask in shown.items()],
        passed=_mistakes(judged, -1, images_of),
        doubted=_mistakes(judged, 1, images_of),
    )


def _counts(right: np.ndarray, predicted: np.ndarray) -> list[str]:
    pairs = ((~right, np.ones_like(right)), (~right & predicted, ~right), (right & ~predicted, right))
    return [f"{len(right):,}", *(f"{part.sum():,} ({part.sum() / max(whole.sum(), 1):.0%})" for part, whole in pairs)]


def _mistakes(judged: ThresholdedScores, label: int, images_of: ImagesOf) -> list[dict[str, Any]]:
    """The problems whose steps of this label were judged most wrongly, each with its worst solution."""

    def misjudged(index: int) -> Iterator[tuple[float, int, int, int]]:
        problem = judged.problems[index]
        for candidate, (scores, labels) in enumerate(
            zip(problem.step_scores or (), problem.step_labels or (), strict=True)
        ):
            for step, (score, own) in enumerate(zip(scores, labels, strict=True)):
                if own == label and (score < judged.threshold if label == 1 else score >= judged.threshold):
                    yield label * score, index, candidate, step

    worst = heapq.nsmallest(_SHOWN, filter(None, (min(misjudged(index), default=None) for index in judged.problems)))
    return [
        shown_problem(judged.problems[index], index, images_of)
        | {"score": abs(score), "step": step + 1, "steps": shown_steps(judged.problems[index], candidate, step)}
        for score, index, candidate, step in worst
    ]
