"""95% intervals."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

RESAMPLES = 1000


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval. It prints in percent."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        if np.isnan(self.value):
            return "-"
        interval = "" if np.isnan(self.low) else f" [{100 * self.low:.1f}, {100 * self.high:.1f}]"
        return f"{100 * self.value:.1f}{interval}"


def bootstrap_weights(units: int, seed: int = 0) -> Iterator[np.ndarray]:
    """How often each of `units` is drawn, in each of `RESAMPLES` resamples."""
    rng = np.random.default_rng(seed)
    return (np.bincount(rng.integers(units, size=units), minlength=units) for _ in range(RESAMPLES))


def percentile_estimate(value: float, resampled: np.ndarray) -> Estimate:
    """The percentile interval of a figure's values on the resamples where it is defined."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        low, high = np.nanpercentile(resampled, [2.5, 97.5])
    return Estimate(float(value), float(low), float(high))


def mean_estimate(values: list[float]) -> Estimate:
    """The mean of a few independent runs, with Student's t interval; none for a single run."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return Estimate(mean, np.nan, np.nan)
    freedom = len(values) - 1
    # Past the table, the first terms of the quantile's expansion in 1 / freedom are within 0.2% of it.
    table = (12.706, 4.303, 3.182, 2.776, 2.571)
    quantile = table[freedom - 1] if freedom <= len(table) else 1.96 + 2.372 / freedom + 3.2 / freedom**2
    margin = quantile * float(np.std(values, ddof=1)) / len(values) ** 0.5
    return Estimate(mean, mean - margin, mean + margin)
