"""Turns rollouts into packs with their targets. This runs on the loader's threads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from hf_bis.data.problems import Problem
from hf_bis.modeling.backbones.families import Family
from hf_bis.modeling.engine.packing import Pack, make_packs
from hf_bis.modeling.prompts import EncodedGroup, PromptFormat

FILLER = -1


@dataclass(frozen=True)
class MicroBatch:
    """What one process does between two looks at the loader.

    Attributes:
        packs: The forward passes.
        targets: For each pack, each step's probability of being right; or its successes and samples; NaN for a step
            that has no loss.
        sources: The source of each group that the packs' branches refer to.
        rollouts: How many rollouts it was made from.
        cut: How many of them lost steps to the length limit.
    """

    packs: list[Pack]
    targets: list[np.ndarray]
    sources: list[str]
    rollouts: int
    cut: int

    @property
    def steps(self) -> int:
        """How many steps have a loss."""
        return sum(int(np.isfinite(each).reshape(len(each), -1).all(axis=1).sum()) for each in self.targets)


@dataclass
class Collator:
    """Encodes and packs labelled problems.

    Attributes:
        prompt_format: The model's prompt format.
        family: How its backbone packs.
        token_budget: The most tokens in a pack.
        always_images: Give every pack an image, so that all processes run the same modules.
        pixel_dtype: Pixels are cast to it early, which halves what waits in memory.
        pin_for: The CUDA device for which to pin pixels in memory, so that copying them does not stall it.
        counts: Whether a target is a pair of successes and samples.
    """

    prompt_format: PromptFormat
    family: Family
    token_budget: int
    always_images: bool
    pixel_dtype: torch.dtype
    pin_for: torch.device | None = None
    counts: bool = False

    def __call__(self, problems: Sequence[Problem], targets: Sequence[Sequence[Any]]) -> MicroBatch:
        groups = [self._encode(problem) for problem in problems]
        packs = list(make_packs(groups, self.family, self.token_budget))
        if self.always_images:
            packs = [pack if pack.prefixes_with_images else self._with_filler(pack) for pack in packs]

        def pack_targets(pack: Pack) -> np.ndarray:
            rows = [
                self.no_target if each.group == FILLER else targets[each.group][each.rollout][: len(each.markers)]
                for each in pack.branches
            ]
            return np.concatenate(rows).astype(np.float32)

        cuts = [rollout.cut > 0 for group in groups for rollout in group.rollouts]
        return MicroBatch(
            packs, list(map(pack_targets, packs)), [each.source for each in problems], len(cuts), sum(cuts)
        )

    @property
    def no_target(self) -> np.ndarray:
        """The targets of the filler."""
        return np.full((1, 2) if self.counts else 1, np.nan, np.float32)

    @cached_property
    def filler(self) -> Pack:
        """A pass without loss, for a process that has less to do than the others."""
        own = self.prompt_format
        unlimited = type(own)(own.processor, replace(own.settings, max_length=10**6))
        images = [Image.new("RGB", (56, 56), "white")] if self.always_images else []
        (pack,) = make_packs([unlimited.encode("", [["."]], images)], self.family, self.token_budget)
        return replace(pack, branches=[replace(pack.branches[0], group=FILLER)])

    def _with_filler(self, pack: Pack) -> Pack:
        return Pack([*pack.branches, *self.filler.branches])

    def _encode(self, problem: Problem) -> EncodedGroup:
        with problem.named_errors():
            group = self.prompt_format.encode(problem.whole_question, problem.steps, problem.images)
        images = {name: self._stored(each) for name, each in group.prefix.image_inputs.items()}
        return replace(group, prefix=replace(group.prefix, image_inputs=images))

    def _stored(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.to(self.pixel_dtype) if tensor.is_floating_point() else tensor
        if self.pin_for is None:
            return tensor
        # A new thread starts on the first GPU, where pinning would open a context for every process.
        with torch.cuda.device(self.pin_for):
            return tensor.pin_memory()


def label_targets(problem: Problem) -> list[list[float]]:
    """A problem's step labels as targets."""
    return [[(label + 1) / 2 if label else np.nan for label in labels] for labels in problem.step_labels or ()]


def count_targets(row: dict[str, Any]) -> np.ndarray:
    """A rollout's successes and samples, shape (steps, 2). An unsampled step has one: its solution's own ending."""
    samples = np.maximum(row["mc_samples"], 1.0)
    return np.stack([np.round(np.array(row["mc_scores"]) * samples), samples], axis=1)
