"""How well step scores tell right steps from wrong ones."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from hf_bis.data.formats.rows import as_python
from hf_bis.data.problems import signed
from hf_bis.errors import InputError
from hf_bis.io.results import AsJson
from hf_bis.ranking.rules import DEFAULT_THRESHOLD


@dataclass(frozen=True)
class StepMetrics(AsJson):
    """Figures between 0 and 1, over the steps that are not neutral.

    Attributes:
        overall_f1: The paper's figure: each source's macro-F1, weighted by its steps.
        pooled_macro_f1: Macro-F1 over the steps of all sources together.
        per_source: Each source's macro-F1, the mean of the F1 of right steps and of wrong steps.
        auc: Area under the ROC curve; NaN if all steps have one label.
        first_error_f1: ProcessBench's figure: the harmonic mean of the accuracy at finding the first wrong step and
            the accuracy on solutions without one.
        threshold: A step that scores at least this was predicted right.
    """

    overall_f1: float
    pooled_macro_f1: float
    per_source: dict[str, float]
    auc: float
    first_error_f1: float
    threshold: float


class LabelledSteps:
    """The scored steps of many solutions, flattened, without the neutral ones.

    Attributes:
        scores: Shape (steps,).
        right: Whether each step is labelled right.
        solution: Each step's solution.
        source: Each step's position in `source_names`.
    """

    def __init__(
        self, scores: Sequence[Sequence[float]], labels: Sequence[Sequence[int]], sources: Sequence[str] | None
    ) -> None:
        sources = ["all"] * len(scores) if sources is None else list(sources)
        if not len(scores) == len(labels) == len(sources):
            raise InputError(f"Got {len(scores)} score lists, {len(labels)} label lists and {len(sources)} sources.")
        if not all(hasattr(each, "__len__") for each in (*scores, *labels)):
            raise InputError("scores and labels hold one list per solution; put flat lists in a list.")
        lengths = [len(each) for each in scores]
        for index, each in enumerate(labels):
            if len(each) != lengths[index]:
                raise InputError(f"Solution {index} has {lengths[index]} scores but {len(each)} labels.")
        flat_labels = np.array(list(map(signed, chain.from_iterable(as_python(labels)))))
        if not np.isin(flat_labels, (1, 0, -1)).all():
            raise InputError("Labels are 1 for a right step, -1 for a wrong one and 0 for a neutral one.")
        judged = flat_labels != 0
        if not judged.any():
            raise InputError("There is no step with a label of 1 or -1.")
        self.solutions = len(lengths)
        self.scores = np.fromiter(chain.from_iterable(scores), np.float64)[judged]
        self.right = flat_labels[judged] == 1
        self.solution = np.repeat(np.arange(len(lengths)), lengths)[judged]
        if np.isnan(self.scores).any():
            raise InputError(
                f"Solution {self.solution[np.isnan(self.scores)][0]} has a labelled step with a NaN score."
            )
        self.source_names = sorted({sources[index] for index in np.unique(self.solution)}, key=str)
        codes = {name: code for code, name in enumerate(self.source_names)}
        self.source = np.array([codes.get(name, -1) for name in sources])[self.solution]

    def metrics(self, threshold: float, weights: np.ndarray | None = None) -> StepMetrics:
        """The figures, counting each solution `weights` times."""
        weights = np.ones(self.solutions) if weights is None else weights
        step_weights, predicted = weights[self.solution], self.scores >= threshold
        cells = self.source * 4 + self.right * 2 + predicted
        counts = np.bincount(cells, step_weights, 4 * len(self.source_names)).reshape(-1, 2, 2)
        present = counts.sum(axis=(1, 2)) > 0
        return StepMetrics(
            overall_f1=float(overall_f1(counts)),
            pooled_macro_f1=float(macro_f1(counts.sum(axis=0))),
            per_source=dict(zip(self.source_names, np.where(present, macro_f1(counts), np.nan).tolist(), strict=True)),
            auc=self._auc(step_weights),
            first_error_f1=self._first_error_f1(predicted, weights),
            threshold=float(threshold),
        )

    @cached_property
    def _levels(self) -> np.ndarray:
        return np.unique(self.scores, return_inverse=True)[1]

    def _auc(self, weights: np.ndarray) -> float:
        right, wrong = (np.bincount(self._levels, weights * mask) for mask in (self.right, ~self.right))
        pairs = right.sum() * wrong.sum()
        return float((right * (np.cumsum(wrong) - wrong / 2)).sum() / pairs) if pairs else np.nan

    def _first_error_f1(self, predicted: np.ndarray, weights: np.ndarray) -> float:
        def first(flags: np.ndarray) -> np.ndarray:
            steps, found = np.flatnonzero(flags)[::-1], np.full(self.solutions, -1)
            found[self.solution[steps]] = steps
            return found

        truth = first(~self.right)
        hit = truth == first(~predicted)
        weights = weights * (np.bincount(self.solution, minlength=self.solutions) > 0)
        groups = [weights * (truth >= 0), weights * (truth < 0)]
        if not all(group.sum() for group in groups):
            return np.nan
        flawed, clean = (float((group * hit).sum() / group.sum()) for group in groups)
        return 2 * flawed * clean / (flawed + clean) if flawed + clean else 0.0


def macro_f1(counts: np.ndarray) -> np.ndarray:
    """Macro-F1 from counts of shape (..., label, prediction). A class that never occurs scores 0, as in the paper."""
    errors = counts[..., 0, 1] + counts[..., 1, 0]
    return sum(counts[..., c, c] / np.maximum(2 * counts[..., c, c] + errors, 1e-300) for c in (0, 1))  # type: ignore[return-value]


def overall_f1(counts: np.ndarray) -> np.ndarray:
    """The paper's figure from counts of shape (..., source, label, prediction)."""
    steps = counts.sum(axis=(-1, -2))
    return (macro_f1(counts) * steps).sum(axis=-1) / np.maximum(steps.sum(axis=-1), 1e-300)


def check_has_wrong_label(labels: Iterable[Sequence[int]]) -> None:
    """Raise for labels of only 1 and 0: in training 0 is a wrong step, and here it is a neutral one."""
    if {signed(label) for each in labels for label in as_python(each)} == {0, 1}:
        raise InputError(
            "The labels are all 1 or 0, and 0 means a neutral step, which is left out. Label a wrong step -1, or give "
            "True and False."
        )


def step_metrics(
    scores: Sequence[Sequence[float]],
    labels: Sequence[Sequence[int]],
    sources: Sequence[str] | None = None,
    threshold: float = DEFAULT_THRESHOLD,
) -> StepMetrics:
    """Compare step scores with labels.

    Args:
        scores: One list of step scores per solution.
        labels: One list per solution: 1 or True for a right step, -1 or False for a wrong one, and 0 for a neutral one,
            which is left out.
        sources: One source per solution.
        threshold: A step that scores at least this is predicted right.
    """
    steps = LabelledSteps(scores, labels, sources)
    check_has_wrong_label(labels)
    return steps.metrics(threshold)
