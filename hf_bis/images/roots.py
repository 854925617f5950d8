"""Finds the image that a data file names, inside a folder, a zip file or a Hub repo, and nowhere else."""

import os
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path

from hf_bis.errors import InputError, MissingFileError
from hf_bis.images.references import ABSOLUTE_PATH, NOWHERE, RootSpec, path_parts
from hf_bis.images.stores import ADVICE, Folder, HubRepo, Store, Zip

_ARCHIVE = "images.zip"
_VISUALPRM_FOLDER = "VisualPRM400K-v1.1-Raw"


class ImageRoot:
    """The place that a corpus's image paths are relative to.

    Args:
        spec: The place.
        in_place: Only a few images will be read, so an archive on the Hub is read where it is and not downloaded.
    """

    def __init__(self, spec: RootSpec, *, in_place: bool = False) -> None:
        self._spec, self._in_place = spec, in_place
        path = Path(spec.location)
        self._store = (Zip if path.is_file() else Folder)(path) if spec.is_local else HubRepo(spec.location)

    def find(self, written: str) -> tuple[Store, str]:
        """Where `written` lies, without reading it."""
        parts, foreign = self._contained(written)
        for store in self._stores():
            names = self._rerooted(store, parts) if foreign else _relative_names(store, parts)
            if name := next(filter(store.has, names), None):
                return store, name
        raise MissingFileError(f"Image {written} is not in {self._spec.location}. {ADVICE}")

    def _contained(self, written: str) -> tuple[tuple[str, ...], bool]:
        """The parts of a path that cannot leave the root, and whether it comes from another machine."""
        parts = path_parts(os.path.normpath(written.replace("\\", "/")))
        outside = InputError(f"Image {written} lies outside the image root {self._spec.location}. {ADVICE}")
        if not re.match(ABSOLUTE_PATH, written):
            if not parts or parts[0] == "..":
                raise outside
            return parts, False
        if isinstance(self._store, Folder) and (local := Path(written).resolve()).is_relative_to(self._store.path):
            return local.relative_to(self._store.path).parts, False
        if not self._spec.depth:
            raise outside
        return (parts[1:] if written[1:2] == ":" else parts), True

    def _rerooted(self, store: Store, parts: tuple[str, ...]) -> Iterator[str]:
        for start in range(max(len(parts) - self._spec.depth, 0) + 1):
            yield from _relative_names(store, parts[start:])
            # The path's own folder is here without the file, so a shorter match would be another picture.
            if (folder := "/".join(parts[start:-1])) and any(map(store.has_folder, (folder, f"images/{folder}"))):
                return

    def _stores(self) -> Iterator[Store]:
        yield self._store
        if self._archive:
            yield self._archive

    @cached_property
    def _archive(self) -> Zip | None:
        if isinstance(self._store, Zip) or not self._store.has(_ARCHIVE):
            return None
        if isinstance(self._store, HubRepo):
            return Zip((self._store.files.open if self._in_place else self._store.files.download)(_ARCHIVE))
        return Zip(Path(self._spec.location, _ARCHIVE))


def _relative_names(store: Store, parts: tuple[str, ...]) -> Iterator[str]:
    """The names under which a relative path may lie, given how VisualPRM400K's images are packed and unpacked."""
    name, rest = "/".join(parts), "/".join(parts[1:])
    yield name
    if re.fullmatch(r"images/train-[^/]*", name):
        yield from (f"{top}nlvr2/{name}" for top in ("images/", f"{_VISUALPRM_FOLDER}/", ""))
    yield f"images/{rest if name.startswith(f'{_VISUALPRM_FOLDER}/') else name}"
    # The root may be the path's first folder itself, unless that folder lies inside it.
    if rest and parts[0] in ("images", _VISUALPRM_FOLDER) and not store.has_folder(parts[0]):
        yield rest


def find_image(spec: RootSpec, written: str, *, in_place: bool = False) -> tuple[Store, str]:
    """Where an image lies. Each root is opened once per process, because listing a large archive takes a second."""
    if spec == NOWHERE:
        raise MissingFileError(f"Image {written} is not with its data, and where it lies is not known. {ADVICE}")
    stamp = Path(spec.location).stat().st_mtime_ns if Path(spec.location).exists() else 0
    return _open_root(spec, in_place, os.getpid(), stamp).find(written)


def is_loose(spec: RootSpec) -> bool:
    """Whether a local root holds its images as files, and not in an archive."""
    return not (Path(spec.location).is_file() or Path(spec.location, _ARCHIVE).is_file())


@lru_cache(maxsize=64)
def _open_root(spec: RootSpec, in_place: bool, _process: int, _stamp: int) -> ImageRoot:
    # Forked workers must not share a zip file's read position, and a replaced archive must be listed again.
    return ImageRoot(spec, in_place=in_place)
