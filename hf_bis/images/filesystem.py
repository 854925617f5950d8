"""Lets `datasets` decode and embed image references. setup.cfg registers it with fsspec."""

import io
from functools import cache
from typing import Any

from fsspec import AbstractFileSystem

from hf_bis.errors import InputError
from hf_bis.images.pictures import read_image_bytes
from hf_bis.images.references import PROTOCOL, split_reference
from hf_bis.images.roots import HUB_PREFIX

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
        if root is None or root.location.startswith(HUB_PREFIX):
            return _TYPICAL_BYTES
        try:
            return len(read_image_bytes(path))
        except InputError:
            return 0

    def _open(self, path: str, mode: str = "rb", **_: Any) -> io.BytesIO:
        if mode != "rb":
            raise PermissionError("Image references are read-only.")
        return io.BytesIO(read_image_bytes(f"{PROTOCOL}://{path}"))


@cache
def embed_image_lists_on_push() -> None:
    """Make `Dataset.push_to_hub` embed lists of undecoded images, as it documents and as it does for single ones.

    Its test for columns to embed drops `ignore_decode_attribute` inside a list (datasets 5.2), so it would upload
    the references, with their local paths, in place of the images.
    """
    from datasets import arrow_dataset, iterable_dataset
    from datasets.features.features import require_decoding, require_storage_embed

    def corrected(feature: Any, ignore_decode_attribute: bool = False) -> bool:
        return require_decoding(feature) or (ignore_decode_attribute and require_storage_embed(feature))

    arrow_dataset.require_decoding = iterable_dataset.require_decoding = corrected
