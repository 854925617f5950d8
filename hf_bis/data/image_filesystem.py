"""Lets `datasets` decode and embed image references. setup.cfg registers it with fsspec."""

import io
from typing import Any

from fsspec import AbstractFileSystem

from hf_bis.data.image_references import PROTOCOL
from hf_bis.data.images import read_image_bytes


class ImageFileSystem(AbstractFileSystem):
    """A read-only file system whose paths are image references."""

    protocol = PROTOCOL

    def glob(self, path: str, *_: Any, **__: Any) -> list[str]:
        """A star in a file's name is not a pattern."""
        return [path]

    def isdir(self, path: str) -> bool:
        return False

    def _open(self, path: str, mode: str = "rb", **_: Any) -> io.BytesIO:
        if mode != "rb":
            raise PermissionError("Image references are read-only.")
        return io.BytesIO(read_image_bytes(f"{PROTOCOL}://{path}"))
