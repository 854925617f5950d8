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
from hf_bis.ranking.scorers import Scores, checked_scores, despite_overflow, lenient_scores
from hf_bis.search.methods import Draw, Search, SearchPlan
from hf_bis.search.reading import StepReader
from hf_bis.search.solutions import Attempt, Solution

Found = tuple[Posed, Solution | RefusedPrompt]


@dataclass(eq=False)
class _Running:
    """One problem's search.

    Attributes:
        incremental: Its own scorer, if there was room for one.
        drawn: How many samples were asked for from each beginning.
        arrived: The attempts of each draw of this round, in the order of the draws; None for one that is on its way.
    """

    posed: Posed
    images: list[bytes]
    search: Search
    incremental: Any = None
    drawn: Counter[tuple[str, ...]] = field(default_factory=Counter)
    arrived: list[list[Attempt] | None] = field(default_factory=list)
    tokens: int = 0
    refusal: RefusedPrompt | None = None

    @property
    def attempts(self) -> list[Attempt]:
        return [attempt for each in self.arrived for attempt in each or ()]

    def to_score(self) -> Problem:
        candidates, own = [each.steps for each in self.attempts], self.posed.problem
        return Problem(self.posed.whole_question, candidates, self.images, id=own.id, place=own.place)


class Searcher:
    """Follows one plan."""

    def __init__(
        self, plan: SearchPlan, dispatcher: Dispatcher, scorer: Any, reading: StepReader, seed: int, can_continue: bool
    ) -> None:
        self._plan, self._dispatcher, self._scorer, self._reading, self._seed = plan, dispatcher, scorer, reading, seed
        grows = plan.method != "best-of-n" and hasattr(scorer, "incremental")
        # How many more problems can have an incremental scorer, and the options of one.
        self._room, self._options = (sys.maxsize if grows else 0), {}
        if grows and hasattr(scorer, "incremental_room"):
            self._room, memory = scorer.incremental_room()
            self._options = {"max_memory": memory}
        # A beam is scored at every step, so it waits for room. Most adaptive searches end after a round or two.
        self._most = min(2 * dispatcher.width, self._room if grows and plan.method == "beam" else sys.maxsize)
        self._running, self._outstanding, self._can_continue = 0, 0, can_continue

    def run(self, problems: Iterable[Posed]) -> Iterator[Found]:
        """Yield each problem's result as soon as it has one."""
        waiting, together = iter(problems), self._dispatcher.has_idle_room
        while self._admit(waiting):
            ready: list[_Running] = []
            try:
                for (running, slot, draw), outcome in self._dispatcher.receive():
                    if not self._take(running, slot, draw, outcome):
                        continue
                    # Replies from servers are there all at once. Any other policy works only when it is asked.
                    if together:
                        ready.append(running)
                    else:
                        yield from self._advance([running])
                if together:
                    self._admit(waiting)
            except OSError:
                yield from self._advance(ready)
                raise
            yield from self._advance(ready)

    def _admit(self, waiting: Iterator[Posed]) -> int:
        """Start problems while there is room. Returns how many are running."""
        while self._outstanding < self._dispatcher.width and self._running < self._most:
            if (posed := next(waiting, None)) is None:
                break
            running = _Running(posed, posed.picture_bytes(), self._plan.start(can_continue=self._can_continue))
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
        for running, scores in self._scored(ready):
            pairs = zip(running.attempts, scores, strict=True)
            try:
                self._send(running, running.search.send([replace(each, step_scores=own) for each, own in pairs]))
            except StopIteration as end:
                self._running, self._room = self._running - 1, self._room + (running.incremental is not None)
                running.incremental = None
                if not running.refusal or any(each.finish == "end" for each in end.value):
                    yield running.posed, self._plan.solution(end.value, running.tokens)
                else:
                    yield running.posed, RefusedPrompt(f"{running.posed.problem.name}: {running.refusal}")

    def _scored(self, ready: list[_Running]) -> Iterator[tuple[_Running, Scores]]:
        plain = []
        for running in ready:
            if not running.attempts:
                yield running, []
            elif running.incremental is not None or self._room:
                yield running, self._incremental_scores(running)
            else:
                plain.append(running)
        if plain:
            yield from zip(plain, lenient_scores(self._scorer, [each.to_score() for each in plain]), strict=True)

    def _incremental_scores(self, running: _Running) -> Scores:
        problem = running.to_score()
        if running.incremental is None:
            self._room -= 1
            running.incremental = self._scorer.incremental(problem.question, images=problem.images, **self._options)
        score = running.incremental.score
        return checked_scores(problem, score(problem.steps, **despite_overflow(score)))
