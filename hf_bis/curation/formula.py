"""The Balanced-Information Score."""

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from hf_bis.answers.steps import MAX_STEPS
from hf_bis.data.validation import USABLE, CheckedScores
from hf_bis.errors import InputError

DEFAULT_ALPHA = 0.05


class Terms(NamedTuple):
    """A rollout's score and its factors, named as their columns. Each is a float, or an array with one per rollout."""

    bis: Any
    bis_p_pos: Any
    bis_mixture: Any
    bis_reliability: Any


def bis_terms(steps: Any, positives: Any, score_sum: Any, alpha: float) -> Terms:
    """BIS = (p (1 - p) + alpha) R, on numbers or on arrays.

    Args:
        steps: How many steps the rollout has.
        positives: How many of them score above 0. Their share is p.
        score_sum: The sum of its MC scores. R is their mean over the positive steps, and 1 if there are none.
        alpha: What a rollout with one label only is still worth.
    """
    p_pos = positives / steps
    mixture = p_pos * (1 - p_pos)
    none = positives == 0
    reliability = (score_sum + none) / (positives + none)
    return Terms((mixture + alpha) * reliability, p_pos, mixture, reliability)


def rollout_terms(steps: Any, scores: Any, alpha: float) -> dict[str, float] | None:
    """The terms of one rollout by name, without arrays; None unless it is usable."""
    total = 0.0
    try:
        if not (0 < len(scores) == len(steps) <= MAX_STEPS and all(map(str.strip, steps))):
            return None
        for score in scores:
            if not 0.0 <= score <= 1.0:
                return None
            total += score
    except TypeError:
        return None
    bis, share, mixture, reliability = bis_terms(len(scores), len(scores) - scores.count(0.0), total, alpha)
    return {"bis": bis, "bis_p_pos": share, "bis_mixture": mixture, "bis_reliability": reliability}


def tally(checked: CheckedScores) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first three arguments of `bis_terms` for many rollouts; NaN for the unusable ones."""
    count = len(checked.lengths)
    rollout = np.repeat(np.arange(count), checked.lengths)
    # bincount adds in order, as the authors' script does. Pairwise sums would break some ties differently.
    score_sum = np.bincount(rollout, checked.values, count)
    positives = checked.lengths - np.bincount(rollout[checked.values == 0], minlength=count)
    unusable = np.where(checked.reasons == USABLE, 0.0, np.nan)
    return checked.lengths + unusable, positives + unusable, score_sum + unusable


def check_alpha(alpha: float) -> None:
    """Raise unless `alpha` is a finite number of at least 0."""
    if not (isinstance(alpha, float | Real) and 0 <= alpha < math.inf):
        raise InputError(f"alpha is {alpha!r}; it must be a number of at least 0, such as {DEFAULT_ALPHA}.")
