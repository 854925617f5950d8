"""The training loss."""

import torch
from torch.nn.functional import binary_cross_entropy_with_logits


def summed_step_loss(log_odds: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Two-way cross-entropy over Yes and No, summed over steps.

    Args:
        log_odds: Logit of Yes minus logit of No, in float32, shape (steps,).
        targets: The probability of Yes, or NaN for a step without loss, shape (steps,).
    """
    targets = targets.to(log_odds.device)
    return binary_cross_entropy_with_logits(log_odds, targets.nan_to_num(), targets.isfinite().float(), reduction="sum")
