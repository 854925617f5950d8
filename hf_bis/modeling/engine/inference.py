"""Streams problems through the forward pass, preparing the next images while the model runs."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import nn

from hf_bis.data.problems import Problem
from hf_bis.errors import InputError, check_choice
from hf_bis.modeling.engine.forward import Carry, StepForward
from hf_bis.modeling.engine.packing import make_packs
from hf_bis.modeling.prompts import EncodedGroup, PromptEncoder

OnOverflow = Literal["error", "nan"]

_LOOK_AHEAD = 8


@dataclass
class _Pending:
    name: str
    outputs: list[np.ndarray]
    waiting: int


def run_problems(
    module: nn.Module,
    encoder: PromptEncoder,
    forward: StepForward,
    problems: Iterable[Problem],
    *,
    head_rows: list[int] | None,
    token_budget: int,
    on_overflow: OnOverflow,
) -> Iterator[list[np.ndarray]]:
    """Yield for each problem, in order, one array of shape (steps, columns) per candidate.

    The columns are the logits of `head_rows`, or with None the hidden state. Steps past the length limit are NaN.
    """
    check_choice("on_overflow", on_overflow, ("error", "nan"))
    width = len(head_rows) if head_rows else forward.backbone.config.get_text_config().hidden_size
    pending: deque[_Pending] = deque()
    finished = 0

    def encode(problem: Problem) -> tuple[str, EncodedGroup]:
        if not isinstance(problem, Problem):
            raise InputError(f"Expected Problem(question, candidates, images); got {type(problem).__name__}.")
        return problem.name, _encode(encoder, problem, on_overflow)

    def groups() -> Iterator[EncodedGroup]:
        for name, group in _prefetch(encode, problems):
            outputs = [np.full((len(each.markers) + each.cut, width), np.nan, np.float32) for each in group.rollouts]
            pending.append(_Pending(name, outputs, sum(len(each.markers) > 0 for each in group.rollouts)))
            yield group

    carry = Carry()
    for pack in make_packs(groups(), forward.family, token_budget, carry=True):
        was_training = module.training
        try:
            with torch.no_grad():
                values = forward.at_markers(module.eval(), pack, carry, head_rows).cpu().numpy()
        finally:
            module.train(was_training)
        for branch in pack.branches:
            target, steps = pending[branch.group - finished], len(branch.markers)
            if not np.isfinite(values[:steps]).all():
                raise InputError(f"{target.name}: the model's output is not finite. Check its weights and its dtype.")
            target.outputs[branch.rollout][:steps], values = values[:steps], values[steps:]
            target.waiting -= 1
        while pending and not pending[0].waiting:
            finished += 1
            yield pending.popleft().outputs
    yield from (each.outputs for each in pending)


def _encode(encoder: PromptEncoder, problem: Problem, on_overflow: OnOverflow) -> EncodedGroup:
    with problem.named_errors():
        group = encoder.encode(problem.question, problem.steps, problem.images)
        for index, rollout in enumerate(group.rollouts):
            if rollout.cut and on_overflow == "error":
                raise InputError(
                    f"candidate {index} is past the limit of {encoder.settings.max_length} tokens from step "
                    f"{len(rollout.markers) + 1} on, images and question included. Raise max_length, or pass "
                    'on_overflow="nan" (--on-overflow nan) to leave those steps unscored.'
                )
    return group


def _prefetch(
    encode: Callable[[Problem], tuple[str, EncodedGroup]], problems: Iterable[Problem]
) -> Iterator[tuple[str, EncodedGroup]]:
    pool = ThreadPoolExecutor(max_workers=1)
    futures: deque[Future[tuple[str, EncodedGroup]]] = deque()
    try:
        for problem in problems:
            futures.append(pool.submit(encode, problem))
            if len(futures) > _LOOK_AHEAD:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
