"""The layouts of training data, told apart by their columns."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any, TypedDict

import msgspec
import numpy as np
import pyarrow as pa

from hf_bis.data.formats.columns import SHARED_NAMES
from hf_bis.data.formats.text_layouts import Parsed, parse_conversation, parse_math_shepherd
from hf_bis.data.schema import SCHEMA, make_lists

ROLLOUT_NAMES = SHARED_NAMES | {
    "steps_with_score": ("steps_with_score",),
    "num_mc_sequences": ("num_mc_sequences",),
    "steps": ("steps", "completions"),
    "mc_scores": ("mc_scores", "labels"),
    "mc_samples": ("mc_samples",),
    "conversations": ("conversations",),
    "input": ("input",),
    "label": ("label",),
}

# Gives a column's values in all records of a batch.
Values = Callable[[str], list[Any]]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class ScoredStep(msgspec.Struct, gc=False):
    """An entry of `steps_with_score`."""

    step: str | None = None
    score: float | None = None
    num_mc_total: _Count | None = None


_Turn = TypedDict("_Turn", {"from": str, "value": str | list[float | bool | None] | None})


@dataclass(frozen=True)
class Layout:
    """One way to store rollouts.

    Attributes:
        required: The columns that identify it.
        types: The type of each column that it reads, beyond the shared ones.
        build: Makes `steps` and `mc_scores`, and may make `mc_samples` and `question`. It notes each malformed
            record's cause, by its position, in its second argument.
        needs_question: Whether the question comes from a column of its own.
    """

    required: tuple[str, ...]
    types: dict[str, Any]
    build: Callable[[Values, dict[int, str]], dict[str, pa.Array]]
    needs_question: bool = True


def _build_raw(values: Values, _: dict[int, str]) -> dict[str, pa.Array]:
    rollouts = [steps or () for steps in values("steps_with_score")]
    lengths = np.fromiter(map(len, rollouts), np.int64, len(rollouts))
    steps = list(chain.from_iterable(rollouts))
    totals = pa.array([step.num_mc_total for step in steps], pa.int32())
    if totals.null_count:
        per_rollout = pa.array(values("num_mc_sequences"), pa.int32())
        totals = totals.fill_null(per_rollout.take(np.repeat(np.arange(len(lengths)), lengths)))
    return {
        "steps": make_lists(pa.array([step.step for step in steps], pa.string()), lengths),
        "mc_scores": make_lists(pa.array([step.score for step in steps], pa.float64()), lengths),
        "mc_samples": make_lists(totals, lengths),
    }


def _build_lists(values: Values, malformed: dict[int, str]) -> dict[str, pa.Array]:
    steps = [each or [] for each in values("steps")]
    counts = zip(values("mc_samples"), steps, strict=True)
    samples = [[count] * len(each) if isinstance(count, int) else count for count, each in counts]
    for index, each in enumerate(samples):
        if each and len(each) != len(steps[index]):
            malformed.setdefault(index, f"{len(steps[index])} steps but {len(each)} mc_samples.")
    return _arrays(steps=steps, mc_scores=_floats(values("mc_scores")), mc_samples=samples)


def _from_text(parse: Callable[..., Parsed], *names: str) -> Callable[[Values, dict[int, str]], dict[str, pa.Array]]:
    def build(values: Values, malformed: dict[int, str]) -> dict[str, pa.Array]:
        parsed: list[Parsed] = []
        for index, arguments in enumerate(zip(*map(values, names), strict=True)):
            try:
                parsed.append(parse(*arguments))
            except ValueError as error:
                malformed.setdefault(index, str(error))
                parsed.append(("", [], []))
        questions, steps, scores = map(list, zip(*parsed, strict=True))
        return _arrays(question=questions, steps=steps, mc_scores=_floats(scores))

    return build


def _floats(rows: list[Any]) -> list[list[float | None]]:
    return [[None if score is None else float(score) for score in scores or ()] for scores in rows]


def _arrays(**columns: list[Any]) -> dict[str, pa.Array]:
    return {name: pa.array(column, SCHEMA.field(name).type) for name, column in columns.items()}


LAYOUTS = (
    Layout(("steps_with_score",), {"steps_with_score": list[ScoredStep], "num_mc_sequences": _Count}, _build_raw),
    Layout(
        ("steps", "mc_scores"),
        {"steps": list[str | None], "mc_scores": list[float | bool | None], "mc_samples": list[_Count | None] | _Count},
        _build_lists,
    ),
    Layout(
        ("conversations",),
        {"conversations": list[_Turn]},
        _from_text(parse_conversation, "conversations"),
        needs_question=False,
    ),
    Layout(
        ("input", "label"),
        {"input": str, "label": str},
        _from_text(parse_math_shepherd, "input", "label"),
        needs_question=False,
    ),
)


def detect_layout(present: Collection[str], names: dict[str, tuple[str, ...]]) -> Layout | None:
    """The first layout whose required columns are all `present`."""
    return next(
        (each for each in LAYOUTS if all(any(name in present for name in names[column]) for column in each.required)),
        None,
    )
