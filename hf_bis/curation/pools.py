"""The rows that a selection draws from. They are read in two passes, so no corpus has to fit in memory.

The first pass keeps only a profile, and the second fetches the chosen rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from hf_bis.curation.profile import Profile, join_profiles, profile_of
from hf_bis.curation.scoring import scored
from hf_bis.data.formats.other_columns import with_read_question
from hf_bis.data.formats.writers import Part
from hf_bis.data.provenance import Provenance
from hf_bis.data.questions import Question, lightened
from hf_bis.data.sources.corpus import Corpus
from hf_bis.data.sources.image_roots import fetch_private_images
from hf_bis.data.sources.rollout_file import FileReport, RolloutFile

if TYPE_CHECKING:
    from datasets import Dataset


class Pool(ABC):
    """Rows with their profile.

    Attributes:
        profile: The result of the first pass.
        provenance: What holds of these rows.
        features: What `datasets` knows of their columns, if they are its.
        num_proc: How many parts may be read at once.
    """

    profile: Profile
    provenance: Provenance
    features: dict[str, Any] | None = None
    num_proc: int = 1

    @abstractmethod
    def parts(self, rows: np.ndarray, *, opened: bool) -> Sequence[Part]:
        """Functions that yield, between them, the rollout rows at the ascending positions `rows`.

        `opened` says whether their pictures may be read.
        """

    def tables(self, rows: np.ndarray) -> Iterator[pa.Table]:
        """The rollout rows at the ascending positions `rows`."""
        return (table for part in (self.parts(rows, opened=True) if len(rows) else ()) for table in part())

    def records(self, rows: np.ndarray) -> Iterator[dict[str, Any]]:
        """Those rows as the user's own scoring function gets them."""
        return (row for table in self.tables(rows) for row in table.to_pylist())

    def questions(self, rows: np.ndarray) -> list[Question]:
        """Their questions and images."""
        tables = (with_read_question(table).select(["question", "images"]) for table in self.tables(rows))
        return [lightened(each) for table in tables for each in zip(*table.to_pydict().values(), strict=True)]

    def dataset(self, rows: np.ndarray, alpha: float, provenance: Provenance) -> "Dataset":
        """Those rows with the BIS columns, as a dataset that is kept on disk."""
        from hf_bis.data.cache import open_stored, store

        return open_stored([store(scored(self.tables(rows), alpha))], provenance)


class FilePool(Pool):
    """Files, read side by side and never converted as a whole."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus, self.num_proc, self._has_images = corpus, corpus.num_proc, False
        passes = corpus.read(corpus.files, _profile_file, "Scoring")
        self._spans = [(span, report) for each in passes for span, report, _ in each.spans]
        profiles = [profile for each in passes for *_, own in each.spans for profile in own]
        if profiles:
            self.profile = join_profiles(profiles)
        checksums = [self.profile.checksum(slice(None))] if profiles else []
        self.provenance = corpus.provenance([each.facts for each in passes], checksums)

    def parts(self, rows: np.ndarray, *, opened: bool) -> Sequence[Part]:
        self._corpus.check_unchanged()
        if opened and not self._has_images:
            fetch_private_images(self._corpus.found, self._corpus.options)
            self._has_images = True
        starts = np.cumsum([0, *(report.rows for _, report in self._spans)])
        shares = np.split(rows, np.searchsorted(rows, starts[1:-1]))
        return [
            partial(span.take, share - start, report)
            for (span, report), share, start in zip(self._spans, shares, starts, strict=False)
            if len(share)
        ]


def _profile_file(file: RolloutFile, report: FileReport) -> list[Profile]:
    profiles = [profile_of(table, checked) for table, checked in file.read(report, brief=True)]
    return [join_profiles(profiles)] if profiles else []
