"""Lets `datasets` decode and embed image references. setup.cfg registers it with fsspec."""

import io
from typing import Any

from fsspec import AbstractFileSystem

from hf_bis.errors import InputError
from hf_bis.images.pictures import read_image_bytes
from hf_bis.images.references import PROTOCOL, split_reference

_TYPICAL_BYTES = 100_000


class ImageFileSystem(AbstractFileSystem):
    """A read-only file system whose paths are image references."""

    protocol = PROTOCOL

    def glob(self, path: str, *_: Any, **__: Any) -> list[str]:
        """A star in a file's name is not a pattern."""
        return [path]

    def isdir(self, path: str) -> bool:
        return False

    def size(self, path: str) -> int:
        """For `datasets`' estimate of shard sizes, which must not fail on a missing image or download an archive."""
        root, _ = split_reference(path)
        if root is None or not root.is_local:
            return _TYPICAL_BYTES
        try:
            return len(read_image_bytes(path))
        except InputError:
            return 0

    def _open(self, path: str, mode: str = "rb", **_: Any) -> io.BytesIO:
        if mode != "rb":
            raise PermissionError("Image references are read-only.")
        return io.BytesIO(read_image_bytes(f"{PROTOCOL}://{path}"))
