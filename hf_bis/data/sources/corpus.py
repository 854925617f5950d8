"""A corpus: the files that the user named, read side by side."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

import msgspec
import pyarrow as pa
import xxhash

from hf_bis.data.formats.columns import check_mapped_columns
from hf_bis.data.formats.other_columns import common_types
from hf_bis.data.hashes import Checksum
from hf_bis.data.provenance import InputFile, Provenance, Reading, Recipe, read_recipe, source_names
from hf_bis.data.sources.finding import Found
from hf_bis.data.sources.image_roots import (
    default_roots,
    given_roots,
    image_location,
)
from hf_bis.data.sources.options import ReadOptions
from hf_bis.data.sources.records import read_records
from hf_bis.data.sources.rollout_file import FileReport, RolloutFile, skipped_warning
from hf_bis.data.sources.subsets import recipe_of
from hf_bis.errors import InputError
from hf_bis.io.atomic import stamp_of
from hf_bis.io.processes import default_num_proc, running

Result = TypeVar("Result")

_WORTH_SPANS = 32 << 20


@dataclass(frozen=True)
class FileFacts:
    """The sum of a file's reports."""

    digest: str | None
    rows: int
    skipped: int
    first_skipped: str


@dataclass(frozen=True)
class Pass(Generic[Result]):
    """One file's share of a pass: each of its spans with its report and what was made of it."""

    facts: FileFacts
    spans: list[tuple[RolloutFile, FileReport, Result]]


class Corpus:
    """Rollout files that are found but not yet read.

    Attributes:
        stamps: For each local file, values that change when it does.
    """

    def __init__(self, found: list[Found], options: ReadOptions) -> None:
        self.found, self.options = found, options
        self.name = ", ".join(str(each.input.repo_id or each.input.path) for each in found)
        files = [file for each in found for file in each.files]
        self.stamps = {file.location: stamp_of(file.location) for file in files if not file.remote}
        self._bytes = sum(size for size, *_ in self.stamps.values())
        self.num_proc = options.num_proc or default_num_proc(self._bytes)
        self._images = None if options.images is None else image_location(options.images)
        if any((options.columns or {}).values()):
            heads = filter(None, (next(read_records(file), None) for file in files))
            if present := dict.fromkeys(name for head in heads for name in head.columns()):
                check_mapped_columns(options.columns, present, self.name)
        self.files = [RolloutFile(file, options, default_roots(file)) for file in files]
        if self._images:
            roots = given_roots(self.files, self._images)
            self.files = [replace(each, roots=own) for each, own in zip(self.files, roots, strict=True)]
        if options.keep_columns:
            with running([each.other_types for each in self.files], self.num_proc, "Reading columns") as types:
                others = common_types((field for each in types for field in each), options.keep_columns, self.name)
            self.files = [replace(each, others=tuple(others)) for each in self.files]

    def read(
        self, files: Sequence[RolloutFile], work: Callable[[RolloutFile, FileReport], Result], description: str
    ) -> list[Pass[Result]]:
        """Do `work`, which reads a file through, on all cores. A large file of JSON lines is divided among them."""
        digests = {number: xxhash.xxh3_128() for number, each in enumerate(files) if self._is_divided(each)}
        spans: list[tuple[int, RolloutFile]] = []

        def tasks() -> Iterator[Callable[[], tuple[FileReport, Result]]]:
            for number, file in enumerate(files):
                for span in file.spans(digests[number]) if number in digests else [file]:
                    spans.append((number, span))
                    yield partial(_reported, work, span)

        # pyarrow imports pandas when it is first used. Done before forking, that happens once.
        pa.array([])
        with running(tasks(), self.num_proc if digests else min(self.num_proc, len(files)), description) as finished:
            results = list(finished)
        shares: list[list[tuple[RolloutFile, FileReport, Result]]] = [[] for _ in files]
        for (number, span), result in zip(spans, results, strict=True):
            shares[number].append((span, *result))
        return [
            Pass(_facts(share, digests[number].hexdigest() if number in digests else None), share)
            for number, share in enumerate(shares)
        ]

    def check_unchanged(self) -> None:
        """Raise if a file has changed since the corpus was opened."""
        if changed := [path for path, stamp in self.stamps.items() if stamp != stamp_of(path)]:
            raise InputError(f"{changed[0]} changed while it was in use; run the selection again.")

    def provenance(
        self, facts: list[FileFacts] | None = None, checksums: Iterable[Checksum] = (), sources: Iterable[str] = ()
    ) -> Provenance:
        """Where the rows came from. With the `facts` of each file from a whole pass, also refuse or warn."""
        known, inputs = iter(facts or [FileFacts(None, 0, 0, "")] * len(self.files)), []
        for each in self.found:
            pairs = zip(each.files, known, strict=False)
            files = [InputFile(file.path.name, own.digest, own.rows, file.source) for file, own in pairs]
            inputs.append(msgspec.structs.replace(each.input, files=files))
        if skipped := sum(each.skipped for each in facts or ()):
            first = next(each.first_skipped for each in facts or () if each.skipped)
            warnings.warn(skipped_warning(skipped, first), stacklevel=4)
        if facts is not None and not any(each.rows for each in facts):
            raise InputError(f"{self.name} holds no rollouts.")
        options = self.options
        reading = Reading(dict(options.columns or {}), options.on_invalid, self._images, options.keep_columns)
        return Provenance(
            inputs,
            reading,
            sorted(self.stamps),
            skipped,
            self._recipe(facts),
            sum(checksums, Checksum()),
            source_names(sources),
        )

    def _recipe(self, facts: list[FileFacts] | None) -> Recipe | None:
        """The recipe that made this corpus, if it is one stored subset as that was written."""
        stored = self.found[0].recipe if len(self.found) == 1 else None
        recipe = read_recipe(stored) if stored else recipe_of(self.files[0].file) if len(self.files) == 1 else None
        if recipe is None or facts is None:
            return recipe
        digests, written = [each.digest for each in facts], recipe.output and recipe.output.files
        if sum(each.rows for each in facts) == recipe.subset.rows and (
            not written or None in digests or written == digests
        ):
            return recipe
        warnings.warn(f"{self.name} was changed after its recipe was written, so that no longer counts.", stacklevel=5)
        return None

    def _is_divided(self, each: RolloutFile) -> bool:
        size = self.stamps[each.file.location][0] if each.file.is_plain and self.num_proc > 1 else 0
        is_large = size > max(_WORTH_SPANS, self._bytes / self.num_proc / 4)
        return is_large and getattr(next(read_records(each.file), None), "offsets", None) is not None


def _reported(work: Callable[[RolloutFile, FileReport], Result], span: RolloutFile) -> tuple[FileReport, Result]:
    return (report := FileReport()), work(span, report)


def _facts(share: list[tuple[RolloutFile, FileReport, Result]], digest: str | None) -> FileFacts:
    reports = [report for _, report, _ in share]
    return FileFacts(
        None if share[0][0].file.remote else digest or reports[0].digest,
        sum(report.rows for report in reports),
        sum(len(report.skipped) for report in reports),
        next((report.first_skipped for report in reports if report.skipped), ""),
    )
