"""The columns of a batch, by the names that layouts use, whether it holds decoded records or an Arrow table."""

import json
from abc import ABC, abstractmethod
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_bis.data.formats.columns import Names
from hf_bis.images.columns import IMAGE, image_entries
from hf_bis.io.arrow import list_lengths, make_lists, single


class Cells(ABC):
    """Where a column has several names, each row gets the value under the first that has one."""

    @abstractmethod
    def objects(self, name: str) -> list[Any]:
        """Python values."""

    @abstractmethod
    def lists(self, name: str, kind: pa.DataType, repeat: np.ndarray | None = None) -> pa.Array:
        """Lists of `kind`. With `repeat`, a row may hold one value in place of that many, or none."""

    @abstractmethod
    def fields(self, name: str, **kinds: pa.DataType) -> tuple[list[pa.Array], np.ndarray]:
        """Of a column of lists of objects: each field's flattened values, and the lists' lengths."""

    def texts(self, name: str) -> pa.Array:
        """Values of any type as strings."""
        return text_array(self.objects(name))

    def images(self, malformed: dict[int, str]) -> pa.Array:
        """Each row's images as a list. A row with something else gets none, and its cause in `malformed`."""
        values = self.objects("images")
        plain = {*map(type, values)} == {str}
        lists = [] if plain else [value if type(value) is list else [value] if value else [] for value in values]
        paths = values if plain else list(chain.from_iterable(lists))
        if (plain or {*map(type, paths)} <= {str}) and all(paths):
            texts = pa.array(paths, pa.string())
            if not pc.starts_with(texts, "data:").true_count:
                entries = pa.StructArray.from_arrays([pa.nulls(len(paths), pa.binary()), texts], fields=IMAGE)
                return make_lists(entries, np.ones(len(values), np.int64) if plain else _lengths(lists))
        rows: list[Any] = []
        for index, value in enumerate(values):
            try:
                rows.append(image_entries(value))
            except ValueError as error:
                malformed.setdefault(index, str(error))
                rows.append([])
        return pa.array(rows, pa.list_(IMAGE))


class RecordCells(Cells):
    """Decoded records. `fields` gives the attribute for each of a file's names."""

    def __init__(self, records: list[Any], names: Names, fields: dict[str, str]) -> None:
        self._records, self._names, self._fields = records, names, fields

    def objects(self, name: str) -> list[Any]:
        found: list[Any] = []
        for each in self._names[name]:
            more = list(map(attrgetter(self._fields[each]), self._records))
            if any(more) or more.count(None) < len(more):
                more = _coalesced(found, more) if found else more
                found = (
                    list(map(_unpacked, more))
                    if each != self._names[name][0] and msgspec.Raw in map(type, more)
                    else more
                )
                if all(found):
                    break
        return found or [None] * len(self._records)

    def lists(self, name: str, kind: pa.DataType, repeat: np.ndarray | None = None) -> pa.Array:
        values = self.objects(name)
        if repeat is not None:
            values = [[each] * n if isinstance(each, int) else each for each, n in zip(values, repeat, strict=True)]
            return pa.array(values, pa.list_(kind))
        return list_array([each or [] for each in values], kind)

    def fields(self, name: str, **kinds: pa.DataType) -> tuple[list[pa.Array], np.ndarray]:
        lists = [each or () for each in self.objects(name)]
        flat = list(chain.from_iterable(lists))
        return [pa.array(list(map(attrgetter(key), flat)), kind) for key, kind in kinds.items()], _lengths(lists)


class TableCells(Cells):
    """A table, without a trip through Python objects. Raises `pa.ArrowException` for a type that needs that trip."""

    def __init__(self, table: pa.Table, names: Names) -> None:
        self._rows = len(table)
        self._columns = {
            name: [table[each] for each in own if each in table.column_names and table[each].null_count < len(table)]
            for name, own in names.items()
        }
        if any(isinstance(each.type, pa.JsonType) for own in self._columns.values() for each in own):
            raise pa.ArrowNotImplementedError

    def objects(self, name: str) -> list[Any]:
        found = [None] * self._rows
        for column in self._columns[name]:
            found = _coalesced(found, column.to_pylist())
        return found

    def lists(self, name: str, kind: pa.DataType, repeat: np.ndarray | None = None) -> pa.Array:
        if not self._columns[name]:
            return pa.nulls(self._rows, pa.list_(kind))
        column = self._only(name)
        if column.type == pa.list_(kind):
            return column
        return make_lists(_cast(pc.list_flatten(column), kind), list_lengths(column))

    def fields(self, name: str, **kinds: pa.DataType) -> tuple[list[pa.Array], np.ndarray]:
        column = self._only(name)
        flat = pc.list_flatten(column)
        if not pa.types.is_struct(flat.type):
            raise pa.ArrowNotImplementedError
        found = dict(zip(flat.type.names, flat.flatten(), strict=True))
        return [_cast(found.get(key, pa.nulls(len(flat))), kind) for key, kind in kinds.items()], list_lengths(column)

    def texts(self, name: str) -> pa.Array:
        plain = len(self._columns[name]) == 1 and self._only(name).type == pa.string()
        return self._only(name) if plain else super().texts(name)

    def images(self, malformed: dict[int, str]) -> pa.Array:
        plain = len(self._columns["images"]) == 1 and self._only("images").type == pa.list_(IMAGE)
        return self._only("images") if plain else super().images(malformed)

    def _only(self, name: str) -> pa.Array:
        if len(self._columns[name]) != 1:
            raise pa.ArrowNotImplementedError
        return single(self._columns[name][0])


def list_array(lists: list[Any], kind: pa.DataType) -> pa.Array:
    """Python lists as an Arrow column."""
    return make_lists(pa.array(list(chain.from_iterable(lists)), kind), _lengths(lists))


def text_array(values: list[Any]) -> pa.Array:
    """Values of any type as strings."""
    kinds = {*map(type, values)}
    if kinds <= {str, type(None)}:
        return pa.array(values, pa.string())
    if kinds <= {str, int}:
        return pa.array(list(map(str, values)), pa.string())
    return pa.array([None if value is None or value != value else as_text(value) for value in values], pa.string())


def as_text(value: Any) -> str:
    """An id or an answer as text."""
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict | bool) else str(value)


def _cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if kind == pa.string() and values.type not in (pa.string(), pa.large_string(), pa.null()):
        raise pa.ArrowNotImplementedError
    return values.cast(kind)


def _coalesced(first: list[Any], second: list[Any]) -> list[Any]:
    pairs = zip(first, second, strict=True)
    return [new if old in (None, "", []) and new is not None else old for old, new in pairs]


def _lengths(lists: list[Any]) -> np.ndarray:
    return np.fromiter(map(len, lists), np.int64, len(lists))


def _unpacked(value: Any) -> Any:
    return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value
