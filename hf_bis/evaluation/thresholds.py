"""Chooses the threshold between right and wrong steps."""

from collections.abc import Sequence

import numpy as np

from hf_bis.evaluation.step_metrics import LabelledSteps, check_has_wrong_label, overall_f1

_MAX_CANDIDATES = 20_000


def best_threshold(
    scores: Sequence[Sequence[float]], labels: Sequence[Sequence[int]], sources: Sequence[str] | None = None
) -> float:
    """The threshold with the highest overall F1 on these solutions. Judge it on others.

    The arguments are those of `step_metrics`. The result lies midway between two neighbouring scores.
    """
    steps = LabelledSteps(scores, labels, sources)
    check_has_wrong_label(labels)
    return tuned_threshold(steps)


def tuned_threshold(steps: LabelledSteps) -> float:
    """`best_threshold`, for steps that are checked already."""
    distinct = np.unique(steps.scores)
    candidates = np.concatenate([distinct[:1], (distinct[:-1] + distinct[1:]) / 2, np.nextafter(distinct[-1:], np.inf)])
    candidates = candidates[:: -(-len(candidates) // _MAX_CANDIDATES)]
    counts = np.zeros((len(candidates), len(steps.source_names), 2, 2))
    for source in range(len(steps.source_names)):
        for label in (0, 1):
            ordered = np.sort(steps.scores[(steps.source == source) & (steps.right == label)])
            below = np.searchsorted(ordered, candidates)
            counts[:, source, label] = np.stack([below, len(ordered) - below], axis=1)
    return float(candidates[np.argmax(overall_f1(counts))])
