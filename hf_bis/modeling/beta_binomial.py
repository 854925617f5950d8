"""The loss of the Beta-Binomial head, from BetaPRM (arXiv 2605.15529)."""

import torch
from torch import Tensor

# Keeps a Beta's parameter above 0 where the sigmoid underflows.
_TINY = 1e-20


def summed_count_loss(log_odds: Tensor, concentration: Tensor, counts: Tensor, evidence_weight: float) -> Tensor:
    """The negative log-likelihood of each step's successes, and a penalty for being sure and wrong, summed over steps.

    Args:
        log_odds: Those of the Beta's mean, shape (steps,).
        concentration: The sum of its two parameters, shape (steps,).
        counts: Each step's successes and samples, or NaN for a step without loss, shape (steps, 2).
        evidence_weight: That of the penalty: the concentration times the mean's distance from the share of successes.
            It trains only the concentration.
    """
    has_loss = counts[:, 0].isfinite()
    successes, samples = counts.nan_to_num(1.0).unbind(1)
    failures, mean = samples - successes, log_odds.sigmoid()
    a, b = mean * concentration + _TINY, (-log_odds).sigmoid() * concentration + _TINY
    ways = torch.lgamma(samples + 1) - torch.lgamma(successes + 1) - torch.lgamma(failures + 1)
    likelihood = ways + _log_beta(successes + a, failures + b) - _log_beta(a, b)
    penalty = (mean.detach() - successes / samples).abs() * concentration
    return ((evidence_weight * penalty - likelihood) * has_loss).sum()


def _log_beta(a: Tensor, b: Tensor) -> Tensor:
    return torch.lgamma(a) + torch.lgamma(b) - torch.lgamma(a + b)
