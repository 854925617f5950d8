"""Majority vote and PRM-weighted vote over final answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hf_bis.data.steps import Candidate
from hf_bis.errors import InputError
from hf_bis.ranking.answers import final_answer, same_answer
from hf_bis.ranking.rules import Rule, candidate_score


@dataclass(frozen=True)
class Vote:
    """The result of a vote.

    Attributes:
        answer: The winning final answer; None if no candidate gives one.
        index: The first candidate that gives it.
        supporters: All candidates that give it.
    """

    answer: str | None
    index: int
    supporters: list[int]


class Ballot:
    """Candidates grouped by their final answers, with the weight of each.

    Attributes:
        answers: Each candidate's final answer, or None.
        groups: For each candidate, the first candidate with an equal answer.
    """

    def __init__(
        self, candidates: Sequence[Candidate], step_scores: Sequence[Sequence[float]] | None, rule: Rule = "mean"
    ) -> None:
        if step_scores is not None and len(step_scores) != len(candidates):
            raise InputError(f"Got {len(candidates)} candidates but {len(step_scores)} lists of step scores.")
        self.answers = [final_answer(candidate) for candidate in candidates]
        leaders: dict[str, int] = {}
        groups: dict[str | None, int] = {}
        for index, answer in enumerate(self.answers):
            if answer is not None and answer not in groups:
                equal = next((first for other, first in leaders.items() if same_answer(other, answer)), None)
                groups[answer] = leaders.setdefault(answer, index) if equal is None else equal
        self.groups = np.array([groups.get(answer, index) for index, answer in enumerate(self.answers)], dtype=int)
        self._voting = np.array([answer is not None for answer in self.answers], dtype=bool)
        scores = (
            [1.0] * len(candidates) if step_scores is None else [candidate_score(each, rule) for each in step_scores]
        )
        if rule == "log-odds":
            scores = [1 / (1 + math.exp(-score)) for score in scores]
        self._weights = np.maximum(scores, 0)

    def winners(self, draws: np.ndarray, *, weighted: bool) -> np.ndarray:
        """The winner in each row of ascending candidate indices, shape (draws, N). The earliest wins a tie."""
        groups, rows = self.groups[draws], np.arange(len(draws))[:, None]
        totals = np.zeros((len(draws), len(self.groups)))
        np.add.at(totals, (rows, groups), self._weights[draws] if weighted else 1.0)
        support = np.where(self._voting[draws], totals[rows, groups], -1.0)
        return draws[rows[:, 0], support.argmax(axis=1)]

    def result(self, *, weighted: bool) -> Vote:
        """The vote among all candidates."""
        if not self.answers:
            raise InputError("A vote needs at least one candidate.")
        index = int(self.winners(np.arange(len(self.answers))[None], weighted=weighted)[0])
        return Vote(self.answers[index], index, np.flatnonzero(self.groups == self.groups[index]).tolist())


def vote(
    candidates: Sequence[Candidate], step_scores: Sequence[Sequence[float]] | None = None, *, rule: Rule = "mean"
) -> Vote:
    """The most supported final answer. Candidates without one do not vote, and the earliest answer wins a tie.

    Args:
        candidates: The solutions.
        step_scores: With them, each candidate's vote weighs its score; without them, this is a majority vote.
        rule: How step scores combine. Mean log-odds are turned back into a probability.
    """
    return Ballot(candidates, step_scores, rule).result(weighted=step_scores is not None)
