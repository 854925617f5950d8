"""A train/validation split that keeps a question's rollouts together."""

from typing import TYPE_CHECKING

import numpy as np

from hf_bis.data.hashes import mix
from hf_bis.data.questions import shared_keys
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
        raise InputError("Holding questions out needs at least two that differ in their text or their images.")
    return draws < distinct[min(max(round(fraction * len(distinct)), 1), len(distinct) - 1)]


def split_by_question(rollouts: "Dataset", validation_fraction: float = 0.05, *, seed: int = 0) -> "DatasetDict":
    """Split into `train` and `validation`, so that no question is in both.

    Args:
        rollouts: The dataset.
        validation_fraction: The share of questions to hold out.
        seed: Chooses the questions.
    """
    from datasets import Dataset, DatasetDict

    from hf_bis.curation.dataset_pools import DatasetPool

    if not isinstance(rollouts, Dataset):
        raise InputError(f"split_by_question takes a Dataset; got {type(rollouts).__name__}.")
    pool = DatasetPool(rollouts)
    prompts, wordings = pool.profile.prompt, pool.profile.wording
    # Only prompts that share their words with another can be one question.
    words, counts = np.unique(wordings[np.unique(prompts, return_index=True)[1]], return_counts=True)
    rows, keys = np.flatnonzero(np.isin(wordings, words[counts > 1])), prompts.copy()
    keys[rows] = shared_keys(prompts[rows], pool.questions(rows))
    held_out = held_out_rows(keys, validation_fraction, seed)
    return DatasetDict(
        train=rollouts.select(np.flatnonzero(~held_out)), validation=rollouts.select(np.flatnonzero(held_out))
    )
