"""Reads a data file in batches of undecoded records, each with its place in the file."""

import codecs
import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import msgspec
import pyarrow as pa
import xxhash

from hf_bis.data.sources.finding import DataFile
from hf_bis.errors import InputError

MAX_LINE_BYTES = 64 << 20

Record = bytes | dict[str, Any]

# Blocks stay in the processor's cache, and batches are large enough to hide the cost of a call into Arrow.
_BLOCK_BYTES = 120 << 10
_BATCH_BYTES = 4 << 20
_BETWEEN_VALUES = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class RecordBatch:
    """Consecutive records: JSON lines, parsed objects or an Arrow table.

    Attributes:
        records: The records.
        places: Each record's line, or its row in a table, from 1.
    """

    records: list[Any] | pa.Table
    places: Sequence[int]

    def place(self, index: int) -> str:
        """Where a record is, for messages."""
        return f"{'row' if isinstance(self.records, pa.Table) else 'line'} {self.places[index]}"

    def take(self, indices: list[int]) -> "RecordBatch":
        """Some of the records."""
        table = isinstance(self.records, pa.Table)
        records = self.records.take(indices) if table else [self.records[index] for index in indices]  # type: ignore[union-attr]
        return RecordBatch(records, [self.places[index] for index in indices])

    def as_list(self) -> list[Any]:
        """The records as JSON lines or objects."""
        return table_records(self.records) if isinstance(self.records, pa.Table) else self.records


def read_records(file: DataFile, digest: xxhash.xxh3_128 | None = None) -> Iterator[RecordBatch]:
    """Yield the file's records, and feed its decompressed bytes to `digest`."""
    try:
        with file.open() as stream:
            start = stream.read(_BLOCK_BYTES)
            if start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
                if digest and not file.is_remote:
                    digest.update(start)
                    while block := stream.read(_BLOCK_BYTES):
                        digest.update(block)
                yield from _table_batches(stream, start)
                return
            if b"\0" in start[:4]:
                raise InputError(f"{file.name} is not UTF-8 text; it looks like UTF-16. Save it as UTF-8.")
            # An array, or objects that span lines, must be parsed whole.
            if re.match(rb"(\xef\xbb\xbf)?\s*(\[|\{\s*\n)", start):
                data = start + stream.read()
                if digest:
                    digest.update(data)
                yield from _value_batches(file, data)
            else:
                yield from _line_batches(file, stream, start, digest)
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, pa.ArrowInvalid) as error:
        raise InputError(f"{file.name} is cut off or damaged: {error}") from error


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
            ended = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
            cut = " The line looks cut off." if ended else ""
            raise ValueError(f"broken JSON at column {error.pos + 1}: {error.msg.removesuffix(' at')}.{cut}") from error
        except RecursionError as error:
            raise ValueError("the JSON is nested too deeply.") from error
    if not isinstance(record, dict):
        raise ValueError(f"expected a JSON object, found {record!r:.40}.")
    return record


def table_records(table: pa.Table) -> list[dict[str, Any]]:
    """A table's rows as objects. `datasets` stores a column of mixed types as JSON text."""
    rows = table.to_pylist()
    for name in [field.name for field in table.schema if isinstance(field.type, pa.JsonType)]:
        for row in rows:
            row[name] = row[name] and msgspec.json.decode(row[name])
    return rows


def _line_batches(
    file: DataFile, stream: IO[bytes], block: bytes, digest: xxhash.xxh3_128 | None
) -> Iterator[RecordBatch]:
    first, size = 1, 0
    lines: list[bytes] = []
    while block:
        lines += io.BytesIO(block).readlines()
        rest = b"" if block.endswith(b"\n") else stream.readline(MAX_LINE_BYTES)
        lines[-1] += rest
        if len(lines[-1]) >= MAX_LINE_BYTES:
            raise InputError(f"{file.name}, line {first + len(lines) - 1}: past the limit of 64 MiB for one line.")
        if digest:
            digest.update(block)
            digest.update(rest)
        size += len(block) + len(rest)
        block = stream.read(_BLOCK_BYTES)
        if block and size < _BATCH_BYTES:
            continue
        if first == 1:
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8) or b"\n"
        batch = RecordBatch(lines, range(first, first + len(lines)))
        if any(map(bytes.isspace, lines)):
            batch = batch.take([index for index, line in enumerate(lines) if not line.isspace()])
        if batch.places:
            yield batch
        first, size, lines = first + len(lines), 0, []


def _value_batches(file: DataFile, data: bytes) -> Iterator[RecordBatch]:
    try:
        text = data.decode("utf-8-sig").rstrip()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{file.name}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from error
    is_array = text.lstrip().startswith("[")
    decoder, records, places = json.JSONDecoder(), [], []
    position, counted, line = text.index("[") + 1 if is_array else 0, 0, 1
    while True:
        position = _BETWEEN_VALUES.match(text, position).end()  # type: ignore[union-attr]
        if text[position : position + 2] == ("]" if is_array else ""):
            break
        line, counted = line + text.count("\n", counted, position), position
        try:
            record, position = decoder.raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError) as error:
            cut = " The file looks cut off." if is_array and not text.endswith("]") else ""
            where, cause = getattr(error, "lineno", line), getattr(error, "msg", "nested too deeply")
            raise InputError(f"{file.name}, line {where}: broken JSON: {cause}.{cut}") from error
        records.append(record)
        places.append(line)
        if len(records) == 2048:
            yield RecordBatch(records, places)
            records, places = [], []
    if records:
        yield RecordBatch(records, places)


def _table_batches(stream: IO[bytes], start: bytes) -> Iterator[RecordBatch]:
    stream.seek(0)
    if start.startswith(b"PAR1"):
        import pyarrow.parquet as pq

        parquet = pq.ParquetFile(stream, pre_buffer=False)
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        batches = parquet.iter_batches(batch_size=min(max(4 * _BATCH_BYTES // (row_bytes + 1), 1), 4096))
    elif start.startswith(b"ARROW1"):
        reader = pa.ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pa.ipc.open_stream(stream)
    first = 1
    for batch in filter(len, batches):
        yield RecordBatch(pa.Table.from_batches([batch]), range(first, first + len(batch)))
        first += len(batch)
