"""Streams problems through the engine, preparing the next images while the model runs."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from hf_bis.data.problems import Problem
from hf_bis.errors import InputError, check_choice
from hf_bis.io.workers import prefetched
from hf_bis.modeling.engine.packing import make_packs
from hf_bis.modeling.engine.prefix_cache import PrefixCache
from hf_bis.modeling.engine.runner import Encoded, Runner, fill
from hf_bis.modeling.engine.sessions import open_session
from hf_bis.modeling.prompts import EncodedGroup, Prefix, PromptFormat
from hf_bis.ranking.scorers import OnOverflow

_LOOK_AHEAD = 8


@dataclass
class _Pending:
    problem: Problem
    outputs: list[np.ndarray]
    waiting: int


def encode_problem(
    prompt: PromptFormat, problem: Problem, on_overflow: OnOverflow, prefix: Prefix | None = None
) -> EncodedGroup:
    """Encode a problem's candidates, after `prefix` if its question and images are encoded already."""
    if not isinstance(problem, Problem):
        raise InputError(f"Expected Problem(question, candidates, images); got {type(problem).__name__}.")
    check_choice("on_overflow", on_overflow, ("error", "nan"))
    with problem.named_errors():
        prefix = prefix or prompt.encode_prefix(problem.whole_question, problem.images)
        group = prompt.encode_steps(prefix, problem.steps)
        for index, rollout in enumerate(group.rollouts):
            if rollout.cut and on_overflow == "error":
                raise InputError(
                    f"candidate {index} is past the limit of {prompt.settings.max_length} tokens from step "
                    f"{len(rollout.markers) + 1} on, images and question included. Raise max_length, or pass "
                    'on_overflow="nan" (--on-overflow nan) to leave those steps unscored.'
                )
    return group


def encode_problems(prompt: PromptFormat, problems: Iterable[Problem], on_overflow: OnOverflow) -> Iterator[Encoded]:
    """Each problem with its encoding, which a thread makes a few problems ahead."""
    return prefetched(
        lambda problem: (problem, encode_problem(prompt, problem, on_overflow)), problems, workers=1, ahead=_LOOK_AHEAD
    )


def run_problems(runner: Runner, encoded: Iterable[Encoded]) -> Iterator[list[np.ndarray]]:
    """Yield for each problem, in order, one array of shape (steps, columns) per candidate."""
    if runner.engine.family.sharing == "packed":
        yield from _run_packed(runner, encoded)
        return
    for each in encoded:
        yield open_session(runner, max_memory=0).outputs({0: each})[0]


def _run_packed(runner: Runner, encoded: Iterable[Encoded]) -> Iterator[list[np.ndarray]]:
    """Small problems share a pass, and a large one runs on into the next."""
    pending: deque[_Pending] = deque()
    finished = 0

    def groups() -> Iterator[EncodedGroup]:
        for problem, group in encoded:
            waiting = sum(len(each.markers) > 0 for each in group.rollouts)
            pending.append(_Pending(problem, runner.unscored(group), waiting))
            yield group

    carried = PrefixCache(max_tokens=0)
    for pack in make_packs(groups(), runner.engine.family, runner.token_budget, carry=True):
        outputs = runner(pack, carried if pack.continues or pack.branches[0].cached else None)
        for branch, values in zip(pack.branches, pack.split(outputs), strict=True):
            target = pending[branch.group - finished]
            with target.problem.named_errors():
                fill(target.outputs[branch.rollout], values)
            target.waiting -= 1
        while pending and not pending[0].waiting:
            finished += 1
            yield pending.popleft().outputs
    yield from (each.outputs for each in pending)
