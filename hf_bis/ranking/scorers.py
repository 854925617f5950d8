"""What a run needs of any `StepScorer`: its scores, checked, and a name that no other scorer has."""

import inspect
import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import starmap
from numbers import Real
from typing import Any, Literal

import numpy as np

from hf_bis.data.problems import Problem
from hf_bis.data.step_scores import NO_UNCERTAINTIES, as_scores, uncertainties_of
from hf_bis.errors import InputError
from hf_bis.images.pictures import load_image

Scores = list[list[float]]
# From the positions of some problems to their scores, in the same order.
ScoreAt = Callable[[list[int]], Iterable[Scores]]

OnOverflow = Literal["error", "nan"]

_UNNAMED = "unnamed:"
_MOST_PROBES = 8
_TOLERANCE = 1e-4


def scores_of(scorer: Any, problems: Iterable[Problem], options: dict[str, Any]) -> Iterator[Scores]:
    """Each problem's scores. A scorer without `score_many` gets lists of steps and PIL images."""
    if hasattr(scorer, "score_many"):
        yield from scorer.score_many(problems, **options)
        return
    for problem in problems:
        with problem.named_errors():
            images = [load_image(each) for each in problem.images]
            yield scorer.score(problem.whole_question, problem.steps, images=images, **options)


def checked_scores(problem: Problem, scores: Any) -> Scores:
    """Lists of floats, whether the scorer gave those, arrays or tensors."""
    try:
        lists = [as_scores(map(float, each), uncertainties_of(each)) for each in scores]
    except (TypeError, ValueError):
        raise InputError(
            f"{problem.name}: a scorer gives a list of step scores for each candidate; got {scores!r:.60}."
        ) from None
    if (found := list(map(len, lists))) != (wanted := list(map(len, problem.steps))):
        raise InputError(f"{problem.name}: the candidates have {wanted!r:.60} steps, but got {found!r:.60} scores.")
    if wrong := [score for each in lists for score in each if not (0 <= score <= 1 or math.isnan(score))]:
        raise InputError(f"{problem.name}: step scores are probabilities between 0 and 1; the scorer gave {wrong[0]}.")
    return lists


def despite_overflow(score: Callable[..., Any]) -> dict[str, Any]:
    """The options with which a scorer's method gives NaN for steps past its length limit, if it has any."""
    return {"on_overflow": "nan"} if "on_overflow" in inspect.signature(score).parameters else {}


def lenient_scores(scorer: Any, problems: Sequence[Problem]) -> Iterator[Scores]:
    """Each problem's checked scores, for candidates that a policy wrote and that may be of any length."""
    options = despite_overflow(getattr(scorer, "score_many", None) or scorer.score)
    return starmap(checked_scores, zip(problems, scores_of(scorer, problems, options), strict=True))


def check_discount(discount: float, scorer: Any = None) -> None:
    """Raise unless it is a number of standard deviations, or if the scorer is known to give none."""
    if not (isinstance(discount, Real) and 0 <= discount < math.inf):
        raise InputError(f"discount is {discount!r}; it must be a number of at least 0, such as 0.5.")
    if discount and not getattr(scorer, "has_uncertainty", True):
        raise InputError(NO_UNCERTAINTIES)


def threshold_of(scorer: Any) -> float | None:
    """The score from which a scorer calls a step right, if it has one of its own."""
    threshold = getattr(scorer, "threshold", None)
    if threshold is None:
        threshold = getattr(getattr(scorer, "settings", None), "threshold", None)
    return None if threshold is None else float(threshold)


def name_of(scorer: Any, recorded: str, done: Callable[[], dict[int, Scores]], score_at: ScoreAt) -> str:
    """A scorer's `fingerprint`. One without any is the `recorded` scorer only if it repeats some of its scores."""
    if (fingerprint := getattr(scorer, "fingerprint", None)) is not None:
        return str(fingerprint)
    if recorded.startswith(_UNNAMED) and (earlier := {at: each for at, each in done().items() if any(each)}):
        count = min(len(earlier), _MOST_PROBES)
        probes = sorted(earlier)[:: -(len(earlier) // count)][:count]
        then, now = (
            np.concatenate([own for each in scores for own in each])
            for scores in ([earlier[at] for at in probes], score_at(probes))
        )
        if np.allclose(then, now, rtol=0, atol=_TOLERANCE, equal_nan=True):
            return recorded
    return f"{_UNNAMED}{uuid.uuid4().hex}"
