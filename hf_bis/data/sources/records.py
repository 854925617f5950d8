"""Reads a data file in batches of undecoded records, each with its place in the file."""

import codecs
import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from hf_bis.data.sources.files import DataFile
from hf_bis.errors import InputError

MAX_RECORD_BYTES = 64 << 20

# Blocks stay in the processor's cache, and batches are large enough to hide the cost of a call into Arrow.
_BLOCK_BYTES = 120 << 10
_BATCH_BYTES = 8 << 20
_BETWEEN_VALUES = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class RecordBatch:
    """Consecutive records: JSON lines, parsed objects or an Arrow table.

    Attributes:
        records: The records.
        places: Each record's line, or its row in a table, from 1.
        offsets: For JSON lines, the bytes at which each starts and ends, shape (records, 2).
    """

    records: Any
    places: Sequence[int] | np.ndarray
    offsets: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.records)

    def place(self, index: int) -> str:
        """Where a record is, for messages."""
        return f"{'row' if isinstance(self.records, pa.Table) else 'line'} {self.places[index]}"

    def take(self, indices: list[int]) -> "RecordBatch":
        """Some of the records."""
        table = isinstance(self.records, pa.Table)
        records = self.records.take(indices) if table else [self.records[index] for index in indices]
        offsets = None if self.offsets is None else self.offsets[indices]
        return RecordBatch(records, [self.places[index] for index in indices], offsets)

    def columns(self, sample: int | None = 256) -> list[str]:
        """The columns of a table, or of the first records that parse."""
        if isinstance(self.records, pa.Table):
            return self.records.column_names
        present: dict[str, Any] = {}
        for record in self.records[:sample]:
            with suppress(ValueError):
                present |= parse_record(record)
        return list(present)

    def as_list(self, needed: Collection[str] | None = None) -> list[Any]:
        """The records as JSON lines or objects, which have at least the `needed` columns."""
        if not isinstance(table := self.records, pa.Table):
            return self.records
        return table_records(table.select([name for name in table.column_names if needed is None or name in needed]))


def read_records(
    file: DataFile, digest: xxhash.xxh3_128 | None = None, start: tuple[int, int] = (0, 1)
) -> Iterator[RecordBatch]:
    """Yield the file's records, and feed its decompressed bytes to `digest`. The first batch of text is small.

    `start` is the offset and the line at which a later batch of JSON lines began.
    """
    with file.open() as stream:
        if start[0]:
            stream.seek(start[0])
            yield from _line_batches(file, stream, stream.read(_BLOCK_BYTES), None, *start)
            return
        block = stream.read(_BLOCK_BYTES)
        if block.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            for each in _blocks(stream, block) if digest and not file.remote else ():
                digest.update(each)  # type: ignore[union-attr]
            yield from _table_batches(stream, block)
        elif b"\0" in block[:4]:
            raise InputError(f"{file.name} is not UTF-8 text; it looks like UTF-16. Save it as UTF-8.")
        elif file.path.suffix.lower() in (".csv", ".tsv", ".xls", ".xlsx") and not block.lstrip().startswith(b"{"):
            raise InputError(f"{file.name} is a spreadsheet. Save it as JSON Lines or Parquet, or pass a Dataset.")
        elif re.match(rb"(\xef\xbb\xbf)?\s*(\[|\{\s*\n)", block):
            yield from _value_batches(file, _blocks(stream, block), digest)
        else:
            yield from _line_batches(file, stream, block, digest, *start)


def lines_at(file: DataFile, starts: np.ndarray, ends: np.ndarray) -> RecordBatch:
    """The JSON lines between these bytes of a plain file."""
    lines = []
    with Path(file.location).open("rb", buffering=0) as stream:
        for start, size in zip(starts.tolist(), (ends - starts).tolist(), strict=True):
            stream.seek(start)
            lines.append(stream.read(size))
    return RecordBatch(lines, starts)


def parse_record(record: Any) -> dict[str, Any]:
    """A record as an object. Python's parser, unlike the fast one, takes the NaN that Python programs write.

    Raises:
        ValueError: With the cause, for the caller to add the place.
    """
    if isinstance(record, bytes):
        try:
            record = json.loads(record.decode())
        except UnicodeDecodeError as error:
            raise ValueError("the text is not UTF-8. Save the file as UTF-8.") from error
        except json.JSONDecodeError as error:
            cut = " The line looks cut off." if _ran_out(error) else ""
            raise ValueError(f"broken JSON at column {error.pos + 1}: {error.msg.removesuffix(' at')}.{cut}") from error
        except RecursionError as error:
            raise ValueError("the JSON is nested too deeply.") from error
    if not isinstance(record, dict):
        raise ValueError(f"expected a JSON object, found {record!r:.40}.")
    return record


def table_records(table: pa.Table) -> list[dict[str, Any]]:
    """A table's rows as objects. `datasets` stores values of mixed types as JSON text."""
    rows = table.to_pylist()
    for field in [field for field in table.schema if "arrow.json" in str(field.type)]:
        for row in rows:
            row[field.name] = _with_json_parsed(row[field.name], field.type)
    return rows


