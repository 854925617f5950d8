"""A corpus: the files that the user named, how to read them, and where their images are."""

import warnings
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hf_bis.data.formats.columns import ColumnMap, check_mapped_columns
from hf_bis.data.formats.decoding import columns_in
from hf_bis.data.recipe import read_recipe
from hf_bis.data.sources.finding import DataFile, Inputs, Which, find_inputs
from hf_bis.data.sources.records import read_records
from hf_bis.data.sources.rollout_file import FileReport, OnInvalid, RolloutFile
from hf_bis.data.sources.splits import RECIPE_SUFFIX
from hf_bis.data.sources.subsets import recall_roots
from hf_bis.errors import InputError, MissingFileError, check_choice
from hf_bis.images.references import RootSpec, distinguishing_depth
from hf_bis.io.atomic import StrPath
from hf_bis.io.processes import default_num_proc


def image_location(images: StrPath) -> str:
    """The folder or zip file that the user gave as the image root."""
    path = Path(images).expanduser()
    if not path.exists():
        raise MissingFileError(f"--images names {images}, which does not exist.")
    return str(path.resolve())


class Corpus:
    """Rollout files that are found but not yet read. The arguments are those of `load_rollouts`."""

    def __init__(
        self,
        inputs: Inputs,
        *,
        images: StrPath | None = None,
        columns: ColumnMap | None = None,
        on_invalid: OnInvalid = "error",
        num_proc: int | None = None,
        **which: Any,
    ) -> None:
        check_choice("on_invalid", on_invalid, ("error", "skip"))
        self.images = None if images is None else image_location(images)
        self.columns, self.on_invalid = dict(columns or {}), on_invalid
        self.inputs = find_inputs(inputs, Which(**which))
        self.files = [RolloutFile(file, self.columns, on_invalid) for each in self.inputs for file in each.files]
        self.local_paths = {Path(each.file.location) for each in self.files if not each.file.is_remote}
        self.num_proc = num_proc or default_num_proc(sum(path.stat().st_size for path in self.local_paths))
        self._stamps = self.stamps()
        self._recipe = self._stored_recipe()
        if any(self.columns.values()):
            batches = [next(read_records(each.file), None) for each in self.files]
            if present := dict.fromkeys(name for batch in batches if batch for name in columns_in(batch, sample=256)):
                check_mapped_columns(self.columns, present, self.name)

    @property
    def name(self) -> str:
        """What messages call the corpus."""
        return ", ".join(each.origin.get("repo_id") or each.origin["path"] for each in self.inputs)

    def stamps(self) -> dict[str, tuple[int, ...]]:
        """For each local file, values that change when it does."""
        stats = {str(path): path.stat() for path in self.local_paths}
        return {path: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for path, stat in stats.items()}

    def check_unchanged(self) -> None:
        """Raise if a file has changed since the corpus was opened."""
        if changed := [path for path, stamp in self.stamps().items() if stamp != self._stamps[path]]:
            raise InputError(f"{changed[0]} changed while it was in use; run the selection again.")

    def roots(self, file: DataFile) -> tuple[RootSpec, dict[str, RootSpec]]:
        """The image root of a file's rows, and the roots of the sources in it that have their own."""
        known = {} if file.is_remote or file.member else recall_roots(Path(file.location))
        if self.images:
            # A subset may hold just one of two paths that only its whole corpus shows to be alike.
            depth = max([self._depth, *(root.depth for root in known.values())])
            return RootSpec(self.images, depth), {}
        return RootSpec(file.image_root), known

    def origin(self, reports: list[FileReport] | None) -> dict[str, Any]:
        """Where the rows came from, for a recipe. With the `reports` of a whole pass, also refuse or warn."""
        described = iter(reports or [])
        inputs = []
        for each in self.inputs:
            entry = {key: value for key, value in each.origin.items() if key != "recipe_file"}
            entry["files"] = [
                {
                    "name": Path(file.name).name,
                    "xxh3_128": None if file.is_remote else report.digest,
                    "rows": report.rows,
                }
                for file, report in zip(each.files, described, strict=False)
            ]
            inputs.append(entry)
        skipped = sum(len(report.skipped) for report in reports or [])
        if skipped:
            first = next(report for report in reports or [] if report.skipped)
            warnings.warn(first.describe_skipped(skipped), stacklevel=3)
        self._warn_of_shared_stems()
        if reports is not None and not any(report.rows for report in reports):
            raise InputError(f"{self.name} holds no rollouts.")
        read = {"columns": self.columns, "on_invalid": self.on_invalid, "images": self.images}
        files = sorted(map(str, self.local_paths))
        return {"inputs": inputs, "read": read, "skipped": skipped, "local_files": files, "selected_by": self._recipe}

    def _warn_of_shared_stems(self) -> None:
        first: dict[str, str] = {}
        for file in (each.file for each in self.files if "-of-" not in Path(each.file.name).name):
            if first.setdefault(file.stem, file.name) != file.name:
                warnings.warn(
                    f"{first[file.stem]} and {file.name} have the same stem, so rows of theirs that name no source are "
                    "ranked together. Rename one to keep them apart.",
                    stacklevel=4,
                )
                return

    @cached_property
    def _depth(self) -> int:
        paths = {path for each in self.files for path in replace(each, on_invalid="skip").absolute_image_paths()}
        return distinguishing_depth(paths) if paths else 0

    def _stored_recipe(self) -> dict[str, Any] | None:
        """The recipe that made this corpus, if it is one stored subset."""
        origin = self.inputs[0].origin
        beside = [Path(f"{path}{RECIPE_SUFFIX}") for path in self.local_paths if len(self.files) == 1]
        paths = [Path(origin["recipe_file"])] if "recipe_file" in origin and len(self.inputs) == 1 else beside
        return next((read_recipe(path) for path in paths if path.is_file()), None)
