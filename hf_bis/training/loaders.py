"""Loads micro-batches an update ahead, on threads."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hf_bis.data.dataset_rows import placed_rows
from hf_bis.data.rollout_problems import group_by_prompt, problem_of
from hf_bis.io.workers import prefetched
from hf_bis.training.arguments import PRMTrainingArguments
from hf_bis.training.batches import Collator, MicroBatch, count_targets, label_targets
from hf_bis.training.evaluation import EvaluationSet
from hf_bis.training.rows import TrainingRows
from hf_bis.training.schedule import Schedule


@dataclass(frozen=True)
class TrainingBatches:
    """Micro-batches from the positions of rollouts in a dataset."""

    rows: TrainingRows
    collator: Collator
    soft: bool
    label_threshold: float

    def __len__(self) -> int:
        return len(self.rows.rows)

    def __call__(self, positions: np.ndarray) -> MicroBatch:
        groups = group_by_prompt(placed_rows(self.rows.pool.shown, positions))
        problems = [problem_of(group, self.label_threshold) for group in groups]
        if self.collator.counts:
            return self.collator(problems, [[count_targets(row) for row in group] for group in groups])
        if self.soft:
            return self.collator(problems, [[row["mc_scores"] for row in group] for group in groups])
        return self.collator(problems, list(map(label_targets, problems)))


@dataclass(frozen=True)
class EvaluationBatches:
    """Micro-batches from the positions of labelled problems in an evaluation set."""

    data: EvaluationSet
    collator: Collator

    def __len__(self) -> int:
        return len(self.data.problems)

    def __call__(self, positions: np.ndarray) -> MicroBatch:
        problems = [self.data.problems[index] for index in positions]
        return self.collator(problems, list(map(label_targets, problems)))


@dataclass(frozen=True)
class BatchLoader:
    """Stands in for a `DataLoader`. The schedule already divides work among processes.

    Decoding, resizing and tokenising all release the interpreter's lock, so threads do. Processes would send pixels
    through shared memory, of which a container has little, and without fork would run the user's script again.
    """

    dataset: TrainingBatches | EvaluationBatches
    schedule: Schedule
    workers: int

    def __len__(self) -> int:
        return len(self.schedule)

    def __iter__(self) -> Iterator[MicroBatch]:
        ahead = max(self.schedule.accumulation, self.workers)
        return prefetched(self.dataset, self.schedule, workers=self.workers, ahead=ahead)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order."""
        self.schedule.epoch = epoch


def training_loader(rows: TrainingRows, collator: Collator, args: PRMTrainingArguments) -> BatchLoader:
    """This process's share of each update."""
    batches = TrainingBatches(rows, collator, args.labels == "soft", args.label_threshold)
    groups = rows.questions if args.group_by_question else rows.rows
    return _loader(batches, rows.rows, groups, args.rollouts_per_update, args.gradient_accumulation_steps, args)


def evaluation_loader(batches: EvaluationBatches, args: PRMTrainingArguments) -> BatchLoader:
    """This process's share of the problems."""
    positions = np.arange(len(batches))
    return _loader(batches, positions, positions, args.per_device_eval_batch_size * args.world_size, 1, args)


def _loader(
    batches: TrainingBatches | EvaluationBatches,
    positions: np.ndarray,
    groups: np.ndarray,
    per_update: int | None,
    accumulation: int | None,
    args: PRMTrainingArguments,
) -> BatchLoader:
    assert per_update and accumulation
    seed = args.seed if args.data_seed is None else args.data_seed
    schedule = Schedule(positions, groups, per_update, accumulation, args.world_size, args.process_index, seed)
    return BatchLoader(batches, schedule, args.dataloader_num_workers or 0)
