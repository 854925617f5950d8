"""The rows that a selection draws from: files, a dataset or a stream. Each is read in two passes.

The first pass keeps only a profile, and the second fetches the chosen rows, so no corpus has to fit in memory.
"""

import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from hf_bis.curation.add_bis import attach_terms, with_terms
from hf_bis.curation.formula import Terms
from hf_bis.curation.profile import Profile, join_profiles, profile_of
from hf_bis.curation.scoring import table_terms
from hf_bis.data.dataset_rows import (
    as_rollouts,
    check_has_question,
    numbered,
    rollout_tables,
    streamed_tables,
    tables_at,
    visible_rows,
)
from hf_bis.data.formats.writers import Part
from hf_bis.data.loading import Roots, cache_path, open_cached, write_arrow
from hf_bis.data.recipe import story_of, tell_story
from hf_bis.data.rooting import roots_in, with_roots, without_roots
from hf_bis.data.schema import SCHEMA
from hf_bis.data.sources.corpus import Corpus
from hf_bis.data.sources.finding import DataFile
from hf_bis.data.sources.rollout_file import FileReport, RolloutFile
from hf_bis.errors import InputError
from hf_bis.images.references import RootSpec
from hf_bis.io.processes import running

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

SCORED_SCHEMA = pa.schema([*SCHEMA, *((name, pa.float64()) for name in Terms._fields)])


class Pool(ABC):
    """Rows with their profile.

    Attributes:
        profile: The result of the first pass.
        origin: Where the rows came from, for the recipe.
        local_paths: The files that the rows came from; None if they were loaded by other means.
        num_proc: How many parts may be read at once.
    """

    profile: Profile
    origin: dict[str, Any]
    local_paths: frozenset[Path] | None
    num_proc: int = 1

    @abstractmethod
    def parts(self, rows: np.ndarray) -> Sequence[Part]:
        """Functions that yield, between them, the rollout rows at the ascending positions `rows`."""

    def written_parts(self, rows: np.ndarray) -> Sequence[Part]:
        """Like `parts`, with image paths as their files write them."""
        return [partial(_unrooted, part) for part in self.parts(rows)]

    def image_roots(self, rows: np.ndarray) -> set[tuple[str, RootSpec]]:
        """Each source among these rows, with each root that its images are under."""
        return {pair for table in self.tables(rows) for pair in roots_in(table)}

    def tables(self, rows: np.ndarray) -> Iterator[pa.Table]:
        """The rollout rows at the ascending positions `rows`."""
        return (table for part in self.parts(rows) for table in part())

    def records(self, rows: np.ndarray) -> Iterator[dict[str, Any]]:
        """Those rows as the user's own scoring function gets them."""
        return (row for table in self.tables(rows) for row in table.to_pylist())

    def dataset(self, rows: np.ndarray, alpha: float, story: dict[str, Any]) -> "Dataset":
        """Those rows with the BIS columns, as a dataset that is kept on disk."""
        path = cache_path(self._cache_key(rows, alpha))
        if not path.is_file():
            write_arrow(path, SCORED_SCHEMA, scored(partial(self.tables, rows), alpha))
        return open_cached([path], story)

    def _cache_key(self, rows: np.ndarray, alpha: float) -> str:
        return uuid.uuid4().hex


def scored(part: Part, alpha: float) -> Iterator[pa.Table]:
    """The part's tables with the BIS columns."""
    return (with_terms(table, table_terms(table, alpha)) for table in part())


def open_pool(rollouts: Any, **load_options: Any) -> Pool:
    """Make the first pass over a dataset, a stream, or whatever `load_rollouts` takes."""
    if isinstance(rollouts, str | os.PathLike) or (
        isinstance(rollouts, list | tuple) and all(isinstance(each, str | os.PathLike) for each in rollouts)
    ):
        return FilePool(Corpus(rollouts, **load_options))
    from datasets import Dataset, IterableDataset

    if load_options:
        raise TypeError(f"Unexpected argument {next(iter(load_options))!r}; reading options apply only to paths.")
    if isinstance(rollouts, Dataset):
        return DatasetPool(rollouts)
    if isinstance(rollouts, IterableDataset):
        return StreamPool(rollouts)
    advice = ' Pick one split, as in rollouts["train"].' if isinstance(rollouts, dict) else ""
    raise InputError(f"Expected a Dataset, an IterableDataset or a path; got {type(rollouts).__name__}.{advice}")


