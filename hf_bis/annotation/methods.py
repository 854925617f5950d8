"""`full` and `fast`, which annotate one problem at a time."""

from typing import NamedTuple

from hf_bis.annotation.cases import Case, Prefix, Rollout
from hf_bis.annotation.drawing import Task


class AnnotatedRollout(NamedTuple):
    """A rollout's `mc_scores` and `mc_samples`."""

    rollout: Rollout
    scores: list[float]
    samples: list[int]


def next_count(known: int, limit: int) -> int:
    """How many samples to have next. One at a time would cost the fewest tokens, and the most round trips."""
    return known + max(min(known, limit - known) // 2, 1)


def full_task(case: Case, limit: int) -> Task:
    """Every sample of every step."""
    yield [(prefix, limit) for rollout in case.rollouts for prefix in rollout.prefixes]


def full_scores(rollout: Rollout, limit: int) -> AnnotatedRollout | None:
    """None unless all its samples are there."""
    if any(prefix.known(limit) < limit for prefix in rollout.prefixes):
        return None
    return AnnotatedRollout(
        rollout, [each.successes(limit) / limit for each in rollout.prefixes], [limit] * len(rollout.steps)
    )


def fast_task(case: Case, limit: int) -> Task:
    """Move along all wrong rollouts together, until each has reached its first step that always fails."""
    vouched = _vouched(case)
    while not case.refusal:
        walks = (_walk(rollout, vouched, limit) for rollout in case.rollouts)
        if not (wants := [each for each in walks if not isinstance(each, AnnotatedRollout)]):
            return
        yield wants


def fast_scores(case: Case, limit: int) -> list[AnnotatedRollout]:
    """Those of the rollouts that are settled."""
    vouched = _vouched(case)
    return [each for rollout in case.rollouts if isinstance(each := _walk(rollout, vouched, limit), AnnotatedRollout)]


def _vouched(case: Case) -> set[Prefix]:
    """A right rollout is one right continuation of each of its prefixes."""
    return {prefix for rollout in case.rollouts if rollout.is_right for prefix in rollout.prefixes}


def _walk(rollout: Rollout, vouched: set[Prefix], limit: int) -> AnnotatedRollout | tuple[Prefix, int]:
    """Its scores, or the samples that it needs next. Further samples that happen to be stored change nothing."""
    scores, samples = [0.0] * len(rollout.steps), [0] * len(rollout.steps)
    for at, prefix in enumerate(rollout.prefixes):
        if prefix in vouched:
            scores[at] = 1.0
            continue
        if at == len(scores) - 1 and rollout.is_right is False:
            break
        while samples[at] < limit and not scores[at]:
            samples[at] = count = next_count(samples[at], limit)
            if prefix.known(count) < count:
                return prefix, count
            scores[at] = prefix.successes(count) / count
        if not scores[at]:
            break
    return AnnotatedRollout(rollout, scores, samples)
