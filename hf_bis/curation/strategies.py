"""What a rollout is worth under each strategy, and which rollouts of a pool are kept."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from hf_bis.curation.formula import DEFAULT_ALPHA, Terms, check_alpha
from hf_bis.curation.profile import Profile
from hf_bis.data.hashes import mix
from hf_bis.errors import InputError, check_choice

RowScorer = Callable[[dict[str, Any]], float]
Strategy = Literal["bis", "mixed", "low-mc", "random", "reliable"] | RowScorer
Ties = Literal["hash", "first"]

# Higher is kept first.
STRATEGIES: dict[str, Callable[[Profile, Terms], np.ndarray]] = {
    "bis": lambda profile, terms: terms.bis,
    "mixed": lambda profile, terms: (terms.bis_mixture > 0).astype(np.float64),
    "low-mc": lambda profile, terms: 1 - profile.score_sum / profile.steps,
    "random": lambda profile, terms: np.zeros(len(terms.bis)),
    "reliable": lambda profile, terms: terms.bis_reliability,
}
_DRAW_AT_RANDOM = ("random", "mixed")


@dataclass(frozen=True)
class Cut:
    """Where a pool of rollouts was cut.

    Attributes:
        value: The lowest value that was kept.
        above: How many rollouts are worth more.
        tied: How many are worth exactly that.
        kept_from_tie: How many of those a tie-break chose; 0 if all of them were kept.
    """

    value: float
    above: int
    tied: int
    kept_from_tie: int


@dataclass(frozen=True)
class Plan:
    """The parameters of a selection. See `select`."""

    fraction: float | None = None
    count: int | None = None
    strategy: Strategy = "bis"
    alpha: float = DEFAULT_ALPHA
    ties: Ties = "hash"
    seed: int = 0
    per_source: bool = True
    deduplicate: bool = False

    def __post_init__(self) -> None:
        check_alpha(self.alpha)
        check_choice("ties", self.ties, ("hash", "first"))
        if not callable(self.strategy):
            check_choice("strategy", self.strategy, tuple(STRATEGIES))
        if (self.fraction is None) == (self.count is None):
            raise InputError("Give either a fraction or a count of rollouts to keep.")
        if self.count is not None and not (isinstance(self.count, Integral) and self.count >= 1):
            raise InputError(f"count is {self.count!r}; it must be a whole number of at least 1.")
        if self.fraction is not None and not (isinstance(self.fraction, Real) and 0 < self.fraction <= 1):
            percent = isinstance(self.fraction, Real) and 1 < self.fraction <= 100
            advice = f" For {self.fraction:g}%, pass {self.fraction / 100:g}." if percent else ""
            raise InputError(f"fraction is {self.fraction!r}; it must be above 0 and at most 1.{advice}")

    @property
    def strategy_name(self) -> str:
        """The strategy's name, or `custom` for a function."""
        return "custom" if callable(self.strategy) else self.strategy

    def quota(self, usable: int) -> int:
        """How many of a pool's `usable` rollouts to keep. Decimal arithmetic makes 0.29 of 100 be 29."""
        wanted = self.count or max(math.floor(Fraction(str(self.fraction)) * usable), 1)
        return min(wanted, usable)

    def pools(self, profile: Profile) -> dict[str | None, np.ndarray]:
        """The positions of the usable rollouts that are ranked together: each source's, or under None all."""
        groups: dict[Any, np.ndarray] = profile.by_source if self.per_source else {None: np.arange(len(profile.text))}
        return {name: rows[usable] for name, rows in groups.items() if (usable := profile.usable[rows]).any()}

    def choose(
        self, profile: Profile, values: np.ndarray, pools: dict[str | None, np.ndarray]
    ) -> tuple[np.ndarray, dict[str | None, Cut]]:
        """Which rollouts are kept, and where each pool is cut."""
        kept, cuts = np.zeros(len(values), bool), {}
        for name, pool in pools.items():
            chosen, cuts[name] = self._best(profile, values, pool)
            kept[chosen] = True
        return kept, cuts

    def tie_order(self, profile: Profile) -> np.ndarray:
        """Each rollout's place under the `hash` tie-break, as far as that does not depend on its scores."""
        draws = np.stack([mix(profile.text, int(self.seed)), profile.prompt], axis=1)
        return np.unique(draws, axis=0, return_inverse=True)[1].ravel()

    def check_sources(self, sizes: Mapping[Any, int], rows: int) -> None:
        """Raise if pools of these sizes, of `rows` in all, are so many that one row each far exceeds the fraction."""
        kept, wanted = sum(map(self.quota, sizes.values())), (self.fraction or 1) * sum(sizes.values())
        if self.per_source and len(sizes) >= max(10, rows / 5) and kept > 1.5 * wanted:
            raise InputError(
                f"The column source has {len(sizes):,} values, such as {next(iter(sizes))!r:.60}. With at least one "
                f"row of each, {kept:,} would be kept where the fraction asks for {wanted:,.0f}. Rank all rows "
                "together with --overall (per_source=False), or ignore that column with --column source=."
            )

    def _best(self, profile: Profile, values: np.ndarray, pool: np.ndarray) -> tuple[np.ndarray, Cut]:
        """The best of the usable rollouts at the positions `pool`, in no particular order."""
        quota, worth = self.quota(len(pool)), values[pool]
        cut = np.partition(worth, -quota)[-quota]
        above, tied = pool[worth > cut], pool[worth == cut]
        places = quota - len(above)
        if places < len(tied) and (self.ties == "hash" or self.strategy in _DRAW_AT_RANDOM):
            draw = mix(profile.text[tied], int(self.seed))
            last = np.partition(draw, places - 1)[places - 1]
            # Rollouts with the same text differ, if at all, in their images or scores.
            twins = tied[draw == last]
            twins = twins[np.lexsort((profile.score_sum[twins], profile.prompt[twins]))]
            winners = np.concatenate([tied[draw < last], twins])[:places]
        else:
            winners = tied[:places]
        return np.concatenate([above, winners]), Cut(float(cut), len(above), len(tied), places * (places < len(tied)))
