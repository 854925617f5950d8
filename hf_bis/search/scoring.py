"""Scores the rounds of many searches, incrementally where the scorer can and has room."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from hf_bis.data.problems import Problem
from hf_bis.ranking.scorers import OnOverflow, Scores, checked_scores, despite_overflow, lenient_scores


class RoundScorer:
    """Each search has a number of its own.

    Attributes:
        room: How many searches can be scored incrementally at a time; None if none can.
    """

    def __init__(self, scorer: Any, *, growing: bool) -> None:
        self._scorer, self._pooled = scorer, set[int]()
        self._pool: Any = None
        if growing and hasattr(scorer, "incremental"):
            # A subclass of our model, or a wrapper that hands attributes on to it, must have its own method called.
            self._pool = scorer.incremental_pool() if "incremental_pool" in vars(type(scorer)) else _Apart(scorer)
        self.room: int | None = self._pool and self._pool.room

    def scores(self, problems: Mapping[int, Problem]) -> Iterator[tuple[int, Scores]]:
        """Those of each search's latest candidates, in any order."""
        pooled, plain = {}, {}
        for number, problem in problems.items():
            if not problem.candidates:
                yield number, []
            elif self._has_place(number, problem):
                pooled[number] = problem
            else:
                plain[number] = problem
        if pooled:
            yield from zip(pooled, self._pool.score(pooled, "nan"), strict=True)
        if plain:
            yield from zip(plain, lenient_scores(self._scorer, list(plain.values())), strict=True)

    def end(self, number: int) -> None:
        """A search is over."""
        if number in self._pooled:
            self._pooled.remove(number)
            self._pool.remove(number)

    def _has_place(self, number: int, problem: Problem) -> bool:
        if number not in self._pooled and len(self._pooled) < (self.room or 0):
            self._pool.add(number, problem)
            self._pooled.add(number)
        return number in self._pooled


class _Apart:
    """An `IncrementalPool` from a user's scorer with a method `incremental`."""

    def __init__(self, scorer: Any) -> None:
        self._scorer, self._own = scorer, dict[int, Any]()
        self.room, self._options = sys.maxsize, {}
        if hasattr(scorer, "incremental_pool"):
            limits = scorer.incremental_pool()
            self.room, self._options = limits.room, {"max_memory": limits.max_memory}

    def add(self, number: int, problem: Problem) -> None:
        self._own[number] = self._scorer.incremental(problem.question, images=problem.images, **self._options)

    def score(self, problems: Mapping[int, Problem], _: OnOverflow) -> Iterator[Scores]:
        for number, problem in problems.items():
            score = self._own[number].score
            yield checked_scores(problem, score(problem.steps, **despite_overflow(score)))

    def remove(self, number: int) -> None:
        del self._own[number]
