"""`exact`: finds the subset that `select` would keep, by sampling the rollouts whose BIS could still be highest.

More samples only lower a rollout's bound. So one that is among the best by its bound must be sampled further, and one
that is among the best once it is complete stays there.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from hf_bis.annotation.cases import Case, Prefix, Rollout
from hf_bis.annotation.drawing import Task
from hf_bis.annotation.methods import full_scores, next_count
from hf_bis.curation.formula import bis_terms

# Lower is kept first: minus the bound, the tie-break, the sum of scores once it is known, and the position.
Rank = tuple[float, int, float, int]


def bis_bound(prefixes: Sequence[Prefix], limit: int, alpha: float) -> float:
    """The highest BIS that any outcome of the samples still missing would give."""
    total, undecided = 0, []
    positives = len(prefixes)
    for prefix in prefixes:
        known = prefix.known(limit)
        successes = prefix.successes(known)
        total += (most := successes + limit - known)
        if not most:
            positives -= 1
        elif not successes:
            undecided.append(most)
    best = bis_terms(len(prefixes), positives, total / limit, alpha).bis
    # Steps that may yet fail always raise the mixture, and the weakest of them the reliability too.
    for most in sorted(undecided):
        total, positives = total - most, positives - 1
        best = max(best, bis_terms(len(prefixes), positives, total / limit, alpha).bis)
    # Thirds and tenths add up with rounding errors, unless every score is 1.
    return best if limit & (limit - 1) == 0 or best == alpha else best * (1 + 1e-12)


def first_task(case: Case) -> Task:
    """One sample of each step, which nearly every rollout needs, while the policy has the question in its cache."""
    yield [(each, 1) for rollout in case.rollouts if len(rollout.steps) > 1 for each in rollout.prefixes]


@dataclass(frozen=True)
class BisBounds:
    """`ties` has the tie-break of each of `rollouts`, or is None if input order decides."""

    rollouts: Sequence[Rollout]
    ties: Sequence[int] | None
    limit: int
    alpha: float

    def rank(self, position: int) -> tuple[Rank, bool]:
        """A rollout's best possible rank, and whether that is final."""
        rollout, tie = self.rollouts[position], self.ties[position] if self.ties else 0
        if not (scored := full_scores(rollout, self.limit)):
            return (-bis_bound(rollout.prefixes, self.limit, self.alpha), tie, -1.0, position), False
        total = 0.0
        for score in scored.scores:
            total += score
        bis = bis_terms(len(scored.scores), len(scored.scores) - scored.scores.count(0), total, self.alpha).bis
        return (-bis, tie, total if self.ties else -1.0, position), True

    def wants(self, position: int) -> list[tuple[Prefix, int]]:
        """The next samples of the steps with no success yet, which hold the bound up most, or else of all."""
        unfinished = [
            (each, known) for each in self.rollouts[position].prefixes if (known := each.known(self.limit)) < self.limit
        ]
        undecided = [(each, known) for each, known in unfinished if not each.successes(known)]
        return [(each, next_count(known, self.limit)) for each, known in undecided or unfinished]


class Race:
    """The rollouts that are ranked together, of which `quota` are kept."""

    def __init__(self, rules: BisBounds, positions: Sequence[int], quota: int) -> None:
        self._rules, self.quota, self._busy = rules, quota, 0
        self._open = [rules.rank(position)[0] for position in positions]
        heapq.heapify(self._open)
        # The best complete ones, with their ranks negated so that the worst is on top.
        self.complete: list[tuple[float, ...]] = []

    def next_task(self, *, speculating: bool) -> Task | None:
        """Sample a rollout that must be. If `speculating`, also one that only may have to be."""
        while self._open and (speculating or len(self.complete) + self._busy < self.quota):
            if len(self.complete) == self.quota and _negated(self._open[0]) < self.complete[0]:
                return None
            before = heapq.heappop(self._open)
            rank, is_final = self._rules.rank(position := before[-1])
            if self._rules.rollouts[position].case.refusal:
                continue
            if rank != before:
                # A rollout that begins alike was sampled meanwhile.
                heapq.heappush(self._open, rank)
            elif is_final:
                (heapq.heappush if len(self.complete) < self.quota else heapq.heappushpop)(
                    self.complete, _negated(rank)
                )
            else:
                self._busy += 1
                return self._sample(position)
        return None

    def _sample(self, position: int) -> Task:
        yield self._rules.wants(position)
        self._busy -= 1
        heapq.heappush(self._open, self._rules.rank(position)[0])


def certain(rules: BisBounds, positions: Sequence[int], quota: int) -> list[int]:
    """Those of a pool that are kept whatever further samples show. Once its race is over, they are `quota`."""
    return [rank[-1] for rank, is_final in heapq.nsmallest(quota, map(rules.rank, positions)) if is_final]


def _negated(rank: Rank) -> tuple[float, ...]:
    return tuple(-each for each in rank)
