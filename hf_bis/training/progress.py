"""What the logs say about speed and about rollouts that were cut for length."""

import time
import warnings
from typing import Any

from transformers import TrainerCallback


class Progress(TrainerCallback):
    """Counts over all processes since training began or resumed."""

    def __init__(self) -> None:
        self.on_train_begin()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.steps = self.rollouts = self.tokens = self.cut = 0
        self._logged = (time.perf_counter(), 0, 0)

    def count(self, steps: int, rollouts: int, tokens: int, cut: int) -> None:
        """Add one update."""
        if cut and not self.cut:
            warnings.warn(
                f"{cut} of {rollouts} rollouts in this update are past the model's max_length and lose their last "
                "steps. The logs count such rollouts as rollouts_cut.",
                stacklevel=2,
            )
        self.steps += steps
        self.rollouts, self.tokens, self.cut = self.rollouts + rollouts, self.tokens + tokens, self.cut + cut

    def report(self) -> dict[str, float]:
        """Speeds since the last report. Tokens are those computed, so a shared prefix counts once."""
        (then, rollouts, tokens), now = self._logged, time.perf_counter()
        self._logged = (now, self.rollouts, self.tokens)
        return {
            "rollouts_per_second": round((self.rollouts - rollouts) / (now - then), 3),
            "tokens_per_second": round((self.tokens - tokens) / (now - then), 1),
            "rollouts_cut": self.cut,
        }
