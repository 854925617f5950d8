"""A train/validation split that keeps a question's rollouts together."""

from typing import TYPE_CHECKING

import numpy as np

from hf_bis.curation.pools import DatasetPool
from hf_bis.curation.profile import mix
from hf_bis.errors import InputError

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict


def held_out_rows(questions: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Which rows fall to about `fraction` of the distinct `questions` (64-bit hashes), whatever their order."""
    if not 0 < fraction < 1:
        raise InputError(f"The share of held-out questions is {fraction!r}; it must lie between 0 and 1.")
    draws = mix(mix(questions), seed)
    distinct = np.unique(draws)
    if len(distinct) < 2:
        raise InputError("Holding questions out needs at least two distinct questions.")
    return draws < distinct[min(max(round(fraction * len(distinct)), 1), len(distinct) - 1)]


def split_by_question(rollouts: "Dataset", validation_fraction: float = 0.05, *, seed: int = 0) -> "DatasetDict":
    """Split into `train` and `validation`, so that no pair of images and question is in both.

    Args:
        rollouts: The dataset.
        validation_fraction: The share of questions to hold out.
        seed: Chooses the questions.
    """
    from datasets import Dataset, DatasetDict

    if not isinstance(rollouts, Dataset):
        raise InputError(f"split_by_question takes a Dataset; got {type(rollouts).__name__}.")
    held_out = held_out_rows(DatasetPool(rollouts).profile.question, validation_fraction, seed)
    return DatasetDict(
        train=rollouts.select(np.flatnonzero(~held_out)), validation=rollouts.select(np.flatnonzero(held_out))
    )
