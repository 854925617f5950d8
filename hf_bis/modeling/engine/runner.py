"""One scoring call's way of running passes."""

from dataclasses import dataclass

import numpy as np
from torch import nn
from transformers import Cache

from hf_bis.data.problems import Problem
from hf_bis.errors import InputError
from hf_bis.modeling.devices import naming_the_budget
from hf_bis.modeling.engine.forward import Engine
from hf_bis.modeling.engine.packing import Pack
from hf_bis.modeling.engine.prefix_cache import PrefixCache
from hf_bis.modeling.prompts import EncodedGroup

Encoded = tuple[Problem, EncodedGroup]


@dataclass(frozen=True)
class Runner:
    """Runs packs without gradients.

    Attributes:
        module: The backbone, inside any adapter.
        engine: Its engine.
        token_budget: The most tokens in a pass.
        columns: How many outputs a step has.
        hidden: Whether those are its hidden state, and not the head's outputs.
    """

    module: nn.Module
    engine: Engine
    token_budget: int
    columns: int
    hidden: bool = False

    def __call__(self, pack: Pack, cache: PrefixCache | Cache | None = None) -> np.ndarray:
        """The engine's outputs, shape (steps, columns)."""
        with self.engine.scoring(self.module), naming_the_budget(pack.num_tokens, self.token_budget):
            return self.engine(self.module, pack, cache, hidden=self.hidden).cpu().numpy()

    def unscored(self, group: EncodedGroup) -> list[np.ndarray]:
        """For each rollout, NaN in the shape (steps, columns). Steps past the length limit keep it."""
        return [np.full((len(each.markers) + each.cut, self.columns), np.nan, np.float32) for each in group.rollouts]


def fill(target: np.ndarray, values: np.ndarray) -> None:
    """Put a rollout's outputs in the place of its first NaNs."""
    if not np.isfinite(values).all():
        raise InputError("the model's output is not finite. Check its weights and its dtype.")
    target[: len(values)] = values
