"""Finds the rollouts that a selection must not draw from: a benchmark's questions, and copies."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from hf_bis.curation.pools import Pool
from hf_bis.data.hashes import hash_texts, mix
from hf_bis.data.problem_files import ProblemReader
from hf_bis.data.problems import Problem
from hf_bis.data.provenance import Exclusion, Provenance
from hf_bis.data.questions import Question, among, has_unknown_picture, plain_texts, question_groups
from hf_bis.data.sources.finding import find_inputs, is_inputs
from hf_bis.data.sources.options import ReadOptions
from hf_bis.errors import InputError


def find_exclusion(pool: Pool, benchmark: Any, token: str | bool | None) -> Exclusion:
    """Which of the pool's rollouts are of the questions of a benchmark, given as `select` takes it."""
    origin, problems = _problems_of(benchmark, token)
    questions = [each for problem in problems for each in problem.wordings]
    rows, asked = worded_alike(pool, questions)
    shared = among(asked, questions)
    unknown = {text for text, _ in filter(has_unknown_picture, questions)} if len(asked) else set()
    unsure = {
        each
        for each, same in zip(asked, shared, strict=True)
        if not same and (each[0] in unknown or has_unknown_picture(each))
    }
    if blank := np.count_nonzero(pool.profile.wording == hash_texts(pa.array([""]))):
        warnings.warn(f"{blank:,} rollouts have no question's text to compare with the excluded ones.", stacklevel=4)
    if unsure:
        warnings.warn(
            f"{len(unsure):,} questions have the words of an excluded one and another image path. They are kept, "
            "because the pictures could not be found to compare them. Give both corpora their images.",
            stacklevel=4,
        )
    hashes = [f"{each:016x}" for each in np.unique(pool.profile.identities(rows[shared]))]
    return Exclusion(origin.inputs, len(problems), hashes, origin.local_files)


def worded_alike(pool: Pool, questions: Sequence[Question]) -> tuple[np.ndarray, list[Question]]:
    """The rows that have the words of one of `questions`, and their questions."""
    wordings = hash_texts(plain_texts(pa.array([text for text, _ in questions], pa.string())))
    rows = np.flatnonzero(np.isin(pool.profile.wording, wordings))
    return rows, pool.questions(rows)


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


def _problems_of(benchmark: Any, token: str | bool | None) -> tuple[Provenance, list[Problem]]:
    if isinstance(benchmark, Problem):
        return Provenance(), [benchmark]
    if isinstance(benchmark, list | tuple):
        parts = [_problems_of(each, token) for each in benchmark]
        origins = (origin for origin, _ in parts if origin.inputs)
        return sum(origins, Provenance()), [each for _, own in parts for each in own]
    reader = ProblemReader(ReadOptions(token=token, purpose="exclusion"), questions_only=True)
    if is_inputs(benchmark):
        found = find_inputs(benchmark, reader.options)
        origin = Provenance([found[0].input], local_files=[file.location for file in found[0].files])
        try:
            return origin, _problems_of(reader.from_files(found), token)[1]
        except InputError as error:
            raise type(error)(re.sub(r" Pass --column.*", " To exclude it, rename that column.", str(error))) from error
    from datasets import Dataset

    from hf_bis.data.cache import provenance_of
    from hf_bis.data.dataset_rows import problems_in

    if not isinstance(benchmark, Dataset):
        raise InputError(f"exclude takes paths, Hub ids, problems or a Dataset; got {type(benchmark).__name__}.")
    return provenance_of(benchmark), _problems_of(problems_in(benchmark, reader), token)[1]
