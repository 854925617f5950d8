"""Reads any `datasets` dataset as tables of rollout rows, without decoding an image or rewriting the dataset."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from hf_bis.data.formats.decoding import RolloutDecoder
from hf_bis.data.sources.records import RecordBatch
from hf_bis.data.validation import CheckedScores, check_scores
from hf_bis.errors import InputError

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

_ROWS_AT_ONCE = 32768


def stored_positions(dataset: "Dataset") -> np.ndarray | None:
    """Where each row lies in `dataset.data`, which ignores shuffling and filtering; None if they are in order."""
    # No public accessor gives this, and every public way to read such a dataset gathers row by row.
    return None if dataset._indices is None else np.asarray(dataset._indices.column(0)).astype(np.int64)


def visible_rows(dataset: "Dataset", columns: list[str] | None = None) -> tuple[Iterator[pa.Table], np.ndarray | None]:
    """The dataset's distinct rows in stored order, and for each of its rows the position among them."""
    table = dataset.data.table.select(columns or dataset.column_names)
    positions = stored_positions(dataset)
    visible = np.full(len(table), positions is None)
    if positions is not None:
        visible[positions] = True

    def tables() -> Iterator[pa.Table]:
        start = 0
        for part in _runs(table):
            mask, start = visible[start : start + len(part)], start + len(part)
            if mask.any():
                yield part if mask.all() else part.filter(mask)

    return tables(), None if positions is None else (np.cumsum(visible) - 1)[positions]


def tables_at(dataset: "Dataset", rows: np.ndarray, size: int = 512) -> Iterator[pa.Table]:
    """The rows at these positions, in that order, a few at a time."""
    positions = stored_positions(dataset)
    stored = rows if positions is None else positions[rows]
    batches = dataset.data.table.to_batches()
    starts = np.cumsum([0, *map(len, batches)])
    for first in range(0, len(stored), size):
        wanted = stored[first : first + size]
        owners = np.searchsorted(starts, wanted, side="right") - 1
        # Table.take would first join all chunks of the whole table.
        order = np.argsort(owners, kind="stable")
        parts = [batches[owner].take(wanted[owners == owner] - starts[owner]) for owner in np.unique(owners)]
        yield pa.Table.from_batches(parts).take(np.argsort(order))


def streamed_tables(dataset: "IterableDataset") -> Iterator[pa.Table]:
    """One pass over a stream."""
    undecoded = dataset.decode(False) if dataset.features else dataset
    return iter(undecoded.with_format("arrow").iter(batch_size=1024))


def as_rollouts(table: pa.Table, numbers: np.ndarray) -> tuple[pa.Table, CheckedScores]:
    """A table in any layout as rollout rows. `numbers` are its rows' positions in their dataset."""
    decoder = RolloutDecoder("The dataset", table.column_names, None, "all")
    rollouts, malformed = decoder.decode(RecordBatch(table, numbers), numbers)  # type: ignore[arg-type]
    checked = check_scores(rollouts["steps"], rollouts["mc_scores"])
    raise_malformed(checked.malformed | malformed, numbers, rollouts["id"] if "id" in table.column_names else None)
    return rollouts, checked


def check_has_question(dataset: "Dataset") -> None:
    """Raise if the rows would be written or trained on without their questions. Ranking them needs none."""
    if RolloutDecoder("The dataset", dataset.column_names, None, "").lacks_question:
        raise InputError(f"The dataset has no question column; rename one of: {', '.join(dataset.column_names)}.")


def rollout_tables(dataset: "Dataset", rows: np.ndarray | None = None) -> Iterator[pa.Table]:
    """The rows at these positions (by default all), in that order, as rollout rows."""
    rows = np.arange(len(dataset)) if rows is None else rows
    return (as_rollouts(table, rows[numbers])[0] for table, numbers in numbered(tables_at(dataset, rows)))


def raise_malformed(malformed: dict[int, str], numbers: np.ndarray | None, ids: pa.ChunkedArray | None) -> None:
    """Raise for the first malformed row of a table, if there is one."""
    if malformed:
        row = min(malformed)
        name = "A row" if numbers is None else f"Row {numbers[row]}"
        raise InputError(f"{name} of the dataset{'' if ids is None else f' (id {ids[row]})'}: {malformed[row]}")


def numbered(tables: Iterable[pa.Table], order: np.ndarray | None = None) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Each table with its rows' positions in their dataset. `order` is the second result of `visible_rows`."""
    if order is not None:
        first_use = np.zeros(order.max(initial=0) + 1, np.int64)
        first_use[order[::-1]] = np.arange(len(order))[::-1]
    start = 0
    for table in tables:
        numbers = np.arange(start, start + len(table))
        yield table, numbers if order is None else first_use[numbers]
        start += len(table)


def _runs(table: pa.Table) -> Iterator[pa.Table]:
    """Slices of whole stored batches: a large one alone, so that nothing is copied, and small ones together."""
    held: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in table.to_batches(max_chunksize=_ROWS_AT_ONCE):
        if held and (len(batch) >= 2048 or rows >= 8192 or size >= 32 << 20):
            yield pa.Table.from_batches(held)
            held, rows, size = [], 0, 0
        held.append(batch)
        rows, size = rows + len(batch), size + (batch.nbytes if len(batch) < 2048 else 32 << 20)
    if held:
        yield pa.Table.from_batches(held)
