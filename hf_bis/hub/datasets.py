"""Publishes rows as one split of one config in a dataset repo."""

import re
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
from datasets import Dataset
from huggingface_hub import CommitInfo
from msgspec.structs import replace

from hf_bis.curation.dataset_pools import DatasetPool
from hf_bis.curation.summary import Summary
from hf_bis.data.cache import provenance_of
from hf_bis.data.dataset_rows import tables_at
from hf_bis.data.datasets_api import convert_file_size_to_int
from hf_bis.data.provenance import RECIPE_SUFFIX, Input, Provenance, Recipe, Written, public
from hf_bis.data.shown import as_shown
from hf_bis.data.sources.files import local_file
from hf_bis.data.sources.image_roots import LIGHT_ENDING
from hf_bis.errors import InputError
from hf_bis.hub.card import declare_split, settle_licence
from hf_bis.hub.shards import write_shards
from hf_bis.images.columns import IMAGE
from hf_bis.io.card_header import split_card
from hf_bis.io.cards import join_card, render_section, with_section
from hf_bis.io.repo import Repo


def push_dataset(
    dataset: Dataset,
    repo_id: str,
    config_name: str = "default",
    *,
    origin: dict[str, Any] | None = None,
    split: str = "train",
    embed_images: bool = True,
    max_shard_size: int | str = "500MB",
    private: bool | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
) -> CommitInfo:
    """Publish any dataset as `Selection.push_to_hub` does, with its options, but without a recipe and figures.

    Args:
        dataset: The rows. If it has `images`, they are a list of images per row, as `load_rollouts` gives them.
        repo_id: The dataset repo.
        config_name: The config to add or replace.
        origin: The `repo_id`, `revision` and `license` of the source, if `load_rollouts` did not record them.
    """
    if not isinstance(dataset, Dataset) or not len(dataset):
        raise InputError("push_dataset takes a Dataset with rows. Push a DatasetDict one split at a time, with split=.")
    upload, dataset = Upload(config_name, split, embed_images, max_shard_size), as_shown(dataset)
    if "images" in dataset.features and dataset.data.schema.field("images").type != pa.list_(IMAGE):
        raise InputError(
            "The column 'images' would upload local paths. Use load_rollouts, or cast it to List(Image())."
        )
    provenance = Provenance([msgspec.convert(origin, Input)]) if origin else provenance_of(dataset)
    if provenance.inputs and not origin:
        provenance = replace(provenance, changed=True)
        with suppress(InputError):
            provenance = DatasetPool(dataset).provenance
    repo = Repo(repo_id, "dataset", private=private, token=token, revision=revision)
    return upload.push(repo, lambda: (table for table, _ in tables_at(dataset)), dataset.features, provenance)


@dataclass(frozen=True)
class Upload:
    """Where in a repo rows go, and in what form. See `Selection.push_to_hub`."""

    config: str
    split: str
    embed_images: bool
    max_shard_size: int | str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", self.config, re.ASCII) or self.config == "data":
            raise InputError(
                f"The config name {self.config!r} must be letters, digits, '.', '-' and '_', and not 'data'."
            )
        if not re.fullmatch(r"\w+", self.split, re.ASCII) or self.split == "all":
            raise InputError(f"The split name {self.split!r} must be letters, digits and '_', and not 'all'.")

    def push(
        self,
        repo: Repo,
        tables: Callable[[], Iterable[pa.Table]],
        features: dict[str, Any],
        origin: Recipe | Provenance,
        summary: Summary | None = None,
        figure: bytes = b"",
    ) -> CommitInfo:
        """Check and stage everything on disk, and only then create the repo and commit.

        Args:
            repo: The dataset repo.
            tables: Yields the rows, each time that it is called.
            features: What `datasets` knows of their columns.
            origin: Where they came from. A selection's recipe comes with its `summary` and `figure`.
        """
        stem, origin = f"{self.config}/{self.split}", public(origin)  # type: ignore[type-var]
        with tempfile.TemporaryDirectory() as folder:
            limit, ending = (
                convert_file_size_to_int(self.max_shard_size),
                ".parquet" if self.embed_images else LIGHT_ENDING,
            )
            shards, rows = write_shards(tables, features, Path(folder), embed_images=self.embed_images, max_bytes=limit)
            files: dict[str, Path | bytes] = {
                f"{stem}-{number:05d}-of-{len(shards):05d}{ending}": path for number, path in enumerate(shards)
            }
            if isinstance(origin, Recipe):
                written = Written(embed_images=self.embed_images, files=[local_file(each).digest() for each in shards])
                stored = msgspec.json.format(msgspec.json.encode(replace(origin, output=written)))
                files |= {stem + RECIPE_SUFFIX: stored, f"{stem}.png": figure}
            values = {"origin": msgspec.to_builtins(origin), "summary": summary, "rows": rows, "repo_id": repo.id}
            section = render_section("hub/templates/dataset.md", **values, **vars(self))

            def update_card(card: str, present: list[str]) -> str:
                self._check_splits_agree(present)
                header, before = split_card(card)
                body = with_section(before, stem, section)
                declare_split(header, self.config, self.split, present)
                settle_licence(header, before, body, origin.inputs)
                return join_card(header, body, ["hf_bis", "process-reward-model"])

            replaced = (f"{stem}-", stem + RECIPE_SUFFIX, f"{stem}.png")
            return repo.commit(files, update_card, lambda name: name.startswith(replaced), f"Upload {stem}")

    def _check_splits_agree(self, present: list[str]) -> None:
        others = rf"{re.escape(self.config)}/(?!{self.split}-)\w+-.*\.parquet"
        if any(name.endswith(LIGHT_ENDING) == self.embed_images for name in present if re.fullmatch(others, name)):
            raise InputError(f"The splits of {self.config} must all embed their images, or all leave them out.")
