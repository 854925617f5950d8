"""Reads one file as validated tables of rollout rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hf_bis.data.formats.columns import ColumnMap
from hf_bis.data.formats.decoding import RolloutDecoder, columns_in
from hf_bis.data.rooting import without_roots
from hf_bis.data.schema import image_parts
from hf_bis.data.sources.finding import DataFile
from hf_bis.data.sources.records import RecordBatch, parse_record, read_records
from hf_bis.data.validation import CheckedScores, check_scores
from hf_bis.errors import InputError
from hf_bis.images.references import ABSOLUTE_PATH

OnInvalid = Literal["error", "skip"]


@dataclass
class FileReport:
    """What a whole pass over a file found.

    Attributes:
        digest: The XXH3 128-bit hash of its decompressed bytes.
        rows: How many rollouts it holds.
        skipped: The numbers, from 0, of the malformed records that were left out.
        first_skipped: Where the first of them is, and what is wrong with it.
    """

    digest: str = ""
    rows: int = 0
    skipped: list[int] = field(default_factory=list)
    first_skipped: str = ""

    def describe_skipped(self, count: int) -> str:
        """The warning for `count` skipped rows, of which this file has the first."""
        return f"Skipped {count:,} malformed rows. The first: {self.first_skipped}"


@dataclass(frozen=True)
class RolloutFile:
    """A data file and how to read it. Its tables hold image paths as the file writes them."""

    file: DataFile
    columns: ColumnMap | None = None
    on_invalid: OnInvalid = "error"

    def read(self, report: FileReport, *, brief: bool = False) -> Iterator[tuple[pa.Table, CheckedScores]]:
        """Yield every rollout that is not malformed, with its checked scores, and fill in `report`.

        With `brief`, `id` and `answer` may be left empty.
        """
        digest = xxhash.xxh3_128()
        for decoder, batch, first in self._batches(digest):
            table, malformed = decoder.decode(batch, None if brief else range(first, first + len(batch.places)))
            checked = check_scores(table["steps"], table["mc_scores"])
            if malformed := checked.malformed | malformed:
                cause = f"{self.file.name}, {batch.place(min(malformed))}: {malformed[min(malformed)]}"
                if self.on_invalid == "error":
                    raise InputError(f'{cause} To leave such rows out, pass --on-invalid skip (on_invalid="skip").')
                report.first_skipped = report.first_skipped or cause
                report.skipped += [first + index for index in sorted(malformed)]
                table = table.take(np.setdiff1d(np.arange(len(table)), list(malformed)))
                checked = check_scores(table["steps"], table["mc_scores"])
            report.rows += len(table)
            if len(table):
                yield without_roots(table), checked
        report.digest = digest.hexdigest()

    def take(self, rows: np.ndarray, report: FileReport) -> Iterator[pa.Table]:
        """Yield the rollouts at the ascending positions `rows`, decoding no others. `report` is from `read`."""
        if not len(rows):
            return
        wanted = np.delete(np.arange(report.rows + len(report.skipped)), report.skipped)[rows]
        for decoder, batch, first in self._batches(None):
            start, end = np.searchsorted(wanted, [first, first + len(batch.places)])
            if start < end:
                numbers = wanted[start:end]
                yield without_roots(decoder.decode(batch.take((numbers - first).tolist()), numbers.tolist())[0])
            if end == len(wanted):
                return

    def absolute_image_paths(self) -> set[str]:
        """The absolute image paths in the file, or none if its first batch has none."""
        found: set[str] = set()
        for table, _ in self.read(FileReport(), brief=True):
            paths = image_parts(table)[1]
            found.update(paths.filter(pc.match_substring_regex(paths, ABSOLUTE_PATH)).to_pylist())
            if not found:
                break
        return found

    def _batches(self, digest: xxhash.xxh3_128 | None) -> Iterator[tuple[RolloutDecoder, RecordBatch, int]]:
        decoder, first = None, 0
        for batch in read_records(self.file, digest):
            decoder = decoder or self._decoder(batch)
            yield decoder, batch, first
            first += len(batch.places)

    def _decoder(self, batch: RecordBatch) -> RolloutDecoder:
        present = columns_in(batch)
        if not present:
            try:
                parse_record(batch.records[0])
            except ValueError as error:
                raise InputError(f"{self.file.name}, {batch.place(0)}: {error}") from None
        decoder = RolloutDecoder(self.file.name, present, self.columns, self.file.stem)
        if decoder.lacks_question:
            raise InputError(
                f"{self.file.name} has no question column. Its columns are: {', '.join(present)}. Pass --column "
                "question=COLUMN, or --column question= if there is none."
            )
        return decoder
