"""Finds missing images before a long job starts."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from hf_bis.data.schema import image_parts, list_offsets
from hf_bis.errors import InputError, MissingFileError
from hf_bis.images.references import split_reference
from hf_bis.images.roots import open_root


def check_exists(path: str) -> None:
    """Raise unless the image reference or path names a file. The file is not opened."""
    root, written = split_reference(path)
    if root:
        open_root(root).find(written)
    elif not Path(written).is_file():
        raise MissingFileError(f"Image {written} does not exist.")


def check_rollout_images(tables: Iterable[pa.Table], every: int) -> int:
    """Look for one image in `every`, and raise, naming the rollout, if it is missing.

    Returns:
        How many images the rows name.
    """
    total = 0
    for table in tables:
        data, paths, counts = image_parts(table)
        total += len(paths)
        for path in paths.filter(data.is_null()).unique().to_pylist()[::every]:
            try:
                check_exists(path)
            except InputError as error:
                row = int(list_offsets(counts).searchsorted(paths.index(path).as_py(), side="right")) - 1
                raise type(error)(f"Rollout {table['id'][row]} of {table['source'][row]}: {error}") from error
    return total
