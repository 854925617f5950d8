"""Answers "which fraction?" from the profile alone: what each would keep, and how far the strategies agree."""

from dataclasses import dataclass, replace

import numpy as np

from hf_bis.curation.profile import Profile
from hf_bis.curation.strategies import STRATEGIES, Plan
from hf_bis.io.text_table import format_table

_FRACTIONS = (0.05, 0.1, 0.15, 0.25, 0.35, 0.5, 1.0)


@dataclass(frozen=True)
class FractionPoint:
    """The subset at one fraction.

    Attributes:
        mixed: Its rollouts with both right and wrong steps.
        all_wrong: Those without a right step.
        from_tie: Those that the tie-break chose.
        shares: For each column of the table, how full its bar is.
    """

    fraction: float
    rollouts: int
    mixed: int
    all_wrong: int
    negative_steps: int
    questions: int
    from_tie: int
    shares: tuple[float | None, ...] = ()


@dataclass(frozen=True, repr=False)
class FractionGuide:
    """A selection's strategy at other fractions, and beside the other strategies. It prints as a table.

    Attributes:
        points: By fraction; the last is the whole corpus.
        ties_from: The share of rollouts that rank above their source's largest tie, or None if there is no tie.
        overlap: For two strategies at the selection's size, the share of the first's subset that the second keeps.
        strategy: The selection's name among those.
    """

    points: list[FractionPoint]
    ties_from: float | None
    overlap: dict[str, dict[str, float]]
    strategy: str

    def table(self) -> list[list[str]]:
        """The header and a row per fraction, as text."""
        rows = [["fraction", "rollouts", "mixed", "all wrong", "negative steps", "questions", "from tie"]]
        for each in self.points:
            counts = (each.mixed, each.all_wrong, each.negative_steps, each.questions, each.from_tie)
            cells = [
                f"{count:,} ({share:.0%})" if share is not None else "-"
                for count, share in zip(counts, each.shares[2:], strict=True)
            ]
            rows.append([f"{100 * each.fraction:g}%", f"{each.rollouts:,}", *cells])
        return rows

    def notes(self) -> list[str]:
        """What the table does not say, as sentences."""
        notes = ["In brackets: the share of the corpus that is captured, and the share of the subset from a tie."]
        return (
            notes if self.ties_from is None else [*notes, f"The largest ties begin to decide at {self.ties_from:.1%}."]
        )

    def __repr__(self) -> str:
        shared = (f"{name} {share:.0%}" for name, share in self.overlap[self.strategy].items() if name != self.strategy)
        return "\n".join(
            [format_table(self.table()), "", *self.notes(), f"Overlap with strategies: {', '.join(shared)}."]
        )


def fraction_guide(profile: Profile, plan: Plan, values: np.ndarray, kept: np.ndarray) -> FractionGuide:
    """The guide for a selection, given what each rollout is worth under its plan and which it kept."""
    pools, negatives, all_wrong = plan.pools(profile), profile.steps - profile.positives, profile.positives == 0

    def point(fraction: float) -> FractionPoint:
        chosen, cuts = replace(plan, fraction=fraction, count=None).choose(profile, values, pools)
        rows = np.flatnonzero(chosen)
        mixed, wrong, negative = (int(each[rows].sum()) for each in (profile.mixed, all_wrong, negatives))
        from_tie = sum(cut.kept_from_tie for cut in cuts.values())
        return FractionPoint(fraction, len(rows), mixed, wrong, negative, profile.count_questions(rows), from_tie)

    points = [point(fraction) for fraction in sorted({*_FRACTIONS, float(plan.fraction or 1)})]
    own, terms = plan.strategy_name, profile.terms(plan.alpha)
    subsets: dict[str, np.ndarray] = {own: kept}
    for name, worth in STRATEGIES.items():
        if name != own:
            subsets[name] = replace(plan, strategy=name).choose(profile, worth(profile, terms), pools)[0]  # type: ignore[arg-type]
    size = np.count_nonzero(kept)
    overlap = {
        name: {other: float(np.count_nonzero(mine & theirs) / size) for other, theirs in subsets.items()}
        for name, mine in subsets.items()
    }
    above, largest = zip(*(_largest_tie(values[pool]) for pool in pools.values()), strict=True)
    ties_from = sum(above) / points[-1].rollouts if max(largest) > 1 else None
    return FractionGuide([_with_shares(each, points[-1]) for each in points], ties_from, overlap, own)


def _largest_tie(values: np.ndarray) -> tuple[int, int]:
    """How many values lie above the most frequent one, and how frequent that is."""
    counts = np.unique(-values, return_counts=True)[1]
    return int(counts[: counts.argmax()].sum() if counts.max() > 1 else len(values)), int(counts.max())


def _with_shares(point: FractionPoint, whole: FractionPoint) -> FractionPoint:
    names = ("mixed", "all_wrong", "negative_steps", "questions")
    shares = (getattr(point, name) / total if (total := getattr(whole, name)) else None for name in names)
    return replace(point, shares=(None, None, *shares, point.from_tie / point.rollouts))
