"""The paper's histograms of a selection: all rollouts against the kept ones."""

from dataclasses import dataclass

import numpy as np

from hf_bis.curation.subset import Subset

BINS = 20


@dataclass(frozen=True)
class Histogram:
    """Counts of one quantity in `BINS` equal bins from 0 to `top`."""

    title: str
    top: float
    all: np.ndarray
    kept: np.ndarray

    @property
    def coverage(self) -> np.ndarray:
        """The share of each bin that was kept; NaN for an empty bin."""
        return self.kept / np.where(self.all, self.all, np.nan)


def histograms(selection: Subset) -> tuple[list[Histogram], dict[str, list[Histogram]]]:
    """BIS, reliability and mixture, in total and for each source."""
    profile, alpha = selection.profile, selection.plan.alpha
    terms, usable = profile.terms(alpha), profile.usable
    quantities = [
        ("BIS", terms.bis, 0.25 + alpha),
        ("Reliability R", terms.bis_reliability, 1.0),
        ("Mixture p(1-p)", terms.bis_mixture, 0.25),
    ]

    def of(rows: np.ndarray) -> list[Histogram]:
        parts = (rows[usable[rows]], rows[selection.kept[rows]])
        return [
            Histogram(title, top, *(np.histogram(values[part].clip(0, top), BINS, (0, top))[0] for part in parts))
            for title, values, top in quantities
        ]

    return of(np.arange(len(usable))), {name: of(rows) for name, rows in profile.by_source.items()}
