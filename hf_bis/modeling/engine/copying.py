"""Shares work on a backbone that cannot pack, through copies of transformers' own cache."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import Cache, DynamicCache

from hf_bis.modeling.engine.packing import Branch, Pack, branches_of, padded_batches
from hf_bis.modeling.engine.runner import Runner, fill
from hf_bis.modeling.prompts import EncodedGroup, Prefix


class CopiedCaches:
    """Continues a rollout on a copy of the cache of the prefix, or of an earlier rollout that it extends.

    Sliding windows and recurrent layers cannot be cut back to an earlier token, so only whole caches are kept. With a
    `max_memory` of 0 that is the prefix's alone, during a call, and rollouts run in batches.
    """

    def __init__(self, runner: Runner, max_memory: int) -> None:
        self.runner, self.max_memory = runner, max_memory
        self._prefix: Cache | None = None
        # From a rollout's path to its cache and its outputs, oldest first.
        self._kept: dict[bytes, tuple[Cache, np.ndarray]] = {}

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        caches = [self._prefix, *(cache for cache, _ in self._kept.values())]
        return sum(_nbytes([vars(layer) for layer in cache.layers]) for cache in caches if cache is not None)

    def outputs(self, group: EncodedGroup) -> list[np.ndarray]:
        """For each rollout, an array of shape (steps, columns). Every group must have the same prefix."""
        outputs, branches = self.runner.unscored(group), branches_of(0, group)
        distinct = {branch.path.tobytes(): replace(branch, shared=len(group.prefix.ids)) for branch in branches}
        try:
            if distinct and self._prefix is None:
                self._prefix = self._run_prefix(group.prefix)
            found = dict(self._one_by_one(distinct.values()) if self.max_memory else self._batched(distinct.values()))
        finally:
            if self.nbytes > self.max_memory:
                self._prefix = None
        for branch in branches:
            fill(outputs[branch.rollout], found[branch.path.tobytes()])
        return outputs

    def _run_prefix(self, prefix: Prefix) -> Cache:
        cache = DynamicCache(config=self.runner.engine.backbone.config)
        self.runner(Pack([Branch(0, 0, prefix, prefix.ids, prefix.ids[:0])]), cache)
        return cache

    def _batched(self, branches: Iterable[Branch]) -> Iterable[tuple[bytes, np.ndarray]]:
        for pack in padded_batches(list(branches), self.runner.token_budget):
            cache: Any = copy.deepcopy(self._prefix)
            cache.reorder_cache(torch.zeros(len(pack.branches), dtype=torch.long))
            for branch, values in zip(pack.branches, pack.split(self.runner(pack, cache)), strict=True):
                yield branch.path.tobytes(), values

    def _one_by_one(self, branches: Iterable[Branch]) -> Iterable[tuple[bytes, np.ndarray]]:
        for branch in sorted(branches, key=lambda each: len(each.ids)):
            key = branch.path.tobytes()
            if longer := next((kept for kept in self._kept if kept.startswith(key)), None):
                self._kept[longer] = self._kept.pop(longer)
                yield key, self._kept[longer][1][: len(branch.markers)]
                continue
            cache, values = self._prefix, np.zeros((0, self.runner.columns), np.float32)
            if shorter := max(filter(key.startswith, self._kept), key=len, default=None):
                (cache, values), branch = (
                    self._kept[shorter],
                    replace(branch, shared=len(shorter) // branch.ids.itemsize),
                )
            cache = copy.deepcopy(cache)
            values = np.concatenate([values, self.runner(Pack([branch]), cache)])
            self._kept[key] = cache, values
            while self._kept and self.nbytes > self.max_memory:
                del self._kept[next(iter(self._kept))]
            yield key, values


def _nbytes(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes()
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return sum(map(_nbytes, parts))
