"""Reads any `datasets` dataset as tables of rollout rows, without decoding an image or rewriting the dataset."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset

from hf_bis.data.datasets_api import stored_positions
from hf_bis.data.formats.columns import ColumnMap
from hf_bis.data.formats.decoding import RolloutDecoder
from hf_bis.data.problem_files import Placed, ProblemReader
from hf_bis.data.problems import Problem
from hf_bis.data.rollout_problems import rollouts_as_problems
from hf_bis.data.shown import as_shown
from hf_bis.data.sources.records import RecordBatch, table_records
from hf_bis.data.validation import CheckedScores, check_scores, raise_malformed
from hf_bis.errors import InputError
from hf_bis.io.arrow import numbered

_ROWS_AT_ONCE = 32768


def visible_rows(
    dataset: Dataset, columns: list[str] | None = None
) -> tuple[Iterator[tuple[pa.Table, np.ndarray]], np.ndarray | None]:
    """The dataset's distinct rows in stored order with their positions in it, and each row's place among those."""
    table, positions = dataset.data.table.select(columns or dataset.column_names), stored_positions(dataset)
    if positions is None:
        return numbered(_runs(table)), None
    first_use = np.full(len(table), -1)
    first_use[positions[::-1]] = np.arange(len(positions))[::-1]

    def tables() -> Iterator[tuple[pa.Table, np.ndarray]]:
        for part, stored in numbered(_runs(table)):
            if (mask := first_use[stored] >= 0).any():
                yield part if mask.all() else part.filter(mask), first_use[stored][mask]

    return tables(), (np.cumsum(first_use >= 0) - 1)[positions]


def tables_at(dataset: Dataset, rows: np.ndarray | None = None) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """The rows at these positions (by default all), in that order and a few at a time, with their positions."""
    rows, positions = np.arange(len(dataset)) if rows is None else rows, stored_positions(dataset)
    batches = dataset.data.table.to_batches()
    starts = np.cumsum([0, *map(len, batches)])
    # Measuring the table walks all its chunks, which a training batch need not wait for.
    size = 512 if len(rows) <= 512 or dataset.data.nbytes > 20_000 * len(dataset.data) else 4096
    for some in np.split(rows, range(size, len(rows), size)) if len(rows) else ():
        wanted = some if positions is None else positions[some]
        owners = np.searchsorted(starts, wanted, side="right") - 1
        # Table.take would first join all chunks of the whole table.
        parts = [batches[owner].take(wanted[owners == owner] - starts[owner]) for owner in np.unique(owners)]
        yield pa.Table.from_batches(parts).take(np.argsort(np.argsort(owners, kind="stable"))), some


def streamed_tables(dataset: IterableDataset) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """One pass over a stream."""
    undecoded = dataset.decode(False) if dataset.features else dataset
    return numbered(undecoded.with_format("arrow").iter(batch_size=1024))


def as_rollouts(table: pa.Table, rows: np.ndarray, columns: ColumnMap | None = None) -> tuple[pa.Table, CheckedScores]:
    """A table in any layout, at the positions `rows` of its dataset, as rollout rows."""
    decoder = RolloutDecoder("The dataset", table.column_names, columns, "all")
    rollouts, malformed = decoder.decode(RecordBatch(table, rows), rows)
    checked = check_scores(rollouts["steps"], rollouts["mc_scores"])
    raise_malformed(checked.malformed | malformed, rows)
    return rollouts, checked


def placed_rows(dataset: Dataset, rows: np.ndarray | None = None) -> Iterator[dict[str, Any]]:
    """The rollout rows at these positions as dicts, each with its `position`, and its `place` for messages."""
    for table, positions in tables_at(dataset, rows):
        for row, position in zip(as_rollouts(table, positions)[0].to_pylist(), positions.tolist(), strict=True):
            yield row | {"position": position, "place": f"Row {position} of the dataset"}


def problems_in(dataset: Dataset, reader: ProblemReader) -> list[Problem]:
    """The rows of a dataset of rollouts, of a benchmark or of candidates, as problems."""
    dataset = as_shown(dataset)

    def records() -> Iterator[Placed]:
        for table, rows in tables_at(dataset):
            yield from zip((f"Row {row} of the dataset" for row in rows), table_records(table), strict=True)

    if not reader.are_rollouts(records(), "The dataset"):
        return reader.from_records(records())
    if reader.options.columns or reader.options.images:
        raise InputError("For a dataset of rollouts, pass columns and images to load_rollouts first.")
    if reader.questions_only:
        return [Problem(row["question"], [], row["images"]) for row in placed_rows(dataset)]
    check_has_question(dataset)
    return rollouts_as_problems(placed_rows(dataset))


def check_has_question(dataset: Dataset, columns: ColumnMap | None = None) -> None:
    """Raise if the rows would be written or trained on without their questions. Ranking them needs none."""
    if RolloutDecoder("The dataset", dataset.column_names, columns, "").lacks_question:
        raise InputError(f"The dataset has no question column; rename one of: {', '.join(dataset.column_names)}.")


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
    if rows:
        yield pa.Table.from_batches(held)
