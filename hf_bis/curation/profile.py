"""A few numbers per rollout: all that selection needs, whatever the size of the text and the images."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import pyarrow as pa

from hf_bis.curation.formula import Terms, bis_terms, tally
from hf_bis.data.hashes import Checksum, content_hashes, hash_texts, mix, row_hashes
from hf_bis.data.provenance import Digest
from hf_bis.data.validation import USABLE, CheckedScores
from hf_bis.io.arrow import list_lengths, list_offsets, single


@dataclass(frozen=True)
class Profile:
    """Arrays with one entry per rollout. Those from `text` to `solution` are its `RowHashes`.

    Attributes:
        source: Its position in `source_names`.
        reason: Its position in `REASONS`.
        steps: How many steps it has. This and the next two are NaN if it is unusable.
        positives: How many steps score above 0.
        score_sum: The sum of its MC scores.
        unsampled: How many steps were never continued, because annotation stopped early.
        source_names: The distinct sources.
        graded: Whether any score lies strictly between 0 and 1.
    """

    source: np.ndarray
    reason: np.ndarray
    steps: np.ndarray
    positives: np.ndarray
    score_sum: np.ndarray
    unsampled: np.ndarray
    text: np.ndarray
    prompt: np.ndarray
    wording: np.ndarray
    question: np.ndarray
    solution: np.ndarray
    source_names: list[str]
    graded: bool

    @cached_property
    def usable(self) -> np.ndarray:
        """Which rollouts can be ranked."""
        return self.reason == USABLE

    @cached_property
    def mixed(self) -> np.ndarray:
        """Which have both right and wrong steps."""
        return (self.positives > 0) & (self.positives < self.steps)

    @cached_property
    def by_source(self) -> dict[str, np.ndarray]:
        """The positions of each source's rollouts, with the sources sorted by name."""
        order = np.argsort(self.source, kind="stable")
        ends = np.cumsum(np.bincount(self.source, minlength=len(self.source_names)))
        groups = zip(self.source_names, np.split(order, ends[:-1]), strict=True)
        return {name: rows for name, rows in sorted(groups, key=lambda group: group[0]) if len(rows)}

    def terms(self, alpha: float) -> Terms:
        """Each rollout's score and its factors."""
        return bis_terms(self.steps, self.positives, self.score_sum, alpha)

    def count_questions(self, rows: np.ndarray) -> int:
        """How many distinct questions some rollouts, at least one, have."""
        return int(np.count_nonzero(np.diff(np.sort(self.question[rows])))) + 1

    def digest(self, rows: np.ndarray | slice) -> Digest:
        """Describes these rollouts for a recipe."""
        text = mix(self.text[rows] ^ mix(np.nan_to_num(self.score_sum[rows]).view(np.uint64)))
        content = content_hashes(self.prompt[rows], self.solution[rows])
        return Digest(len(text), *(f"{int(each.sum()):016x}" for each in (text, content)))

    def checksum(self, rows: np.ndarray | slice) -> Checksum:
        """Describes them for their provenance."""
        return Checksum.of(self.identities(rows))

    def identities(self, rows: np.ndarray | slice) -> np.ndarray:
        """A hash of each one's content and source."""
        sources = hash_texts(pa.array(self.source_names))[self.source[rows]]
        return content_hashes(self.prompt[rows], self.solution[rows], sources)


_ARRAYS = [field.name for field in fields(Profile) if field.type is np.ndarray]


def profile_of(table: pa.Table, checked: CheckedScores) -> Profile:
    """The profile of a table of rollout rows."""
    sources, samples = single(table["source"]).dictionary_encode(), single(table["mc_samples"])
    never_sampled = np.flatnonzero(np.asarray(samples.flatten()) == 0)
    return Profile(
        np.asarray(sources.indices),
        checked.reasons,
        *tally(checked),
        np.diff(np.searchsorted(never_sampled, list_offsets(list_lengths(samples)))).astype(np.int16),
        *row_hashes(table, checked),
        source_names=sources.dictionary.to_pylist(),
        graded=bool(((checked.values > 0) & (checked.values < 1)).any()),
    )


def join_profiles(parts: Sequence[Profile], order: np.ndarray | None = None) -> Profile:
    """Profiles one after another, then rearranged by `order`."""
    codes: dict[str, int] = {}
    recoded = [
        np.array([codes.setdefault(name, len(codes)) for name in part.source_names], np.int32)[part.source]
        for part in parts
    ]
    arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS}
    arrays["source"] = np.concatenate(recoded)
    if order is not None:
        arrays = {name: values[order] for name, values in arrays.items()}
    return Profile(**arrays, source_names=list(codes), graded=any(part.graded for part in parts))
