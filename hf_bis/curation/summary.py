"""Statistics of a selection: all rollouts against the kept ones, per source and in total."""

from dataclasses import dataclass
from html import escape

import numpy as np

from hf_bis.curation.profile import Profile
from hf_bis.curation.strategies import Cut
from hf_bis.data.validation import count_reasons, describe_counts
from hf_bis.io.text_table import format_table

HARD_LABELS_NOTE = "Every score is 0 or 1, so reliability is always 1 and BIS ranks by label mixture alone."


@dataclass(frozen=True)
class Statistics:
    """A description of some usable rollouts. `questions` counts them by their words and their images' paths."""

    rollouts: int
    steps: int
    questions: int
    mixed_share: float
    negative_share: float
    mean_mc: float
    unsampled_steps: int


@dataclass(frozen=True)
class SourceSummary:
    """One source, or all of them together.

    Attributes:
        all: Its usable rollouts.
        kept: Those that were selected.
        cutoff: The lowest value that was kept; NaN in the total of a selection that cut each source on its own.
        above_cutoff: How many rollouts are worth more than the cut-off.
        tied: How many are worth exactly the cut-off.
        kept_from_tie: How many kept rollouts a tie-break chose.
        left_out: How many rows could not be ranked, by reason.
    """

    all: Statistics
    kept: Statistics
    cutoff: float
    above_cutoff: int
    tied: int
    kept_from_tie: int
    left_out: dict[str, int]


@dataclass(frozen=True, repr=False)
class Summary:
    """The story of a selection. It prints as a table."""

    total: SourceSummary
    per_source: dict[str, SourceSummary]
    hard_labels_only: bool

    def table(self) -> list[list[str]]:
        """The header, a row per source and the total, as text. Paired cells read `all > kept`."""
        header = ["source", "rollouts", "steps", "questions", "mixed", "negative steps", "mean MC"]
        rows = [[*header, "cut-off", "from tie", "left out"]]
        for name, each in [*self.per_source.items(), ("total", self.total)]:
            pairs = [
                " > ".join(_number(getattr(part, field), style) for part in (each.all, each.kept))
                for field, style in _PAIRED.items()
            ]
            counts = [f"{each.kept_from_tie:,}", f"{sum(each.left_out.values()):,}"]
            rows.append([name, *pairs, _number(each.cutoff, ".4f"), *counts])
        return rows

    def notes(self) -> list[str]:
        """What the table does not say, as sentences."""
        total = self.total
        notes = [f"Kept {total.kept.rollouts:,} of {total.all.rollouts:,} usable rollouts."]
        if total.kept_from_tie:
            share = total.kept_from_tie / total.kept.rollouts
            notes.append(f"A tie-break chose {total.kept_from_tie:,} of them ({share:.0%}).")
        if total.left_out:
            notes.append(f"Rows left out: {describe_counts(total.left_out)}.")
        if total.all.unsampled_steps:
            notes.append(
                f"{total.all.unsampled_steps:,} steps ({total.kept.unsampled_steps:,} kept) were never sampled. "
                "Their scores were inferred from an earlier step or from the final answer."
            )
        return [*notes, HARD_LABELS_NOTE] if self.hard_labels_only else notes

    def __repr__(self) -> str:
        return "\n".join([format_table(self.table()), "", "Paired cells read: all > kept.", *self.notes()])

    def _repr_html_(self) -> str:
        rows = "".join(
            "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for row, tag in zip(self.table(), ["th", *["td"] * (len(self.per_source) + 1)], strict=True)
        )
        return f"<table>{rows}</table><p>Paired cells read: all &gt; kept. {escape(' '.join(self.notes()))}</p>"


_PAIRED = {
    "rollouts": ",",
    "steps": ",",
    "questions": ",",
    "mixed_share": ".1%",
    "negative_share": ".1%",
    "mean_mc": ".3f",
}


def summarize(
    profile: Profile, values: np.ndarray, kept: np.ndarray, cuts: dict[str | None, Cut], skipped: int
) -> Summary:
    """Describe a selection.

    Args:
        profile: All rows.
        values: What each row is worth under the strategy.
        kept: Which rows were selected.
        cuts: The cut of each source, or under None the one cut across all sources.
        skipped: How many malformed rows never became rollouts.
    """
    usable = profile.usable

    def describe(rows: np.ndarray, cut: Cut | None) -> SourceSummary:
        ranked, chosen = rows[usable[rows]], rows[kept[rows]]
        cutoff = cut.value if cut else np.nan
        return SourceSummary(
            _statistics(profile, ranked),
            _statistics(profile, chosen),
            cutoff,
            above_cutoff=int((values[ranked] > cutoff).sum()) if cut else sum(each.above for each in cuts.values()),
            tied=int((values[ranked] == cutoff).sum()) if cut else sum(each.tied for each in cuts.values()),
            kept_from_tie=int((values[chosen] == cutoff).sum()) * (cut.kept_from_tie > 0)
            if cut
            else sum(each.kept_from_tie for each in cuts.values()),
            left_out=count_reasons(profile.reason[rows]),
        )

    nothing = Cut(np.nan, 0, 0, 0)
    per_source = {
        name: describe(rows, cuts.get(name) or cuts.get(None) or nothing) for name, rows in profile.by_source.items()
    }
    total = describe(np.arange(len(kept)), next(iter(cuts.values())) if len(cuts) == 1 else None)
    if skipped:
        total.left_out["malformed"] = skipped
    return Summary(total, per_source, hard_labels_only=not profile.graded)


def _statistics(profile: Profile, rows: np.ndarray) -> Statistics:
    if not len(rows):
        return Statistics(0, 0, 0, np.nan, np.nan, np.nan, 0)
    steps, positives = profile.steps[rows], profile.positives[rows]
    total = steps.sum()
    return Statistics(
        rollouts=len(rows),
        steps=int(total),
        questions=profile.count_questions(rows),
        mixed_share=float(profile.mixed[rows].mean()),
        negative_share=float(1 - positives.sum() / total),
        mean_mc=float(profile.score_sum[rows].sum() / total),
        unsampled_steps=int(profile.unsampled[rows].sum()),
    )


def _number(value: float, style: str) -> str:
    return "-" if np.isnan(value) else format(value, style)
