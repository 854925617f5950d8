"""Reads one file, or a span of a large one, as validated tables of rollout rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from hf_bis.data.formats.columns import some_of
from hf_bis.data.formats.decoding import RolloutDecoder
from hf_bis.data.formats.other_columns import types_in, with_others
from hf_bis.data.sources.files import DataFile
from hf_bis.data.sources.options import ReadOptions
from hf_bis.data.sources.records import RecordBatch, lines_at, parse_record, read_records
from hf_bis.data.validation import CheckedScores, check_scores
from hf_bis.errors import InputError, printable
from hf_bis.images.columns import Roots

SKIPPING_ADVICE = ' To leave such rows out, pass --on-invalid skip (on_invalid="skip").'

_SPAN_BATCHES = 4
_ROWS_AT_ONCE = 4096


class Span(NamedTuple):
    """Some JSON lines: the offset and the line where they start, and the numbers of their first and next records."""

    start: tuple[int, int] = (0, 1)
    first: int = 0
    end: int | None = None


@dataclass
class FileReport:
    """What a whole pass over a file or span found.

    Attributes:
        digest: The XXH3 128-bit hash of the whole file's decompressed bytes.
        rows: How many rollouts it holds.
        skipped: The numbers in the file, from 0, of the malformed records that were left out.
        first_skipped: Where the first of them is, and what is wrong with it.
        offsets: Where each record starts and ends, batch by batch, if a later pass can go straight there.
    """

    digest: str = ""
    rows: int = 0
    skipped: list[int] = field(default_factory=list)
    first_skipped: str = ""
    offsets: list[np.ndarray] = field(default_factory=list)


def skipped_warning(count: int, first: str) -> str:
    """The warning for malformed rows that were left out."""
    return printable(f"Skipped {count:,} malformed rows. The first: {first}")


@dataclass(frozen=True)
class RolloutFile:
    """A data file and how to read it.

    Attributes:
        roots: Where its image paths lead.
        others: The further columns to keep.
    """

    file: DataFile
    options: ReadOptions
    roots: Roots
    others: tuple[pa.Field, ...] = ()
    span: Span = field(default_factory=Span)

    def read(self, report: FileReport, *, brief: bool = False) -> Iterator[tuple[pa.Table, CheckedScores]]:
        """Yield every rollout that is not malformed, with its checked scores, and fill in `report`.

        With `brief`, rows have no `id` and no further columns, and their images are as the file writes them.
        """
        digest = None if self.span.end else xxhash.xxh3_128()
        for batch, numbers in self._batches(digest):
            table, malformed = self._decoder.decode(batch, None) if brief else self._decode(batch, numbers)
            checked = check_scores(table["steps"], table["mc_scores"])
            if malformed := checked.malformed | malformed:
                cause = f"{self.file.name}, {batch.place(min(malformed))}: {malformed[min(malformed)]}"
                if self.options.on_invalid == "error":
                    raise InputError(cause + SKIPPING_ADVICE * bool(numbers[0] or len(malformed) < len(table)))
                report.first_skipped = report.first_skipped or cause
                report.skipped += numbers[sorted(malformed)].tolist()
                table = table.take(np.setdiff1d(np.arange(len(table)), list(malformed)))
                checked = check_scores(table["steps"], table["mc_scores"])
            report.rows += len(table)
            report.offsets += [batch.offsets] if self.file.is_plain and batch.offsets is not None else []
            if len(table):
                yield table, checked
        report.digest = digest.hexdigest() if digest else ""

    def take(self, rows: np.ndarray, report: FileReport) -> Iterator[pa.Table]:
        """Yield the rollouts at the ascending positions `rows`, decoding no others. `report` is from `read`."""
        first = self.span.first
        skipped = np.array(report.skipped, np.int64) - first
        wanted = np.delete(np.arange(report.rows + len(skipped)), skipped)[rows] + first
        if report.offsets:
            offsets = np.concatenate(report.offsets)
            # As many lines as a batch of the first pass had, however long they are.
            size = min(max(map(len, report.offsets)), _ROWS_AT_ONCE)
            for numbers in np.split(wanted, range(size, len(wanted), size)):
                yield self._decode(lines_at(self.file, *offsets[numbers - first].T), numbers)[0]
            return
        for batch, numbers in self._batches(None):
            if (chosen := np.isin(numbers, wanted, kind="table")).any():
                yield self._decode(batch.take(np.flatnonzero(chosen).tolist()), numbers[chosen])[0]
            if numbers[-1] >= wanted[-1]:
                return

    def spans(self, digest: xxhash.xxh3_128) -> Iterator["RolloutFile"]:
        """Cut a file of JSON lines into parts that can be read side by side, and hash it on the way."""
        span, end = Span(), 0
        for number, (batch, numbers) in enumerate(self._batches(digest)):
            if number % _SPAN_BATCHES == 0 and number and batch.offsets is not None:
                yield replace(self, span=span._replace(end=end))
                span = Span((int(batch.offsets[0, 0]), int(batch.places[0])), end)
            end += len(numbers)
        yield replace(self, span=span._replace(end=end))

    def other_types(self) -> list[pa.Field]:
        """The type of each column to keep, batch by batch."""
        keep = self.options.keep_columns
        return [each for batch, _ in self._batches(None) for each in types_in(batch, keep, self._decoder.names)]

    def _decode(self, batch: RecordBatch, numbers: np.ndarray) -> tuple[pa.Table, dict[int, str]]:
        table, malformed = self._decoder.decode(batch, numbers)
        return with_others(self.roots.apply(table), batch, self.others), malformed

    def _batches(self, digest: xxhash.xxh3_128 | None) -> Iterator[tuple[RecordBatch, np.ndarray]]:
        start, first, end = self.span
        for batch in read_records(self.file, digest, start):
            batch = batch.take(list(range(end - first))) if end and first + len(batch) > end else batch
            yield batch, np.arange(first, first + len(batch))
            if (first := first + len(batch)) == end:
                return

    def __getstate__(self) -> dict[str, object]:
        # A decoder cannot be sent to another process, which makes its own.
        return {name: value for name, value in vars(self).items() if name != "_decoder"}

    @cached_property
    def _decoder(self) -> RolloutDecoder:
        head = next(read_records(self.file))
        if not (present := head.columns(32)):
            try:
                parse_record(head.records[0])
            except ValueError as error:
                raise InputError(f"{self.file.name}, {head.place(0)}: {error}") from None
        decoder = RolloutDecoder(self.file.name, present, self.options.columns, self.file.source, head.columns(1))
        if decoder.lacks_question:
            raise InputError(
                f"{self.file.name} has no question column. Its columns are: {some_of(present)}. Pass --column "
                "question=COLUMN, or --column question= if there is none."
            )
        return decoder
