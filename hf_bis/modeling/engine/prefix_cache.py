"""Keeps what packed passes computed, for later passes to continue from."""

from bisect import bisect_left, insort
from collections.abc import Hashable

import numpy as np
import torch

from hf_bis.modeling.engine.packing import common_length


class PrefixCache:
    """The keys, values and step outputs of one question's tokens. A token has one slot, however many rollouts share it.

    Args:
        max_tokens: The rollouts that were used longest ago are forgotten to stay within this many slots. Only a pass
            that needs more by itself gets more.
    """

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.clear()

    def clear(self) -> None:
        """Forget everything, and free the memory."""
        self.capacity = 0
        self._buffers: dict[Hashable, torch.Tensor] = {}
        # From a rollout's token ids to their slots, oldest first.
        self._paths: dict[bytes, np.ndarray] = {}
        self._sorted: list[bytes] = []

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def slots(self, ids: np.ndarray) -> np.ndarray:
        """The slots of the longest beginning of `ids` that is here."""
        position = bisect_left(self._sorted, ids.tobytes())
        neighbours = self._sorted[max(position - 1, 0) : position + 1]
        beginnings = [self._paths[key][: common_length(np.frombuffer(key, ids.dtype), ids)] for key in neighbours]
        return max(beginnings, key=len, default=np.zeros(0, np.int64))

    def reserve(self, count: int, needed: list[np.ndarray]) -> np.ndarray:
        """Free slots for `count` new tokens, leaving the slots in `needed` as they are."""
        used = np.zeros(self.capacity, bool)
        for slots in needed:
            used[slots] = True
        total = count + int(used.sum())
        for key, slots in reversed(list(self._paths.items())):
            more = int((~used[slots]).sum())
            if more and total + more > self.max_tokens:
                self._forget(key)
            else:
                used[slots], total = True, total + more
        if total > self.capacity:
            self.capacity = max(total, min(2 * total, self.max_tokens))
        return np.flatnonzero(~np.pad(used, (0, self.capacity - len(used))))[:count]

    def write(self, name: Hashable, slots: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Store `values`, shape (tokens, ...), and return all that are stored under `name`, shape (capacity, ...)."""
        old = self._buffers.get(name, values[:0])
        if len(old) < self.capacity:
            self._buffers[name] = values.new_empty((self.capacity, *values.shape[1:]))
            self._buffers[name][: len(old)] = old
        return self._buffers[name].index_copy_(0, slots, values)

    def read(self, name: Hashable) -> torch.Tensor:
        """All values that are stored under `name`."""
        return self._buffers[name]

    def remember(self, ids: np.ndarray, slots: np.ndarray) -> None:
        """Note that a pass has filled a rollout's slots."""
        key = ids.tobytes()
        position = bisect_left(self._sorted, key)
        for neighbour in self._sorted[max(position - 1, 0) : position + 1]:
            if key.startswith(neighbour):
                self._forget(neighbour)
        self._paths[key] = slots
        insort(self._sorted, key)

    def keep_only_last(self) -> None:
        """Forget all but the latest rollout, so that no question continues from another with the same tokens."""
        for key in list(self._paths)[:-1]:
            self._forget(key)

    def _forget(self, key: bytes) -> None:
        del self._paths[key], self._sorted[bisect_left(self._sorted, key)]
