"""A study's training rollouts and evaluation problems, with no question in both."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash
from datasets import Dataset

from hf_bis.curation.dataset_pools import DatasetPool
from hf_bis.curation.splitting import split_by_question
from hf_bis.data.dataset_rows import placed_rows
from hf_bis.data.problems import Problem
from hf_bis.data.questions import among
from hf_bis.data.rollout_problems import group_by_prompt, problem_of
from hf_bis.errors import InputError
from hf_bis.evaluation.benchmark import prompt_keys
from hf_bis.training.evaluation import labelled_problems


@dataclass(frozen=True)
class StudyData:
    """What every run of a study draws on.

    Attributes:
        rollouts: The usable training rollouts.
        corpus: The same rollouts by question, with their MC scores as `step_scores`.
        rows: The position in `rollouts` of each candidate of `corpus`.
        evaluation: The labelled problems.
        text_only: Whether students see no images. Images still tell questions apart.
    """

    rollouts: Dataset
    corpus: list[Problem]
    rows: np.ndarray
    evaluation: list[Problem]
    text_only: bool

    def shown(self, problems: list[Problem]) -> list[Problem]:
        """The problems as a student sees them."""
        return [replace(each, images=()) for each in problems] if self.text_only else problems

    def digest(self) -> str:
        """A hash of the questions, steps, scores and labels."""
        digest = xxhash.xxh3_128(prompt_keys([*self.corpus, *self.evaluation]).tobytes() + self.rows.tobytes())
        for each in (*self.corpus, *self.evaluation):
            digest.update(repr((each.source, each.steps, each.step_scores, each.step_labels)).encode())
        return digest.hexdigest()


def prepare_material(rollouts: Dataset, evaluation: Any, *, text_only: bool) -> StudyData:
    """Drop unusable rollouts and those of evaluated questions. Without `evaluation`, hold out a fifth of them."""
    if evaluation is None:
        splits = split_by_question(rollouts, 0.2)
        rollouts, evaluation = splits["train"], splits["validation"]
    problems = labelled_problems(evaluation, 0.0)
    pool = DatasetPool(rollouts)
    rollouts, groups = pool.shown, group_by_prompt(placed_rows(pool.shown, np.flatnonzero(pool.profile.usable)))
    evaluated = among(
        [(group[0]["question"], group[0]["images"]) for group in groups],
        [each for problem in problems for each in problem.wordings],
    )
    kept = [group for group, left_out in zip(groups, evaluated, strict=True) if not left_out]
    if not kept:
        raise InputError("No training rollout is left once the evaluation set's questions are taken out.")
    if len(kept) < len(groups):
        warnings.warn(
            f"{len(groups) - len(kept)} questions are in the evaluation set, and are not trained on.", stacklevel=3
        )
    positions = np.array([row["position"] for group in kept for row in group])
    corpus = [replace(problem_of(group, 0.0), step_scores=[row["mc_scores"] for row in group]) for group in kept]
    in_order = np.sort(positions)
    return StudyData(rollouts.select(in_order), corpus, np.searchsorted(in_order, positions), problems, text_only)
