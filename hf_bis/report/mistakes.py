"""What the reports of `evaluate` and `rerank` share: distributions of scores, and solutions step by step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from hf_bis.data.problems import Problem
from hf_bis.report.page import thumbnails

# From a problem's position to its pictures.
ImagesOf = Callable[[int], Sequence[Any]]

MOST_SOURCES = 48

_BINS = 25
_MOST_STEPS = 40


@dataclass(frozen=True)
class Distribution:
    """How many right and wrong steps, or candidates, have their score in each of equal bins from 0 to 1."""

    title: str
    right: list[int]
    wrong: list[int]

    @classmethod
    def of(cls, title: str, scores: np.ndarray, right: np.ndarray) -> "Distribution":
        """From each one's score, and whether it is right."""
        return cls(title, *(np.histogram(scores[mask], _BINS, (0, 1))[0].tolist() for mask in (right, ~right)))


def shown_problem(problem: Problem, index: int, images_of: ImagesOf) -> dict[str, Any]:
    """What a card says of a problem."""
    choices = problem.options if problem.choices is not None else ()
    return {"problem": problem, "choices": choices, "pictures": thumbnails(images_of(index))}


def shown_steps(problem: Problem, candidate: int, marked: int | None = None) -> list[dict[str, Any]]:
    """A candidate's steps with their scores and labels. Of very many, those up to the `marked` one."""
    scores = problem.step_scores[candidate] if problem.step_scores else ()
    labels = problem.step_labels[candidate] if problem.step_labels else ()
    steps = [
        {
            "number": at + 1,
            "text": text or "",
            "score": None if score is None or math.isnan(score) else score,
            "label": label,
            "marked": at == marked,
        }
        for at, (text, score, label) in enumerate(zip_longest(problem.steps[candidate], scores, labels))
    ]
    end = max(_MOST_STEPS, len(steps) if marked is None else marked + 3)
    return steps[:3] + steps[3 + end - _MOST_STEPS : end]
