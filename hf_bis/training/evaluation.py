"""Step metrics during training."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hf_bis.evaluation.step_metrics import step_metrics
from hf_bis.modeling.engine.packing import Pack
from hf_bis.training.batches import FILLER
from hf_bis.training.loss import summed_step_loss

# One solution's log-odds, its targets and its source.
Solution = tuple[np.ndarray, np.ndarray, str]


def solutions_in(pack: Pack, log_odds: np.ndarray, targets: np.ndarray, sources: list[str]) -> Iterator[Solution]:
    """Split a pack's outputs by rollout."""
    start = 0
    for branch in pack.branches:
        end = start + len(branch.markers)
        if branch.group != FILLER:
            yield log_odds[start:end], targets[start:end], sources[branch.group]
        start = end


def evaluation_metrics(solutions: list[Solution], threshold: float) -> dict[str, Any]:
    """The mean loss per labelled step, both F1 figures and the AUC."""
    scores = [torch.from_numpy(log_odds).double().sigmoid().tolist() for log_odds, _, _ in solutions]
    labels = [np.nan_to_num(2 * targets - 1).astype(int).tolist() for _, targets, _ in solutions]
    metrics = step_metrics(scores, labels, [source for _, _, source in solutions], threshold)
    log_odds, targets = (torch.from_numpy(np.concatenate([each[part] for each in solutions])) for part in (0, 1))
    loss = float(summed_step_loss(log_odds, targets) / targets.isfinite().sum())
    return {
        "loss": loss,
        "overall_f1": metrics.overall_f1,
        "pooled_macro_f1": metrics.pooled_macro_f1,
        "auc": metrics.auc,
    }
