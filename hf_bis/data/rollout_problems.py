"""Rollouts as labelled problems, for evaluation."""

import warnings
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from hf_bis.data.problems import Problem
from hf_bis.data.validation import USABLE, check_scores


def group_by_question(rows: Iterable[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Rollout rows with the same source, question and images, in order of first appearance."""
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for row in rows:
        images = [image["bytes"] or image["path"] for image in row["images"]]
        groups.setdefault((row["source"], row["question"], *images), []).append(row)
    return list(groups.values())


def rollouts_as_problems(tables: Iterable[pa.Table], label_threshold: float = 0.0) -> list[Problem]:
    """One problem per question. A step is labelled right when its MC score is above `label_threshold`."""
    rows, left_out = [], 0
    for table in tables:
        usable = check_scores(table["steps"], table["mc_scores"]).reasons == USABLE
        rows += table.filter(usable).to_pylist()
        left_out += int((~usable).sum())
    if left_out:
        warnings.warn(f"Left out {left_out:,} unusable rollouts.", stacklevel=2)
    return [problem_of(group, label_threshold) for group in group_by_question(rows)]


def problem_of(group: list[dict[str, Any]], label_threshold: float) -> Problem:
    """The usable rollout rows of one question as a problem."""
    first = group[0]
    return Problem(
        first["question"],
        [row["steps"] for row in group],
        first["images"],
        id=first["id"],
        place=f"Rollout {first['id']} of {first['source']}",
        source=first["source"],
        answer=first["answer"],
        step_labels=[[1 if score > label_threshold else -1 for score in row["mc_scores"]] for row in group],
    )
