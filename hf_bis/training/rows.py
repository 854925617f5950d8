"""Checks a training set before a run starts."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from datasets import Dataset

from hf_bis.curation.dataset_pools import DatasetPool
from hf_bis.data.dataset_rows import as_rollouts, check_has_question, tables_at
from hf_bis.data.validation import count_reasons, describe_counts
from hf_bis.errors import InputError
from hf_bis.images.columns import image_parts
from hf_bis.images.pictures import fingerprint, locate
from hf_bis.io.arrow import single

# Looking for more images than this would delay the start on a network file system.
_IMAGES_CHECKED_FIRST = 20_000
_IMAGES_HASHED = 256


@dataclass(frozen=True)
class TrainingRows:
    """The usable rollouts of a dataset.

    Attributes:
        pool: The dataset, with its profile and provenance.
        rows: Their positions.
        questions: A hash of the question and images of each.
        has_images: Whether any rollout has an image.
        digest: A hash of their text and score sums, in order.
        content: A hash of all that they say, and of a sample of their pictures.
    """

    pool: DatasetPool
    rows: np.ndarray
    questions: np.ndarray
    has_images: bool
    digest: str
    content: str


def inspect_rollouts(dataset: Any) -> TrainingRows:
    """Validate a training set and look for its images."""
    if not isinstance(dataset, Dataset):
        raise InputError(
            f"train_dataset must be a datasets.Dataset, such as selection.dataset; got {type(dataset).__name__}. "
            "select(stream, 1.0).dataset stores a stream as one."
        )
    pool = DatasetPool(dataset)
    check_has_question(pool.shown)
    profile = pool.profile
    if not profile.usable.any():
        raise InputError("train_dataset has no usable rollout.")
    if left_out := count_reasons(profile.reason):
        warnings.warn(f"Unusable rollouts left out of training: {describe_counts(left_out)}.", stacklevel=4)
    rows = np.flatnonzero(profile.usable)
    # Two sources may write the same path for different pictures.
    prompts = profile.prompt[rows] + profile.source[rows].astype(np.uint64)
    questions = np.sort(rows[np.unique(prompts, return_index=True)[1]])
    has_images, pictures = _check_images(pool.shown, questions)
    digest = xxhash.xxh3_64_hexdigest(profile.text[rows].tobytes() + profile.score_sum[rows].tobytes())
    content = profile.prompt[rows].tobytes() + profile.solution[rows].tobytes() + repr(pictures).encode()
    return TrainingRows(pool, rows, profile.prompt[rows], has_images, digest, xxhash.xxh3_64_hexdigest(content))


def check_has_counts(rows: TrainingRows) -> None:
    """Raise unless every step says how many samples its MC score is from, and some step has any."""
    advice = "The beta-binomial head learns from the counts behind MC scores. Add them, or train without that head."
    has_any = False
    for table, positions in tables_at(rows.pool.shown, rows.rows):
        samples = single(as_rollouts(table, positions)[0]["mc_samples"])
        if samples.null_count or samples.flatten().null_count:
            first = next(at for at, each in enumerate(samples.to_pylist()) if each is None or None in each)
            raise InputError(f"Row {positions[first]} of the dataset has no mc_samples. {advice}")
        has_any |= bool(np.any(samples.flatten()))
    if not has_any:
        raise InputError(f"No step of the dataset was sampled: all mc_samples are 0. {advice}")


def _check_images(dataset: Dataset, rows: np.ndarray) -> tuple[bool, list[tuple[int, int] | None]]:
    """Whether these rows have images, and the fingerprints of a few. Raises for one that is missing."""
    checked, hashed = (set(rows[:: 1 + len(rows) // most].tolist()) for most in (_IMAGES_CHECKED_FIRST, _IMAGES_HASHED))
    has_images, pictures = False, []
    for table, positions in tables_at(dataset, rows):
        data, paths, counts = image_parts(as_rollouts(table, positions)[0])
        has_images |= len(paths) > 0
        named = np.repeat(positions, counts)[np.asarray(data.is_null())].tolist()
        for position, path in zip(named, paths.filter(data.is_null()).to_pylist(), strict=True):
            try:
                if position in checked:
                    locate(path)
            except InputError as error:
                raise type(error)(f"Row {position} of the dataset: {error}") from error
            pictures += [fingerprint(path)] if position in hashed else []
    return has_images, pictures
