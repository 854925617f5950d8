"""`bis_filter`: a selection as a predicate for `dataset.filter`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from hf_bis.data.dataset_rows import numbered, streamed_tables, tables_at
from hf_bis.data.sources.records import table_records
from hf_bis.errors import InputError
from hf_bis.selection.selection import select

_IDENTITY = ("id", "source", "question", "prompt", "input", "conversations", "steps_with_score", "steps", "completions")


class KeptRows:
    """Says whether a row, or each row of a batch, is in a selection.

    `filter` passes rows without their position, so they are recognised by their content. Copies that the cut-off
    separates are told apart by the order in which they come.
    """

    def __init__(self, columns: list[str], verdicts: dict[int, list[bool]]) -> None:
        self._columns, self._verdicts = columns, verdicts
        self._seen: Counter[int] = Counter()

    def __call__(self, rows: Any) -> Any:
        if isinstance(rows, pa.Table):
            return [self._is_kept(row) for row in table_records(rows.select(self._columns))]
        if absent := [name for name in self._columns if name not in rows]:
            raise InputError(f"This filter was made for rows with the column {absent[0]}; make it from these rows.")
        if _is_batch(rows):
            columns = [rows[name] for name in self._columns]
            return [self._is_kept(dict(zip(self._columns, row, strict=True))) for row in zip(*columns, strict=True)]
        return self._is_kept(rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptRows, (self._columns, self._verdicts)

    def _is_kept(self, row: Mapping[str, Any]) -> bool:
        key = _key(row, self._columns)
        verdicts = self._verdicts.get(key, (False,))
        if len(verdicts) == 1:
            return verdicts[0]
        self._seen[key] += 1
        return verdicts[(self._seen[key] - 1) % len(verdicts)]


def bis_filter(rollouts: Any, fraction: float | None = None, **select_options: Any) -> KeptRows:
    """A predicate for `rollouts.filter`, row by row or batched, that keeps the rows that `select` keeps.

    Args:
        rollouts: The `Dataset` or `IterableDataset` that will be filtered.
        fraction: The share of each source to keep.
        **select_options: The other options of `select`.
    """
    if not hasattr(rollouts, "features"):
        raise InputError("bis_filter takes the Dataset or IterableDataset that will be filtered.")
    selection = select(rollouts, fraction, **select_options)
    text = selection.pool.profile.text
    rows = np.flatnonzero(np.isin(text, text[selection.rows]))
    tables: Iterable[pa.Table]
    if hasattr(rollouts, "cache_files"):
        tables = tables_at(rollouts, rows)
    else:
        tables = (table.filter(np.isin(numbers, rows)) for table, numbers in numbered(streamed_tables(rollouts)))
    kept = iter(np.isin(rows, selection.rows).tolist())
    verdicts: dict[int, list[bool]] = {}
    columns: list[str] = []
    for table in tables:
        columns = [name for name in (*_IDENTITY, "mc_scores", "labels") if name in table.column_names]
        for row in table_records(table.select(columns)):
            verdicts.setdefault(_key(row, columns), []).append(next(kept))
    return KeptRows(columns, {key: each if len(set(each)) > 1 else each[:1] for key, each in verdicts.items()})


def _is_batch(rows: Mapping[str, Any]) -> bool:
    name = next((name for name in _IDENTITY[:5] if name in rows), None)
    if name is not None:
        return np.ndim(rows[name]) > 0
    lists = next(rows[name] for name in _IDENTITY[5:] if name in rows)
    return lists is not None and any(isinstance(each, list | np.ndarray) for each in lists)


def _key(row: Mapping[str, Any], columns: list[str]) -> int:
    return xxhash.xxh3_128_intdigest("\0".join([_text(row[name]) for name in columns]).encode())


def _text(value: Any) -> str:
    """The same text for a value in every format of `datasets`, some of which cast scores to float32."""
    if isinstance(value, str):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        return "\1".join(map(_text, value))
    if isinstance(value, dict):
        return "\2".join([_text(value[key]) for key in ("step", "score", "value") if key in value])
    return str(float(np.float32(value))) if isinstance(value, float) else str(value)
