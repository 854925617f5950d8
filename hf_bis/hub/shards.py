"""Writes rows as Parquet shards that hold their images, or only name them, and no local path."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from hf_bis.data.formats.writers import ROW_GROUP_BYTES, write_parquet
from hf_bis.data.schema import IMAGE, features_of
from hf_bis.errors import InputError
from hf_bis.images.pictures import check_image, image_key, read_image_bytes
from hf_bis.images.references import ABSOLUTE_PATH, distinguishing_depth, path_parts, split_reference
from hf_bis.images.roots import open_root


def write_shards(
    tables: Callable[[], Iterable[pa.Table]], folder: Path, *, embed_images: bool, max_shard_bytes: int
) -> list[Path]:
    """Write all rows into `folder`, holding about one row group in memory. Each embedded image is checked."""
    prepared = _embedded(tables()) if embed_images else _named(tables)
    paths: list[Path] = []
    with tqdm(desc="Preparing shards", unit=" rows", delay=2, leave=False) as bar:

        def one_shard(first: pa.Table) -> Iterator[pa.Table]:
            size = 0
            for table in chain([first], prepared):
                yield table
                bar.update(len(table))
                if (size := size + table.nbytes) >= max_shard_bytes:
                    return

        for first in prepared:
            features = features_of(first.schema, decode_images=True)
            paths.append(folder / f"{len(paths)}.parquet")
            write_parquet(
                paths[-1], one_shard(first), {"huggingface": json.dumps({"info": {"features": features.to_dict()}})}
            )
    return paths


def _embedded(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    @lru_cache(maxsize=8)
    def content(path: str | None, data: bytes | None) -> bytes:
        data = read_image_bytes({"path": path, "bytes": data})
        check_image(data, split_reference(path or "(embedded)")[1])
        return data

    for table in tables:
        if "images" not in table.column_names:
            yield table
            continue
        start, size = 0, 0
        rows: list[list[dict[str, Any]]] = []
        for index, images in enumerate(table["images"]):
            try:
                rows.append(
                    [
                        {"bytes": content(image["path"], image["bytes"]), "path": _file_name(image["path"])}
                        for image in images.as_py() or ()
                    ]
                )
            except InputError as error:
                name = f"Rollout {table['id'][index]}" if "id" in table.column_names else "A row"
                raise type(error)(f"{name}: {error} Nothing was pushed.") from error
            size += sum(len(image["bytes"]) for image in rows[-1])
            if size >= ROW_GROUP_BYTES // 4 or index == len(table) - 1:
                yield _with_images(table.slice(start, len(rows)), pa.array(rows, pa.list_(IMAGE)))
                start, size, rows = index + 1, 0, []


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
        yield _with_images(table, pa.array(rows, pa.list_(pa.string()))) if rows else table


def _with_images(table: pa.Table, images: pa.Array) -> pa.Table:
    return table.set_column(table.column_names.index("images"), "images", images)


def _file_name(path: str | None) -> str | None:
    return path_parts(path)[-1] if path else None


def _public_name(path: str, depth: int) -> str:
    """A path that finds the image under its root, with no more than `depth` of another machine's folder names."""
    root, written = split_reference(path)
    if root and not re.match(ABSOLUTE_PATH, written) and ".." not in path_parts(written):
        return written
    if root:
        with suppress(InputError):
            return open_root(root).find(written)[1]
    return "/".join(path_parts(written)[-max(root.depth if root else 1, depth) :])
