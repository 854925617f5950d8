"""The three ways to search. Each is a generator that asks for samples and gets them back with their scores."""

import math
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from numbers import Integral, Real
from typing import Literal, NamedTuple, get_args

from hf_bis.answers.reasoning import reply_of
from hf_bis.answers.steps import BLANK_LINE, ends_within_a_step
from hf_bis.data.step_scores import discounted
from hf_bis.errors import InputError, check_choice
from hf_bis.ranking.rules import DEFAULT_THRESHOLD, RULES, Rule, candidate_score, finite_score
from hf_bis.ranking.scorers import check_discount
from hf_bis.search.solutions import Attempt, Solution

Method = Literal["adaptive", "best-of-n", "beam"]

GOOD_ENOUGH, WIDTH = 0.9, 2
MAX_N = 4096
# As in search-and-learn. From there a beam is written to its end.
_BEAM_STEPS = 40
# As in BetaPRM's first round.
_ENOUGH_RIVALS = 4


class Draw(NamedTuple):
    """A request for `n` more samples that go on from `steps`."""

    steps: tuple[str, ...]
    n: int
    one_step: bool = False


# It gets no attempt for a sample that the policy refused, and returns the whole solutions.
Search = Generator[list[Draw], list[Attempt], list[Attempt]]


@dataclass(frozen=True)
class SearchPlan:
    """How to search. See `solve`."""

    method: Method = "adaptive"
    n: int = 16
    rule: Rule = "mean"
    good_enough: float = GOOD_ENOUGH
    width: int = WIDTH
    discount: float = 0.0

    def __post_init__(self) -> None:
        check_choice("method", self.method, get_args(Method))
        check_choice("rule", self.rule, tuple(RULES))
        for name in ("n", "width"):
            if not (isinstance(value := getattr(self, name), Integral) and 1 <= int(value) <= MAX_N):
                raise InputError(f"{name} is {value!r}; it must be a whole number from 1 to {MAX_N:,}.")
            object.__setattr__(self, name, int(value))
        if not (isinstance(self.good_enough, Real) and 0 <= self.good_enough <= 1):
            raise InputError(f"good_enough is {self.good_enough!r}; it is a step score between 0 and 1.")
        check_discount(self.discount)
        for name in ("good_enough", "discount"):
            object.__setattr__(self, name, float(getattr(self, name)))

    def start(self, *, can_continue: bool = True) -> Search:
        """The search for one problem. Unless the policy can continue a solution, `adaptive` only writes new ones."""
        if self.method == "adaptive":
            return _adaptive(self, can_continue)
        return _beam(self) if self.method == "beam" else _best_of_n(self)

    def merit(self, attempt: Attempt) -> tuple[bool, bool, bool, float]:
        """Higher is better. The paper's protocol does not ask whether a solution states an answer."""
        may_answer = self.method == "best-of-n" or attempt.finish == "step" or attempt.answer is not None
        score = candidate_score(self.counted(attempt), self.rule)
        return attempt.finish != "length", may_answer, bool(attempt.steps), score

    def counted(self, attempt: Attempt) -> Sequence[float]:
        """Its step scores, less any discount."""
        return discounted(attempt.step_scores, self.discount)

    def is_settled(self, attempts: Sequence[Attempt]) -> bool:
        """Whether the best of these whole solutions is good enough, alone or with others that give its answer."""
        leader = max(attempts, key=self.merit, default=None)
        if leader is None or leader.finish != "end" or leader.answer is None:
            return False
        agreeing = (each for each in attempts if each.finish == "end" and each.answer == leader.answer)
        is_good = self.suffice(finite_score(self.counted(each), "min") for each in agreeing)
        return is_good or self._leads_surely(leader, attempts)

    def _leads_surely(self, leader: Attempt, attempts: Sequence[Attempt]) -> bool:
        """BetaPRM's rule: the leader at its worst beats every other at its best. Here it also has no doubtful step."""
        if (
            not self.discount
            or len(attempts) < _ENOUGH_RIVALS
            or finite_score(leader.step_scores, "min") < DEFAULT_THRESHOLD
        ):
            return False
        rivals = [discounted(each.step_scores, -self.discount) for each in attempts if each.answer != leader.answer]
        return bool(rivals) and all(candidate_score(each, self.rule) < self.merit(leader)[-1] for each in rivals)

    def suffice(self, scores: Iterable[float]) -> bool:
        """Whether one of these is likely enough to be right, if they were independent."""
        return math.prod(1 - score for score in scores) <= 1 - self.good_enough

    def solution(self, attempts: list[Attempt], tokens: int) -> Solution:
        """The result of a search that wrote these. Among equals the earliest wins."""
        index, best = max(enumerate(attempts), key=lambda each: self.merit(each[1]))
        finished = best.finish == "end"
        return Solution(best.answer, best.steps, best.step_scores, finished, index, attempts, tokens, self.rule)


