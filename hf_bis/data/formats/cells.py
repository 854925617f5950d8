"""Values whose type varies from row to row, as text or as lists of images."""

import json
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from hf_bis.data.schema import IMAGE, make_lists


def text_array(values: list[Any]) -> pa.Array:
    """Values of any type as strings."""
    try:
        return pa.array(values, pa.string())
    except pa.ArrowTypeError:
        return pa.array([value if value is None else as_text(value) for value in values], pa.string())


def as_text(value: Any) -> str:
    """An id or an answer as text."""
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def image_array(values: list[Any], malformed: dict[int, str]) -> pa.Array:
    """Each row's images as a list. A row with something else gets none, and its cause in `malformed`."""
    plain = {*map(type, values)} == {str}
    lists = [] if plain else [value if type(value) is list else [value] if value else [] for value in values]
    paths = values if plain else list(chain.from_iterable(lists))
    if (plain or {*map(type, paths)} <= {str}) and all(paths):
        parts = [pa.nulls(len(paths), pa.binary()), pa.array(paths, pa.string())]
        counts = np.ones(len(values), np.int64) if plain else np.fromiter(map(len, lists), np.int64, len(lists))
        return make_lists(pa.StructArray.from_arrays(parts, fields=list(IMAGE)), counts)
    rows: list[Any] = []
    for index, value in enumerate(values):
        try:
            rows.append([] if value is None else image_entries(value))
        except ValueError as error:
            malformed.setdefault(index, str(error))
            rows.append([])
    return pa.array(rows, pa.list_(IMAGE))


def image_entries(value: Any) -> list[dict[str, Any]]:
    """A column's value (nothing, a path, an embedded image, or a list of them) as a list of `bytes` and `path`."""
    entries = []
    for each in value if isinstance(value, list) else [value]:
        entry = each if isinstance(each, dict) else {"bytes" if isinstance(each, bytes) else "path": each}
        data, path = entry.get("bytes"), entry.get("path")
        if not isinstance(data, bytes | None) or not isinstance(path, str | None) or entry.keys() - {"bytes", "path"}:
            raise ValueError(f"an image is a path or embedded bytes; found {each!r:.40}.")
        if data or path:
            entries.append({"bytes": data, "path": path})
    return entries
