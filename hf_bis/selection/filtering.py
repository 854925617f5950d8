"""`bis_filter`: a selection as a predicate for `dataset.filter`."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Dataset, IterableDataset

from hf_bis.curation.dataset_pools import DatasetPool
from hf_bis.curation.formula import DEFAULT_ALPHA
from hf_bis.curation.scoring import scored_columns
from hf_bis.curation.strategies import Strategy, Ties
from hf_bis.data.dataset_rows import streamed_tables, tables_at, visible_rows
from hf_bis.data.datasets_api import unread_table
from hf_bis.data.formats.columns import SHARED_NAMES
from hf_bis.data.formats.decoding import RolloutDecoder
from hf_bis.data.formats.layout import Layout
from hf_bis.data.formats.rows import as_python, is_batch
from hf_bis.data.hashes import hash_texts
from hf_bis.data.sources.records import RecordBatch, table_records
from hf_bis.errors import InputError
from hf_bis.images.references import split_reference
from hf_bis.io.arrow import list_lengths
from hf_bis.selection.selecting import select

# What tells rows with the same steps apart. Ids and sources change when a file is renamed, and pictures when they are
# decoded, so a row is looked up with and without them.
_DETAILS = (
    ("question", "answer", "images", "source", "id"),
    ("question", "answer", "source", "id"),
    ("question", "answer", "images"),
    ("question", "answer"),
)


class KeptRows:
    """Says whether a row, or each row of a batch, is in a selection. A row that it was not made from is an error.

    `filter` passes rows without their position, so they are recognised by their steps and, where the cut-off separates
    rows with the same steps, by the rest. Exact copies are told apart by `with_indices`, or else by their order.
    """

    def __init__(self, kept: np.ndarray, by_steps: np.ndarray, by_details: dict[int, list[bool]]) -> None:
        self._kept, self._by_steps, self._by_details = kept, by_steps, by_details
        self._seen: Counter[int] = Counter()
        self._process = os.getpid()

    def __call__(self, rows: Any, indices: Any = None) -> Any:
        if isinstance(rows, pa.Table):
            records = table_records(rows)
            rows = {name: [each[name] for each in records] for name in rows.column_names}
        layout, names = scored_columns(tuple(rows))
        if (table := unread_table(rows, names)) is not None:
            keys = _steps_keys(table.select(names)).tolist()
        elif is_batch(rows, layout, (values := as_python([rows[name] for name in names]))[-1]):
            keys = [_steps_key(layout, row) for row in zip(*values, strict=True)]
        else:
            return self._is_kept(_steps_key(layout, values), rows, None, indices)
        return [self._is_kept(key, rows, at, None if indices is None else indices[at]) for at, key in enumerate(keys)]

    def __getstate__(self) -> dict[str, Any]:
        # `filter` hashes its function's pickle, which is slow for a large dict.
        return {name: value for name, value in vars(self).items() if name != "_verdicts"}

    @cached_property
    def _verdicts(self) -> dict[int, int]:
        return dict(zip(*self._by_steps.tolist(), strict=True))

    def _is_kept(self, steps: int, rows: Mapping[str, Any], at: int | None, index: int | None) -> bool:
        if (verdict := self._verdicts.get(steps)) is not None:
            return bool(verdict)
        key = next(filter(self._by_details.__contains__, _detail_keys(steps, rows, at)), None)
        if key is None:
            raise InputError(
                "This filter was made from other rows. Make it from the dataset that it filters, as it is."
            )
        if len(verdicts := self._by_details[key]) == 1:
            return verdicts[0]
        if index is not None:
            return bool(self._kept[index])
        if os.getpid() != self._process:
            raise InputError(
                "The cut-off separates exact copies of a row, which several processes cannot tell apart. Pass "
                "with_indices=True to filter."
            )
        self._seen[key] += 1
        return verdicts[(self._seen[key] - 1) % len(verdicts)]


def bis_filter(
    rollouts: Dataset | IterableDataset,
    fraction: float | None = None,
    *,
    count: int | None = None,
    strategy: Strategy = "bis",
    alpha: float = DEFAULT_ALPHA,
    ties: Ties = "hash",
    seed: int = 0,
    per_source: bool = True,
    exclude: Any = None,
    deduplicate: bool = False,
) -> KeptRows:
    """A predicate for `rollouts.filter`, row by row or batched, that keeps the rows that `select` keeps."""
    if not isinstance(rollouts, Dataset | IterableDataset):
        raise InputError("bis_filter takes the Dataset or IterableDataset that will be filtered.")
    plan = {"count": count, "strategy": strategy, "alpha": alpha, "ties": ties, "seed": seed, "per_source": per_source}
    selection = select(rollouts, fraction, **plan, exclude=exclude, deduplicate=deduplicate)  # type: ignore[arg-type]
    shown, kept = selection.pool.shown if isinstance(selection.pool, DatasetPool) else None, selection.kept
    tables, order = (streamed_tables(rollouts), None) if shown is None else visible_rows(shown)
    keys = np.concatenate([_steps_keys(table) for table, _ in tables])[slice(None) if order is None else order]
    contested = np.isin(keys, np.intersect1d(keys[kept], keys[~kept]))
    by_details: dict[int, list[bool]] = defaultdict(list)
    if contested.any():
        for table, rows in streamed_tables(rollouts) if shown is None else tables_at(shown, np.flatnonzero(contested)):
            for row, position in zip(table_records(table.filter(contested[rows])), rows[contested[rows]], strict=True):
                for key in _detail_keys(int(keys[position]), row):
                    by_details[key].append(bool(kept[position]))
    by_steps = np.stack([keys, kept])[:, ~contested]
    return KeptRows(kept, by_steps, {key: each if len({*each}) > 1 else each[:1] for key, each in by_details.items()})


def _steps_keys(table: pa.Table) -> np.ndarray:
    steps = RolloutDecoder("The dataset", table.column_names, None, "").columns(RecordBatch(table, ()))[0]["steps"]
    return hash_texts(steps.flatten(), list_lengths(steps))


def _steps_key(layout: Layout, values: Any) -> int:
    steps = layout.parse(*values).steps if values[0] is not None else ()
    return xxhash.xxh3_64_intdigest("".join(filter(None, steps)).encode())


def _detail_keys(steps: int, rows: Mapping[str, Any], at: int | None = None) -> Iterator[int]:
    """Keys of a row, or of the row at a position in a batch, from the most telling to the least."""
    present = tuple(rows)
    for level, details in enumerate(_DETAILS):
        names = [*scored_columns(present)[1], *(name for each in details for name in SHARED_NAMES[each])]
        texts = [_text(rows[name] if at is None else rows[name][at]) for name in names if name in present]
        yield xxhash.xxh3_128_intdigest(repr((steps, level, texts)).encode())


def _text(value: Any) -> Any:
    """The same for a value in every format of `datasets`, some of which cast scores to float32."""
    value = as_python(value)
    if isinstance(value, list):
        return list(map(_text, value))
    if isinstance(value, dict):
        return {key: _text(each) for key, each in value.items() if each is not None}
    if isinstance(value, int | float):
        return float(np.float32(value)) if abs(value) <= 1 else value
    return split_reference(value)[1] if isinstance(value, str) else value
