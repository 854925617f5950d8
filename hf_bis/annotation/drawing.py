"""Draws the samples that tasks ask for, each once, with the policy kept busy and within a budget."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from hf_bis.annotation.cases import Case, Prefix, trailing_ones
from hf_bis.annotation.samples import Samples
from hf_bis.errors import InputError
from hf_bis.generation.dispatch import Dispatcher
from hf_bis.generation.policy import Prompt, RefusedPrompt
from hf_bis.generation.posing import seed_of

# It yields prefixes, each with a number, and goes on once that many of their samples are stored or refused.
Task = Iterator[list[tuple[Prefix, int]]]

_REFUSALS_IN_A_ROW = 16


class Budget:
    """Holds back, for each sample in flight, the most tokens that it can cost.

    Attributes:
        is_spent: Whether a sample was needed that there was no room for.
    """

    def __init__(self, limit: int | None, longest_possible: int | None) -> None:
        self._left, self._possible, self._longest, self.is_spent = limit, longest_possible, 0, False
        self._outstanding = 0
        # Otherwise nothing could ever be drawn.
        if limit is not None and limit < (longest_possible or 0):
            self._possible = None

    def grant(self, samples: int) -> int:
        """How many of these samples may be asked for now."""
        if self._left is not None:
            # Without a stated limit, one sample shows how long they are.
            each = self._possible or 2 * self._longest or self._left or 1
            samples = max(min(samples, self._left // each - self._outstanding), 0)
        self._outstanding += samples
        return samples

    def settle(self, samples: int, tokens: list[int]) -> None:
        """Note what granted samples cost."""
        self._outstanding -= samples
        if self._left is not None:
            self._left, self._longest = self._left - sum(tokens), max(self._longest, 1, *tokens)


@dataclass(slots=True)
class _Waiting:
    task: Task
    prefixes: int


class Drawer:
    """Runs tasks."""

    def __init__(self, dispatcher: Dispatcher, samples: Samples, budget: Budget) -> None:
        self.dispatcher, self.samples, self.budget = dispatcher, samples, budget
        # A prefix, the number of its first sample, and how many.
        self._queue: deque[tuple[Prefix, int, int]] = deque()
        self._waiting: dict[Prefix, list[tuple[int, _Waiting]]] = {}
        self._outstanding = self._refusals = 0
        self._pictures = lru_cache(maxsize=64)(Case.picture_bytes)

    def run(self, next_task: Callable[[], Task | None], after_reply: Callable[[], None]) -> None:
        """Work until nothing is in flight and `next_task` has none to give, or until the budget is spent."""
        while not self.budget.is_spent:
            while self._outstanding < self.dispatcher.width:
                if self._queue:
                    if not self._send():
                        break
                elif task := next_task():
                    self._advance(task)
                else:
                    break
            if not self._outstanding:
                self.budget.is_spent = bool(self._queue)
                return
            for (prefix, first, count), outcome in self.dispatcher.receive():
                self._outstanding -= 1
                if isinstance(outcome, RefusedPrompt):
                    self.budget.settle(count, [])
                    self._refuse(prefix.case, outcome)
                else:
                    self.budget.settle(count, [each.tokens for each in outcome])
                    self.samples.record(prefix, first, outcome)
                    self._refusals = 0
                    after_reply()
                self._wake(prefix)

    def _send(self) -> bool:
        prefix, first, wanted = self._queue[0]
        case = prefix.case
        if case.refusal:
            self._wake(self._queue.popleft()[0])
            return True
        if not (count := self.budget.grant(min(wanted, self.dispatcher.max_n))):
            return False
        self._queue[0] = (prefix, first + count, wanted - count)
        if count == wanted:
            self._queue.popleft()
        images, seed = self._pictures(case) if case.pictures else (), seed_of(self.samples.seed, prefix.key, first)
        steps = list(prefix.steps[: prefix.depth])
        self.dispatcher.send(
            (prefix, first, count), Prompt(case.problem.question, images, steps, count, seed, False, case.choices)
        )
        self._outstanding += 1
        return True

    def _advance(self, task: Task) -> None:
        for wants in task:
            missing = [(prefix, n) for prefix, n in wants if prefix.known(n) < n and not prefix.case.refusal]
            if missing:
                waiting = _Waiting(task, len(missing))
                for prefix, count in missing:
                    self._waiting.setdefault(prefix, []).append((count, waiting))
                    self._ask(prefix, count)
                return

    def _ask(self, prefix: Prefix, count: int) -> None:
        missing = ~prefix.asked & ((1 << count) - 1)
        prefix.asked |= missing
        # A kill can leave gaps.
        while missing:
            first = trailing_ones(~missing)
            run = missing >> first
            length = trailing_ones(run)
            self._queue.append((prefix, first, length))
            missing = run >> length << (first + length)

    def _wake(self, prefix: Prefix) -> None:
        ready = []
        for count, waiting in self._waiting.pop(prefix, ()):
            if prefix.known(count) < count and not prefix.case.refusal:
                self._waiting.setdefault(prefix, []).append((count, waiting))
            elif not (waiting.prefixes - 1):
                ready.append(waiting.task)
            else:
                waiting.prefixes -= 1
        for task in ready:
            self._advance(task)

    def _refuse(self, case: Case, error: RefusedPrompt) -> None:
        self._refusals += not case.refusal
        case.refusals[case.key] = f"{case.problem.name}: {error}"
        # Refusals come back sooner than answers, so many in a row show nothing while others are in flight.
        if self._refusals >= _REFUSALS_IN_A_ROW + 2 * self.dispatcher.width:
            raise InputError(f"The policy refused {self._refusals:,} problems in a row. {case.refusal}")
