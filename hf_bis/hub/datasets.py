"""Publishes rows as one split of one config in a dataset repo."""

import re
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from huggingface_hub import CommitInfo

from hf_bis.data.dataset_rows import tables_at
from hf_bis.data.formats.columns import IMAGE_EXTENSION
from hf_bis.data.recipe import public_recipe, story_of
from hf_bis.data.schema import IMAGE
from hf_bis.data.sources.splits import RECIPE_SUFFIX, choose_files, is_data_file, split_card
from hf_bis.errors import InputError
from hf_bis.hub.shards import write_shards
from hf_bis.images.references import ABSOLUTE_PATH
from hf_bis.io.cards import join_card, render_section, with_section
from hf_bis.io.repo import Repo

if TYPE_CHECKING:
    from datasets import Dataset

_LIGHT = "-light.parquet"
_LICENCE_KEYS = ("license", "license_name", "license_link")


def push_dataset(
    dataset: "Dataset",
    repo_id: str,
    config_name: str = "default",
    *,
    origin: dict[str, Any] | None = None,
    **options: Any,
) -> CommitInfo:
    """Publish any dataset the way `Selection.push_to_hub` does, without a selection's recipe and figures.

    Args:
        dataset: The rows. If it has `images`, they are a list of images per row, as `load_rollouts` gives them.
        repo_id: The dataset repo.
        config_name: The config to add or replace.
        origin: The `repo_id`, `revision` and `license` of the source, if `load_rollouts` did not record them.
        **options: As for `Selection.push_to_hub`.
    """
    from datasets import Dataset
    from datasets.features.features import require_storage_embed

    if not isinstance(dataset, Dataset) or not len(dataset):
        raise InputError("push_dataset takes a Dataset with rows. Push a DatasetDict one split at a time, with split=.")
    for name, feature in dataset.features.items():
        is_image_list = name == "images" and dataset.data.schema.field(name).type == pa.list_(IMAGE)
        if not is_image_list and (
            name == "images" or require_storage_embed(feature) or _holds_paths(dataset.data[name])
        ):
            raise InputError(
                f"The column {name!r} would upload local paths. Load the rows with load_rollouts, or put the images "
                'in a column "images" of type List(Image()).'
            )
    inputs = [origin] if origin else public_recipe(story_of(dataset)).get("inputs", [])
    tables = partial(tables_at, dataset, np.arange(len(dataset)))
    return push_tables(tables, repo_id, config_name, dict, {"inputs": inputs, "rows": len(dataset)}, **options)


def _holds_paths(column: pa.ChunkedArray) -> bool:
    values = pc.list_flatten(column, recursive=True) if pa.types.is_list(column.type) else column
    is_text = values.type in (pa.string(), pa.large_string())
    pattern = f"{ABSOLUTE_PATH}.*{IMAGE_EXTENSION}$"
    return is_text and bool(pc.any(pc.match_substring_regex(values, pattern, ignore_case=True)).as_py())


