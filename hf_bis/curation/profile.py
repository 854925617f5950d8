"""A few numbers per rollout: all that selection needs, whatever the size of the text and the images."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hf_bis.curation.formula import Terms, bis_terms, tally
from hf_bis.data.rooting import written_paths
from hf_bis.data.schema import image_parts, list_lengths, list_offsets, single
from hf_bis.data.validation import USABLE, CheckedScores


@dataclass(frozen=True)
class Profile:
    """Arrays with one entry per rollout.

    Attributes:
        source: Its position in `source_names`.
        reason: Its position in `REASONS`.
        steps: How many steps it has. This and the next two are NaN if it is unusable.
        positives: How many steps score above 0.
        score_sum: The sum of its MC scores.
        unsampled: How many steps were never continued, because annotation stopped early.
        text: A hash of its question and steps.
        question: A hash of its question and images.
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
    question: np.ndarray
    source_names: list[str]
    graded: bool

    @property
    def usable(self) -> np.ndarray:
        """Which rollouts can be ranked."""
        return self.reason == USABLE

    def terms(self, alpha: float) -> Terms:
        """Each rollout's score and its factors."""
        return bis_terms(self.steps, self.positives, self.score_sum, alpha)

    def by_source(self) -> dict[str, np.ndarray]:
        """The positions of each source's rollouts, with the sources sorted by name."""
        order = np.argsort(self.source, kind="stable")
        ends = np.cumsum(np.bincount(self.source, minlength=len(self.source_names)))
        groups = zip(self.source_names, np.split(order, ends[:-1]), strict=True)
        return {name: rows for name, rows in sorted(groups, key=lambda group: group[0]) if len(rows)}

    def digest(self, rows: np.ndarray | slice) -> str:
        """A hash of these rollouts' text and scores that does not depend on their order."""
        scores = np.nan_to_num(self.score_sum[rows]).view(np.uint64)
        return f"{int(mix(self.text[rows] ^ mix(scores)).sum()):016x}"


_ARRAYS = [field.name for field in fields(Profile) if field.type is np.ndarray]


def profile_of(table: pa.Table, checked: CheckedScores) -> Profile:
    """The profile of a table of rollout rows."""
    sources = single(table["source"]).dictionary_encode()
    steps, samples = single(table["steps"]), single(table["mc_samples"])
    never_sampled = np.asarray(samples.flatten()) == 0
    question = _hash_rows(single(table["question"]), np.ones(len(table), np.int64))
    return Profile(
        np.asarray(sources.indices),
        checked.reasons,
        *tally(checked),
        unsampled=np.diff(np.searchsorted(np.flatnonzero(never_sampled), list_offsets(list_lengths(samples)))),
        text=mix(question) ^ _hash_rows(steps.flatten(), list_lengths(steps)),
        question=mix(question) ^ _hash_images(table),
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


def mix(values: np.ndarray, seed: int = 0) -> np.ndarray:
    """Scramble 64-bit integers with SplitMix64. Stored recipes depend on these exact values."""
    values = values + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _hash_rows(values: pa.Array, counts: np.ndarray) -> np.ndarray:
    """Hash each run of `counts` consecutive strings, which lie side by side in Arrow's buffer."""
    values = values.fill_null("") if values.null_count else values
    if not len(values):
        return np.full(len(counts), xxhash.xxh3_64_intdigest(b""), np.uint64)
    _, offsets, data = values.buffers()
    bounds = np.frombuffer(offsets, np.int32)[values.offset + list_offsets(counts)]
    rows = pa.Array.from_buffers(pa.binary(), len(counts), [None, pa.py_buffer(bounds), data])
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows.to_pylist()), np.uint64, len(counts))


def _hash_images(table: pa.Table) -> np.ndarray:
    data, paths, counts = image_parts(table)
    # The root differs between machines, so it is left out.
    paths = written_paths(paths)
    if data.null_count < len(data):
        paths = pc.coalesce(data, paths.cast(pa.binary()))
    return _hash_rows(paths, counts)
