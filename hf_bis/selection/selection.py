"""`Selection`: a subset, and the ways to use it."""

import warnings
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from hf_bis.curation.pools import FilePool, Pool
from hf_bis.curation.scoring import scored
from hf_bis.curation.subset import Subset
from hf_bis.data.formats.other_columns import with_read_question
from hf_bis.data.formats.outputs import Format, Labels, Output
from hf_bis.data.formats.writers import Part, write_rollouts
from hf_bis.data.provenance import RECIPE_SUFFIX, Recipe, Written, write_recipe
from hf_bis.data.schema import SCHEMA
from hf_bis.data.sources.files import local_file
from hf_bis.data.sources.overwriting import refuse_overwriting
from hf_bis.data.sources.subsets import roots_by_source, sign
from hf_bis.images.references import NOWHERE
from hf_bis.io.atomic import StrPath, output_path

if TYPE_CHECKING:
    from datasets import Dataset
    from huggingface_hub import CommitInfo


class Selection(Subset):
    """The result of `select`."""

    @cached_property
    def indices(self) -> list[int]:
        """The positions of the kept rows in the input, ascending."""
        return self.rows.tolist()

    @cached_property
    def dataset(self) -> "Dataset":
        """The kept rows in input order, with the BIS columns. What it shows is what is written and pushed."""
        known = {"selected_by": self.record, "checksum": self.profile.checksum(self.rows), "is_selection": True}
        provenance = replace(self.pool.provenance, **known, changed=False, reordered=False)
        return self.pool.dataset(self.rows, self.plan.alpha, provenance)

    @property
    def recipe(self) -> dict[str, Any]:
        """The inputs, their hashes and the parameters, from which `rebuild_selection` makes the same subset."""
        return msgspec.to_builtins(self.record)

    def write(
        self,
        path: StrPath,
        *,
        format: Format = "hf-bis",
        labels: Labels = "hard",
        label_threshold: float = 0.0,
        embed_images: bool = False,
    ) -> None:
        """Write the kept rows, and their recipe beside them as `<path>.recipe.json`.

        Args:
            path: A `.parquet`, `.jsonl` or `.jsonl.gz` file.
            format: `hf-bis` for rollout rows, `mmprm` for the paper's authors' trainer, or `stepwise` for TRL.
            labels: For mmprm, `hard` writes 0 and 1 and `soft` the MC scores.
            label_threshold: For mmprm and stepwise, a hard label is 1 when the MC score is above this.
            embed_images: Put the pictures into the file, which then works anywhere. Otherwise none is opened.
        """
        output = Output(output_path(path), format, labels, label_threshold, embed_images)
        self._refuse_overwriting(output.path)
        if format == "hf-bis" and (labels != "hard" or label_threshold):
            warnings.warn(
                "The hf-bis format holds MC scores and no labels. Give labels and label_threshold (--labels, "
                "--label-threshold) to training.",
                stacklevel=2,
            )
        pool, rows, recipe = self._shown()
        parts = [partial(_in_format, part, format, recipe) for part in pool.parts(rows, opened=embed_images)]
        # Declaring the features makes `datasets` open a Parquet file's pictures, so it must hold them all.
        pairs = write_rollouts(parts, output, pool.num_proc, (pool.features or {}) if embed_images else None)
        roots, digest = roots_by_source(pairs, keeps_sources=format != "mmprm"), local_file(output.path).digest()
        if NOWHERE in roots.values() and any(root != NOWHERE for _, root in pairs):
            warnings.warn(
                f"{output.path} will not find all its pictures, because one source has them in several places. To keep "
                "them, pass embed_images=True (--embed-images).",
                stacklevel=2,
            )
        written = Written(format, labels, label_threshold, embed_images, [digest], roots, sign(digest, roots))
        write_recipe(Path(f"{output.path.resolve()}{RECIPE_SUFFIX}"), replace(recipe, output=written))

    def write_report(self, path: StrPath) -> None:
        """Write one offline HTML page with the summary, other fractions, histograms and sample rollouts."""
        from hf_bis.report.selection import write_selection_report

        self._refuse_overwriting(path)
        write_selection_report(self, path)

    def push_to_hub(
        self,
        repo_id: str,
        config_name: str | None = None,
        *,
        split: str = "train",
        embed_images: bool = True,
        max_shard_size: int | str = "500MB",
        private: bool | None = None,
        token: str | bool | None = None,
        revision: str | None = None,
    ) -> "CommitInfo":
        """Publish the kept rows as one config of a dataset repo, with their images, recipe and card.

        Args:
            repo_id: The dataset repo.
            config_name: By default the selection's name, such as `bis-25`.
            split: The split to replace. The config's others stay.
            embed_images: Whether rows hold their images, or only their paths.
            max_shard_size: About how large a Parquet file may grow.
            private: A new repo is private unless this is False.
            token: A token with write access; by default the logged-in user's.
            revision: The branch to commit to.
        """
        from hf_bis.hub.datasets import Upload
        from hf_bis.io.repo import Repo
        from hf_bis.report.figures import selection_figure

        upload = Upload(config_name or self.name, split, embed_images, max_shard_size)
        repo, (pool, rows, recipe) = (
            Repo(repo_id, "dataset", private=private, token=token, revision=revision),
            self._shown(),
        )
        parts = pool.parts(rows, opened=embed_images)

        def tables() -> Iterator[pa.Table]:
            return (table for part in parts for table in scored(part(), self.plan.alpha))

        if pool is not self.pool and pool.provenance.changed:
            return upload.push(repo, tables, pool.features or {}, pool.provenance)
        return upload.push(repo, tables, pool.features or {}, recipe, self.summary, selection_figure(self))

    def __repr__(self) -> str:
        return f"Selection({self.name}: {len(self):,} of {len(self.kept):,} rollouts)"

    def _repr_html_(self) -> str:
        return f"<p><b>Selection {self.name}</b></p>{self.summary._repr_html_()}"

    def _shown(self) -> tuple[Pool, np.ndarray, Recipe]:
        """The rows to store. `set_transform` and `set_format` change what `dataset` shows in place."""
        layout = self.dataset.format if "dataset" in vars(self) else None
        if layout is None or (layout["type"] != "custom" and layout["columns"] == self.dataset.column_names):
            return self.pool, self.rows, self.record
        from hf_bis.curation.dataset_pools import DatasetPool

        pool = DatasetPool(self.dataset)
        return pool, np.arange(len(self)), replace(self.record, changed=self.record.changed or pool.provenance.changed)

    def _refuse_overwriting(self, path: StrPath) -> None:
        origin, record = self.pool.provenance, self.record

        def is_earlier(recipe: Recipe) -> bool:
            same_files = record.inputs and [each.files for each in recipe.inputs] == [
                each.files for each in record.inputs
            ]
            return bool(same_files) or recipe.corpus.digest == record.corpus.digest

        inputs = list(origin.local_files)
        if record.exclude:
            inputs += [*record.exclude.local_files, *(each.path for each in record.exclude.inputs if each.path)]
        all_known = isinstance(self.pool, FilePool) or (origin.local_files and not origin.changed)
        refuse_overwriting(path, inputs, None if all_known else is_earlier)


def _in_format(part: Part, format: Format, recipe: Recipe) -> Iterator[pa.Table]:
    """Other tools' formats hold further columns only if those were asked for."""
    if format == "hf-bis":
        return scored(part(), recipe.select["alpha"])
    tables = map(with_read_question, part())
    return tables if recipe.read.keep_columns else (table.select(SCHEMA.names) for table in tables)
