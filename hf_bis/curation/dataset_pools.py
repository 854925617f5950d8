"""Pools of a `Dataset` and of a stream. Their rows keep every column that they show."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset
from msgspec.structs import replace
from tqdm import tqdm

from hf_bis.curation.add_bis import attach_terms
from hf_bis.curation.pools import Pool
from hf_bis.curation.profile import Profile, join_profiles, profile_of
from hf_bis.data.cache import described, provenance_of
from hf_bis.data.dataset_rows import as_rollouts, check_has_question, streamed_tables, tables_at, visible_rows
from hf_bis.data.datasets_api import is_untouched
from hf_bis.data.formats.other_columns import with_shown
from hf_bis.data.formats.writers import Part
from hf_bis.data.provenance import Provenance, Written
from hf_bis.data.shown import as_shown
from hf_bis.errors import InputError


def pool_of(rollouts: Any) -> Pool:
    """Make the first pass over a dataset or a stream."""
    if isinstance(rollouts, Dataset | IterableDataset):
        return DatasetPool(rollouts) if isinstance(rollouts, Dataset) else StreamPool(rollouts)
    advice = ' Pick one split, as in rollouts["train"].' if isinstance(rollouts, dict) else ""
    raise InputError(f"Expected a Dataset, an IterableDataset or a path; got {type(rollouts).__name__}.{advice}")


class DatasetPool(Pool):
    """A `Dataset`. The kept rows are a view of it.

    Attributes:
        shown: The dataset, storing what it shows.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.shown = as_shown(dataset)
        self.profile, self.features = _profile(*visible_rows(self.shown)), self.shown.features
        self.provenance = provenance_of(dataset).as_of(self.profile.checksum(slice(None)), self.profile.source_names)
        recipe = self.provenance.selected_by
        # Version 1 has no hash of a subset's file, by which loading would have noticed an edit.
        is_unchecked = recipe and recipe.format_version == 1 and (recipe.output or Written()).format == "hf-bis"
        if recipe and is_unchecked and recipe.subset.digest != self.profile.digest(slice(None)).digest:
            self.provenance = replace(self.provenance, selected_by=None)

    def parts(self, rows: np.ndarray, *, opened: bool) -> Sequence[Part]:
        check_has_question(self.shown)
        return [lambda: (with_shown(as_rollouts(*each)[0], each[0]) for each in tables_at(self.shown, rows))]

    def records(self, rows: np.ndarray) -> Iterator[dict[str, Any]]:
        for table, positions in tables_at(self.shown, rows):
            pairs = zip(table.to_pylist(), as_rollouts(table, positions)[0].to_pylist(), strict=True)
            yield from (own | rollout for own, rollout in pairs)

    def dataset(self, rows: np.ndarray, alpha: float, provenance: Provenance) -> Dataset:
        kept = attach_terms(self.shown, self.profile.terms(alpha), alpha).select(rows)
        described(kept.info, provenance)
        return kept


class StreamPool(Pool):
    """An `IterableDataset`, which must yield the same rows on each pass."""

    def __init__(self, stream: IterableDataset) -> None:
        self._stream, self.profile, self.features = stream, _profile(streamed_tables(stream), None), stream.features
        checksum = self.profile.checksum(slice(None))
        self.provenance = replace(provenance_of(stream), checksum=checksum, changed=not is_untouched(stream))

    def parts(self, rows: np.ndarray, *, opened: bool) -> Sequence[Part]:
        def tables() -> Iterator[pa.Table]:
            found = 0
            for table, numbers in streamed_tables(self._stream):
                wanted = rows[found : np.searchsorted(rows, numbers[-1], side="right")]
                if len(wanted):
                    rollouts, checked = as_rollouts(shown := table.take(wanted - numbers[0]), wanted)
                    if profile_of(rollouts, checked).checksum(slice(None)) != self.profile.checksum(wanted):
                        break
                    found += len(wanted)
                    yield with_shown(rollouts, shown)
                if found == len(rows):
                    return
            raise InputError("The stream gave other rows on its second pass. Select from one that repeats itself.")

        return [tables]


def _profile(tables: Iterable[tuple[pa.Table, np.ndarray]], order: np.ndarray | None) -> Profile:
    profiles = []
    with tqdm(desc="Scoring", unit=" rollouts", delay=2, leave=False) as bar:
        for table, rows in tables:
            profiles.append(profile_of(*as_rollouts(table, rows)))
            bar.update(len(table))
    if not profiles:
        raise InputError("The dataset holds no rollouts.")
    return join_profiles(profiles, order)
