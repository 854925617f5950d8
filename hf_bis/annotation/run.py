"""One call of `annotate`: first new solutions, which are cheap and show how the policy does, then continuations."""

import gc
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np
from tqdm import tqdm

from hf_bis.annotation.cases import Case
from hf_bis.annotation.drawing import Budget, Drawer, Task
from hf_bis.annotation.exact import Race, Rules, certain, first_task
from hf_bis.annotation.methods import Scores, fast_scores, fast_task, full_scores, full_task
from hf_bis.annotation.results import full_tokens, policy_trouble
from hf_bis.annotation.rollouts import Writing
from hf_bis.annotation.rows import profile
from hf_bis.annotation.samples import Samples
from hf_bis.curation.strategies import Plan
from hf_bis.errors import printable
from hf_bis.generation.dispatch import Dispatcher

Method = Literal["full", "exact", "fast"]

# One hard problem says nothing about the policy, and it has about this many samples.
_SAMPLES_TO_JUDGE = {"Writing solutions": 64, "Sampling": 2048}


@dataclass(frozen=True)
class Scheme:
    """What to annotate, and how. `limit` is the number of continuations, and `plan` says which rows are kept."""

    method: Method
    limit: int
    writing: Writing
    plan: Plan | None


class Run:
    """Annotates cases.

    Attributes:
        empty: How many solutions were left out.
    """

    def __init__(
        self, cases: list[Case], scheme: Scheme, samples: Samples, dispatcher: Dispatcher, budget: Budget
    ) -> None:
        self.cases, self.empty, self._scheme, self._samples = cases, 0, scheme, samples
        self._drawer = Drawer(dispatcher, samples, budget, self._after_reply)
        self._bar, self._next_look, self._full, self._has_warned = tqdm(disable=True), 0.0, 0, False

    def annotate(self) -> list[Scores]:
        """The rows to write, in input order."""
        scheme, samples, limit = self._scheme, self._samples, self._scheme.limit
        if to_write := [case for case in self.cases if not case.problem.candidates]:
            for case in to_write:
                samples.root(case)
            samples.recall()
            self._each("Writing solutions", (scheme.writing.task(case, samples) for case in to_write))
            self._judge_the_policy(at_least=8, by_source=True)
        self.empty = sum(scheme.writing.add_rollouts(case, samples) for case in self.cases)
        samples.recall()
        if scheme.method == "exact" and scheme.plan:
            annotated = self._exact(scheme.plan)
        else:
            task = fast_task if scheme.method == "fast" else full_task
            self._each("Sampling", (task(case, limit) for case in self.cases))
            annotated = self._kept([each for case in self.cases if not case.refusal for each in self._scores(case)])
        self._judge_the_policy(at_least=8, by_source=True)
        return annotated

    def _scores(self, case: Case) -> Iterable[Scores]:
        if self._scheme.method == "fast":
            return fast_scores(case, self._scheme.limit)
        return filter(None, (full_scores(each, self._scheme.limit) for each in case.rollouts))

    def _kept(self, annotated: list[Scores]) -> list[Scores]:
        if not ((plan := self._scheme.plan) and annotated):
            return annotated
        if self._drawer.budget.is_spent:
            return []
        rows = profile(annotated)
        kept, _ = plan.choose(rows, rows.terms(plan.alpha).bis, plan.pools(rows))
        return [annotated[at] for at in np.flatnonzero(kept)]

    def _exact(self, plan: Plan) -> list[Scores]:
        limit = self._scheme.limit
        if self._drawer.budget.is_spent:
            return []
        self._each("Sampling", (first_task(case) for case in self.cases))
        while rollouts := [each for case in self.cases if not case.refusal for each in case.rollouts]:
            rows = profile(Scores(each, [1.0] * len(each.steps), []) for each in rollouts)
            rules = Rules(rollouts, plan.tie_order(rows).tolist() if plan.ties == "hash" else None, limit, plan.alpha)
            pools = [(pool.tolist(), plan.quota(len(pool))) for pool in plan.pools(rows).values()]
            self._race([Race(rules, *pool) for pool in pools])
            # A problem that the policy refused changes the quotas.
            if not any(each.case.refusal for each in rollouts):
                kept = sorted(position for pool in pools for position in certain(rules, *pool))
                return list(filter(None, (full_scores(rollouts[position], limit) for position in kept)))
        return []

    def _race(self, races: Sequence[Race]) -> None:
        turns = deque(races)

        def next_task() -> Task | None:
            for speculating in (False, True)[: 1 + self._drawer.dispatcher.has_idle_room]:
                for _ in races:
                    if task := turns[0].next_task(speculating=speculating):
                        return task
                    turns.rotate(-1)
            return None

        self._draw(
            "Settling the subset",
            next_task,
            sum(each.quota for each in races),
            lambda: sum(len(each.complete) for each in races),
        )

    def _each(self, title: str, tasks: Iterable[Task]) -> None:
        done = 0

        def counted(task: Task) -> Task:
            nonlocal done
            yield from task
            done += 1

        waiting = map(counted, tasks)
        total = sum(not case.problem.candidates or title == "Sampling" for case in self.cases)
        self._draw(title, lambda: next(waiting, None), total, lambda: done)

    def _draw(self, title: str, next_task: Callable[[], Task | None], total: int, done: Callable[[], int]) -> None:
        self._title, self._done, self._full_at = title, done, 0.0
        with tqdm(desc=title, total=total, delay=2, leave=False, smoothing=0) as self._bar, _heap_frozen():
            self._drawer.run(next_task)

    def _after_reply(self) -> None:
        self._judge_the_policy(at_least=_SAMPLES_TO_JUDGE.get(self._title, 2048))
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look, seen = now + 0.5, self._samples.seen
        # The estimate visits every prefix, so it is made again only when the tokens have grown by half.
        if self._title != "Writing solutions" and seen["tokens"] > self._full_at:
            self._full, self._full_at = (
                full_tokens(self._samples.prefixes.values(), self._scheme.limit),
                1.5 * seen["tokens"],
            )
        share = f", {seen['tokens'] / self._full:.1%} of full" if self._full else ""
        self._bar.set_postfix_str(f"{self._samples.spent['tokens']:,} tokens{share}", refresh=False)
        self._bar.update(self._done() - self._bar.n)

    def _judge_the_policy(self, *, at_least: int, by_source: bool = False) -> None:
        """One source with unusable gold answers would hide among the others."""
        kinds = [("", self._samples.seen, at_least)]
        kinds += [(f"In {name}: ", each, 32) for name, each in self._samples.by_source.items()] if by_source else []
        for where, seen, least in kinds:
            if not self._has_warned and seen["count"] >= least and (trouble := policy_trouble(seen)):
                self._has_warned = True
                warnings.warn(printable(where + trouble), stacklevel=2)


@contextmanager
def _heap_frozen() -> Iterator[None]:
    """A full collection walks every prefix, and no request goes out meanwhile. A program's own freeze is left alone."""
    if is_ours := not gc.get_freeze_count():
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()
