"""Scores problems step by step, and only as far as their top k places need."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hf_bis.modeling.engine.inference import run_problems
from hf_bis.modeling.engine.packing import common_length
from hf_bis.modeling.engine.runner import Encoded, Runner
from hf_bis.modeling.engine.sessions import PackedSession
from hf_bis.modeling.memory import default_cache_memory
from hf_bis.modeling.prompts import EncodedGroup, EncodedRollout
from hf_bis.ranking.early_stopping import Rounds, contenders_rounds
from hf_bis.ranking.rules import Rule

# Smaller rounds skip more steps, but each pass reads every weight and launches every kernel once.
_CPU_ROUND_TOKENS, _GPU_ROUND_TOKENS = 192, 1024
# Their rounds fill a pass, unless they are very short.
_PROBLEMS_AT_ONCE = 16


@dataclass(frozen=True)
class TopK:
    """Which places must be right.

    Attributes:
        places: How many; 0 for all.
        rule: How step scores combine.
        to_scores: From a rollout's outputs to the step scores that count.
    """

    places: int
    rule: Rule
    to_scores: Callable[[np.ndarray], Sequence[float]]

    def outputs(self, runner: Runner, encoded: Iterable[Encoded]) -> Iterator[list[np.ndarray]]:
        """As `run_problems`, with NaN for steps that cannot change those places."""
        # Under `last`, no step but the last bounds anything.
        if not self.places or self.rule == "last" or runner.engine.family.sharing != "packed":
            yield from run_problems(runner, encoded)
            return
        session = PackedSession(runner, default_cache_memory(runner.engine.backbone.device))
        for some in _fitting_together(encoded, runner.token_budget, session.cache.max_tokens):
            yield from self._side_by_side(session, some)

    def _side_by_side(self, session: PackedSession, some: list[Encoded]) -> list[list[np.ndarray]]:
        outputs = [session.runner.unscored(group) for _, group in some]
        rounds = [self._rounds(session, group) for _, group in some]
        wanted = {number: own for number, each in enumerate(rounds) if (own := next(each))}
        while wanted:
            found = session.outputs({number: _beginnings(some[number], own) for number, own in wanted.items()})
            for number, arrays in found.items():
                for index, values in zip(wanted.pop(number), arrays, strict=True):
                    outputs[number][index][: len(values)] = values
                if more := rounds[number].send(list(map(self.to_scores, arrays))):
                    wanted[number] = more
                else:
                    session.forget(number)
        return outputs

    def _rounds(self, session: PackedSession, group: EncodedGroup) -> Rounds:
        runner, rollouts, start = session.runner, group.rollouts, _shared_tokens(group)
        is_cpu = runner.engine.backbone.device.type == "cpu"
        round_tokens = min(_CPU_ROUND_TOKENS if is_cpu else _GPU_ROUND_TOKENS, runner.token_budget)
        # The cache would lose so long a beginning between rounds, and with it the images.
        is_too_long = any(2 * len(each.ids) > session.cache.max_tokens for each in rollouts)
        if is_too_long or len(rollouts) <= self.places or _tokens(group) - start <= round_tokens:
            yield {index: len(each.markers) for index, each in enumerate(rollouts) if len(each.markers)}
            yield {}
            return
        pieces = [_steps(each, start) for each in rollouts]
        yield from contenders_rounds(
            [[*map(np.ndarray.tobytes, own), *[None] * each.cut] for own, each in zip(pieces, rollouts, strict=True)],
            [list(map(len, own)) for own in pieces],
            rule=self.rule,
            top_k=self.places,
            round_tokens=round_tokens,
            open_tokens=session.cache.max_tokens - start,
        )


def _fitting_together(encoded: Iterable[Encoded], token_budget: int, max_tokens: int) -> Iterator[list[Encoded]]:
    """Runs of problems that fill passes, and that the cache can hold side by side."""
    some, held = list[Encoded](), 0
    for each in encoded:
        total = held + (own := _tokens(each[1]))
        if some and (total > max_tokens or (len(some) >= _PROBLEMS_AT_ONCE and total > token_budget)):
            yield some
            some, held = [], 0
        some.append(each)
        held += own
    yield some


def _shared_tokens(group: EncodedGroup) -> int:
    """Those before any first step ends. Some formats' prefix stops short of the question."""
    scored = [each for each in group.rollouts if len(each.markers)]
    return min((common_length(scored[0].ids, each.ids[: each.markers[0]]) for each in scored), default=0)


def _tokens(group: EncodedGroup) -> int:
    start = _shared_tokens(group)
    return start + sum(len(each.ids) - start for each in group.rollouts if len(each.markers))


def _steps(rollout: EncodedRollout, start: int) -> list[np.ndarray]:
    return np.split(rollout.ids[start:], rollout.markers + 1 - start)[:-1]


def _beginnings(encoded: Encoded, wanted: dict[int, int]) -> Encoded:
    problem, group = encoded
    return problem, EncodedGroup(group.prefix, [group.rollouts[at].first_steps(count) for at, count in wanted.items()])
