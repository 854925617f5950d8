"""Accuracy against generated tokens, for each way to search beside one sample and a majority vote."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np

from hf_bis.answers.grading import Grader, agrees, asking, read_answer, read_gold
from hf_bis.data.problems import Problem
from hf_bis.evaluation.intervals import Estimate, bootstrap_weights, percentile_estimate
from hf_bis.io.text_table import format_table
from hf_bis.ranking.voting import Ballot
from hf_bis.search.methods import SearchPlan
from hf_bis.search.solutions import Attempt, Solution

# A way's name, its n, and for each problem the attempt that it picks and the tokens that it took.
_Picks = tuple[str, int, list[tuple[Attempt, int]]]


@dataclass(frozen=True)
class Point:
    """One way to answer, at one budget.

    Attributes:
        accuracy: With its 95% bootstrap interval over problems.
        tokens: Generated for a problem, on average.
        lead: Its accuracy minus that of the largest Best-of-N, paired by problem. None if that was not run.
        share: Its tokens over those of that Best-of-N.
    """

    method: str
    n: int
    accuracy: Estimate
    tokens: float
    lead: Estimate | None
    share: float | None


class AttemptGrader:
    """Says whether attempts are right, by our grader or the user's."""

    def __init__(self, grader: Grader | None) -> None:
        self._ask = grader and asking(grader)
        self._known: dict[tuple[int, str], bool] = {}

    def __call__(self, problem: Problem, attempt: Attempt) -> bool:
        """The problem has a gold answer, and outlives this grader."""
        if (key := (id(problem), attempt.text)) not in self._known:
            with problem.named_errors():
                self._known[key] = bool(attempt.steps) and self._verdict(problem, attempt)
        return self._known[key]

    def _verdict(self, problem: Problem, attempt: Attempt) -> bool:
        if self._ask:
            return self._ask(attempt.text, problem.answer, problem.options)
        return agrees(read_answer(attempt.answer, problem.options), read_gold(problem.answer, problem.options))


def compare(
    problems: Sequence[Problem], found: Mapping[SearchPlan, Sequence[Solution]], is_right: AttemptGrader
) -> list[Point]:
    """A point for each plan, and for the baselines that their samples give. Every problem has a gold answer."""
    ways = {(name, n): picks for name, n, picks in _ways(problems, found)}
    right = np.array(
        [[is_right(problem, pick) for problem, (pick, _) in zip(problems, own, strict=True)] for own in ways.values()]
    )
    tokens = [float(np.mean([cost for _, cost in own])) for own in ways.values()]
    means = right.mean(axis=1)
    resampled = np.array([right @ weights / len(problems) for weights in bootstrap_weights(len(problems))])
    _, base = max(((n, at) for at, (name, n) in enumerate(ways) if name == "best-of-n"), default=(0, None))
    return [
        Point(
            name,
            n,
            percentile_estimate(means[at], resampled[:, at]),
            tokens[at],
            None
            if base is None
            else percentile_estimate(means[at] - means[base], resampled[:, at] - resampled[:, base]),
            None if base is None else tokens[at] / (tokens[base] or 1),
        )
        for at, (name, n) in enumerate(ways)
    ]


def comparison_table(points: Sequence[Point]) -> str:
    """For a terminal."""
    rows = [["", "n", "accuracy", "tokens"]]
    rows += [[each.method, str(each.n), str(each.accuracy), f"{each.tokens:,.0f}"] for each in points]
    if points[0].lead:
        base = f"Best-of-{max(each.n for each in points if each.method == 'best-of-n')}"
        more = [[f"of {base}'s", f"lead over {base}"], *([f"{each.share:.0%}", str(each.lead)] for each in points)]
        rows = [own + further for own, further in zip(rows, more, strict=True)]
    return format_table(rows)


def _ways(problems: Sequence[Problem], found: Mapping[SearchPlan, Sequence[Solution]]) -> Iterator[_Picks]:
    plans = sorted(found, key=lambda plan: (plan.method != "best-of-n", plan.method, _name(plan), plan.n))
    if plans[0].method != "beam":
        yield "one sample", 1, [_first(each, 1, plans[0]) for each in found[plans[0]]]
    if independent := [plan for plan in plans if plan.method == "best-of-n" and plan.n > 1]:
        largest = max(independent, key=lambda plan: plan.n)
        for size in _sizes(largest.n):
            yield "majority vote", size, [_vote(*pair, size) for pair in zip(problems, found[largest], strict=True)]
    else:
        own = max(plans, key=lambda plan: plan.n)
        pairs = zip(problems, found[own], strict=True)
        yield f"majority vote of {own.method}'s solutions", own.n, [_vote(*pair, None) for pair in pairs]
    for plan in plans:
        if plan.method != "best-of-n":
            yield _name(plan), plan.n, [(each.candidates[each.index], each.generated_tokens) for each in found[plan]]
            continue
        # A smaller Best-of-N would have drawn the first of the same samples.
        for size in _sizes(plan.n):
            yield _name(plan), size, [_first(each, size, plan) for each in found[plan]]


def _name(plan: SearchPlan) -> str:
    """The method, with the options that are not the default."""
    options = (each for each in fields(plan) if each.name not in ("method", "n"))
    changed = [f"{each.name} {value}" for each in options if (value := getattr(plan, each.name)) != each.default]
    return ", ".join([plan.method, *changed])


def _sizes(n: int) -> list[int]:
    return sorted({n, *(2**power for power in range(n.bit_length()))} - {1})


def _first(solution: Solution, size: int, plan: SearchPlan) -> tuple[Attempt, int]:
    attempts = solution.candidates[:size]
    return max(attempts, key=plan.merit), sum(each.tokens for each in attempts)


def _vote(problem: Problem, solution: Solution, size: int | None) -> tuple[Attempt, int]:
    attempts = solution.candidates[:size]
    ballot = Ballot([each.text if each.answer else "" for each in attempts], None, options=problem.options)
    tokens = sum(each.tokens for each in attempts) if size else solution.generated_tokens
    return attempts[ballot.result(weighted=False).index], tokens
