"""Evaluation sets, and step metrics during training."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from hf_bis.curation.exclusion import worded_alike
from hf_bis.curation.pools import Pool
from hf_bis.data.dataset_rows import placed_rows
from hf_bis.data.problems import Problem
from hf_bis.data.questions import among
from hf_bis.data.rollout_problems import rollouts_as_problems
from hf_bis.data.shown import as_shown
from hf_bis.errors import InputError, check_choice
from hf_bis.evaluation.step_metrics import LabelledSteps, check_has_wrong_label
from hf_bis.modeling.engine.packing import Pack
from hf_bis.modeling.heads import Head
from hf_bis.modeling.settings import METRIC_NAMES
from hf_bis.training.batches import FILLER

# The head's outputs for one solution, its targets and its source.
SolutionOutputs = tuple[np.ndarray, np.ndarray, str]


@dataclass(frozen=True)
class EvaluationSet:
    """Labelled problems, and the share of them whose question and images are in the training set."""

    problems: list[Problem]
    trained_on: float


def labelled_problems(data: Any, label_threshold: float) -> list[Problem]:
    """An evaluation set, given as rollouts or as the result of `load_problems`."""
    is_rollouts = isinstance(data, Dataset)
    problems = rollouts_as_problems(placed_rows(as_shown(data)), label_threshold) if is_rollouts else list(data)
    if not problems or not all(isinstance(each, Problem) and each.step_labels for each in problems):
        raise InputError("An evaluation set is a Dataset of rollouts, or a list of problems with step labels.")
    check_has_wrong_label(labels for each in problems for labels in each.step_labels or ())
    return problems


def evaluation_set(data: Any, label_threshold: float, training: Pool | None) -> EvaluationSet:
    """Check an evaluation set, and warn if the model is trained on its questions."""
    problems = labelled_problems(data, label_threshold)
    seen = 0 if training is None else _count_among(problems, training)
    if seen:
        warnings.warn(
            f"{seen:,} of the {len(problems):,} evaluation questions are in the training set, so the metrics flatter "
            "the model. Leave them out with exclude= in select, or hold questions out with split_by_question "
            "(--validation-fraction).",
            stacklevel=4,
        )
    return EvaluationSet(problems, seen / len(problems))


def _count_among(problems: list[Problem], training: Pool) -> int:
    owners, questions = zip(*((at, each) for at, own in enumerate(problems) for each in own.wordings), strict=True)
    return len({*compress(owners, among(questions, worded_alike(training, questions)[1]))})


def full_metric_name(metric: str, set_names: Sequence[str]) -> str:
    """The name under which `metric_for_best_model` is logged. With several sets, a bare name means the first."""
    metric = metric.removeprefix("eval_")
    if metric in METRIC_NAMES:
        metric = f"{set_names[0]}_{metric}".lstrip("_")
    choices = tuple(f"{prefix}_{name}".lstrip("_") for prefix in set_names for name in METRIC_NAMES)
    check_choice("metric_for_best_model", metric, choices)
    return metric


def solutions_in(pack: Pack, outputs: np.ndarray, targets: np.ndarray, sources: list[str]) -> Iterator[SolutionOutputs]:
    """Split a pack's outputs by rollout."""
    for branch, own, labels in zip(pack.branches, pack.split(outputs), pack.split(targets), strict=True):
        if branch.group != FILLER:
            yield own, labels, sources[branch.group]


def evaluation_metrics(solutions: list[SolutionOutputs], head: Head, threshold: float) -> dict[str, float]:
    """The mean loss per labelled step, both F1 figures, the AUC, and the threshold of the F1 figures."""
    if not solutions:
        raise InputError("No step of the evaluation set fits the model's max_length. Raise it.")
    scores = [head.scores(outputs) for outputs, _, _ in solutions]
    labels = [np.nan_to_num(2 * targets - 1).astype(int).tolist() for _, targets, _ in solutions]
    metrics = LabelledSteps(scores, labels, [source for _, _, source in solutions]).metrics(threshold)
    outputs, targets = (torch.from_numpy(np.concatenate([each[part] for each in solutions])) for part in (0, 1))
    return {
        "loss": float(head.summed_loss(outputs, targets) / targets.isfinite().sum()),
        "overall_f1": metrics.overall_f1,
        "pooled_macro_f1": metrics.pooled_macro_f1,
        "auc": metrics.auc,
        "threshold": threshold,
    }
