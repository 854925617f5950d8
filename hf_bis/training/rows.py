"""Checks a training set before a run starts."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from datasets import Dataset

from hf_bis.curation.pools import DatasetPool
from hf_bis.data.dataset_rows import as_rollouts, check_has_question, numbered, visible_rows
from hf_bis.data.image_checks import check_rollout_images
from hf_bis.data.validation import count_reasons, describe_counts
from hf_bis.errors import InputError

# Looking for more images than this would delay the start on a network file system.
_IMAGES_CHECKED_FIRST = 20_000


@dataclass(frozen=True)
class TrainingRows:
    """The usable rollouts of a dataset.

    Attributes:
        dataset: The dataset.
        rows: Their positions.
        questions: A hash of the question and images of each.
        has_images: Whether any rollout has an image.
        digest: A hash of their text and scores, in order.
    """

    dataset: Dataset
    rows: np.ndarray
    questions: np.ndarray
    has_images: bool
    digest: str


def inspect_rollouts(dataset: Any) -> TrainingRows:
    """Validate a training set and look for its images, without opening one."""
    if not isinstance(dataset, Dataset):
        raise InputError(
            f"train_dataset must be a datasets.Dataset, such as selection.dataset; got {type(dataset).__name__}. "
            "select(stream, 1.0).dataset stores a stream as one."
        )
    check_has_question(dataset)
    profile = DatasetPool(dataset).profile
    if not profile.usable.any():
        raise InputError("train_dataset has no usable rollout.")
    if left_out := count_reasons(profile.reason):
        warnings.warn(f"Unusable rollouts left out of training: {describe_counts(left_out)}.", stacklevel=4)
    tables, order = visible_rows(dataset)
    rollouts = (as_rollouts(table, numbers) for table, numbers in numbered(tables, order))
    every = 1 + len(np.unique(profile.question)) // _IMAGES_CHECKED_FIRST
    images = check_rollout_images((table.filter(checked.reasons == 0) for table, checked in rollouts), every)
    rows = np.flatnonzero(profile.usable)
    digest = xxhash.xxh3_64_hexdigest(profile.text[rows].tobytes() + profile.score_sum[rows].tobytes())
    return TrainingRows(dataset, rows, profile.question[rows], images > 0, digest)
