"""Step scores that may come with an uncertainty for each, and how both pass through JSON."""

import math
from collections.abc import Iterable, Sequence

from hf_bis.errors import InputError

NO_UNCERTAINTIES = "A discount needs uncertainties, which only a model with the beta-binomial head gives."


class UncertainScores(list[float]):
    """A candidate's step scores. `uncertainties` has the standard deviation of each."""

    def __init__(self, scores: Iterable[float], uncertainties: Iterable[float] = ()) -> None:
        super().__init__(scores)
        self.uncertainties = list(uncertainties)


def uncertainties_of(scores: Sequence[float]) -> list[float] | None:
    """None for the scores of a model that gives none."""
    return getattr(scores, "uncertainties", None)


def all_uncertainties(candidates: Sequence[Sequence[float]]) -> list[list[float] | None] | None:
    """Each candidate's; None if none has any."""
    found = list(map(uncertainties_of, candidates))
    return found if any(each is not None for each in found) else None


def as_scores(scores: Iterable[float | None], uncertainties: Iterable[float | None] | None = None) -> list[float]:
    """From any numbers, or from JSON, which has null for NaN."""
    own = _floats(scores)
    if uncertainties is None:
        return own
    if len(spread := _floats(uncertainties)) != len(own):
        raise ValueError(f"{len(own)} step scores but {len(spread)} uncertainties.")
    return UncertainScores(own, spread)


def all_scores(
    scores: Sequence[Iterable[float | None]], uncertainties: Sequence[Iterable[float | None] | None] | None = None
) -> list[list[float]]:
    """`as_scores` for each candidate."""
    return [as_scores(*pair) for pair in zip(scores, uncertainties or [None] * len(scores), strict=True)]


def discounted(scores: Sequence[float], discount: float) -> Sequence[float]:
    """Each score less `discount` times its uncertainty, within 0 and 1."""
    if not (discount and len(scores)):
        return scores
    if (uncertainties := uncertainties_of(scores)) is None:
        raise InputError(NO_UNCERTAINTIES)
    lowered = (score - discount * spread for score, spread in zip(scores, uncertainties, strict=True))
    return [score if math.isnan(score) else min(max(score, 0.0), 1.0) for score in lowered]


def _floats(values: Iterable[float | None]) -> list[float]:
    return [math.nan if value is None else float(value) for value in values]
