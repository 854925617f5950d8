"""All layouts that are read, and which one some columns are in."""

from collections.abc import Collection

from hf_bis.data.formats.columns import ColumnMap, some_of
from hf_bis.data.formats.layout import Layout
from hf_bis.data.formats.problem_layouts import PROBLEM_LAYOUTS, PROBLEM_NAMES
from hf_bis.data.formats.rollout_layouts import ROLLOUT_LAYOUTS
from hf_bis.errors import InputError


def detect_layout(
    present: Collection[str], columns: ColumnMap | None = None, layouts: tuple[Layout, ...] = ROLLOUT_LAYOUTS
) -> Layout | None:
    """The first of `layouts` that the `present` columns are in."""
    return next((layout for layout in layouts if layout.find(present, columns)), None)


def rollout_layout(where: str, present: Collection[str], columns: ColumnMap | None = None) -> Layout:
    """The layout of rollouts with these columns."""
    if (layout := detect_layout(present, columns)) is None:
        raise InputError(
            f"{where} is in no known rollout format. Its columns are: {some_of(present)}. It needs "
            f"{_identifying_columns()}. Map other names with --column NAME=COLUMN (columns= in Python)."
        )
    return layout


def _identifying_columns() -> str:
    return ", or ".join(" and ".join(each.names()[name][0] for name in each.columns) for each in ROLLOUT_LAYOUTS)


def check_names(columns: ColumnMap | None) -> None:
    """Raise if the user mapped a name that no layout reads."""
    known = {name: 0 for layout in (*ROLLOUT_LAYOUTS, *PROBLEM_LAYOUTS) for name in layout.names() | PROBLEM_NAMES}
    if unknown := [name for name in columns or {} if name not in (*known, "image")]:
        raise InputError(f"--column takes NAME=COLUMN with a NAME among {', '.join(known)}; got {unknown[0]!r}.")
