"""Rules that turn a candidate's step scores into one score."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from hf_bis.errors import InputError, check_choice

Rule = Literal["mean", "min", "last", "product", "log-odds"]

# A step that scores at least this counts as right, unless a model has a threshold of its own.
DEFAULT_THRESHOLD = 0.5
# Keeps the log-odds of an exact 0 or 1 finite, so that the other steps still count.
_EPSILON = 1e-7


def _mean(scores: Sequence[float]) -> float:
    return math.fsum(scores) / len(scores)


def _mean_log_odds(scores: Sequence[float]) -> float:
    clipped = [min(max(score, _EPSILON), 1 - _EPSILON) for score in scores]
    return _mean([math.log(score / (1 - score)) for score in clipped])


RULES: dict[str, Callable[[Sequence[float]], float]] = {
    "mean": _mean,
    "min": min,
    "last": lambda scores: scores[-1],
    "product": math.prod,
    "log-odds": _mean_log_odds,
}


def candidate_score(step_scores: Sequence[float], rule: Rule = "mean") -> float:
    """A candidate's score. One with no steps, or with a step that was not scored, gets minus infinity."""
    check_choice("rule", rule, tuple(RULES))
    if len(step_scores) == 0 or any(math.isnan(score) for score in step_scores):
        return -math.inf
    if min(step_scores) < 0 or max(step_scores) > 1:
        raise InputError(f"Step scores are probabilities between 0 and 1; got {list(step_scores)!r:.80}.")
    return float(RULES[rule](step_scores))


def finite_score(step_scores: Sequence[float], rule: Rule) -> float:
    """`candidate_score`, where a step that was not scored counts as 0, and so does having no steps."""
    return candidate_score([0.0 if math.isnan(score) else score for score in step_scores] or [0.0], rule)
