"""What a push changes in the header of a dataset's card: its configs and its licence."""

import html
import re
import warnings
from typing import Any

from hf_bis.data.provenance import Input
from hf_bis.data.sources.files import is_data_file
from hf_bis.data.sources.listing import LICENCE_KEYS
from hf_bis.data.sources.splits import data_dir, declared_patterns, implied_splits
from hf_bis.errors import InputError

_SECTION = re.compile(r"<!-- hf_bis:start (\S+) -->(.*?)<!-- hf_bis:end \1 -->", re.DOTALL)
_SOURCE = re.compile(r"^- Source: .*?(?:\. Licence: (.*)\.)?\r?$", re.MULTILINE)


def declare_split(header: dict[str, Any], config_name: str, split: str, present: list[str]) -> None:
    """Add the split to the card's `configs`, keeping whatever else the repo serves."""
    configs = header["configs"] = header.get("configs") or []
    data_files = list(filter(is_data_file, present))
    parquet = [name for name in data_files if name.endswith(".parquet")]
    if data_files and not parquet:
        raise InputError(
            f"The repo serves {data_files[0]}, and `load_dataset` reads only one file format per repo, so nothing was "
            "uploaded. Push to another repo."
        )
    if not configs and parquet:
        # Once a card lists configs, files that loaded by their names alone are served only if they are listed too.
        configs.append({"config_name": "default"})
    for config in configs:
        is_ours = config.get("config_name", "default") == config_name
        if is_ours or not (config.get("data_files") or config.get("data_dir")):
            splits = declared_patterns(config) or implied_splits(
                [name for name in parquet if name.startswith(data_dir(config))]
            )
            _set_splits(config, splits | ({split: [f"{config_name}/{split}-*"]} if is_ours else {}))
    if all(config.get("config_name", "default") != config_name for config in configs):
        configs.append({"config_name": config_name, **({} if configs else {"default": True})})
        _set_splits(configs[-1], {split: [f"{config_name}/{split}-*"]})
    if config_name == "default":
        # `load_dataset` takes a config of that name for the default, and refuses a repo with two.
        for config in configs:
            config.pop("default", None)
    # Sizes and features that another tool recorded would now fail `load_dataset`'s verification.
    infos = header.pop("dataset_info", [])
    infos = [infos] if isinstance(infos, dict) else infos
    if kept := [each for each in infos if each.get("config_name", "default") != config_name]:
        header["dataset_info"] = kept


def settle_licence(header: dict[str, Any], before: str, after: str, inputs: list[Input]) -> None:
    """Make the licence that of the sources in all our sections, or none if one states none. The owner's own stays."""
    stated, licences = header.get("license") or [], _licences(after)
    stated = {stated} if isinstance(stated, str) else {*stated}
    if not stated <= _licences(before):
        if others := licences - stated - {""}:
            warnings.warn(
                f"The card says {', '.join(sorted(stated))}, but its sources state {', '.join(sorted(others))}.",
                stacklevel=2,
            )
        return
    details = {key: header.pop(key) for key in LICENCE_KEYS if key in header}
    if licences and "" not in licences:
        details = details if licences >= stated else {}
        details |= {key: getattr(each, key) for each in inputs for key in LICENCE_KEYS if getattr(each, key)}
        header |= details | {"license": sorted(licences) if len(licences) > 1 else min(licences)}


def _licences(body: str) -> set[str]:
    """Those that our sections give for their sources; "" for a source that states none."""
    lines = [each for _, section in _SECTION.findall(body) for each in _SOURCE.findall(section)]
    return {name for each in lines for name in html.unescape(each).split(", ")}


def _set_splits(config: dict[str, Any], splits: dict[str, list[str]]) -> None:
    config.pop("data_dir", None)
    config["data_files"] = [{"split": name, "path": own[0] if len(own) == 1 else own} for name, own in splits.items()]
