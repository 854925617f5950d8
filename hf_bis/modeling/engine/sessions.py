"""Scores rollouts of some questions again and again, continuing from what earlier calls computed."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from hf_bis.modeling.engine.copying import CopiedCaches
from hf_bis.modeling.engine.packing import branches_of, make_packs, tree_packs
from hf_bis.modeling.engine.prefix_cache import PrefixCache
from hf_bis.modeling.engine.runner import Encoded, Runner, fill
from hf_bis.modeling.memory import TokenBytes
from hf_bis.modeling.prompts import EncodedGroup

# By a question's number, an array of shape (steps, columns) for each rollout.
Outputs = dict[int, list[np.ndarray]]


class Session(Protocol):
    """What is kept of some questions, each under a number that the caller gives it."""

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""

    def outputs(self, asked: Mapping[int, Encoded]) -> Outputs:
        """A number must come with the same prefix until it is forgotten."""

    def forget(self, number: int) -> None:
        """Make room for other questions."""


class PackedSession:
    """Continues a rollout from any token that an earlier one had. Questions share the passes and the memory."""

    def __init__(self, runner: Runner, max_memory: int) -> None:
        backbone = runner.engine.backbone
        per_token = TokenBytes.of(backbone.config, backbone.dtype).cache + 4 * runner.columns
        self.runner, self.cache = runner, PrefixCache(max_memory // per_token)

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes

    def outputs(self, asked: Mapping[int, Encoded]) -> Outputs:
        runner, cache = self.runner, self.cache
        outputs = {number: runner.unscored(group) for number, (_, group) in asked.items()}
        trees = (branches_of(number, group) for number, (_, group) in asked.items())
        waiting = {tree[0].group: {each.rollout: each for each in tree} for tree in trees if tree}
        budget = min(runner.token_budget, cache.max_tokens // 2)
        try:
            # Each pack is planned by itself, because the one before may have pushed beginnings out of the cache.
            while waiting:
                rest = (each.values() for each in waiting.values())
                pack = next(tree_packs(rest, budget, carry=True, cached_tokens=lambda path: len(cache.slots(path))))
                for branch, values in zip(pack.branches, pack.split(runner(pack, cache)), strict=True):
                    number = branch.group
                    with asked[number][0].named_errors():
                        fill(outputs[number][branch.rollout], values)
                    del waiting[number][branch.rollout]
                    if not waiting[number]:
                        del waiting[number]
        finally:
            if cache.capacity > cache.max_tokens:
                cache.clear()
        return outputs

    def forget(self, number: int) -> None:
        self.cache.forget(number)


class SeparateSession:
    """For a backbone that cannot pack. Each question has its own passes, and keeps at most `max_memory` bytes."""

    def __init__(self, runner: Runner, max_memory: int) -> None:
        self.runner, self._max_memory = runner, max_memory
        self._kept: dict[int, CopiedCaches] = {}

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._kept.values())

    def outputs(self, asked: Mapping[int, Encoded]) -> Outputs:
        outputs = {}
        for number, (problem, group) in asked.items():
            with problem.named_errors():
                if self.runner.engine.family.sharing == "copied":
                    caches = self._kept.setdefault(number, CopiedCaches(self.runner, self._max_memory))
                    outputs[number] = caches.outputs(group)
                else:
                    outputs[number] = self._sharing_nothing(group)
        return outputs

    def forget(self, number: int) -> None:
        self._kept.pop(number, None)

    def _sharing_nothing(self, group: EncodedGroup) -> list[np.ndarray]:
        outputs = self.runner.unscored(group)
        for pack in make_packs([group], self.runner.engine.family, self.runner.token_budget):
            for branch, values in zip(pack.branches, pack.split(self.runner(pack)), strict=True):
                fill(outputs[branch.rollout], values)
        return outputs


def open_session(runner: Runner, max_memory: int, questions: int = 1) -> Session:
    """The kind that suits the backbone. Between calls it keeps `max_memory` bytes for each of so many questions."""
    if runner.engine.family.sharing == "packed":
        return PackedSession(runner, max_memory * questions)
    return SeparateSession(runner, max_memory)
