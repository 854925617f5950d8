"""Step metrics on scored problems, with intervals over questions and a threshold whose origin is named."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import xxhash
from tqdm import tqdm

from hf_bis.curation.splitting import held_out_rows
from hf_bis.data.problems import Problem
from hf_bis.data.questions import shared_keys
from hf_bis.errors import InputError
from hf_bis.evaluation.intervals import RESAMPLES, Estimate, bootstrap_weights, percentile_estimate
from hf_bis.evaluation.step_metrics import LabelledSteps, StepMetrics
from hf_bis.evaluation.thresholds import tuned_threshold
from hf_bis.images.pictures import image_key
from hf_bis.io.text_table import format_table
from hf_bis.ranking.rules import DEFAULT_THRESHOLD

TITLES = {
    "overall_f1": "overall F1 (sources weighted by steps)",
    "pooled_macro_f1": "pooled macro-F1",
    "auc": "AUC",
    "first_error_f1": "first-error F1 (ProcessBench)",
}


@dataclass(frozen=True)
class ThresholdChoice:
    """How the threshold is chosen.

    Attributes:
        value: A threshold that was fixed beforehand.
        origin: Where that value comes from, for the output.
        held_out: Instead, tune it on this share of the questions, and judge on the others.
        on_test: Instead, tune it on the very rows that are judged, as the paper's authors' script does.
        seed: Chooses the held-out questions and the resamples.
    """

    value: float = DEFAULT_THRESHOLD
    origin: str = "given"
    held_out: float | None = None
    on_test: bool = False
    seed: int = 0


class ThresholdedScores:
    """One model's scores on the problems that are judged, with its threshold.

    Attributes:
        problems: Those that are judged, by their positions among all.
    """

    def __init__(self, problems: Sequence[Problem], choice: ThresholdChoice) -> None:
        self.seed, self.threshold, self.origin = choice.seed, float(choice.value), choice.origin
        self.problems, keys = dict(enumerate(problems)), question_keys(problems)
        if choice.held_out is not None:
            tuning = np.flatnonzero(held_out_rows(keys, choice.held_out, choice.seed)).tolist()
            self.threshold = tuned_threshold(LabelledSteps(*solutions_of([self.problems.pop(at) for at in tuning])))
            self.origin = f"tuned on {choice.held_out:.0%} of the questions, which are not judged"
        problems = list(self.problems.values())
        self.steps = LabelledSteps(*solutions_of(problems))
        if choice.on_test and choice.held_out is None:
            self.threshold = tuned_threshold(self.steps)
            self.origin = "tuned on the test set (the authors' protocol), so F1 is optimistic"
        self.unscored = sum(
            math.isnan(score) for each in problems for scores in each.step_scores or () for score in scores
        )
        questions = np.unique(keys[list(self.problems)], return_inverse=True)[1]
        self.questions = int(questions.max()) + 1
        self._question = np.repeat(questions, [len(each.candidates) for each in problems])

    def figures(self, question_weights: np.ndarray | None = None) -> np.ndarray:
        """The figures named in `TITLES`, then each source's macro-F1."""
        weights = None if question_weights is None else question_weights[self._question]
        metrics: StepMetrics = self.steps.metrics(self.threshold, weights)
        return np.array([*(getattr(metrics, name) for name in TITLES), *metrics.per_source.values()])


@dataclass(frozen=True)
class Intervals:
    """Step metrics with 95% bootstrap intervals over questions, or the differences between two models' metrics."""

    metrics: dict[str, Estimate]
    per_source: dict[str, Estimate]

    def table(self, *header: str) -> str:
        """Each figure under its full name."""
        named = [(TITLES[name], str(estimate)) for name, estimate in self.metrics.items()]
        return format_table(
            [header, *named, *((f"macro-F1 on {name}", str(each)) for name, each in self.per_source.items())]
        )


