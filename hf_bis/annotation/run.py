"""One call of `annotate`: first new solutions, which are cheap and show how the policy does, then continuations."""

import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hf_bis.annotation.cases import Case
from hf_bis.annotation.drawing import Budget, Drawer, Task
from hf_bis.annotation.exact import BisBounds, Race, certain, first_task
from hf_bis.annotation.methods import AnnotatedRollout, fast_scores, fast_task, full_scores, full_task
from hf_bis.annotation.progress import Progress
from hf_bis.annotation.rollouts import Writing
from hf_bis.annotation.rows import profile
from hf_bis.annotation.samples import Samples
from hf_bis.curation.strategies import Plan
from hf_bis.generation.dispatch import Dispatcher

Method = Literal["full", "exact", "fast"]


@dataclass(frozen=True)
class Scheme:
    """What to annotate, and how. `limit` is the number of continuations, and `plan` says which rows are kept."""

    method: Method
    limit: int
    writing: Writing
    plan: Plan | None


class AnnotationRun:
    """Annotates cases.

    Attributes:
        empty: How many solutions were left out.
    """

    def __init__(
        self, cases: list[Case], scheme: Scheme, samples: Samples, dispatcher: Dispatcher, budget: Budget
    ) -> None:
        self.cases, self.empty, self._scheme, self._samples = cases, 0, scheme, samples
        self._drawer, self._progress = Drawer(dispatcher, samples, budget), Progress(samples, scheme.limit)

    def annotate(self) -> list[AnnotatedRollout]:
        """The rows to write, in input order."""
        scheme, samples, limit = self._scheme, self._samples, self._scheme.limit
        if to_write := [case for case in self.cases if not case.problem.candidates]:
            for case in to_write:
                samples.root(case)
            samples.recall()
            self._each(to_write, lambda case: iter([[(samples.root(case), scheme.writing.count)]]), is_writing=True)
            self._progress.judge_all()
        self.empty = sum(
            scheme.writing.add_rollouts(case, samples, graded=scheme.method == "fast") for case in self.cases
        )
        samples.recall()
        if scheme.method == "exact" and scheme.plan:
            annotated = self._exact(scheme.plan)
        else:
            task = fast_task if scheme.method == "fast" else full_task
            self._each(self.cases, lambda case: task(case, limit))
            annotated = self._kept([each for case in self.cases if not case.refusal for each in self._scores(case)])
        self._progress.judge_all()
        return annotated

    def _scores(self, case: Case) -> Iterable[AnnotatedRollout]:
        if self._scheme.method == "fast":
            return fast_scores(case, self._scheme.limit)
        return filter(None, (full_scores(each, self._scheme.limit) for each in case.rollouts))

    def _kept(self, annotated: list[AnnotatedRollout]) -> list[AnnotatedRollout]:
        if not ((plan := self._scheme.plan) and annotated):
            return annotated
        if self._drawer.budget.is_spent:
            return []
        rows = profile(annotated)
        kept, _ = plan.choose(rows, rows.terms(plan.alpha).bis, plan.pools(rows))
        return [annotated[at] for at in np.flatnonzero(kept)]

    def _exact(self, plan: Plan) -> list[AnnotatedRollout]:
        limit = self._scheme.limit
        if self._drawer.budget.is_spent:
            return []
        self._each(self.cases, first_task)
        while rollouts := [each for case in self.cases if not case.refusal for each in case.rollouts]:
            rows = profile(AnnotatedRollout(each, [1.0] * len(each.steps), []) for each in rollouts)
            rules = BisBounds(
                rollouts, plan.tie_order(rows).tolist() if plan.ties == "hash" else None, limit, plan.alpha
            )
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

        def done() -> int:
            return sum(len(each.complete) for each in races)

        self._draw("Settling the subset", next_task, sum(each.quota for each in races), done)

    def _each(self, cases: list[Case], task_of: Callable[[Case], Task], *, is_writing: bool = False) -> None:
        done = 0

        def counted(case: Case) -> Task:
            nonlocal done
            yield from task_of(case)
            done += 1

        waiting, title = map(counted, cases), "Writing solutions" if is_writing else "Sampling"
        self._draw(title, lambda: next(waiting, None), len(cases), lambda: done, is_writing=is_writing)

    def _draw(
        self,
        title: str,
        next_task: Callable[[], Task | None],
        total: int,
        done: Callable[[], int],
        *,
        is_writing: bool = False,
    ) -> None:
        with self._progress.stage(title, total, done, is_writing=is_writing) as after_reply, _heap_frozen():
            self._drawer.run(next_task, after_reply)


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
