"""The stored recipe of a subset, and how a dataset carries the story of its rows."""

import json
import os
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

from hf_bis.errors import InputError, MissingFileError
from hf_bis.io.atomic import StrPath, write_json

if TYPE_CHECKING:
    from datasets import DatasetInfo

FORMAT_VERSION = 1

# `download_checksums` survives map and filter, and is the one field of a dataset's info that is never pushed.
_INFO_KEY = "hf_bis"


def read_recipe(path: StrPath) -> dict[str, Any]:
    """Read a recipe. Its paths, stored relative to it, come back absolute."""
    try:
        recipe = json.loads(Path(path).read_bytes())
    except FileNotFoundError as error:
        raise MissingFileError(f"The recipe {path} does not exist.") from error
    except ValueError as error:
        raise InputError(f"The recipe {path} is not valid JSON: {error}.") from error
    if not isinstance(recipe, dict) or "format_version" not in recipe:
        raise InputError(f"{path} is not an hf_bis recipe.")
    if recipe["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {recipe['format_version']}, and this release of hf_bis reads version "
            f"{FORMAT_VERSION}. Upgrade hf_bis."
        )
    kinds = {"inputs": list, "read": dict, "select": dict, "corpus": dict, "subset": dict}
    if wrong := [key for key, kind in kinds.items() if not isinstance(recipe.get(key), kind)]:
        raise InputError(f"The recipe {path} has no valid {wrong[0]!r}.")
    folder = Path(path).absolute().parent
    return _map_paths(recipe, lambda stored: os.path.normpath(folder / stored))


def write_recipe(path: Path, recipe: dict[str, Any]) -> None:
    """Write a recipe with its paths relative to it, so that it can move together with its corpus."""
    write_json(path, _map_paths(recipe, lambda local: Path(os.path.relpath(local, path.absolute().parent)).as_posix()))


def public_recipe(recipe: dict[str, Any]) -> dict[str, Any]:
    """The recipe with only the last name of each local path."""
    return _map_paths(recipe, lambda local: PureWindowsPath(local).name)


def story_of(dataset: Any) -> dict[str, Any]:
    """What hf_bis recorded about where a dataset's rows came from; nothing for a dataset made by other means."""
    return (getattr(getattr(dataset, "info", None), "download_checksums", None) or {}).get(_INFO_KEY, {})


def tell_story(info: "DatasetInfo", story: dict[str, Any]) -> "DatasetInfo":
    """Record `story` in a dataset's info."""
    info.download_checksums = {_INFO_KEY: story}
    return info


def _map_paths(value: Any, change: Any) -> Any:
    if isinstance(value, list):
        return [_map_paths(each, change) for each in value]
    if not isinstance(value, dict):
        return value
    mapped = {key: each if key == "columns" else _map_paths(each, change) for key, each in value.items()}
    return mapped | {key: change(value[key]) for key in ("path", "images") if isinstance(value.get(key), str)}
