"""The columns that ride along with rollout rows: those that a dataset shows, and those that `keep_columns` names."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import pyarrow as pa

from hf_bis.data.formats.cells import TableCells, text_array
from hf_bis.data.formats.columns import SHARED_NAMES, Names
from hf_bis.data.schema import BIS_COLUMNS, SCHEMA
from hf_bis.data.sources.records import RecordBatch, parse_record
from hf_bis.errors import InputError
from hf_bis.io.arrow import single, with_column

KeepColumns = list[str] | bool

_OURS = (*SCHEMA.names, *BIS_COLUMNS)
_MISFIT = (pa.ArrowException, OverflowError, UnicodeEncodeError)


def with_shown(rollouts: pa.Table, shown: pa.Table) -> pa.Table:
    """Rollout rows with all else that their dataset's rows show, and with its `question` even beside another."""
    if "question" in shown.column_names and shown["question"].type == pa.string():
        rollouts = with_column(rollouts, "question", single(shown["question"]).fill_null(single(rollouts["question"])))
    others = [name for name in shown.column_names if name not in (*_OURS, *SHARED_NAMES["images"])]
    return with_others(rollouts, RecordBatch(shown, ()), [shown.schema.field(name) for name in others])


def with_read_question(table: pa.Table) -> pa.Table:
    """A table from `with_shown`, whose `question` is again the one that is read from it."""
    if "question_orig" not in table.column_names:
        return table
    return with_column(
        table, "question", TableCells(table, {"question": ("question_orig", "question")}).texts("question")
    )


def with_others(rollouts: pa.Table, batch: RecordBatch, fields: Collection[pa.Field]) -> pa.Table:
    """The rollout rows of a batch with these columns of its records."""
    for field, values in zip(fields, _values(batch, [field.name for field in fields]), strict=True):
        if not (isinstance(values, pa.ChunkedArray) and values.type == field.type):
            values = values if isinstance(values, list) else values.to_pylist()
            try:
                values = text_array(values) if field.type == pa.string() else pa.array(values, field.type)
            except _MISFIT as error:
                raise InputError(f"The column {field.name!r} cannot be kept: {error}") from error
        rollouts = rollouts.append_column(field, values)
    return rollouts


def types_in(batch: RecordBatch, keep: KeepColumns, read: Names) -> list[pa.Field]:
    """The batch's columns to keep. With True, those are all that are not `read` already."""
    present = batch.columns(None)
    used = {*_OURS, *(next((name for name in names if name in present), None) for names in read.values())}
    wanted = [name for name in present if (name in keep if isinstance(keep, list) else name not in used)]
    return [pa.field(name, _type_of(values)) for name, values in zip(wanted, _values(batch, wanted), strict=True)]


def common_types(fields: Iterable[pa.Field], keep: KeepColumns, where: str) -> list[pa.Field]:
    """One type for each column. A column whose types do not go together becomes text."""
    merged: dict[str, pa.Field] = {}
    for field in fields:
        both = [pa.schema([each]) for each in (merged.get(field.name, field), field)]
        try:
            merged[field.name] = pa.unify_schemas(both, promote_options="permissive").field(0)
        except _MISFIT:
            merged[field.name] = field.with_type(pa.string())
    if absent := [name for name in (keep if isinstance(keep, list) else ()) if name not in (*merged, *_OURS)]:
        raise InputError(f"{where} has no column {absent[0]!r} to keep.")
    return [field for field in merged.values() if field.name not in _OURS]


def _values(batch: RecordBatch, names: list[str]) -> list[Any]:
    if isinstance(table := batch.records, pa.Table):
        return [table[name] if name in table.column_names else [None] * len(table) for name in names]
    records: list[dict[str, Any]] = [{}] * len(batch) if names else []
    for index in range(len(records)):
        with suppress(ValueError):
            records[index] = parse_record(batch.records[index])
    return [[record.get(name) for record in records] for name in names]


def _type_of(values: Any) -> pa.DataType:
    try:
        kind = (pa.array(values) if isinstance(values, list) else values).type
    except _MISFIT:
        return pa.string()
    # Parquet cannot hold an object without fields.
    return pa.string() if "struct<>" in str(kind) else kind
