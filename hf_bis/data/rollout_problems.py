"""Rollouts as labelled problems. Rows are dicts of the rollout row, with their `place` for messages."""

import warnings
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from hf_bis.data.formats.cells import list_array
from hf_bis.data.problems import Problem
from hf_bis.data.validation import USABLE, check_scores, label_cut


def group_by_prompt(rows: Iterable[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Rows of one source that a model is shown the very same text and images for, in order of first appearance."""
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for row in rows:
        images = [image["bytes"] or image["path"] for image in row["images"]]
        groups.setdefault((row["source"], row["question"], *images), []).append(row)
    return list(groups.values())


def rollouts_as_problems(rows: Iterable[dict[str, Any]], label_threshold: float = 0.0) -> list[Problem]:
    """One problem per prompt. A step is labelled right when its MC score is above `label_threshold`."""
    rows, kinds = list(rows), {"steps": pa.string(), "mc_scores": pa.float64()}
    usable = check_scores(
        *(list_array([row[name] or [] for row in rows], kind) for name, kind in kinds.items())
    ).reasons
    kept = [row for row, reason in zip(rows, usable, strict=True) if reason == USABLE]
    if len(kept) < len(rows):
        warnings.warn(f"Left out {len(rows) - len(kept):,} unusable rollouts.", stacklevel=2)
    return [problem_of(group, label_threshold) for group in group_by_prompt(kept)]


def problem_of(group: list[dict[str, Any]], label_threshold: float) -> Problem:
    """The usable rows of one prompt as a problem."""
    first, cut = group[0], label_cut(label_threshold)
    return Problem(
        first["question"],
        [row["steps"] for row in group],
        first["images"],
        id=first["id"],
        place=f"{first['place']} (id {first['id']})",
        source=first["source"],
        answer=first["answer"],
        step_labels=[[1 if score > cut else -1 for score in row["mc_scores"]] for row in group],
    )
