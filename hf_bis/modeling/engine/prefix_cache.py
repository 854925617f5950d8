"""Keeps what packed passes computed, for later passes to continue from."""

from bisect import bisect_left, insort
from collections.abc import Hashable

import numpy as np
import torch

from hf_bis.modeling.engine.packing import Branch, common_length


class PrefixCache:
    """The keys, values and step outputs of tokens. A token has one slot, however many rollouts share it.

    Args:
        max_tokens: The rollouts that were used longest ago are forgotten to stay within this many slots. Only a pass
            that needs more by itself gets more.
    """

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.clear()

    def clear(self) -> None:
        """Forget everything, and free the memory."""
        # For each slot, how many rollouts have it.
        self._users = np.zeros(0, np.int32)
        self._buffers: dict[Hashable, torch.Tensor] = {}
        # From a rollout's path to its question's number and its slots, oldest first.
        self._paths: dict[bytes, tuple[int, np.ndarray]] = {}
        self._sorted: list[bytes] = []

    @property
    def capacity(self) -> int:
        """How many slots there are."""
        return len(self._users)

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def slots(self, ids: np.ndarray) -> np.ndarray:
        """The slots of the longest beginning of `ids` that is here."""
        position = bisect_left(self._sorted, ids.tobytes())
        neighbours = self._sorted[max(position - 1, 0) : position + 1]
        beginnings = [self._paths[key][1][: common_length(np.frombuffer(key, ids.dtype), ids)] for key in neighbours]
        return max(beginnings, key=len, default=np.zeros(0, np.int64))

    def reserve(self, count: int, needed: list[np.ndarray]) -> np.ndarray:
        """Free slots for `count` new tokens, leaving the slots in `needed` as they are."""
        pinned = np.zeros(self.capacity, bool)
        for slots in needed:
            pinned[slots] = True
        total = count + int(np.count_nonzero(pinned | (self._users > 0)))
        for key, (_, slots) in list(self._paths.items()):
            if total <= self.max_tokens:
                break
            self._forget(key)
            total -= int(np.count_nonzero(~pinned[slots] & (self._users[slots] == 0)))
        if total > self.capacity:
            more = (0, max(total, min(2 * total, self.max_tokens)) - self.capacity)
            self._users, pinned = np.pad(self._users, more), np.pad(pinned, more)
        return np.flatnonzero(~pinned & (self._users == 0))[:count]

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

    def remember(self, branch: Branch, slots: np.ndarray) -> None:
        """Note that a pass has filled a rollout's slots."""
        key = branch.path.tobytes()
        position = bisect_left(self._sorted, key)
        for neighbour in self._sorted[max(position - 1, 0) : position + 1]:
            if key.startswith(neighbour):
                self._forget(neighbour)
        self._paths[key] = branch.group, slots
        self._users[slots] += 1
        insort(self._sorted, key)

    def forget(self, question: int) -> None:
        """Free the slots of a question's rollouts."""
        for key in [key for key, (number, _) in self._paths.items() if number == question]:
            self._forget(key)

    def _forget(self, key: bytes) -> None:
        self._users[self._paths.pop(key)[1]] -= 1
        del self._sorted[bisect_left(self._sorted, key)]
