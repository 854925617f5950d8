"""Which files of a dataset folder or repo make up a config and a split."""

import re
import warnings
from fnmatch import fnmatchcase
from typing import Any

from hf_bis.errors import InputError

RECIPE_SUFFIX = ".recipe.json"

_DATA = re.compile(r"\.((jsonl|ndjson|json)(\.gz)?|parquet|arrow|zip)$", re.IGNORECASE)
_NOT_DATA = re.compile(
    r"(^|/)(\.|__MACOSX/|(state|dataset_infos?|dataset_dict)\.json$|images\.zip$|cache-\w+\.arrow$)"
    r"|\.recipe\.json$"
)
_SHARD = re.compile(r"(?:^|/)(\w+)-\d{5}-of-\d{5}[^/]*\.parquet$")


def is_data_file(name: str) -> bool:
    """Whether a path inside a folder, zip file or repo can hold records."""
    return bool(_DATA.search(name)) and not _NOT_DATA.search(name)


def split_card(card: str) -> tuple[dict[str, Any], str]:
    """The YAML header of a Hub card, and the text after it."""
    match = re.match(r"\s*---[ \t]*\r?\n(.*?)^---[ \t]*(\r?\n|\Z)", card, re.DOTALL | re.MULTILINE)
    if not match:
        return {}, card
    import yaml

    try:
        header = yaml.safe_load(match[1])
    except yaml.YAMLError as error:
        raise InputError(f"The header of README.md is not valid YAML: {error}") from error
    return header if isinstance(header, dict) else {}, card[match.end() :]


def choose_files(
    where: str, listed: list[str], card: str, config_name: str | None, split: str | None
) -> tuple[list[str], dict[str, Any]]:
    """The sorted data files to read out of `listed`, and the config, split and licence that they come under."""
    header, _ = split_card(card)
    origin: dict[str, Any] = {key: header[key] for key in ("license", "license_name", "license_link") if key in header}
    names = sorted(filter(is_data_file, listed))
    listed_configs = header.get("configs") or []
    if not all(isinstance(config, dict) for config in listed_configs):
        raise InputError(f"In the README.md of {where}, configs must be a list of mappings.")
    configs = {config.get("config_name", "default"): config for config in listed_configs}
    splits: dict[str, list[str]] = {}
    if configs or config_name not in (None, "default"):
        default = next((name for name, config in configs.items() if config.get("default")), "default")
        origin["config_name"] = _pick(where, "config", config_name, default, list(configs))
        config = configs[origin["config_name"]]
        names = [name for name in names if name.startswith(config.get("data_dir", ""))]
        splits = _declared_splits(config, names)
    if not splits:
        names = _without_by_products(names, listed)
        splits = _implied_splits(names, saved="dataset_dict.json" in listed)
    if splits:
        origin["split"] = _pick(where, "split", split, "train", list(splits))
        return splits[origin["split"]], origin
    # VisualPRM400K has "train" in only some of its file names, and all of it is for training.
    if split == "train" or (not split and any(re.search(r"(^|/)train[-_./]", name) for name in names)):
        names = [name for name in names if not re.search(r"(^|/)(test|val|validation|dev|eval)[-_./]", name)]
    elif split:
        names = [name for name in names if re.search(rf"(^|[-_./]){re.escape(split)}[-_./]", name)]
    if split and not names:
        raise InputError(f"{where} has no files of the split {split}.")
    return names, origin | ({"split": split} if split else {})


def _pick(where: str, kind: str, wanted: str | None, default: str, choices: list[str]) -> str:
    name = wanted or (choices[0] if len(choices) == 1 else default)
    if name not in choices:
        raise InputError(f"{where} has no {kind} {name!r}. Pass --{kind} with one of: {', '.join(choices) or 'none'}.")
    return name


def _declared_splits(config: dict[str, Any], names: list[str]) -> dict[str, list[str]]:
    entries = config.get("data_files") or []
    splits: dict[str, list[str]] = {}
    folder = f"{config['data_dir'].rstrip('/')}/" if config.get("data_dir") else ""
    for entry in [entries] if isinstance(entries, str) else entries:
        split, paths = ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        patterns = [folder + path.replace("**/", "*") for path in ([paths] if isinstance(paths, str) else paths)]
        matches = [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]
        splits[split] = [*splits.get(split, []), *matches]
    return splits


def _implied_splits(names: list[str], *, saved: bool) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for name in names:
        if saved:
            splits.setdefault(name.partition("/")[0], []).append(name)
        elif match := _SHARD.search(name):
            splits.setdefault(match[1], []).append(name)
    return splits if saved or ("train" in splits and sum(map(len, splits.values())) == len(names)) else {}


def _without_by_products(names: list[str], listed: list[str]) -> list[str]:
    """Leave out a second copy of the annotations, and subsets that were written beside their corpus."""
    for annotations in ([name for name in names if name.startswith("annotations/")], {"annotations.zip"} & {*names}):
        if annotations:
            names = list(annotations)
            break
    return without_subsets(names, listed)


def without_subsets(names: list[str], listed: list[str]) -> list[str]:
    """The names that have no recipe among `listed`, unless all have one."""
    recipes = {name for name in listed if name.endswith(RECIPE_SUFFIX)}
    subsets = {name for name in names if name + RECIPE_SUFFIX in recipes}
    if not subsets or len(subsets) == len(names):
        return names
    warnings.warn(
        f"Not read, because they are subsets: {', '.join(sorted(subsets))}. Name one to read it.", stacklevel=2
    )
    return [name for name in names if name not in subsets]
