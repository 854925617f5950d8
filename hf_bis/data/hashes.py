"""64-bit hashes of rollout rows. Tie-breaks and stored recipes depend on their exact values."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hf_bis.data.questions import plain_paths, plain_texts
from hf_bis.data.validation import CheckedScores
from hf_bis.images.columns import image_parts, written_paths
from hf_bis.io.arrow import list_lengths, list_offsets, single


class RowHashes(NamedTuple):
    """One value per rollout. Images count by their path without its root, or by their bytes if they are embedded.

    Attributes:
        text: Its question and steps.
        prompt: Its question and images, exactly as they are written.
        wording: Its question's words, as `questions` compares them.
        question: Those and its images' paths, as `questions` compares them.
        solution: Its steps with their boundaries, scores and sample counts, and its answer.
    """

    text: np.ndarray
    prompt: np.ndarray
    wording: np.ndarray
    question: np.ndarray
    solution: np.ndarray


@dataclass(frozen=True)
class Checksum:
    """Describes a sequence of rollouts. `ordered` depends on their order, and `total` does not."""

    rows: int = 0
    total: int = 0
    ordered: int = 0

    @classmethod
    def of(cls, hashes: np.ndarray) -> Self:
        """From a hash of each row."""
        return cls(len(hashes), int(hashes.sum()), int((hashes * np.arange(len(hashes), dtype=np.uint64)).sum()))

    def __add__(self, after: "Checksum") -> "Checksum":
        ordered = self.ordered + after.ordered + self.rows * after.total
        return Checksum(self.rows + after.rows, (self.total + after.total) % 2**64, ordered % 2**64)


def row_hashes(table: pa.Table, checked: CheckedScores) -> RowHashes:
    """The hashes of a table of rollout rows."""
    questions, steps, samples = (single(table[name]) for name in ("question", "steps", "mc_samples"))
    texts, counts, (data, paths, image_counts) = steps.flatten(), list_lengths(steps), image_parts(table)

    def of_images(names: pa.Array) -> np.ndarray:
        embeds = data.null_count < len(data)
        return hash_texts(pc.coalesce(data, names.cast(pa.binary())) if embeds else names, image_counts)

    words, images, joined = hash_texts(questions), of_images(paths := written_paths(paths)), hash_texts(texts, counts)
    wording = words if (plain := plain_texts(questions)).equals(questions) else hash_texts(plain)
    named = images if (plain := plain_paths(paths)) is paths else of_images(plain)
    solution = joined
    for part in (
        hash_texts(single(table["answer"])),
        _hash_lists(np.asarray(pc.binary_length(texts).fill_null(0)).astype(np.uint64), counts),
        _hash_lists(checked.values.view(np.uint64), checked.lengths),
        _hash_lists(np.asarray(samples.flatten().fill_null(-1)).astype(np.uint64), list_lengths(samples)),
    ):
        solution = mix(solution) ^ part
    return RowHashes(mix(words) ^ joined, mix(words) ^ images, wording, mix(wording) ^ named, solution)


def content_hashes(prompt: np.ndarray, solution: np.ndarray, source: np.ndarray | None = None) -> np.ndarray:
    """A hash of all that a rollout says, and optionally of its source, from the hashes of those."""
    return mix(mix(prompt) ^ solution) if source is None else mix(content_hashes(prompt, solution) ^ source)


def checksum_of(table: pa.Table, checked: CheckedScores) -> Checksum:
    """The checksum of a table of rollout rows."""
    hashes = row_hashes(table, checked)
    return Checksum.of(content_hashes(hashes.prompt, hashes.solution, hash_texts(single(table["source"]))))


def mix(values: np.ndarray, seed: int = 0) -> np.ndarray:
    """Scramble 64-bit integers with SplitMix64."""
    values = values + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def hash_texts(values: pa.Array, counts: np.ndarray | None = None) -> np.ndarray:
    """Hash each string, or each run of `counts` strings, which lie side by side in Arrow's buffer."""
    values = values.fill_null("") if values.null_count else values
    if counts is not None:
        if not len(values):
            return np.full(len(counts), xxhash.xxh3_64_intdigest(b""), np.uint64)
        _, offsets, data = values.buffers()
        bounds = np.frombuffer(offsets, np.int32)[values.offset + list_offsets(counts)]
        values = pa.Array.from_buffers(pa.binary(), len(counts), [None, pa.py_buffer(bounds), data])
    return np.fromiter(map(xxhash.xxh3_64_intdigest, values.view(pa.binary()).to_pylist()), np.uint64, len(values))


def _hash_lists(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    offsets = list_offsets(counts)
    positions = (np.arange(len(values)) - np.repeat(offsets[:-1], counts)).astype(np.uint64)
    sums = np.cumsum(mix(values + positions * np.uint64(0xD1B54A32D192ED03)))
    return np.diff(np.concatenate([np.zeros(1, np.uint64), sums])[offsets])