class FilePool(Pool):
    """Files, read side by side and never converted as a whole."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus, self.local_paths, self.num_proc = corpus, frozenset(corpus.local_paths), corpus.num_proc
        tasks = [partial(_profile_file, file) for file in corpus.files]
        with running(tasks, self.num_proc, "Scoring") as finished:
            results = list(finished)
        self._reports = [report for _, report in results]
        self.origin = corpus.origin(self._reports)
        self.profile = join_profiles([profile for profiles, _ in results for profile in profiles])

    def parts(self, rows: np.ndarray) -> Sequence[Part]:
        return [partial(_rooted, part, self._corpus.roots(file)) for file, _, part in self._shares(rows)]

    def written_parts(self, rows: np.ndarray) -> Sequence[Part]:
        return [part for _, _, part in self._shares(rows)]

    def image_roots(self, rows: np.ndarray) -> set[tuple[str, RootSpec]]:
        pairs = set()
        for file, share, _ in self._shares(rows):
            default, by_source = self._corpus.roots(file)
            sources = [self.profile.source_names[code] for code in np.unique(self.profile.source[share])]
            pairs |= {(source, by_source.get(source, default)) for source in sources}
        return pairs

    def _shares(self, rows: np.ndarray) -> list[tuple[DataFile, np.ndarray, Part]]:
        self._corpus.check_unchanged()
        starts = np.cumsum([0, *(report.rows for report in self._reports)])
        shares = np.split(rows, np.searchsorted(rows, starts[1:-1]))
        return [
            (each.file, share, partial(each.take, share - start, report))
            for each, share, start, report in zip(self._corpus.files, shares, starts, self._reports, strict=False)
            if len(share)
        ]

    def _cache_key(self, rows: np.ndarray, alpha: float) -> str:
        files = [(each, self._corpus.roots(each.file)) for each in self._corpus.files]
        return repr((files, sorted(self._corpus.stamps().items()), alpha, rows.tobytes()))


class DatasetPool(Pool):
    """A `Dataset`. The kept rows are a view of it, with all its columns."""

    def __init__(self, dataset: "Dataset") -> None:
        self._dataset, self.origin = dataset, story_of(dataset)
        self.local_paths = _input_files(self.origin)
        tables, order = visible_rows(dataset)
        self.profile = _profile_tables(numbered(tables, order), order)

    def parts(self, rows: np.ndarray) -> Sequence[Part]:
        check_has_question(self._dataset)
        return [partial(rollout_tables, self._dataset, rows)]

    def records(self, rows: np.ndarray) -> Iterator[dict[str, Any]]:
        own = (row for table in tables_at(self._dataset, rows) for row in table.to_pylist())
        rollouts = (row for table in rollout_tables(self._dataset, rows) for row in table.to_pylist())
        return (columns | rollout for columns, rollout in zip(own, rollouts, strict=True))

    def dataset(self, rows: np.ndarray, alpha: float, story: dict[str, Any]) -> "Dataset":
        kept = attach_terms(self._dataset, self.profile.terms(alpha), alpha).select(rows)
        tell_story(kept.info, story)
        return kept


class StreamPool(Pool):
    """An `IterableDataset`, which must yield the same rows on each pass."""

    def __init__(self, dataset: "IterableDataset") -> None:
        self._dataset, self.origin = dataset, story_of(dataset)
        self.local_paths = _input_files(self.origin)
        self.profile = _profile_tables(numbered(streamed_tables(dataset)), None)

    def parts(self, rows: np.ndarray) -> Sequence[Part]:
        def tables() -> Iterator[pa.Table]:
            found = 0
            for table, numbers in numbered(streamed_tables(self._dataset)):
                wanted = rows[found : np.searchsorted(rows, numbers[-1], side="right")]
                if len(wanted):
                    rollouts, checked = as_rollouts(table.take(wanted - numbers[0]), wanted)
                    if not np.array_equal(profile_of(rollouts, checked).text, self.profile.text[wanted]):
                        break
                    found += len(wanted)
                    yield rollouts
                if found == len(rows):
                    return
            raise InputError("The stream gave other rows on its second pass. Select from one that repeats itself.")

        return [tables]


def _profile_tables(tables: Iterable[tuple[pa.Table, np.ndarray]], order: np.ndarray | None) -> Profile:
    profiles = []
    with tqdm(desc="Scoring", unit=" rollouts", delay=2, leave=False) as bar:
        for table, numbers in tables:
            profiles.append(profile_of(*as_rollouts(table, numbers)))
            bar.update(len(table))
    if not profiles:
        raise InputError("The dataset holds no rollouts.")
    return join_profiles(profiles, order)


def _profile_file(file: RolloutFile) -> tuple[list[Profile], FileReport]:
    report = FileReport()
    profiles = [profile_of(table, checked) for table, checked in file.read(report, brief=True)]
    return [join_profiles(profiles)] if profiles else [], report


def _rooted(part: Part, roots: Roots) -> Iterator[pa.Table]:
    return (with_roots(table, *roots) for table in part())


def _unrooted(part: Part) -> Iterator[pa.Table]:
    return map(without_roots, part())


def _input_files(origin: dict[str, Any]) -> frozenset[Path] | None:
    return frozenset(map(Path, origin["local_files"])) if "local_files" in origin else None
