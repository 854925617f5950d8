"""Turns batches of records, in any layout, into tables of rollout rows."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_bis.data.formats.cells import image_array, text_array
from hf_bis.data.formats.columns import SHARED_NAMES, ColumnMap, check_text_only, may_name_image, resolve_names
from hf_bis.data.formats.rollout_layouts import ROLLOUT_NAMES, detect_layout
from hf_bis.data.schema import IMAGE, SCHEMA, single
from hf_bis.data.sources.records import RecordBatch, parse_record
from hf_bis.errors import InputError

_SHARED_TYPES = {"id": Any, "source": Any, "question": str | int | float, "images": Any, "answer": Any}
_BIS_COLUMNS = {"bis", "bis_p_pos", "bis_mixture", "bis_reliability"}


def columns_in(batch: RecordBatch, sample: int = 32) -> list[str]:
    """The columns of a table, or of the first records that parse."""
    if isinstance(batch.records, pa.Table):
        return batch.records.column_names
    present: dict[str, Any] = {}
    for record in batch.records[:sample]:
        with suppress(ValueError):
            present |= parse_record(record)
    return list(present)


class RolloutDecoder:
    """Decodes the batches of one file or dataset.

    Args:
        where: Its name, for messages.
        present: Its columns.
        columns: The user's names for columns.
        stem: The source of rows that name none, and the start of the ids of rows that have none.
    """

    def __init__(self, where: str, present: Collection[str], columns: ColumnMap | None, stem: str) -> None:
        self._where, self._stem, self._renamed = where, stem, bool(columns)
        self._names = resolve_names(ROLLOUT_NAMES, columns)
        # Other files of the corpus may have the user's column where this one has a usual name.
        usual = resolve_names(
            ROLLOUT_NAMES, {name: own for name, own in (columns or {}).items() if not own or own in present}
        )
        self._names = {name: tuple(dict.fromkeys([*own, *usual[name]])) for name, own in self._names.items()}
        layout = detect_layout(present, self._names)
        if layout is None:
            raise InputError(
                f"{where} is in no known rollout format. Its columns are: {', '.join(present)}. It needs "
                "steps_with_score, or steps and mc_scores, or completions and labels, or conversations, or input and "
                "label. Map other names with --column NAME=COLUMN (columns= in Python)."
            )
        self._layout = layout
        self._defaults = {
            "source": pa.scalar(stem),
            "question": pa.scalar(""),
            "images": pa.scalar([], pa.list_(IMAGE)),
        }
        self.lacks_question = bool(layout.needs_question and self._names["question"]) and not any(
            name in present for name in self._names["question"]
        )
        types = _SHARED_TYPES | layout.types
        kinds = {name: kind for column, kind in types.items() for name in self._names[column]}
        self._fields = {name: f"field_{number}" for number, name in enumerate(kinds)}
        types = {name: kind if kind is Any else kind | None for name, kind in kinds.items()}
        self._type = self._struct(types)
        # A column that an earlier name hides, like the long `question` beside `question_orig`, is rarely needed.
        self._hidden = {
            name
            for column in SHARED_NAMES
            for position, name in enumerate(self._names[column])
            if any(earlier in present for earlier in self._names[column][:position])
        }
        lazy = self._struct(types | dict.fromkeys(self._hidden, msgspec.Raw))
        # The hook keeps a numeric answer as it was written: 1.50, not 1.5.
        self._decode = msgspec.json.Decoder(lazy, strict=False, float_hook=str).decode

    def decode(self, batch: RecordBatch, numbers: Sequence[int] | None) -> tuple[pa.Table, dict[int, str]]:
        """One row per record, and the cause for each record that could not be read, by its position.

        Args:
            batch: The records.
            numbers: Each record's number in its file, from 0. None leaves `id` and `answer` empty, which is faster.
        """
        malformed: dict[int, str] = {}
        if isinstance(batch.records, pa.Table) and not self._renamed and _is_native(batch.records.schema):
            columns = {name: single(batch.records[name]) for name in batch.records.column_names}
        else:
            wanted = ("source", "question") if numbers is None else ("source", "question", "id", "answer")
            columns = self._decode_records(batch, wanted, malformed)
        if numbers is not None and ("id" not in columns or columns["id"].null_count):
            made = pc.binary_join_element_wise(self._stem, pa.array(np.asarray(numbers) + 1).cast("string"), "-")
            columns["id"] = columns["id"].cast("string").fill_null(made) if "id" in columns else made
        arrays = []
        for field in SCHEMA:
            array, default = columns.get(field.name), self._defaults.get(field.name)
            if array is None:
                array = pa.repeat(pa.scalar(None, field.type) if default is None else default, len(batch.places))
            elif array.type != field.type:
                array = array.cast(field.type)
            arrays.append(array.fill_null(default) if default is not None and array.null_count else array)
        return pa.Table.from_arrays(arrays, schema=SCHEMA), malformed

    def _struct(self, types: dict[str, Any]) -> Any:
        fields = [(self._fields[name], kind, None) for name, kind in types.items()]
        return msgspec.defstruct("Record", fields, rename={new: old for old, new in self._fields.items()}, gc=False)

    def _decode_records(
        self, batch: RecordBatch, texts: tuple[str, ...], malformed: dict[int, str]
    ) -> dict[str, pa.Array]:
        records = batch.as_list()
        try:
            rows = list(map(self._decode, records))
        except (ValueError, TypeError, RecursionError):
            rows = [self._decode_one(record, index, malformed) for index, record in enumerate(records)]

        def values(column: str) -> list[Any]:
            found: list[Any] = []
            for name in self._names[column]:
                more = list(map(attrgetter(self._fields[name]), rows))
                if not any(more) and more.count(None) == len(more):
                    continue
                if found:
                    more = [new if old in (None, "", []) else old for old, new in zip(found, more, strict=True)]
                found = list(map(_unpacked, more)) if name in self._hidden else more
                if all(found):
                    break
            return found

        columns = {name: text_array(found) for name in texts if (found := values(name))}
        columns |= self._layout.build(lambda name: values(name) or [None] * len(rows), malformed)
        self._check_gaps(columns, records, malformed)
        columns["images"] = image_array(values("images") or [None] * len(rows), malformed)
        if self._names["images"]:
            for index in np.flatnonzero(np.diff(columns["images"].offsets) == 0).tolist():
                record = records[index]
                if index not in malformed and (not isinstance(record, bytes) or may_name_image(record)):
                    try:
                        check_text_only(parse_record(record), self._fields)
                    except InputError as error:
                        raise InputError(f"{self._where}, {batch.place(index)}: {error}") from None
        return columns

    def _check_gaps(self, columns: dict[str, pa.Array], records: list[Any], malformed: dict[int, str]) -> None:
        """Note the records whose steps or question are empty because they lie in other columns."""
        has_steps = np.diff(columns["steps"].offsets) > 0
        for index in np.flatnonzero(~has_steps).tolist():
            if index not in malformed:
                filled = [name for name, value in parse_record(records[index]).items() if value]
                if detect_layout(filled, self._names) not in (None, self._layout):
                    malformed[index] = "this row is in another layout than the first rows; give it a file of its own."
        question = columns.get("question")
        if self._names["question"] and not self.lacks_question and (question is None or question.null_count):
            absent = has_steps if question is None else has_steps & np.asarray(question.is_null())
            for index in np.flatnonzero(absent).tolist():
                malformed.setdefault(index, "the row has no question. Name its column with --column question=COLUMN.")

    def _decode_one(self, record: Any, index: int, malformed: dict[int, str]) -> Any:
        if isinstance(record, bytes):
            with suppress(ValueError, RecursionError):
                return self._decode(record)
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


def _unpacked(value: Any) -> Any:
    return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value


def _is_native(schema: pa.Schema) -> bool:
    """Whether a table is rollout rows already, up to casts, and so needs no trip through Python objects."""

    def fits(field: pa.Field) -> bool:
        if field.name not in SCHEMA.names:
            return field.name in _BIS_COLUMNS or ("images" in schema.names and field.name != "question_orig")
        wanted = SCHEMA.field(field.name).type
        return field.type == wanted or (field.name in ("id", "answer") and pa.types.is_integer(field.type))

    return {"steps", "mc_scores"} <= {*schema.names} and all(map(fits, schema))
