"""Puts the pictures that rows name into the rows."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import pyarrow as pa

from hf_bis.errors import InputError
from hf_bis.images.columns import IMAGE
from hf_bis.images.pictures import check_image, image_name, read_image_bytes
from hf_bis.images.references import path_parts
from hf_bis.io.arrow import with_column

_TABLE_BYTES = 4 << 20


def embedded(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows, a few at a time, with each image's checked bytes and only the name of its file."""

    @lru_cache(maxsize=8)
    def entry(path: str | None, data: bytes | None) -> dict[str, Any]:
        image = {"path": path, "bytes": data}
        check_image(content := read_image_bytes(image), image_name(image))
        return {"bytes": content, "path": path_parts(path)[-1] if path else None}

    for table in tables:
        if "images" not in table.column_names:
            yield table
            continue
        start, size = 0, 0
        rows: list[list[dict[str, Any]]] = []
        for index, images in enumerate(table["images"]):
            try:
                rows.append([entry(image["path"], image["bytes"]) for image in images.as_py() or ()])
            except InputError as error:
                question = table["question"][index].as_py() if "question" in table.column_names else None
                raise type(error)(f"The question {question!r:.60}: {error}" if question else error) from error
            size += sum(len(image["bytes"]) for image in rows[-1])
            if size >= _TABLE_BYTES or index == len(table) - 1:
                yield with_column(table.slice(start, len(rows)), "images", pa.array(rows, pa.list_(IMAGE)))
                start, size, rows = index + 1, 0, []
