"""What a layout consists of."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from hf_bis.data.formats.cells import Cells
from hf_bis.data.formats.columns import SHARED_NAMES, ColumnMap, Names, resolve_names


class Rollout(NamedTuple):
    """What one record holds. The question and the answer are given only by layouts that have no column for them."""

    steps: Sequence[Any]
    mc_scores: Sequence[Any]
    question: str | None = None
    answer: str | None = None


class Solutions(NamedTuple):
    """What one record holds of a problem.

    Attributes:
        step_labels: For each candidate, a label per step: 1 right, -1 wrong, 0 neutral.
        is_one_of_many: Whether the layout has one candidate a record, so that others may hold more.
    """

    candidates: Sequence[Any]
    step_labels: Sequence[Any] | None = None
    is_one_of_many: bool = False


@dataclass(frozen=True)
class Layout:
    """One way to store solutions, told apart from others by its columns.

    Attributes:
        columns: The type of each column that identifies it.
        parse: From the values of those, in order, to a `Rollout` or to `Solutions`. It raises `ValueError`.
        optional: The types of further columns that `build` reads.
        aliases: All the names of the columns that have several.
        unless: Columns that show a record to be in another layout.
        has_question: Whether `parse` gives the question.
        build: What `parse` does, for a whole batch at once: the columns `steps`, `mc_scores` and `mc_samples`.
    """

    columns: dict[str, Any]
    parse: Callable[..., Any]
    optional: dict[str, Any] = field(default_factory=dict)
    aliases: Names = field(default_factory=dict)
    unless: tuple[str, ...] = ()
    has_question: bool = False
    build: Callable[[Cells], dict[str, pa.Array]] | None = None

    def names(self, columns: ColumnMap | None = None) -> Names:
        """What each column that it reads may be called, given the user's names."""
        own = {name: (name,) for name in (*self.columns, *self.optional)}
        return resolve_names(SHARED_NAMES | own | self.aliases, columns)

    def find(self, present: Collection[str], columns: ColumnMap | None = None) -> list[str] | None:
        """Which of the `present` columns identify it, or None if they are in another layout."""
        names = self.names(columns)
        found = [next((each for each in names[name] if each in present), "") for name in self.columns]
        ruled_out = any(name in present for name in self.unless) and not self.columns.keys() & (columns or {})
        return found if all(found) and not ruled_out else None


def filled(record: Mapping[str, Any]) -> list[str]:
    """The columns that have a value."""
    return [name for name, value in record.items() if value not in (None, "")]
