"""Writes rows as Parquet shards that hold their images, or only name them, and no local path."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from hf_bis.data.datasets_api import require_storage_embed
from hf_bis.data.formats.writers import write_parquet
from hf_bis.errors import InputError
from hf_bis.hub.local_paths import check_no_local_paths
from hf_bis.images.embedding import embedded
from hf_bis.images.pictures import image_key
from hf_bis.images.references import ABSOLUTE_PATH, distinguishing_depth, path_parts, split_reference
from hf_bis.images.roots import find_image
from hf_bis.io.arrow import with_column


def write_shards(
    tables: Callable[[], Iterable[pa.Table]],
    features: dict[str, Any],
    folder: Path,
    *,
    embed_images: bool,
    max_bytes: int,
) -> tuple[list[Path], int]:
    """Check all rows and write them into `folder`, with about one row group in memory. Also returns their number."""
    prepared = embedded(tables()) if embed_images else _named(tables)
    paths: list[Path] = []
    rows = 0
    with tqdm(desc="Preparing shards", unit=" rows", delay=2, leave=False) as bar:

        def one_shard(first: pa.Table) -> Iterator[pa.Table]:
            nonlocal rows
            size = 0
            for table in chain([first], prepared):
                check_no_local_paths(table)
                yield table
                bar.update(len(table))
                rows += len(table)
                if (size := size + table.nbytes) >= max_bytes:
                    return

        for first in prepared:
            if media := [n for n in first.column_names if n != "images" and require_storage_embed(features.get(n))]:
                raise InputError(
                    f"The column {media[0]!r} would upload local paths, or unchecked pictures. Remove it, or "
                    'put its pictures in a column "images" of type List(Image()).'
                )
            paths.append(folder / f"{len(paths)}.parquet")
            write_parquet(paths[-1], one_shard(first), features)
    return paths, rows


def _named(tables: Callable[[], Iterable[pa.Table]]) -> Iterator[pa.Table]:
    def images_of(table: pa.Table) -> list[list[dict[str, Any]]]:
        return [each or [] for each in table["images"].to_pylist()] if "images" in table.column_names else []

    written = {
        split_reference(image["path"] or "")[1] for table in tables() for row in images_of(table) for image in row
    }
    depth = distinguishing_depth(written)
    named: dict[str, object] = {}

    def name_of(image: dict[str, Any]) -> str:
        name = _public_name(image["path"] or "", depth)
        identity = image_key(image) if image["bytes"] else split_reference(image["path"])[0]
        if not name or named.setdefault(name, identity) != identity:
            raise InputError(f"Different images have the name {name!r}, so the rows cannot be pushed without them.")
        return name

    for table in tables():
        rows = [list(map(name_of, row)) for row in images_of(table)]
        yield with_column(table, "images", pa.array(rows, pa.list_(pa.string()))) if rows else table


def _public_name(path: str, depth: int) -> str:
    """A path that finds the image under its root, with no more than `depth` of another machine's folder names."""
    root, written = split_reference(path)
    if root and not re.match(ABSOLUTE_PATH, written) and ".." not in path_parts(written):
        return written
    if root:
        with suppress(InputError):
            return find_image(root, written, in_place=True)[1]
    return "/".join(path_parts(written)[-max(root.depth if root else 1, depth) :])
