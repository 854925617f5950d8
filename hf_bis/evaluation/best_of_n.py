"""Accuracy against the number of candidates, for Best-of-N and the baselines beside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import comb

import numpy as np

from hf_bis.evaluation.intervals import Estimate, bootstrap_weights, percentile_estimate
from hf_bis.io.text_table import format_table
from hf_bis.ranking.voting import Ballot

METHODS = ("best-of-N", "weighted vote", "majority vote", "random", "pass@N")

_VOTE_DRAWS = 200


@dataclass(frozen=True)
class Outcome:
    """One problem: its candidates' indices from best to worst, their correctness and their final answers."""

    order: list[int]
    correct: Sequence[bool]
    ballot: Ballot


@dataclass(frozen=True)
class AccuracyCurves:
    """For each method, its accuracy at each of `sizes`, with 95% bootstrap intervals over problems."""

    sizes: list[int]
    accuracy: dict[str, list[Estimate]]
    problems: int

    def __str__(self) -> str:
        rows = [
            [str(size), *(str(curve[at]) for curve in self.accuracy.values())] for at, size in enumerate(self.sizes)
        ]
        table = format_table([["N", *self.accuracy], *rows])
        return (
            f"{table}\n\nAccuracy in % [95% interval] on {self.problems:,} problems, over random sets of N candidates."
        )


def accuracy_curves(outcomes: Sequence[Outcome], seed: int = 0) -> AccuracyCurves:
    """Each method's expected accuracy on N of a problem's candidates, for N doubling up to all of them.

    Best-of-N and pass@N are exact averages over all sets of N; the votes average seeded draws. A problem with fewer
    than N candidates uses all that it has.
    """
    most = max(max(len(each.order) for each in outcomes), 1)
    sizes = sorted({*(2**power for power in range(most.bit_length())), most})
    rng = np.random.default_rng(seed)
    table = np.array([[_expected(each, size, rng) for size in sizes] for each in outcomes])
    resampled = np.array(
        [np.tensordot(weights, table, 1) / len(table) for weights in bootstrap_weights(len(table), seed)]
    )
    means = table.mean(axis=0)
    accuracy = {
        name: [percentile_estimate(means[at, method], resampled[:, at, method]) for at in range(len(sizes))]
        for method, name in enumerate(METHODS)
    }
    return AccuracyCurves(sizes, accuracy, len(outcomes))


def _expected(outcome: Outcome, size: int, rng: np.random.Generator) -> list[float]:
    count, correct = len(outcome.order), np.array(outcome.correct, dtype=bool)
    size, right = min(size, count), int(correct.sum())
    if right == 0:
        return [0.0] * len(METHODS)
    sets = comb(count, size)
    # The candidate at a rank is chosen when the set holds it and otherwise only worse ones.
    best = sum(comb(count - 1 - rank, size - 1) for rank, index in enumerate(outcome.order) if correct[index]) / sets
    if size in (1, count):
        draws = np.arange(count).reshape(-1, size)
    else:
        draws = np.sort(rng.permuted(np.tile(np.arange(count), (_VOTE_DRAWS, 1)), axis=1)[:, :size], axis=1)
    # The share of sets that hold a right candidate is known, so only the votes within those are estimated.
    passes, possible = (sets - comb(count - right, size)) / sets, max(int(correct[draws].any(axis=1).sum()), 1)
    wins = [int(correct[outcome.ballot.winners(draws, weighted=weighted)].sum()) for weighted in (True, False)]
    return [best, *(passes * (each / possible) for each in wins), right / count, passes]
