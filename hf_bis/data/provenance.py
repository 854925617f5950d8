"""Where rows came from: the one record that datasets, recipes and cards carry."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from hf_bis.data.hashes import Checksum
from hf_bis.errors import InputError, MissingFileError
from hf_bis.images.references import RootSpec
from hf_bis.io.atomic import StrPath, check_version, write_json

FORMAT_VERSION = 2
RECIPE_SUFFIX = ".recipe.json"

_MOST_SOURCES = 256


class InputFile(Struct, frozen=True):
    """A file that was read: its last name, the hash of its decompressed bytes, and the source of its rows."""

    name: str
    xxh3_128: str | None = None
    rows: int = 0
    source: str | None = None


class Input(Struct, frozen=True, omit_defaults=True):
    """One thing that the user named: a `path`, or a `repo_id` at a commit. With neither, it is not known."""

    path: str | None = None
    repo_id: str | None = None
    revision: str | None = None
    config_name: str | None = None
    split: str | None = None
    license: str | list[str] | None = None
    license_name: str | None = None
    license_link: str | None = None
    files: list[InputFile] = []


class Reading(Struct, frozen=True):
    """The options of `load_rollouts` that decide what the rows hold."""

    columns: dict[str, str | None] = {}
    on_invalid: str = "error"
    images: str | None = None
    keep_columns: list[str] | bool = False


class Digest(Struct, frozen=True):
    """Some rollouts, in any order. `digest` covers their text and score sums; `content`, from version 2 on, all."""

    rows: int
    digest: str
    content: str | None = None


class Exclusion(Struct, frozen=True):
    """A benchmark, and the hashes of the corpus's rollouts that are of its questions."""

    inputs: list[Input]
    questions: int
    rollouts: list[str]
    local_files: list[str] = []


class Written(Struct, frozen=True):
    """How a subset was stored.

    Attributes:
        files: The hashes of its files.
        image_roots: Where the images of each source are; under "", those of all others.
        signature: Shows that this user wrote those files with those roots.
    """

    format: str = "hf-bis"
    labels: str = "hard"
    label_threshold: float = 0.0
    embed_images: bool = False
    files: list[str] = []
    image_roots: dict[str, RootSpec] = {}
    signature: str | None = None


class Recipe(Struct, frozen=True):
    """How a subset was chosen. With `changed`, its corpus was not the rows of its inputs as they are read."""

    format_version: int
    hf_bis_version: str
    inputs: list[Input]
    read: Reading
    select: dict[str, Any]
    corpus: Digest
    subset: Digest
    changed: bool = False
    exclude: Exclusion | None = None
    left_out: dict[str, int] = {}
    output: Written | None = None


class Provenance(Struct, frozen=True):
    """What is known of some rows.

    Attributes:
        local_files: The files that they were read from.
        skipped: How many malformed rows were left out.
        selected_by: The recipe that chose them.
        checksum: The rows that all this was said of.
        sources: Their sources, unless those are very many.
        is_selection: Whether they are `selected_by`'s choice from the inputs, and not all of those.
        changed: Whether rows were since added, removed or edited, or that could not be checked.
        reordered: Whether they were since put in another order.
    """

    inputs: list[Input] = []
    read: Reading = field(default_factory=Reading)
    local_files: list[str] = []
    skipped: int = 0
    selected_by: Recipe | None = None
    checksum: Checksum = Checksum()
    sources: list[str] = []
    is_selection: bool = False
    changed: bool = False
    reordered: bool = False

    def as_of(self, now: Checksum, sources: list[str]) -> "Provenance":
        """What still holds of the rows as they are now."""
        then, inputs = self.checksum, self.inputs
        if inputs and (0 < then.rows < now.rows or (self.sources and not {*sources} <= {*self.sources})):
            inputs = [*inputs, Input()]
        changed = self.changed or (now.rows, now.total) != (then.rows, then.total)
        return replace(self, inputs=inputs, checksum=now, changed=changed, reordered=self.reordered or now != then)

    def __add__(self, after: "Provenance") -> "Provenance":
        return Provenance(
            self.inputs + [each for each in after.inputs if each not in self.inputs],
            self.read,
            self.local_files + after.local_files,
            self.skipped + after.skipped,
            checksum=self.checksum + after.checksum,
            sources=source_names(self.sources + after.sources) if self.sources and after.sources else [],
            changed=self.read != after.read or any(each.changed or each.is_selection for each in (self, after)),
            reordered=self.reordered or after.reordered,
        )


Record = TypeVar("Record", Recipe, Provenance)


def source_names(sources: Iterable[str]) -> list[str]:
    """`Provenance.sources`."""
    return sorted(distinct) if len(distinct := set(sources)) <= _MOST_SOURCES else []


def read_recipe(path: StrPath) -> Recipe:
    """Read a recipe. Its paths, stored relative to it, come back absolute."""
    try:
        stored = msgspec.json.decode(Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf"))
    except FileNotFoundError as error:
        raise MissingFileError(f"The recipe {path} does not exist.") from error
    except msgspec.DecodeError as error:
        raise InputError(f"The recipe {path} is not valid JSON: {error}.") from error
    recipe = as_recipe(stored, path)
    # Version 1 did not resolve links in its own folder's path.
    folder = (Path(path).absolute() if recipe.format_version == 1 else Path(path).resolve()).parent
    return _map_paths(recipe, lambda relative: os.path.normpath(folder / relative))


def as_recipe(stored: Any, where: StrPath) -> Recipe:
    """A recipe of any format version from its JSON value."""
    if not isinstance(stored, dict) or "format_version" not in stored:
        raise InputError(f"{where} is not an hf_bis recipe.")
    check_version(where, stored["format_version"], FORMAT_VERSION)
    try:
        return msgspec.convert(stored, Recipe)
    except msgspec.ValidationError as error:
        raise InputError(f"The recipe {where} is damaged: {error}.") from error


def write_recipe(path: Path, recipe: Recipe) -> None:
    """Write a recipe with its paths relative to it, so that it can move together with its corpus."""
    write_json(path, _map_paths(recipe, lambda local: Path(os.path.relpath(local, path.resolve().parent)).as_posix()))


def public(record: Record) -> Record:
    """The record with only the last name of each local path."""
    return _map_paths(record, lambda local: PureWindowsPath(local).name)


def _map_paths(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_map_paths(each, change) for each in value]
    if isinstance(value, dict):
        return {key: _map_paths(each, change) for key, each in value.items()}
    if isinstance(value, RootSpec):
        return RootSpec(change(value.location), value.depth) if value.is_local else value
    if not isinstance(value, Struct):
        return value
    fields = {name: _map_paths(each, change) for name, each in msgspec.structs.asdict(value).items()}
    fields |= {name: change(fields[name]) for name in ("path", "images") if fields.get(name)}
    return type(value)(**fields | ({"local_files": []} if "local_files" in fields else {}))
