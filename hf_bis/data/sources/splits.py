"""Which split a file is in, and which split is read."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from posixpath import commonpath
from typing import Any, Literal

from hf_bis.data.sources.files import PACKED
from hf_bis.errors import InputError

# What the rows are for. Curation takes a corpus that has only a test split; training does not.
Purpose = Literal["curation", "training", "evaluation", "exclusion"]
Splits = dict[str, list[str]]

# The words of `datasets`, to which a test holds them, and MathVista's. A name that has several is in the first split.
_KEYWORDS = {
    "test": ("test", "testing", "eval", "evaluation"),
    "testmini": ("testmini",),
    "validation": ("validation", "valid", "dev", "val"),
    "train": ("train", "training"),
}
_HELD_OUT = tuple(_KEYWORDS)[:-1]
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")


def split_of(name: str) -> str | None:
    """The split that a relative path names, in any letter case, if it names one."""
    *folders, file = name.lower().split("/")
    # mmlu_eval/train.jsonl is for training, and test/train.jsonl is not.
    is_train = re.fullmatch(rf"train(ing)?(-\d+-of-\d+[^.]*)?\.\w+{PACKED}", file)
    words = {*folders, "train"} if is_train else _words(name)
    known = (split for split, own in _KEYWORDS.items() if words & {*own})
    return next(known, (match := _SHARD.fullmatch(name)) and match[1])


def implied_splits(names: Collection[str]) -> Splits:
    """Files by their names. One that names no split is for training, as most of VisualPRM400K's are."""
    # A folder that holds everything, like eval_data/ in a zip file, must not hide the splits inside it.
    shared = len(commonpath(names)) if len(names) > 1 else 0
    inner = {name: split_of(name[shared:]) for name in names}
    splits: Splits = {}
    for name in names:
        splits.setdefault((inner[name] if any(inner.values()) else split_of(name)) or "train", []).append(name)
    return splits


def data_dir(config: dict[str, Any]) -> str:
    """What the paths of a config's files start with."""
    return f"{config['data_dir'].rstrip('/')}/".removeprefix("./") if config.get("data_dir") else ""


def declared_patterns(config: dict[str, Any]) -> Splits:
    """The patterns of each split of a card's config, from the top of the repo."""
    if not config.get("data_files"):
        return {}
    from hf_bis.data.datasets_api import sanitize_patterns

    try:
        patterns = sanitize_patterns(config["data_files"])
    except (ValueError, TypeError) as error:
        raise InputError(f"The data_files in README.md are malformed: {error}") from error
    return {split: [(data_dir(config) + each).removeprefix("./") for each in own] for split, own in patterns.items()}


def declared_splits(config: dict[str, Any], names: Collection[str]) -> Splits:
    """The files of each split of a card's config; nothing if it leaves them to their names."""
    return {
        split: [name for name in names if any(_matches(name.split("/"), each.split("/")) for each in patterns)]
        for split, patterns in declared_patterns(config).items()
    }


def choose_config(where: str, header: dict[str, Any], wanted: str | None) -> dict[str, Any]:
    """The config that a card's header gives under that name, or by default; nothing if it has none."""
    listed = header.get("configs") or []
    if not all(isinstance(config, dict) for config in listed):
        raise InputError(f"In the README.md of {where}, configs must be a list of mappings.")
    configs = {config.get("config_name", "default"): config for config in listed}
    if not configs and wanted in (None, "default"):
        return {}
    marked = next((name for name, config in configs.items() if config.get("default") or len(configs) == 1), "default")
    if (name := wanted or marked) not in configs:
        raise InputError(f"{where} has no config {name!r}. Pass --config with one of: {', '.join(configs) or 'none'}.")
    return configs[name] | {"config_name": name}


def choose_split(where: str, splits: Splits, wanted: str | None, purpose: Purpose) -> tuple[str, list[str]]:
    """The name and the files of the split to read. `all` is every split, and `a+b` two."""
    wanted = wanted or _default(splits, purpose)
    files: list[str] = []
    for split in splits if wanted == "all" else wanted.split("+"):
        own = splits.get(split) or splits.get(split_of(split) or "")
        named = [] if split == "train" else [name for each in splits.values() for name in each if split in _words(name)]
        if not (own or named or wanted == "all"):
            choices = ", ".join([*splits, "all"])
            raise InputError(
                f"{where} has no files of the split {split!r}. Pass --split (split= in Python) with one of: {choices}."
            )
        files += own or named
    return wanted, list(dict.fromkeys(files))


def _default(splits: Splits, purpose: Purpose) -> str:
    kinds = {split: split_of(split) for split in splits}
    held_out = [split for kind in _HELD_OUT for split in splits if kinds[split] == kind]
    if purpose == "evaluation" and held_out:
        return "test" if "test" in splits else held_out[0]
    if purpose in ("evaluation", "exclusion"):
        return "+".join(split for split in splits if kinds[split] != "train") or "+".join(splits)
    if len(splits) == 1 and (purpose == "curation" or not held_out):
        return next(iter(splits))
    return "train"


def _words(name: str) -> set[str]:
    return {*re.split(r"[-._ 0-9/]", name.lower()), *re.split(r"[-./]", name)}


def _matches(parts: list[str], pattern: list[str]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return len(pattern) == 1 or _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
