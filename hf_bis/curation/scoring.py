"""Gets the steps and scores out of a batch in any layout, and into the formula."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from hf_bis.curation.formula import Terms, bis_terms, tally
from hf_bis.data.formats.decoding import RolloutDecoder
from hf_bis.data.formats.layout import Layout
from hf_bis.data.formats.registry import detect_layout, rollout_layout
from hf_bis.data.sources.records import RecordBatch
from hf_bis.data.validation import check_scores, raise_malformed


@lru_cache(maxsize=64)
def scored_columns(present: tuple[str, ...]) -> tuple[Layout, list[str]]:
    """The layout of a dataset's columns, and those of them that the score depends on. `map` asks once for each row."""
    # The score needs no text.
    assumed = present if detect_layout(present) or "mc_scores" not in present else (*present, "steps")
    layout = rollout_layout("The dataset", assumed)
    return layout, [name for name in layout.find(assumed) or () if name in present]


def table_terms(records: pa.Table | list[dict[str, Any]], alpha: float, rows: np.ndarray | None = None) -> Terms:
    """The terms of each record. `rows` are their positions in their dataset, for messages."""
    if not len(records):
        return Terms(*np.empty((len(Terms._fields), 0)))
    batch = RecordBatch(records, ())
    layout, names = scored_columns(tuple(batch.columns(1)))
    has_text = len(names) == len(layout.columns)
    columns, malformed = RolloutDecoder("The dataset", names + ["steps"] * (not has_text), None, "").columns(batch)
    checked = check_scores(columns["steps"] if has_text else None, columns["mc_scores"])
    raise_malformed(checked.malformed | malformed, rows)
    return bis_terms(*tally(checked), alpha)


def with_terms(table: pa.Table, terms: Terms) -> pa.Table:
    """The table with the four columns at its end, in place of any that it had."""
    table = table.drop_columns([name for name in Terms._fields if name in table.column_names])
    for name, values in terms._asdict().items():
        table = table.append_column(name, pa.array(values, pa.float64()))
    return table


def scored(tables: Iterable[pa.Table], alpha: float) -> Iterator[pa.Table]:
    """Tables with the BIS columns."""
    return (with_terms(table, table_terms(table, alpha)) for table in tables)
