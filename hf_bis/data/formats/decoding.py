"""Turns batches of records, in any layout, into tables of rollout rows."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_bis.data.formats.cells import Cells, RecordCells, TableCells, list_array
from hf_bis.data.formats.columns import SHARED_NAMES, ColumnMap, check_text_only, may_name_image
from hf_bis.data.formats.layout import Rollout
from hf_bis.data.formats.registry import detect_layout, rollout_layout
from hf_bis.data.schema import SCHEMA
from hf_bis.data.sources.records import RecordBatch, parse_record
from hf_bis.errors import InputError
from hf_bis.io.arrow import list_lengths

Columns = dict[str, pa.Array]

# So many records' Python objects stay in the processor's cache.
_RECORDS_AT_ONCE = 512
_SHARED_TYPES = dict.fromkeys(SHARED_NAMES, Any) | {"question": str | int | float}


class RolloutDecoder:
    """Decodes the batches of one file or dataset.

    Args:
        where: Its name, for messages.
        present: Its columns.
        columns: The user's names for columns.
        source: The source of rows that name none, and the start of the ids of rows that have none.
        first: The columns of its first record, whose layout counts where records differ.

    Attributes:
        names: What each column that is read may be called.
    """

    def __init__(
        self, where: str, present: Collection[str], columns: ColumnMap | None, source: str, first: Collection[str] = ()
    ) -> None:
        self._where, self._source, self._present = where, source, present
        # Other files of the corpus may have the user's column where this one has a usual name.
        self._columns = {name: own for name, own in (columns or {}).items() if not own or own in present}
        self._layout = (first and detect_layout(first, self._columns)) or rollout_layout(where, present, self._columns)
        given, usual = self._layout.names(columns), self._layout.names(self._columns)
        self.names = {name: tuple(dict.fromkeys([*own, *usual[name]])) for name, own in given.items()}
        self._reads_question = bool(self.names["question"]) and not self._layout.has_question
        self.lacks_question = self._reads_question and not any(name in present for name in self.names["question"])
        types = _SHARED_TYPES | self._layout.columns | self._layout.optional
        kinds = {name: kind for column, kind in types.items() for name in self.names[column]}
        self._types = {name: kind if kind is Any else kind | None for name, kind in kinds.items()}
        self._fields = {name: f"field_{number}" for number, name in enumerate(kinds)}

    def decode(self, batch: RecordBatch, numbers: Sequence[int] | np.ndarray | None) -> tuple[pa.Table, dict[int, str]]:
        """One row per record, and the cause for each record that could not be read, by its position.

        Args:
            batch: The records.
            numbers: Each record's number in its file, from 0. None leaves `id` empty, which is faster.
        """
        shared = ["images", "source", "answer", *["question"] * self._reads_question, *["id"] * (numbers is not None)]
        columns, malformed = self.columns(batch, shared)
        self._check_gaps(columns, batch, malformed)
        defaults = {"source": self._source, "question": "", "images": []}
        if numbers is not None and columns["id"].null_count:
            counted = pa.array(np.asarray(numbers) + 1).cast("string")
            columns["id"] = columns["id"].fill_null(pc.binary_join_element_wise(self._source, counted, "-"))
        arrays = []
        for field in SCHEMA:
            array = columns[field.name] if field.name in columns else pa.nulls(len(batch), field.type)
            fill = field.name in defaults and array.null_count
            arrays.append(array.fill_null(pa.scalar(defaults[field.name], field.type)) if fill else array)
        return pa.Table.from_arrays(arrays, schema=SCHEMA), malformed

    def columns(self, batch: RecordBatch, shared: Sequence[str] = ()) -> tuple[Columns, dict[int, str]]:
        """What the layout gives, with these of the columns that all layouts share, and the causes as `decode` does."""
        malformed: dict[int, str] = {}
        if isinstance(batch.records, pa.Table) and self._layout.build:
            with suppress(pa.ArrowException):
                return self._read(TableCells(batch.records, self.names), shared, malformed), malformed
        records, parts = batch.as_list(self._fields), []
        for start in range(0, len(records), _RECORDS_AT_ONCE):
            some = records[start : start + _RECORDS_AT_ONCE]
            causes: dict[int, str] = {}
            try:
                rows = list(map(self._decode_line, some))
            except (ValueError, TypeError, RecursionError):
                rows = [self._decode_one(record, index, causes) for index, record in enumerate(some)]
            parts.append(self._read(RecordCells(rows, self.names, self._fields), shared, causes))
            malformed |= {start + index: cause for index, cause in causes.items()}
        return {name: pa.concat_arrays([part[name] for part in parts]) for name in parts[0]}, malformed

    def _read(self, cells: Cells, shared: Sequence[str], malformed: dict[int, str]) -> Columns:
        columns = {name: cells.images(malformed) if name == "images" else cells.texts(name) for name in shared}
        if self._layout.build:
            return columns | self._layout.build(cells)
        parsed = []
        for index, values in enumerate(zip(*map(cells.objects, self._layout.columns), strict=True)):
            try:
                parsed.append(Rollout([], []) if None in values else self._layout.parse(*values))
            except ValueError as error:
                malformed.setdefault(index, str(error))
                parsed.append(Rollout([], []))
        steps, scores, *texts = map(list, zip(*parsed, strict=True))
        for name, own in zip(("question", "answer"), texts, strict=True):
            columns[name] = pc.coalesce(pa.array(own, pa.string()), columns.get(name, pa.scalar(None, pa.string())))
        return columns | {"steps": list_array(steps, pa.string()), "mc_scores": list_array(scores, pa.float64())}

    def _check_gaps(self, columns: Columns, batch: RecordBatch, malformed: dict[int, str]) -> None:
        """Note the records whose steps, question or images are empty because they lie in other columns."""
        steps = list_lengths(columns["steps"])
        for index in np.flatnonzero(steps == 0).tolist():
            if index not in malformed:
                record = parse_record(batch.take([index]).as_list()[0])
                layout = detect_layout([name for name, value in record.items() if value], self._columns)
                if layout and layout.columns != self._layout.columns:
                    malformed[index] = "this row is in another layout than the first rows; give it a file of its own."
        if self._reads_question and not self.lacks_question and columns["question"].null_count:
            for index in np.flatnonzero((steps > 0) & np.asarray(columns["question"].is_null())).tolist():
                malformed.setdefault(index, "the row has no question. Name its column with --column question=COLUMN.")
        samples = list_lengths(columns["mc_samples"]) if "mc_samples" in columns else steps
        for index in np.flatnonzero((samples > 0) & (samples != steps)).tolist():
            malformed.setdefault(index, f"{steps[index]} steps but {samples[index]} mc_samples.")
        bare = np.flatnonzero(list_lengths(columns["images"]) == 0).tolist() if self.names["images"] else []
        others = [name for name in self._present if name not in self._fields]
        if not bare or (isinstance(batch.records, pa.Table) and "images" in self._present):
            return
        for index, record in zip(bare, batch.take(bare).as_list(others), strict=False):
            if index not in malformed and (not isinstance(record, bytes) or may_name_image(record)):
                try:
                    check_text_only(parse_record(record), self._fields)
                except InputError as error:
                    raise InputError(f"{self._where}, {batch.place(index)}: {error}") from None

    @cached_property
    def _type(self) -> Any:
        return self._struct(self._types)

    @cached_property
    def _decode_line(self) -> Any:
        # A column that an earlier name hides, like the long `question` beside `question_orig`, is rarely needed.
        hidden = {
            name: msgspec.Raw
            for column in SHARED_NAMES.keys() - self._layout.columns.keys()
            for position, name in enumerate(self.names[column])
            if any(earlier in self._present for earlier in self.names[column][:position])
        }
        # The hook keeps a numeric answer as it was written: 1.50, not 1.5.
        return msgspec.json.Decoder(self._struct(self._types | hidden), strict=False, float_hook=str).decode

    def _struct(self, types: dict[str, Any]) -> Any:
        fields = [(self._fields[name], kind, None) for name, kind in types.items()]
        return msgspec.defstruct("Record", fields, rename={new: old for old, new in self._fields.items()}, gc=False)

    def _decode_one(self, record: Any, index: int, malformed: dict[int, str]) -> Any:
        if isinstance(record, bytes):
            with suppress(ValueError, RecursionError):
                return self._decode_line(record)
        try:
            # A NaN outside a score is how pandas writes a missing value.
            parsed = {name: value for name, value in parse_record(record).items() if value == value}
            row = msgspec.convert(parsed, self._type, strict=False)
            msgspec.msgpack.encode(row)
        except UnicodeEncodeError:
            malformed[index] = "the text holds half of a surrogate pair, which is not Unicode."
        except msgspec.ValidationError as error:
            malformed[index] = f"{str(error).replace('`$.', '`')}."
        except (ValueError, OverflowError) as error:
            malformed[index] = str(error)
        else:
            return row
        return self._type()