def _with_json_parsed(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, list):
        return [_with_json_parsed(each, kind.value_type) for each in value]
    if isinstance(value, dict):
        return {key: _with_json_parsed(each, kind.field(key).type) for key, each in value.items()}
    return msgspec.json.decode(value) if value and isinstance(kind, pa.JsonType) else value


def _ran_out(error: json.JSONDecodeError, margin: int = 0) -> bool:
    return error.pos + margin >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")


def _blocks(stream: IO[bytes], block: bytes) -> Iterator[bytes]:
    while block:
        yield block
        block = stream.read(_BLOCK_BYTES)


def _line_batches(
    file: DataFile, stream: IO[bytes], block: bytes, digest: xxhash.xxh3_128 | None, offset: int, first: int
) -> Iterator[RecordBatch]:
    lines: list[bytes] = []
    size = 0
    while block:
        lines += io.BytesIO(block).readlines()
        rest = b"" if block.endswith(b"\n") else stream.readline(MAX_RECORD_BYTES)
        lines[-1] += rest
        if len(lines[-1]) >= MAX_RECORD_BYTES:
            raise InputError(f"{file.name}, line {first + len(lines) - 1}: past the limit of 64 MiB for one line.")
        if digest:
            digest.update(block)
            digest.update(rest)
        size += len(block) + len(rest)
        block = stream.read(_BLOCK_BYTES)
        if block and size < _BATCH_BYTES and (offset or len(lines) < 32):
            continue
        lines[0], offset = lines[0].removeprefix(codecs.BOM_UTF8) or b"\n", offset + size
        lengths = np.fromiter(map(len, lines), np.int64, len(lines))
        ends = offset - lengths.sum() + np.cumsum(lengths)
        batch = RecordBatch(lines, range(first, first + len(lines)), np.stack([ends - lengths, ends], axis=1))
        if any(map(bytes.isspace, lines)):
            batch = batch.take([index for index, line in enumerate(lines) if not line.isspace()])
        if len(batch):
            yield batch
        first, size, lines = first + len(lines), 0, []


def _value_batches(file: DataFile, blocks: Iterator[bytes], digest: xxhash.xxh3_128 | None) -> Iterator[RecordBatch]:
    """The values of an array, or objects that span lines. Only the value at hand need fit in memory."""
    decode, parse = codecs.getincrementaldecoder("utf-8-sig")().decode, json.JSONDecoder().raw_decode
    text, line, opened, closed = "", 1, None, False
    while True:
        # A long value is parsed again each time, so its text doubles.
        wanted, more = len(text) + 1 if opened is None else max(len(text), _BATCH_BYTES), bytearray()
        while len(more) < wanted and (block := next(blocks, b"")):
            more += block
        if digest:
            digest.update(more)
        try:
            text += decode(more, final=not more)
        except UnicodeDecodeError as error:
            line += text.count("\n") + error.object.count(b"\n", 0, error.start)
            raise InputError(f"{file.name}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from error
        records, places, position, counted = [], [], 0, 0
        if opened is None:
            opened = text.lstrip().startswith("[")
            position = text.index("[") + 1 if opened else 0
        while (position := _BETWEEN_VALUES.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, position), position
            if opened and not closed and text[position] == "]":
                closed, position = True, position + 1
                continue
            try:
                record, position = parse(text, position)
            except (json.JSONDecodeError, RecursionError) as error:
                ran_out = isinstance(error, json.JSONDecodeError) and _ran_out(error, margin=16)
                if ran_out and more and len(text) - position < MAX_RECORD_BYTES:
                    break
                line += text.count("\n", position, getattr(error, "pos", position))
                cause = f"broken JSON: {getattr(error, 'msg', 'nested too deeply')}.{' It looks cut off.' * ran_out}"
                cause = "past the limit of 64 MiB for one record." if ran_out and more else cause
                raise InputError(f"{file.name}, line {line}: {cause}") from error
            records.append(record)
            places.append(line)
        text, line = text[position:], line + text.count("\n", counted, position)
        for first in range(0, len(records), 4096):
            yield RecordBatch(records[first : first + 4096], places[first : first + 4096])
        if not more:
            if opened and not closed:
                raise InputError(f"{file.name}, line {line}: the array has no end. The file looks cut off.")
            return


def _table_batches(stream: IO[bytes], start: bytes) -> Iterator[RecordBatch]:
    stream.seek(0)
    if start.startswith(b"PAR1"):
        import pyarrow.parquet as pq

        parquet = pq.ParquetFile(stream, pre_buffer=False)
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        batches = parquet.iter_batches(batch_size=min(max(2 * _BATCH_BYTES // (row_bytes + 1), 1), 4096))
    elif start.startswith(b"ARROW1"):
        reader = pa.ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pa.ipc.open_stream(stream)
    first = 1
    for batch in filter(len, batches):
        yield RecordBatch(pa.Table.from_batches([batch]), range(first, first + len(batch)))
        first += len(batch)
