"""The rows that a plan keeps of a pool, and all that can be said about them."""

import dataclasses
import warnings
from functools import cached_property

import numpy as np

from hf_bis.curation.exclusion import find_copies
from hf_bis.curation.fractions import FractionGuide, fraction_guide
from hf_bis.curation.pools import Pool
from hf_bis.curation.strategies import STRATEGIES, Plan
from hf_bis.curation.summary import HARD_LABELS_NOTE, Summary, summarize
from hf_bis.data.provenance import FORMAT_VERSION, Exclusion, Recipe
from hf_bis.data.validation import DUPLICATE, EXCLUDED, USABLE, count_reasons, describe_counts
from hf_bis.errors import InputError
from hf_bis.version import __version__


class Subset:
    """The choice itself.

    Attributes:
        rows: The positions of the kept rows in the input, ascending.
        kept: For each input row, whether it was kept.
        profile: The pool's, in which excluded rows and copies are not usable.
        values: What each input row is worth under the strategy; NaN for one that is not usable.
    """

    def __init__(self, pool: Pool, plan: Plan, exclusion: Exclusion | None = None) -> None:
        self.pool, self.plan, self._exclusion = pool, plan, exclusion
        self.profile = profile = dataclasses.replace(pool.profile, reason=self._reasons())
        if not profile.usable.any():
            raise InputError(f"None of the rollouts is usable: {describe_counts(count_reasons(profile.reason))}.")
        if unusable := count_reasons(pool.profile.reason):
            warnings.warn(f"Unusable rollouts left out: {describe_counts(unusable)}.", stacklevel=4)
        if not profile.graded and plan.strategy in ("bis", "reliable"):
            warnings.warn(HARD_LABELS_NOTE, stacklevel=4)
        self.values = np.where(profile.usable, self._values(), np.nan)
        self.kept, self._cuts = plan.choose(profile, self.values, plan.pools(profile))
        self.rows = np.flatnonzero(self.kept)

    @cached_property
    def summary(self) -> Summary:
        """Statistics of all rows against the kept ones, per source and in total."""
        return summarize(self.profile, self.values, self.kept, self._cuts, self.pool.provenance.skipped)

    @cached_property
    def fractions(self) -> FractionGuide:
        """What other fractions and strategies would keep."""
        return fraction_guide(self.profile, self.plan, self.values, self.kept)

    @cached_property
    def record(self) -> Recipe:
        """The inputs, their hashes and the parameters."""
        origin, plan = self.pool.provenance, self.plan
        parameters = {name: each.item() if isinstance(each, np.generic) else each for name, each in vars(plan).items()}
        if callable(plan.strategy):
            parameters["strategy"] = f"custom:{getattr(plan.strategy, '__name__', 'function')}"
        return Recipe(
            *(FORMAT_VERSION, __version__, origin.inputs, origin.read, parameters),
            corpus=self.profile.digest(slice(None)),
            subset=self.profile.digest(self.rows),
            changed=origin.changed or origin.is_selection or (origin.reordered and plan.ties == "first"),
            exclude=self._exclusion,
            left_out=count_reasons(self.profile.reason),
        )

    @property
    def name(self) -> str:
        """A short name, such as `bis-25`."""
        strategy = self.plan.strategy_name
        return f"{strategy}-{self.plan.fraction * 100:g}" if self.plan.fraction else f"{strategy}-n{self.plan.count}"

    def check_sources(self) -> None:
        """Raise if a `source` column has so many values that one row for each is far more than the fraction."""
        files = {file.source for each in self.pool.provenance.inputs for file in each.files}
        if not files.issuperset(self._cuts):
            sizes = {name: len(rows) for name, rows in self.plan.pools(self.profile).items()}
            self.plan.check_sources(sizes, len(self.kept))

    def __len__(self) -> int:
        return len(self.rows)

    def _reasons(self) -> np.ndarray:
        profile, reasons = self.pool.profile, self.pool.profile.reason.copy()
        if self._exclusion:
            hashes = np.array([int(each, 16) for each in self._exclusion.rollouts], np.uint64)
            reasons[profile.usable & np.isin(profile.identities(slice(None)), hashes)] = EXCLUDED
        if self.plan.deduplicate:
            reasons[find_copies(self.pool, reasons == USABLE)] = DUPLICATE
        return reasons

    def _values(self) -> np.ndarray:
        profile, strategy = self.profile, self.plan.strategy
        terms = profile.terms(self.plan.alpha)
        if not callable(strategy):
            return STRATEGIES[strategy](profile, terms)
        values, usable = np.full(len(profile.usable), np.nan), np.flatnonzero(profile.usable)
        for index, row in zip(usable, self.pool.records(usable), strict=True):
            value = strategy(row | {name: float(column[index]) for name, column in terms._asdict().items()})
            if value is None or np.isnan(value):
                raise InputError(f"The scoring function returned {value} for row {index} (id {row['id']}).")
            values[index] = value
        return values
