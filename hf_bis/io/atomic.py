"""Outputs that appear whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from hf_bis.errors import InputError

StrPath = str | os.PathLike[str]


def output_path(path: StrPath) -> Path:
    """The file that the user named as an output."""
    if os.fspath(path).endswith(("/", os.sep)) or Path(path).expanduser().is_dir():
        raise InputError(f"The output {path} is a folder; name a file in it.")
    return Path(path).expanduser()


def output_folder(path: StrPath) -> Path:
    """The folder that the user named as an output."""
    folder = Path(path).expanduser()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"The output {folder} is a file; name a folder.")
    return folder


@contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """Yield a hidden scratch folder inside `folder`, from which a rename cannot cross file systems."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
        yield Path(scratch)


@contextmanager
def whole_file(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` when the block ends without an error."""
    target = output_path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is not an ordinary file; give the name of a file to write.")
    with staging_folder(target.parent) as scratch:
        yield scratch / target.name
        (scratch / target.name).replace(target)


def write_bytes(path: StrPath, content: bytes) -> None:
    """Write a file."""
    with whole_file(path) as partial:
        partial.write_bytes(content)


def write_text(path: StrPath, text: str) -> None:
    """Write UTF-8 text."""
    write_bytes(path, text.encode())


def write_json(path: StrPath, value: object) -> None:
    """Write indented JSON. Dataclasses become objects, and NaN and infinities become null."""
    write_text(path, msgspec.json.format(msgspec.json.encode(value)).decode() + "\n")


def stamp_of(path: StrPath) -> tuple[int, ...]:
    """Values that change when a file does. The first is its size."""
    stat = Path(path).stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def check_version(path: StrPath, found: object, latest: int) -> None:
    """Raise unless this release reads a stored file's format version."""
    if found not in range(1, latest + 1):
        raise InputError(
            f"{path} has format version {found}, and this release of hf_bis reads versions up to {latest}. "
            "Upgrade hf_bis."
        )
