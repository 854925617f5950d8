"""Finds paths of this machine in rows that are about to be uploaded."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from hf_bis.data.formats.columns import IMAGE_EXTENSION
from hf_bis.errors import InputError
from hf_bis.images.references import ABSOLUTE_PATH, PROTOCOL

_IMAGE_PATH = rf"(?i){ABSOLUTE_PATH}[^\n]*{IMAGE_EXTENSION}$|{PROTOCOL}://"
# In running text a path counts only if it leads into a folder here: models write /mnt/data/image.png of their own.
_FOLDERS = r"(?:^|file://|[^A-Za-z0-9_./\\])((?:[A-Za-z]:[/\\]|/)[\w.-]+[/\\][\w.-]+)"
_EVERYWHERE = re.compile(r"/(usr|bin|dev|etc|lib|proc|sys|var/log|mnt/data)\b")


def check_no_local_paths(table: pa.Table) -> None:
    """Raise if any text outside the column `images`, however deeply nested, names a local file."""
    for name in [name for name in table.column_names if name != "images"]:
        for texts in (texts for chunk in table[name].chunks for texts in _texts(chunk)):
            found = [] if name in ("question", "steps") else _matching(texts, _IMAGE_PATH)
            paths = {path for text in _matching(texts, _FOLDERS) for path in re.findall(_FOLDERS, text)}
            if found := found or sorted(filter(_is_local, paths)):
                raise InputError(
                    f"The column {name!r} would upload local paths, such as {found[0]:.80}. Remove or change it; "
                    'pictures belong in a column "images" of type List(Image()).'
                )


def _is_local(path: str) -> bool:
    return not _EVERYWHERE.match(path) and (os.path.exists(path) or Path(path).parent == Path.home())  # noqa: PTH110


def _matching(texts: pa.Array, pattern: str) -> list[str]:
    return texts.filter(pc.match_substring_regex(texts, pattern)).to_pylist()


def _texts(array: pa.Array) -> Iterator[pa.Array]:
    if isinstance(array, pa.ExtensionArray | pa.DictionaryArray):
        yield from _texts(array.storage if isinstance(array, pa.ExtensionArray) else array.dictionary)
    elif isinstance(array, pa.MapArray):
        yield from _texts(array.values)
    elif pa.types.is_nested(array.type):
        for part in array.flatten() if pa.types.is_struct(array.type) else [array.flatten()]:
            yield from _texts(part)
    elif array.type in (pa.string(), pa.large_string()):
        yield array
