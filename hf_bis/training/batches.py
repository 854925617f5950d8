"""Turns rollouts into packs with their targets. This runs in the loader's workers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from PIL import Image
from torch.utils.data import DataLoader

from hf_bis.data.dataset_rows import rollout_tables
from hf_bis.data.problems import Problem
from hf_bis.data.rollout_problems import group_by_question, problem_of
from hf_bis.errors import InputError
from hf_bis.modeling.backbones.families import Family
from hf_bis.modeling.engine.packing import Pack, make_packs
from hf_bis.modeling.prompts import EncodedGroup, PromptEncoder
from hf_bis.training.schedule import Schedule

FILLER = -1


@dataclass(frozen=True)
class MicroBatch:
    """What one process does between two looks at the loader.

    Attributes:
        packs: The forward passes.
        targets: For each pack, each step's probability of being right; NaN for a step that has no loss.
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
        return sum(int(np.isfinite(each).sum()) for each in self.targets)


@dataclass
class Collator:
    """Encodes and packs labelled problems.

    Attributes:
        encoder: The model's encoder.
        family: How its backbone packs.
        token_budget: The most tokens in a pack.
        always_images: Give every pack an image, so that all processes run the same modules.
        pixel_dtype: Pixels are cast to it early, which halves what waits in memory.
    """

    encoder: PromptEncoder
    family: Family | None
    token_budget: int
    always_images: bool
    pixel_dtype: torch.dtype

    def __call__(self, problems: Sequence[Problem], targets: Sequence[Sequence[Sequence[float]]]) -> MicroBatch:
        groups = [self._encode(problem) for problem in problems]
        packs = list(make_packs(groups, self.family, self.token_budget))
        if self.always_images:
            packs = [pack if pack.image_inputs else self._with_filler(pack) for pack in packs]

        def pack_targets(pack: Pack) -> np.ndarray:
            rows = [
                [np.nan] if each.group == FILLER else targets[each.group][each.rollout][: len(each.markers)]
                for each in pack.branches
            ]
            return np.concatenate(rows).astype(np.float32)

        cuts = [rollout.cut > 0 for group in groups for rollout in group.rollouts]
        return MicroBatch(
            packs, list(map(pack_targets, packs)), [each.source for each in problems], len(cuts), sum(cuts)
        )

    @cached_property
    def filler(self) -> Pack:
        """A pass without loss, for a process that has less to do than the others."""
        encoder = PromptEncoder(self.encoder.processor, replace(self.encoder.settings, max_length=10**6))
        images = [Image.new("RGB", (56, 56), "white")] if self.always_images else []
        (pack,) = make_packs([encoder.encode("", [["."]], images)], self.family, self.token_budget)
        return replace(pack, branches=[replace(pack.branches[0], group=FILLER)])

    def _with_filler(self, pack: Pack) -> Pack:
        return Pack([*pack.branches, *self.filler.branches], self.filler.image_inputs)

    def _encode(self, problem: Problem) -> EncodedGroup:
        with problem.named_errors():
            group = self.encoder.encode(problem.question, problem.steps, problem.images)
        pixels = {
            name: each.to(self.pixel_dtype) for name, each in group.image_inputs.items() if each.is_floating_point()
        }
        return replace(group, image_inputs=group.image_inputs | pixels)


def label_targets(problem: Problem) -> list[list[float]]:
    """A problem's step labels as targets."""
    return [[(label + 1) / 2 if label else np.nan for label in labels] for labels in problem.step_labels or ()]


class _Batches(torch.utils.data.Dataset):
    """Maps a sampler's item to a micro-batch. A user's error is returned, so that it comes without a traceback."""

    collator: Collator

    def __getitem__(self, item: Any) -> MicroBatch | InputError:
        try:
            return self.build(item)
        except InputError as error:
            return error

    def build(self, item: Any) -> MicroBatch:
        raise NotImplementedError


@dataclass
class TrainingBatches(_Batches):
    """Micro-batches from the positions of rollouts in a dataset."""

    dataset: Dataset
    size: int
    collator: Collator
    soft: bool
    label_threshold: float

    def __len__(self) -> int:
        return self.size

    def build(self, item: np.ndarray) -> MicroBatch:
        groups = group_by_question(row for table in rollout_tables(self.dataset, item) for row in table.to_pylist())
        problems = [problem_of(group, self.label_threshold) for group in groups]
        if self.soft:
            return self.collator(problems, [[row["mc_scores"] for row in group] for group in groups])
        return self.collator(problems, list(map(label_targets, problems)))


@dataclass
class EvaluationBatches(_Batches):
    """Micro-batches from the positions of labelled problems in a list."""

    problems: Sequence[Problem]
    collator: Collator

    def __len__(self) -> int:
        return len(self.problems)

    def build(self, item: np.ndarray) -> MicroBatch:
        problems = [self.problems[index] for index in item]
        return self.collator(problems, list(map(label_targets, problems)))


class BatchLoader(DataLoader):
    """Loads the micro-batches of a `Schedule`, an update ahead. The schedule already divides work among processes."""

    dataset: "_Batches"

    def __init__(self, batches: _Batches, schedule: Schedule, workers: int, context: str | None) -> None:
        self.schedule = schedule
        super().__init__(
            batches,
            batch_size=None,
            sampler=schedule,
            collate_fn=_unchanged,
            num_workers=workers,
            prefetch_factor=max(-(-schedule.accumulation // workers), 2) if workers else None,
            multiprocessing_context=context if workers else None,
            # Its own generator, so that starting a pass does not shift the random numbers of dropout.
            generator=torch.Generator(),
        )

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order."""
        self.schedule.epoch = epoch


def _unchanged(batch: Any) -> Any:
    return batch
