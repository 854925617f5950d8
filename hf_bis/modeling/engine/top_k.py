"""Scores a problem step by step, and only as far as its top k places need."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

import numpy as np

from hf_bis.modeling.engine.inference import Encoded, run_problems
from hf_bis.modeling.engine.runner import Runner
from hf_bis.modeling.engine.sessions import PackedSession
from hf_bis.modeling.memory import default_cache_memory
from hf_bis.modeling.prompts import EncodedGroup
from hf_bis.ranking.early_stopping import score_contenders
from hf_bis.ranking.rules import Rule

ToScores = Callable[[np.ndarray], list[float]]

# Smaller rounds skip more steps, but each pass reads every weight and launches every kernel once.
_CPU_ROUND_TOKENS, _GPU_ROUND_TOKENS = 192, 1024


def ranking_scores(
    runner: Runner, encoded: Iterable[Encoded], to_scores: ToScores, rule: Rule, top_k: int | None
) -> Iterator[list[list[float]]]:
    """For each problem, step scores that give the same first `top_k` places as all would. Skipped steps are NaN."""
    # Under `last`, no step but the last bounds anything.
    places = (top_k or 0) if rule != "last" and runner.engine.family.sharing == "packed" else 0
    for stops_early, some in groupby(encoded, lambda each: _can_skip_steps(runner, each[1], places)):
        if not stops_early:
            yield from (list(map(to_scores, outputs)) for outputs in run_problems(runner, some))
            continue
        for problem, group in some:
            with problem.named_errors():
                scores = _contenders_scores(runner, group, to_scores, rule, places)
            yield scores


def _round_tokens(runner: Runner) -> int:
    is_cpu = runner.engine.backbone.device.type == "cpu"
    return min(_CPU_ROUND_TOKENS if is_cpu else _GPU_ROUND_TOKENS, runner.token_budget)


def _can_skip_steps(runner: Runner, group: EncodedGroup, top_k: int) -> bool:
    """A problem that fits in one round is scored whole in any case, so it had better share a pass with others."""
    tokens = sum(len(each.ids) - len(group.prefix.ids) for each in group.rollouts)
    return 0 < top_k < len(group.rollouts) and tokens > _round_tokens(runner)


def _contenders_scores(
    runner: Runner, group: EncodedGroup, to_scores: ToScores, rule: Rule, top_k: int
) -> list[list[float]]:
    device, rollouts = runner.engine.backbone.device, group.rollouts
    session = PackedSession(runner, default_cache_memory(device))
    prefix_tokens = len(group.prefix.ids)
    if 2 * max(len(each.ids) for each in rollouts) > session.cache.max_tokens:
        # The cache would lose a beginning between rounds, and with it the images.
        return list(map(to_scores, session.outputs(group)))
    pieces = [np.split(each.ids[prefix_tokens:], each.markers + 1 - prefix_tokens)[:-1] for each in rollouts]

    def score_beginnings(wanted: dict[int, int]) -> list[list[float]]:
        beginnings = [rollouts[index].first_steps(count) for index, count in wanted.items()]
        return list(map(to_scores, session.outputs(EncodedGroup(group.prefix, beginnings))))

    return score_contenders(
        [[*(step.tobytes() for step in own), *[None] * each.cut] for own, each in zip(pieces, rollouts, strict=True)],
        [list(map(len, own)) for own in pieces],
        score_beginnings,
        rule=rule,
        top_k=top_k,
        round_tokens=_round_tokens(runner),
        open_tokens=session.cache.max_tokens - prefix_tokens,
    )