def _best_of_n(plan: SearchPlan) -> Search:
    return (yield [Draw((), plan.n)])


def _adaptive(plan: SearchPlan, can_continue: bool) -> Search:
    attempts = yield [Draw((), 1)]
    left = plan.n - 1
    while attempts and left and not plan.is_settled(attempts):
        leader = max(attempts, key=plan.merit)
        # What was cut off may be looping.
        beginning = _before_doubt(leader) if can_continue and leader.finish == "end" else ()
        # Every fourth sample starts afresh, in case the leader went wrong where the model did not notice.
        size = min(plan.width, left, -(-len(attempts) // 2))
        attempts += yield _draws([*[beginning] * 3, ()], plan.n - 1 - left, size)
        left -= size
    return attempts


def _before_doubt(attempt: Attempt) -> tuple[str, ...]:
    """Its steps before the first that is more likely wrong than right, or else before its weakest."""
    scores = attempt.step_scores
    weakest = min(range(len(scores)), key=scores.__getitem__, default=0)
    kept = attempt.steps[: next((at for at, score in enumerate(scores) if not score >= DEFAULT_THRESHOLD), weakest)]
    # Those steps follow from any reasoning block before them.
    reasoning = attempt.text.removesuffix(reply_of(attempt.text)).strip() if kept else ""
    return (reasoning, *kept) if reasoning and not reasoning.startswith(kept[0]) else tuple(kept)


def _beam(plan: SearchPlan) -> Search:
    whole: list[Attempt] = []
    beams: list[tuple[str, ...]] = [()]
    for depth in range(1, _BEAM_STEPS + 1):
        grown: list[Attempt] = []
        drawn, size = 0, len(beams) if depth > 1 else plan.width
        while size := min(size, plan.n - drawn):
            grown += yield _draws(beams, drawn, size, one_step=depth < _BEAM_STEPS)
            drawn, size = drawn + size, plan.width
            if not grown or plan.suffice(_promise(plan, each) for each in grown):
                break
        if not grown:
            # The policy's context is full.
            break
        whole += [each for each in grown if each.finish != "step"]
        best = _distinct(sorted(grown, key=plan.merit, reverse=True))[: plan.width]
        # A beginning that is far behind would only take samples from the leader.
        close = [each for each in best if _promise(plan, each) >= _promise(plan, best[0]) / 2]
        beams = [tuple(each.text.split(BLANK_LINE)) for each in close if each.finish == "step"]
        if not beams or plan.is_settled(whole):
            break
    return whole


def _promise(plan: SearchPlan, attempt: Attempt) -> float:
    """The score of the step that was just added; 0 where that can lead to no answer."""
    # Half a formula, or reasoning that is not scored, cannot be judged yet.
    if attempt.finish == "step" and (not attempt.steps or ends_within_a_step(attempt.text)):
        return 1.0
    return finite_score(plan.counted(attempt)[-1:], "last") if all(plan.merit(attempt)[:-1]) else 0.0


def _distinct(attempts: Iterable[Attempt]) -> list[Attempt]:
    return list({(each.finish, each.text): each for each in attempts}.values())


def _draws(beginnings: list[tuple[str, ...]], done: int, count: int, *, one_step: bool = False) -> list[Draw]:
    """The next `count` samples, where the beginnings take turns."""
    turns = Counter(islice(cycle(beginnings), done, done + count))
    return [Draw(steps, n, one_step) for steps, n in turns.items()]
