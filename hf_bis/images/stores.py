"""The places that hold image files: a folder, a zip file and a Hub repo."""

import zipfile
import zlib
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import IO

from hf_bis.errors import InputError
from hf_bis.io.hub_files import HubFiles

ADVICE = "Pass the folder or zip file that holds the images as --images (images= in Python)."


def size_and_crc(content: bytes) -> tuple[int, int]:
    """What tells one file from another. A zip file lists both without being read."""
    return len(content), zlib.crc32(content)


class Store(ABC):
    """Files by their relative names."""

    names: frozenset[str]

    @abstractmethod
    def read(self, name: str) -> bytes:
        """A file's bytes."""

    def has(self, name: str) -> bool:
        """Whether there is such a file."""
        return name in self.names

    def has_folder(self, name: str) -> bool:
        """Whether there is such a folder."""
        return name in self._folders

    def fingerprint(self, name: str) -> tuple[int, int]:
        """A file's `size_and_crc`."""
        return size_and_crc(self.read(name))

    @cached_property
    def _folders(self) -> set[str]:
        parents = {name.rpartition("/")[0] for name in self.names}
        return {folder.as_posix() for parent in parents for folder in Path(parent, "_").parents}


class Folder(Store):
    """A folder, which is not listed, and out of which no link may lead."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        # A snapshot in the Hub cache links each of its files to the repo's blobs.
        repos = [up.parent for up in self.path.parents if up.name == "snapshots" and "--" in up.parent.name]
        self._allowed = (self.path, *(repo / "blobs" for repo in repos))

    def has(self, name: str) -> bool:
        if not (self.path / name).is_file():
            return False
        target = (self.path / name).resolve()
        if not any(target.is_relative_to(allowed) for allowed in self._allowed):
            raise InputError(f"Image {name} is a link to {target}, outside the image root {self.path}. {ADVICE}")
        return True

    def has_folder(self, name: str) -> bool:
        return (self.path / name).is_dir()

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()


class Zip(Store):
    """A zip file, read in place."""

    def __init__(self, path: Path | IO[bytes]) -> None:
        try:
            self._archive = zipfile.ZipFile(path)
        except zipfile.BadZipFile as error:
            raise InputError(f"{path} is not a whole zip file. {ADVICE}") from error
        self.names = frozenset(name for name in self._archive.namelist() if not name.endswith("/"))

    def read(self, name: str) -> bytes:
        try:
            return self._archive.read(name)
        except zipfile.BadZipFile as error:
            raise InputError(f"Image {name} is damaged in {self._archive.filename}: {error}.") from error

    def fingerprint(self, name: str) -> tuple[int, int]:
        entry = self._archive.getinfo(name)
        return entry.file_size, entry.CRC


class HubRepo(Store):
    """A commit of a dataset repo, whose files are downloaded as they are needed."""

    def __init__(self, location: str) -> None:
        self.files = HubFiles.at_location(location)
        self.names = frozenset(self.files.names())

    def read(self, name: str) -> bytes:
        return self.files.download(name).read_bytes()
