"""Which rollouts each process sees, and when."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

# More of one question's rollouts in a row would save little and make an update less varied.
MAX_GROUP = 16


@dataclass
class Schedule:
    """A sampler of micro-batches. An epoch holds each rollout once, and only its last update can be short.

    Attributes:
        rows: The positions of the rollouts in their dataset.
        groups: A key for each; rollouts with the same key stay together.
        per_update: Rollouts in an update, over all processes.
        accumulation: Micro-batches per process in an update.
        processes: How many processes there are.
        process: This process's rank.
        seed: Together with `epoch`, it fixes the order. The order does not depend on the number of processes.
        epoch: The current epoch.
        skip: Micro-batches of the next pass that a resumed run has seen already.
    """

    rows: np.ndarray
    groups: np.ndarray
    per_update: int
    accumulation: int
    processes: int
    process: int
    seed: int
    epoch: int = 0
    skip: int = 0

    def __len__(self) -> int:
        full, rest = divmod(len(self.rows), self.per_update)
        return full * self.accumulation + self._micro_batches(rest)

    def updates(self, epochs: float, max_steps: int) -> int:
        """How many updates a run has, as `Trainer` counts them."""
        return max_steps if max_steps > 0 else math.ceil(epochs * math.ceil(len(self.rows) / self.per_update))

    def __iter__(self) -> Iterator[np.ndarray]:
        order, batches = self._shuffled(), []
        for start in range(0, len(order), self.per_update):
            update = order[start : start + self.per_update]
            share = np.array_split(update, self.processes)[self.process]
            batches += np.array_split(share, self._micro_batches(len(update)))
        return iter(batches[self.skip :])

    def _micro_batches(self, rollouts: int) -> int:
        return math.ceil(self.accumulation * rollouts / self.per_update)

    def _shuffled(self) -> np.ndarray:
        rng = np.random.default_rng([self.seed, self.epoch])
        order = rng.permutation(len(self.rows))
        order = order[np.argsort(self.groups[order], kind="stable")]
        keys = self.groups[order]
        opens_run = (np.arange(len(keys)) - np.searchsorted(keys, keys)) % MAX_GROUP == 0
        run = np.cumsum(opens_run) - 1
        return self.rows[order[np.argsort(rng.permutation(run[-1] + 1)[run], kind="stable")]]
