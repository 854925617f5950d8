"""Runs a search on many problems at once, and keeps the policy busy while the reward model scores."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from hf_bis.data.problems import Problem
from hf_bis.generation.dispatch import Dispatcher
from hf_bis.generation.policy import Completion, Prompt, RefusedPrompt
from hf_bis.generation.posing import Posed, key_after, seed_of
from hf_bis.search.methods import Draw, Search, SearchPlan
from hf_bis.search.reading import StepReader
from hf_bis.search.scoring import RoundScorer
from hf_bis.search.solutions import Attempt, Solution

Found = tuple[Posed, Solution | RefusedPrompt]


@dataclass(eq=False)
class _Running:
    """One problem's search.

    Attributes:
        drawn: How many samples were asked for from each beginning.
        arrived: The attempts of each draw of this round, in the order of the draws; None for one that is on its way.
    """

    number: int
    posed: Posed
    images: list[bytes]
    search: Search
    drawn: Counter[tuple[str, ...]] = field(default_factory=Counter)
    arrived: list[list[Attempt] | None] = field(default_factory=list)
    tokens: int = 0
    refusal: RefusedPrompt | None = None

    @property
    def attempts(self) -> list[Attempt]:
        return [attempt for each in self.arrived for attempt in each or ()]

    def to_score(self) -> Problem:
        candidates, own = [each.steps for each in self.attempts], self.posed.problem
        return Problem(own.whole_question, candidates, self.images, id=own.id, place=own.place)


class Searcher:
    """Follows one plan."""

    def __init__(
        self, plan: SearchPlan, dispatcher: Dispatcher, scorer: Any, reading: StepReader, seed: int, can_continue: bool
    ) -> None:
        self._plan, self._dispatcher, self._reading, self._seed = plan, dispatcher, reading, seed
        self._scorer = RoundScorer(scorer, growing=plan.method != "best-of-n")
        # A beam is scored at every step, so it waits for room. Most adaptive searches end after a round or two.
        room = self._scorer.room if plan.method == "beam" else None
        self._most = min(2 * dispatcher.width, room or sys.maxsize)
        self._running, self._outstanding, self._can_continue = 0, 0, can_continue

    def run(self, problems: Iterable[Posed]) -> Iterator[Found]:
        """Yield each problem's result as soon as it has one."""
        waiting, together = enumerate(problems), self._dispatcher.has_idle_room
        while self._admit(waiting):
            ready: list[_Running] = []
            try:
                for (running, slot, draw), outcome in self._dispatcher.receive():
                    if not self._take(running, slot, draw, outcome):
                        continue
                    # Replies from servers are there all at once. Any other policy works only when it is asked, so
                    # a search that may be over does not wait for the others.
                    if together or all(each.finish == "step" for each in running.attempts):
                        ready.append(running)
                    else:
                        yield from self._advance([running])
                if together:
                    self._admit(waiting)
            except OSError:
                yield from self._advance(ready)
                raise
            yield from self._advance(ready)

    def _admit(self, waiting: Iterator[tuple[int, Posed]]) -> int:
        """Start problems while there is room. Returns how many are running."""
        while self._outstanding < self._dispatcher.width and self._running < self._most:
            if (entry := next(waiting, None)) is None:
                break
            number, posed = entry
            running = _Running(number, posed, posed.picture_bytes(), self._plan.start(can_continue=self._can_continue))
            self._running += 1
            self._send(running, next(running.search))
        return self._running

    def _send(self, running: _Running, draws: list[Draw]) -> None:
        posed, running.arrived = running.posed, [None for _ in draws]
        for slot, draw in enumerate(draws):
            seed = seed_of(self._seed, reduce(key_after, draw.steps, posed.key), running.drawn[draw.steps])
            running.drawn[draw.steps] += draw.n
            question, steps = posed.problem.question, list(draw.steps)
            prompt = Prompt(question, running.images, steps, draw.n, seed, draw.one_step, posed.choices)
            self._dispatcher.send((running, slot, draw), prompt)
        self._outstanding += len(draws)

    def _take(self, running: _Running, slot: int, draw: Draw, outcome: Sequence[Completion] | RefusedPrompt) -> bool:
        """Note a reply. Returns whether its round is complete."""
        self._outstanding -= 1
        if isinstance(outcome, RefusedPrompt):
            running.refusal, outcome = outcome, []
        problem = running.posed.problem
        with problem.named_errors():
            running.arrived[slot] = [self._reading.attempt(draw, each, problem.options) for each in outcome]
        running.tokens += sum(int(each.tokens) for each in outcome)
        return None not in running.arrived

    def _advance(self, ready: list[_Running]) -> Iterator[Found]:
        numbered = {each.number: each for each in ready}
        for number, scores in self._scorer.scores({each.number: each.to_score() for each in ready}):
            running = numbered[number]
            pairs = zip(running.attempts, scores, strict=True)
            try:
                self._send(running, running.search.send([replace(each, step_scores=own) for each, own in pairs]))
            except StopIteration as end:
                self._running -= 1
                self._scorer.end(number)
                if not running.refusal or any(each.finish == "end" for each in end.value):
                    yield running.posed, self._plan.solution(end.value, running.tokens)
                else:
                    yield running.posed, RefusedPrompt(f"{running.posed.problem.name}: {running.refusal}")
