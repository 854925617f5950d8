"""Tells usable rollouts from unusable ones, which are left out, and from malformed ones, which are an error."""

from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from hf_bis.answers.steps import MAX_STEPS
from hf_bis.errors import InputError, check_choice
from hf_bis.io.arrow import Column, list_lengths, list_offsets

# A row's code is its reason's position here. A selection gives the last two.
REASONS = ("usable", "no steps", "blank step", "missing score", "excluded", "duplicate")
USABLE, _NO_STEPS, _BLANK_STEP, _MISSING_SCORE, EXCLUDED, DUPLICATE = range(len(REASONS))


@dataclass(frozen=True)
class CheckedScores:
    """The MC scores of many rollouts, flattened.

    Attributes:
        lengths: Scores per rollout, shape (rollouts,).
        values: All scores, NaN where one is missing, shape (steps,).
        reasons: Each rollout's position in `REASONS`.
        malformed: What is wrong with each malformed rollout, by row.
    """

    lengths: np.ndarray
    values: np.ndarray
    reasons: np.ndarray
    malformed: dict[int, str]


def check_scores(steps: Column | None, scores: Column) -> CheckedScores:
    """Check a list column of float64 scores, and the list column of step texts if there is one."""
    lengths, flat = list_lengths(scores), pc.list_flatten(scores)
    values = np.asarray(flat)
    step_counts = lengths if steps is None else list_lengths(steps)
    reasons = np.zeros(len(lengths), dtype=np.int8)
    malformed: dict[int, str] = {}

    reasons[lengths == 0] = _MISSING_SCORE
    # A NaN fails both comparisons, so clean data costs two reductions.
    if len(values) and not (values.min() >= 0 and values.max() <= 1):
        missing = np.asarray(flat.is_null())
        reasons[_rows_of(missing, lengths)] = _MISSING_SCORE
        wrong = ~missing & ~((values >= 0) & (values <= 1))
        for row, value in zip(_rows_of(wrong, lengths).tolist(), values[wrong].tolist(), strict=True):
            advice = " Divide percentages by 100." if 1 < value <= 100 else ""
            found = "NaN" if np.isnan(value) else f"{value:g}"
            malformed.setdefault(row, f"a step's score is {found}; MC scores lie between 0 and 1.{advice}")
    if steps is not None and step_counts.any():
        texts = pc.list_flatten(steps)
        texts = texts.fill_null("") if texts.null_count else texts
        blank = np.asarray(pc.utf8_is_space(texts)) | (np.asarray(pc.binary_length(texts)) == 0)
        reasons[_rows_of(blank, step_counts)] = _BLANK_STEP
    reasons[step_counts == 0] = _NO_STEPS

    for row in np.flatnonzero((lengths != step_counts) & (lengths > 0)).tolist():
        malformed[row] = f"{step_counts[row]} steps but {lengths[row]} scores; give one score per step."
    for row in np.flatnonzero(step_counts > MAX_STEPS).tolist():
        malformed[row] = f"{step_counts[row]:,} steps, past the limit of {MAX_STEPS:,}."
    return CheckedScores(lengths, values, reasons, malformed)


def check_labels(labels: str, label_threshold: float) -> None:
    """Raise unless these say how MC scores become labels."""
    check_choice("labels", labels, ("hard", "soft"))
    if not 0 <= label_threshold < 1:
        raise InputError(f"label_threshold is {label_threshold}; it must be at least 0 and below 1.")


def label_cut(threshold: float) -> float:
    """The score above which a step is right. Stored as float32, 0.1 is a little more, and still not above 0.1."""
    return max(threshold, float(np.float32(threshold)))


def raise_malformed(malformed: dict[int, str], positions: np.ndarray | None) -> None:
    """Raise for the first malformed row of a table, whose rows are at `positions` in their dataset."""
    if malformed:
        row = min(malformed)
        raise InputError(
            f"{'A row' if positions is None else f'Row {positions[row]}'} of the dataset: {malformed[row]}"
        )


def count_reasons(reasons: np.ndarray) -> dict[str, int]:
    """How many rollouts are unusable for each reason that occurs."""
    counts = np.bincount(reasons, minlength=len(REASONS)).tolist()
    return {reason: count for reason, count in zip(REASONS[1:], counts[1:], strict=True) if count}


def describe_counts(counts: dict[str, int]) -> str:
    """Counts by reason, as in `3 (no steps: 1, blank step: 2)`."""
    return f"{sum(counts.values()):,} ({', '.join(f'{reason}: {count:,}' for reason, count in counts.items())})"


def _rows_of(flags: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    flagged = np.flatnonzero(flags)
    return np.searchsorted(list_offsets(lengths), flagged, side="right") - 1 if len(flagged) else flagged
