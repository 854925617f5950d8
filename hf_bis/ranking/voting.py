"""Majority vote and PRM-weighted vote over final answers."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hf_bis.answers.choices import Choices, Options, options_of
from hf_bis.answers.grading import find_answer, read_answer, warn_of_giving_up
from hf_bis.answers.keys import Meaning, vote_keys
from hf_bis.answers.steps import Candidate, text_of
from hf_bis.errors import InputError
from hf_bis.io.results import AsJson
from hf_bis.ranking.rules import Rule, candidate_score

# From a solution's text to what it votes for, or None.
VoteKey = Callable[[str], Hashable]


@dataclass(frozen=True)
class Vote(AsJson):
    """The result of a vote.

    Attributes:
        answer: The winning final answer; None if no candidate gives one.
        index: The first candidate that gives it.
        supporters: All candidates that give it.
        gave_up: How many answers were past the limits of the comparison, and so equal only the same text.
    """

    answer: str | None
    index: int
    supporters: list[int]
    gave_up: int = 0


class Ballot:
    """Candidates grouped by their final answers, with the weight of each.

    Attributes:
        answers: Each candidate's final answer, or None.
        groups: For each candidate, the first candidate with an equal answer.
    """

    def __init__(
        self,
        candidates: Sequence[Candidate],
        step_scores: Sequence[Sequence[float]] | None,
        rule: Rule = "mean",
        options: Options = (),
        key: VoteKey | None = None,
    ) -> None:
        if isinstance(candidates, str):
            raise InputError("candidates is a list of solutions; put a single solution in a list.")
        if step_scores is not None and len(step_scores) != len(candidates):
            raise InputError(f"Got {len(candidates)} candidates but {len(step_scores)} lists of step scores.")
        self._candidates, self._options = candidates, options
        keys = [key(text_of(each)) for each in candidates] if key else vote_keys(self.meanings)
        self.answers = [None if each is None else str(each) for each in keys] if key else self._found
        self.gave_up = 0 if key else sum(each.gave_up for each in self.meanings if each)
        first: dict[Hashable, int] = {}
        groups = [index if each is None else first.setdefault(each, index) for index, each in enumerate(keys)]
        self.groups = np.array(groups, dtype=int)
        self._voting = np.array([answer is not None for answer in self.answers], dtype=bool)
        scores = (
            [1.0] * len(candidates) if step_scores is None else [candidate_score(each, rule) for each in step_scores]
        )
        if rule == "log-odds":
            scores = [1 / (1 + math.exp(-score)) for score in scores]
        self._weights = np.maximum(scores, 0)

    @cached_property
    def meanings(self) -> list[Meaning | None]:
        """What each candidate's final answer means to our own grader."""
        return [read_answer(answer, self._options) for answer in self._found]

    @cached_property
    def _found(self) -> list[str | None]:
        return [find_answer(candidate, self._options) for candidate in self._candidates]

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
        return Vote(
            self.answers[index], index, np.flatnonzero(self.groups == self.groups[index]).tolist(), self.gave_up
        )


def vote(
    candidates: Sequence[Candidate],
    step_scores: Sequence[Sequence[float]] | None = None,
    choices: Choices = None,
    *,
    rule: Rule = "mean",
    key: VoteKey | None = None,
) -> Vote:
    """The most supported final answer. Candidates without one do not vote, and the earliest answer wins a tie.

    Args:
        candidates: The solutions.
        step_scores: With them, each candidate's vote weighs its score; without them, this is a majority vote.
        choices: As for `final_answer`. With them, a letter and its option's value vote together.
        rule: How step scores combine. Mean log-odds are turned back into a probability.
        key: Your own function from a solution's text to what it votes for, or None. Equal results vote together.
    """
    result = Ballot(candidates, step_scores, rule, options_of(choices), key).result(weighted=step_scores is not None)
    warn_of_giving_up(result.gave_up)
    return result
