"""What a study trains on each subset. This file has the interface and the real trainer."""

import tempfile
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from datasets import Dataset

from hf_bis.data.problems import Problem
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.training.arguments import PRMTrainingArguments
from hf_bis.training.trainer import PRMTrainer


@dataclass(frozen=True)
class TrainingSubset:
    """One run.

    Attributes:
        rows: The positions of the rollouts to train on.
        passes: How many times to go over them, which need not be whole.
        soft: Whether the targets are the MC scores and not hard labels.
        seed: The seed of the order and of any initial weights.
    """

    rows: np.ndarray
    passes: float
    soft: bool
    seed: int


@dataclass(frozen=True)
class Learned:
    """The step scores of each evaluation problem's candidates after a run, and the tokens that it trained on."""

    scores: list[list[list[float]]]
    tokens: int


class Student(Protocol):
    """Learns from scratch in each run."""

    def learn(self, subset: TrainingSubset) -> Learned:
        """Train on the subset and score the evaluation problems."""


@dataclass
class TrainerStudent:
    """`PRMTrainer` on a fresh backbone."""

    rollouts: Dataset
    evaluation: list[Problem]
    backbone: str
    backbone_kwargs: dict[str, Any]
    arguments: dict[str, Any] = field(default_factory=dict)

    def learn(self, subset: TrainingSubset) -> Learned:
        model = ProcessRewardModel.from_backbone(self.backbone, **self.backbone_kwargs)
        settings: dict[str, Any] = {"save_strategy": "no", "logging_strategy": "no", **self.arguments}
        settings |= {
            "num_train_epochs": subset.passes,
            "labels": "soft" if subset.soft else "hard",
            "seed": subset.seed,
        }
        with tempfile.TemporaryDirectory() as folder:
            args = PRMTrainingArguments(folder, **settings)
            trainer = PRMTrainer(model, args, self.rollouts.select(subset.rows))
            trainer.train()
        return Learned(list(model.score_many(self.evaluation, on_overflow="nan")), trainer.progress.tokens)
