"""Finds the rollouts that a selection must not draw from: a benchmark's questions, and copies."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from hf_bis.curation.pools import Pool
from hf_bis.data.hashes import hash_texts, mix
from hf_bis.data.problem_files import read_problems
from hf_bis.data.problems import Problem
from hf_bis.data.provenance import Exclusion, Input
from hf_bis.data.questions import Question, among, plain_texts, question_groups
from hf_bis.data.sources.finding import find_inputs, is_inputs
from hf_bis.data.sources.options import ReadOptions
from hf_bis.errors import InputError
from hf_bis.images.pictures import fingerprint


def find_exclusion(pool: Pool, benchmark: Any, token: str | bool | None) -> Exclusion:
    """Which of the pool's prompts are questions of a benchmark, given as `select` takes it."""
    inputs, questions = _questions_of(benchmark, token)
    rows, asked, shared = matching_rows(pool, questions)
    known = {text for text, images in questions if None in map(fingerprint, images)} if len(asked) else set()
    unsure = [
        text
        for (text, images), same in zip(asked, shared, strict=True)
        if not same and (text in known or None in map(fingerprint, images))
    ]
    if unsure:
        warnings.warn(
            f"{len(unsure):,} questions have the words of an excluded one and another image path. They are kept, "
            "because the pictures could not be found to compare them. Give both corpora their images.",
            stacklevel=4,
        )
    return Exclusion(inputs, len(questions), [f"{each:016x}" for each in np.sort(pool.profile.prompt[rows[shared]])])


def matching_rows(pool: Pool, questions: Sequence[Question]) -> tuple[np.ndarray, list[Question], np.ndarray]:
    """One row for each prompt that has the words of one of `questions`, its question, and whether it is that one."""
    wordings = hash_texts(plain_texts(pa.array([text for text, _ in questions], pa.string())))
    rows = first_rows(pool.profile.prompt, np.isin(pool.profile.wording, wordings))
    asked = pool.questions(rows)
    return rows, asked, among(asked, questions)


def first_rows(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The first position of each distinct key among the `wanted` ones, ascending."""
    rows = np.flatnonzero(wanted)
    return np.sort(rows[np.unique(keys[rows], return_index=True)[1]])


def find_copies(pool: Pool, wanted: np.ndarray) -> np.ndarray:
    """The positions of those `wanted` rollouts that repeat another's question, steps, scores and answer.

    Of each set of copies, the one in the source whose name comes first stays, so the order of files does not matter.
    """
    profile = pool.profile
    keys = mix(profile.wording) ^ profile.solution
    distinct, counts = np.unique(keys[wanted], return_counts=True)
    rows = np.flatnonzero(wanted & np.isin(keys, distinct[counts > 1]))
    keys = mix(question_groups(pool.questions(rows)).astype(np.uint64)) ^ keys[rows]
    order = np.lexsort((profile.prompt[rows], np.argsort(np.argsort(profile.source_names))[profile.source[rows]]))
    return np.delete(rows[order], np.unique(keys[order], return_index=True)[1])


def _questions_of(benchmark: Any, token: str | bool | None) -> tuple[list[Input], list[Question]]:
    if isinstance(benchmark, Problem):
        return [], [(benchmark.question, benchmark.images)]
    if isinstance(benchmark, list | tuple):
        parts = [_questions_of(each, token) for each in benchmark]
        return [each for inputs, _ in parts for each in inputs], [each for _, own in parts for each in own]
    if is_inputs(benchmark):
        found = find_inputs(benchmark, options := ReadOptions(token=token, purpose="evaluation"))
        return [found[0].input], _questions_of(read_problems(found, options, questions_only=True), token)[1]
    from datasets import Dataset

    from hf_bis.data.dataset_rows import questions_in

    if not isinstance(benchmark, Dataset):
        raise InputError(f"exclude takes paths, Hub ids, problems or a Dataset; got {type(benchmark).__name__}.")
    return [], questions_in(benchmark)