@dataclass(frozen=True, repr=False)
class Evaluation(StepMetrics):
    """The result of `evaluate`: the figures of `step_metrics`, and what they rest on. It prints as a table.

    Attributes:
        intervals: The figures with their intervals.
        difference: With `compare`, their lead over the other run's, with paired intervals.
    """

    intervals: Intervals
    difference: Intervals | None
    threshold_origin: str
    protocol: str
    questions: int
    steps: int
    unscored_steps: int

    def notes(self) -> list[str]:
        """What the table does not say, as sentences."""
        unscored = f" {self.unscored_steps:,} steps past the length limit are left out." if self.unscored_steps else ""
        authors = "Scored by the authors' protocol: <imageN> tags removed, and images pasted into one grid."
        return [
            f"Threshold {self.threshold:.4g}: {self.threshold_origin}.",
            f"{self.steps:,} labelled steps of {self.questions:,} questions, which the intervals resample.{unscored}",
            *[authors] * (self.protocol == "authors"),
        ]

    def __repr__(self) -> str:
        lead = (
            ["", self.difference.table("minus the other run", "points [95% paired interval]")]
            if self.difference
            else []
        )
        return "\n".join([self.intervals.table("metric", "% [95% interval]"), "", *self.notes(), *lead])

    def _json_value(self) -> object:
        return {name: value for name, value in vars(self).items() if name != "intervals" and value is not None} | vars(
            self.intervals
        )


def measure(
    judged: ThresholdedScores, protocol: str = "standard", other: ThresholdedScores | None = None
) -> Evaluation:
    """A model's figures and, with `other`, their lead over another's on the same resamples."""
    resamples = tqdm(bootstrap_weights(judged.questions, judged.seed), "Resampling", RESAMPLES, leave=False, delay=2)
    # Shape (1 + resamples, models, figures). The first row is of the questions as they are.
    figures = np.array(
        [[each.figures(weights) for each in (judged, other) if each] for weights in chain([None], resamples)]
    )

    def intervals(rows: np.ndarray) -> Intervals:
        estimates = [percentile_estimate(column[0], column[1:]) for column in rows.T]
        per_source = dict(zip(judged.steps.source_names, estimates[len(TITLES) :], strict=True))
        return Intervals(dict(zip(TITLES, estimates, strict=False)), per_source)

    return Evaluation(
        **vars(judged.steps.metrics(judged.threshold)),
        intervals=intervals(figures[:, 0]),
        difference=intervals(figures[:, 0] - figures[:, 1]) if other else None,
        threshold_origin=judged.origin,
        protocol=protocol,
        questions=judged.questions,
        steps=len(judged.steps.scores),
        unscored_steps=judged.unscored,
    )


def check_comparable(first: Sequence[Problem], second: Sequence[Problem], *, scored: bool = True) -> None:
    """Raise unless both hold the same problems in the same order, and if `scored` the same labels and scored steps."""

    def identity(problems: Sequence[Problem]) -> list[object]:
        return [[(each.question, each.steps) for each in problems], scored and solutions_of(problems)[1:]]

    if identity(first) != identity(second):
        raise InputError("The two runs did not score the same labelled steps, so they cannot be paired.")


def question_keys(problems: Sequence[Problem]) -> np.ndarray:
    """A 64-bit key that problems with the same question share."""
    return shared_keys(prompt_keys(problems), [(each.question, each.images) for each in problems])


def prompt_keys(problems: Sequence[Problem]) -> np.ndarray:
    """A 64-bit hash of each problem's question and images, as they are written."""
    texts = ("\0".join([each.question, *map(image_key, each.images)]) for each in problems)
    return np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in texts], np.uint64)


def solutions_of(problems: Sequence[Problem]) -> tuple[list[Sequence[float]], list[list[int]], list[str]]:
    """The arguments of `step_metrics`. A step that was left unscored becomes neutral."""
    scores, labels, sources = [], [], []
    for problem in problems:
        if problem.step_labels is None or problem.step_scores is None:
            raise InputError(f"{problem.name} has no step {'labels' if problem.step_labels is None else 'scores'}.")
        for own_scores, own_labels in zip(problem.step_scores, problem.step_labels, strict=True):
            if len(own_scores) != len(own_labels):
                raise InputError(f"{problem.name} has {len(own_scores)} scores for {len(own_labels)} labels.")
            scores.append(own_scores)
            labels.append([0 if math.isnan(s) else label for s, label in zip(own_scores, own_labels, strict=True)])
            sources.append(problem.source)
    return scores, labels, sources
