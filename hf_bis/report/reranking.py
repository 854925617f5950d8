"""The report of a reranking."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hf_bis.answers.grading import find_answer
from hf_bis.data.problems import Problem
from hf_bis.evaluation.choices import Choice, Reranking
from hf_bis.images.inputs import as_data_uri
from hf_bis.io.atomic import StrPath
from hf_bis.report.figures import accuracy_figure
from hf_bis.report.mistakes import MOST_SOURCES, Distribution, ImagesOf, shown_problem, shown_steps
from hf_bis.report.page import write_page

_SHOWN = 12


def write_reranking_report(
    reranking: Reranking, problems: Sequence[Problem], threshold: float, images_of: ImagesOf, path: StrPath
) -> None:
    """The accuracy curves, the figures by source, the distributions of scores, and where a right candidate lost."""
    choices, curves = reranking.choices, reranking.curves
    scores = [_as_probabilities(each.candidate_scores, reranking.rule) for each in choices]
    rivals = {
        index: _best_right(each)
        for index, each in enumerate(choices)
        if any(each.correct or ()) and not each.choice_is_correct
    }
    lost = sorted(rivals, key=lambda index: scores[index][rivals[index]] - scores[index].max())
    doubtful = [] if curves else sorted(range(len(choices)), key=lambda index: scores[index].max())

    def card(index: int) -> dict[str, Any]:
        titles = {choices[index].choice: "chosen"} | ({rivals[index]: "best right one"} if index in rivals else {})
        candidates = [_candidate(problems[index], choices[index], *each) for each in titles.items()]
        return shown_problem(problems[index], index, images_of) | {"candidates": candidates}

    def distribution(title: str, source: str | None) -> Distribution:
        own = [
            at
            for at, each in enumerate(choices)
            if source in (None, problems[at].source) and (each.correct or not curves)
        ]
        right = [choices[at].correct or [True] * len(scores[at]) for at in own]
        return Distribution.of(title, np.concatenate([scores[at] for at in own]), np.concatenate(right))

    sources = list(reranking.per_source) if 1 < len(reranking.per_source) <= MOST_SOURCES else []
    write_page(
        "reranking.html",
        path,
        reranking=reranking,
        threshold=threshold,
        figure=curves and as_data_uri(accuracy_figure(curves), "png"),
        distributions=[distribution("All sources", None), *(distribution(name, name) for name in sources)],
        lost=len(lost),
        cards=list(map(card, (lost or doubtful)[:_SHOWN])),
    )


def _as_probabilities(scores: list[float], rule: str) -> np.ndarray:
    return 1 / (1 + np.exp(-np.array(scores))) if rule == "log-odds" else np.maximum(scores, 0)


def _best_right(choice: Choice) -> int:
    right = [index for index, flag in enumerate(choice.correct or ()) if flag]
    return max(right, key=choice.candidate_scores.__getitem__)


def _candidate(problem: Problem, choice: Choice, index: int, title: str) -> dict[str, Any]:
    return {
        "title": title,
        "index": index,
        "score": choice.candidate_scores[index],
        "correct": choice.correct and choice.correct[index],
        "answer": find_answer(problem.solutions[index], problem.options),
        "steps": shown_steps(problem, index),
    }
