"""Remembers where the images of a subset that this user wrote are.

The record lives in the user's cache, not beside the subset, because a file from someone else must not be able to
name the folder that its images are read from.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash

from hf_bis.data.sources.finding import DataFile
from hf_bis.images.references import SEVERAL_ROOTS, RootSpec
from hf_bis.io.atomic import write_json


def remember_roots(subset: Path, roots: set[tuple[str, RootSpec]], *, keeps_sources: bool) -> None:
    """Record the image roots of the file `subset` as it is now.

    Args:
        subset: The file.
        roots: Pairs of a source and a root.
        keeps_sources: Whether the file names its rows' sources. If not, they will all load under its stem.
    """
    by_source: dict[str, RootSpec] = {}
    for source, root in roots:
        name = source if keeps_sources else DataFile(subset.name, "", "").stem
        # Paths are written without their root, so under two roots either could be the wrong picture.
        by_source[name] = root if by_source.get(name, root) == root else SEVERAL_ROOTS
    # Without the record the user passes --images, so a read-only cache is no reason to fail.
    with suppress(OSError):
        write_json(_record(subset), by_source)


def recall_roots(subset: Path) -> dict[str, RootSpec]:
    """Each source's image root, if this user wrote `subset` and it has not changed since."""
    record = _record(subset)
    return msgspec.json.decode(record.read_bytes(), type=dict[str, RootSpec]) if record.is_file() else {}


def _record(subset: Path) -> Path:
    # huggingface_hub's rule for its home, without the fifth of a second that importing it takes.
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    stat = subset.stat()
    # A rename keeps all three, so the subset can move within its file system.
    key = xxhash.xxh3_128_hexdigest(f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns}".encode())
    return Path(home).expanduser() / "hf_bis" / "image_roots" / f"{key}.json"
