"""Finds paths of this machine in rows that are about to be uploaded."""

import os
import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from hf_bis.data.formats.columns import IMAGE_EXTENSION
from hf_bis.errors import InputError
from hf_bis.images.references import ABSOLUTE_PATH, PROTOCOL

_SURELY = rf"(?i){ABSOLUTE_PATH}[^\n]*{IMAGE_EXTENSION}$|{PROTOCOL}://|file:///"
# In running text, a path counts only if its first folders are here: models write /mnt/data/image.png of their own.
_PERHAPS = r"""(?:^|[\s"'`(\[=:,])((?:[A-Za-z]:[/\\]|/)[\w.-]+[/\\][\w.-]+)"""
_EVERYWHERE = ("/usr/", "/bin/", "/dev/", "/etc/")


def check_no_local_paths(table: pa.Table) -> None:
    """Raise if any text outside the column `images`, however deeply nested, names a local file."""
    for name in [name for name in table.column_names if name != "images"]:
        for texts in (texts for chunk in table[name].chunks for texts in _texts(chunk)):
            found = texts.filter(pc.match_substring_regex(texts, _SURELY))[:1].to_pylist()
            likely = "\n".join(texts.filter(pc.match_substring_regex(texts, _PERHAPS)).to_pylist())
            paths = (path for path in {*re.findall(_PERHAPS, likely)} if not path.startswith(_EVERYWHERE))
            if found := found or list(filter(os.path.exists, paths)):
                raise InputError(
                    f"The column {name!r} would upload local paths, such as {found[0]:.80}. Remove or change it; "
                    'pictures belong in a column "images" of type List(Image()).'
                )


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
