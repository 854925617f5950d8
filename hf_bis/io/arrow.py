"""Arrow's list columns without copying, and streams of tables."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Column: TypeAlias = pa.Array | pa.ChunkedArray


def single(column: Column) -> pa.Array:
    """A column as one array, copied only if it is in several chunks."""
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def list_lengths(column: Column) -> np.ndarray:
    """The length of each list; 0 for a null."""
    column = column.chunk(0) if isinstance(column, pa.ChunkedArray) and column.num_chunks == 1 else column
    if isinstance(column, pa.ListArray) and len(column) and not column.null_count:
        return np.diff(column.offsets.to_numpy())
    return np.asarray(pc.list_value_length(column).fill_null(0))


def list_offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each list starts among the flattened values, and where the last one ends."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


def make_lists(values: Column, lengths: np.ndarray) -> pa.ListArray:
    """Cut flat `values` into lists."""
    return pa.ListArray.from_arrays(pa.array(list_offsets(lengths).astype(np.int32)), single(values))


def text_bytes(texts: pa.StringArray) -> bytes:
    """All of an array's strings, side by side as they lie in its buffer."""
    if not len(texts):
        return b""
    _, offsets, data = texts.buffers()
    start, end = np.frombuffer(offsets, np.int32)[[texts.offset, texts.offset + len(texts)]]
    return data[start:end].to_pybytes() if end > start else b""


def with_column(table: pa.Table, name: str, column: Column) -> pa.Table:
    """The table with one column replaced."""
    return table.set_column(table.schema.get_field_index(name), name, column)


def numbered(tables: Iterable[pa.Table]) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Each table with its rows' positions among all."""
    start = 0
    for table in tables:
        yield table, np.arange(start, start + len(table))
        start += len(table)


def regroup(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """Join consecutive tables until each holds at least `size` bytes."""
    held: list[pa.Table] = []
    held_bytes = 0
    for table in tables:
        held.append(table)
        held_bytes += table.nbytes
        if held_bytes >= size:
            yield pa.concat_tables(held)
            held, held_bytes = [], 0
    if held:
        yield pa.concat_tables(held)


def write_stream(path: Path, tables: Iterable[pa.Table]) -> None:
    """Write tables of one schema as an Arrow stream. Without any, the file is empty."""
    with path.open("wb") as file:
        writer = None
        for table in tables:
            writer = writer or pa.ipc.new_stream(file, table.schema)
            writer.write_table(table)
        if writer:
            writer.close()