def push_tables(
    tables: Callable[[], Iterable[pa.Table]],
    repo_id: str,
    config_name: str,
    extra_files: Callable[[], dict[str, bytes]],
    facts: dict[str, Any],
    *,
    split: str = "train",
    embed_images: bool = True,
    max_shard_size: int | str = "500MB",
    **repo_options: Any,
) -> CommitInfo:
    """Check and stage everything on disk, and only then create the repo and commit.

    Args:
        tables: Yields the rows, each time that it is called.
        repo_id: The dataset repo.
        config_name: The config.
        extra_files: Makes the files to store beside the shards, by the ending of their names.
        facts: What the card's section says: `inputs`, `rows`, and for a selection `recipe` and `summary`.
        split: The split to replace. The config's others stay.
        embed_images: Whether rows hold their images, or only their paths.
        max_shard_size: About how large a Parquet file may grow.
        **repo_options: `private`, `token` and `revision`.
    """
    from datasets.utils.py_utils import convert_file_size_to_int

    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", config_name, re.ASCII) or config_name == "data":
        raise InputError(f"The config name {config_name!r} must be letters, digits, '.', '-' and '_', and not 'data'.")
    if not re.fullmatch(r"\w+", split, re.ASCII) or split == "all":
        raise InputError(f"The split name {split!r} must be letters, digits and '_', and not 'all'.")
    repo, stem = Repo(repo_id, "dataset", **repo_options), f"{config_name}/{split}"
    section = render_section(
        "hub/templates/dataset.md",
        **{"recipe": None, "summary": None} | facts,
        repo_id=repo.id,
        config=config_name,
        split=split,
        embedded=embed_images,
    )

    def update_card(card: str, present: list[str]) -> str:
        own = (name for name in present if re.fullmatch(rf"{re.escape(config_name)}/\w+-.*\.parquet", name))
        if any(name.endswith(_LIGHT) == embed_images for name in own if not name.startswith(f"{stem}-")):
            raise InputError(f"The splits of {config_name} must all embed their images, or all leave them out.")
        header, body = split_card(card)
        _declare(header, config_name, split, present)
        licences = [{key: each[key] for key in _LICENCE_KEYS if key in each} for each in facts["inputs"]]
        if "license" not in header and licences and all(each == licences[0] for each in licences):
            header |= licences[0]
        return join_card(header, with_section(body, stem, section), ["hf_bis", "process-reward-model"])

    with tempfile.TemporaryDirectory() as folder:
        limit = convert_file_size_to_int(max_shard_size)
        shards = write_shards(tables, Path(folder), embed_images=embed_images, max_shard_bytes=limit)
        files: dict[str, Path | bytes] = {stem + suffix: content for suffix, content in extra_files().items()}
        ending = ".parquet" if embed_images else _LIGHT
        files |= {f"{stem}-{number:05d}-of-{len(shards):05d}{ending}": path for number, path in enumerate(shards)}
        replaced = (f"{stem}-", stem + RECIPE_SUFFIX, f"{stem}.png")
        return repo.commit(files, update_card, lambda name: name.startswith(replaced), f"Upload {stem}")


def _declare(header: dict[str, Any], config_name: str, split: str, present: list[str]) -> None:
    """Add the split to the card's `configs`, keeping whatever else the repo serves."""
    configs = header["configs"] = header.get("configs") or []
    data_files = list(filter(is_data_file, present))
    if data_files and not any(name.endswith(".parquet") for name in data_files):
        raise InputError(
            f"The repo serves {data_files[0]}, and `load_dataset` reads only one file format per repo, so nothing was "
            "uploaded. Push to another repo."
        )
    if not configs and data_files:
        # Once a card lists configs, files that loaded by their names alone are served only if they are listed too.
        configs.append(
            {
                "config_name": "default",
                "data_files": _existing_splits([name for name in data_files if name.endswith(".parquet")]),
            }
        )
    config = next((each for each in configs if each.get("config_name", "default") == config_name), None)
    if config is None:
        config = {"config_name": config_name, **({"default": True} if not configs else {})}
        configs.append(config)
    entries = config.get("data_files")
    others = [each for each in entries if isinstance(each, dict)] if isinstance(entries, list) else []
    config.pop("data_dir", None)
    config["data_files"] = [
        *(each for each in others if each.get("split") != split),
        {"split": split, "path": f"{config_name}/{split}-*"},
    ]
    # Sizes and features that another tool recorded would now fail `load_dataset`'s verification.
    infos = header.pop("dataset_info", [])
    infos = [infos] if isinstance(infos, dict) else infos
    if kept := [each for each in infos if each.get("config_name", "default") != config_name]:
        header["dataset_info"] = kept


def _existing_splits(present: list[str]) -> list[dict[str, Any]]:
    splits = []
    for split in ("train", "validation", "test"):
        try:
            splits.append({"split": split, "path": choose_files("", present, "", None, split)[0]})
        except InputError:
            continue
    return splits
