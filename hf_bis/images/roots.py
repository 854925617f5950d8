"""Finds the image that a data file names, inside a folder, a zip file or a Hub repo, and nowhere else."""

import os
import re
import zipfile
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, Protocol

from hf_bis.errors import InputError, MissingFileError
from hf_bis.images.references import ABSOLUTE_PATH, SEVERAL_ROOTS, RootSpec, path_parts

HUB_PREFIX = "hf://datasets/"
# Tokens stay out of references, which are stored in rows.
HUB_TOKENS: dict[str, str | bool | None] = {}

_ARCHIVE = "images.zip"
_VISUALPRM_FOLDER = "VisualPRM400K-v1.1-Raw"
_ADVICE = "Pass the folder or zip file that holds the images as --images (images= in Python)."


class _Store(Protocol):
    def has(self, name: str) -> bool: ...
    def has_folder(self, name: str) -> bool: ...
    def read(self, name: str) -> bytes: ...


class _Folder:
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
            raise InputError(f"Image {name} is a link to {target}, outside the image root {self.path}. {_ADVICE}")
        return True

    def has_folder(self, name: str) -> bool:
        return (self.path / name).is_dir()

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()


class _Listing:
    """A store whose file names are all known at once."""

    names: frozenset[str]

    @cached_property
    def _folders(self) -> set[str]:
        parents = {name.rpartition("/")[0] for name in self.names}
        return {folder.as_posix() for parent in parents for folder in Path(parent, "_").parents}

    def has(self, name: str) -> bool:
        return name in self.names

    def has_folder(self, name: str) -> bool:
        return name in self._folders


class _Zip(_Listing):
    def __init__(self, path: Path | IO[bytes]) -> None:
        try:
            self._archive = zipfile.ZipFile(path)
        except zipfile.BadZipFile as error:
            raise InputError(f"{path} is not a whole zip file. {_ADVICE}") from error
        self.names = frozenset(name for name in self._archive.namelist() if not name.endswith("/"))

    def read(self, name: str) -> bytes:
        try:
            return self._archive.read(name)
        except zipfile.BadZipFile as error:
            raise InputError(f"Image {name} is damaged in {self._archive.filename}: {error}.") from error


class _HubRepo(_Listing):
    def __init__(self, location: str) -> None:
        from huggingface_hub import HfApi

        self._repo_id, _, self._revision = location.removeprefix(HUB_PREFIX).partition("@")
        self._api = HfApi(token=HUB_TOKENS.get(location))
        self.names = frozenset(self._api.list_repo_files(self._repo_id, repo_type="dataset", revision=self._revision))

    def download(self, name: str) -> Path:
        return Path(str(self._api.hf_hub_download(self._repo_id, name, repo_type="dataset", revision=self._revision)))

    def open(self, name: str) -> IO[bytes]:
        from huggingface_hub import HfFileSystem

        url = f"{HUB_PREFIX}{self._repo_id}@{self._revision}/{name}"
        return HfFileSystem(token=self._api.token).open(url, "rb")

    def read(self, name: str) -> bytes:
        return self.download(name).read_bytes()


class ImageRoot:
    """The place that a corpus's image paths are relative to.

    Args:
        spec: The place.
        few: Only a few images will be read, so an archive on the Hub is read where it is and not downloaded.
    """

    def __init__(self, spec: RootSpec, *, few: bool = False) -> None:
        self._spec, self._few = spec, few
        self._store: _Store
        if spec == SEVERAL_ROOTS:
            raise InputError(f"This source's rows were merged from corpora with different image folders. {_ADVICE}")
        if spec.location.startswith(HUB_PREFIX):
            self._store = _HubRepo(spec.location)
        else:
            self._store = (_Zip if Path(spec.location).is_file() else _Folder)(Path(spec.location))

    def read(self, written: str) -> bytes:
        """The bytes of the image that a data file calls `written`."""
        store, name = self.find(written)
        return store.read(name)

    def find(self, written: str) -> tuple[_Store, str]:
        """Where `written` lies, without reading it."""
        parts, foreign = self._contained(written)
        for store in self._stores():
            names = self._rerooted(store, parts) if foreign else _relative_names(store, parts)
            if name := next(filter(store.has, names), None):
                return store, name
        raise MissingFileError(f"Image {written} is not in {self._spec.location}. {_ADVICE}")

    def _contained(self, written: str) -> tuple[tuple[str, ...], bool]:
        """The parts of a path that cannot leave the root, and whether it comes from another machine."""
        parts = path_parts(os.path.normpath(written.replace("\\", "/")))
        outside = InputError(f"Image {written} lies outside the image root {self._spec.location}. {_ADVICE}")
        if not re.match(ABSOLUTE_PATH, written):
            if not parts or parts[0] == "..":
                raise outside
            return parts, False
        if isinstance(self._store, _Folder) and (local := Path(written).resolve()).is_relative_to(self._store.path):
            return local.relative_to(self._store.path).parts, False
        if not self._spec.depth:
            raise outside
        return (parts[1:] if written[1:2] == ":" else parts), True

    def _rerooted(self, store: _Store, parts: tuple[str, ...]) -> Iterator[str]:
        for start in range(max(len(parts) - self._spec.depth, 0) + 1):
            yield from _relative_names(store, parts[start:])
            # The path's own folder is here without the file, so a shorter match would be another picture.
            if (folder := "/".join(parts[start:-1])) and any(map(store.has_folder, (folder, f"images/{folder}"))):
                return

    def _stores(self) -> Iterator[_Store]:
        yield self._store
        if self._archive:
            yield self._archive

    @cached_property
    def _archive(self) -> _Zip | None:
        if isinstance(self._store, _Zip) or not self._store.has(_ARCHIVE):
            return None
        if isinstance(self._store, _HubRepo):
            return _Zip(self._store.open(_ARCHIVE) if self._few else self._store.download(_ARCHIVE))
        return _Zip(Path(self._spec.location, _ARCHIVE))


def _relative_names(store: _Store, parts: tuple[str, ...]) -> Iterator[str]:
    """The names under which a relative path may lie, given how VisualPRM400K's images are packed and unpacked."""
    name, rest = "/".join(parts), "/".join(parts[1:])
    yield name
    if re.fullmatch(r"images/train-[^/]*", name):
        yield from (f"{top}nlvr2/{name}" for top in ("images/", f"{_VISUALPRM_FOLDER}/", ""))
    yield f"images/{rest if name.startswith(f'{_VISUALPRM_FOLDER}/') else name}"
    # The root may be the path's first folder itself, unless that folder lies inside it.
    if rest and parts[0] in ("images", _VISUALPRM_FOLDER) and not store.has_folder(parts[0]):
        yield rest


def open_root(spec: RootSpec) -> ImageRoot:
    """The root for `spec`, opened once per process: listing a large archive takes a second."""
    stamp = Path(spec.location).stat().st_mtime_ns if Path(spec.location).exists() else 0
    return _open_root(spec, os.getpid(), stamp)


@lru_cache(maxsize=64)
def _open_root(spec: RootSpec, _process: int, _stamp: int) -> ImageRoot:
    # Forked workers must not share a zip file's read position, and a replaced archive must be listed again.
    return ImageRoot(spec)
