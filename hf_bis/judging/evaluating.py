"""`evaluate`: how well a scorer tells right steps from wrong ones."""

from dataclasses import dataclass
from typing import Any

from hf_bis.answers.steps import Separator
from hf_bis.data.formats.columns import ColumnMap
from hf_bis.data.problem_files import ProblemReader
from hf_bis.data.sources.options import OnInvalid, ReadOptions
from hf_bis.errors import InputError
from hf_bis.evaluation.benchmark import Evaluation, ThresholdChoice, ThresholdedScores, check_comparable, measure
from hf_bis.evaluation.step_metrics import check_has_wrong_label
from hf_bis.io.atomic import StrPath, write_json
from hf_bis.judging.jobs import EvalProtocol, Job, Scored
from hf_bis.ranking.ranking import StepScorer
from hf_bis.ranking.rules import DEFAULT_THRESHOLD


def evaluate(
    scorer: StepScorer | StrPath | None,
    data: Any,
    output: StrPath | None = None,
    *,
    threshold: float | None = None,
    tune_on: float | None = None,
    protocol: EvalProtocol = "standard",
    compare: StrPath | None = None,
    report: StrPath | None = None,
    seed: int = 0,
    config_name: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    images: StrPath | None = None,
    columns: ColumnMap | None = None,
    on_invalid: OnInvalid = "error",
    separator: Separator = None,
    keep_reasoning: bool = False,
    **score_options: Any,
) -> Evaluation:
    """Measure how well a scorer tells right steps from wrong ones, as `hf-bis eval` does.

    The options from `config_name` to `keep_reasoning` are those of `load_problems`.

    Args:
        scorer: Any `StepScorer`, or a model's Hub id, folder or URL. With None, the scores saved in `data` are used.
        data: Problems with step labels: what `load_problems` takes or gives, a `Dataset`, or an earlier run's folder.
        output: A folder for the scores and `metrics.json`. Calling again resumes a run that was stopped.
        threshold: A step that scores at least this is predicted right. By default the scorer's own, or 0.5.
        tune_on: Tune the threshold on this share of the questions, and judge the others.
        protocol: `authors` pastes the images into a grid, and tunes the threshold on the test set.
        compare: Another run's folder, for differences with paired intervals.
        report: An HTML file to write, with the most confident mistakes.
        seed: The seed of the resamples.
        **score_options: Arguments of the scorer's `score`, such as `on_overflow` and `token_budget`.
    """
    reading = ReadOptions(
        config_name, split, revision, token, images=images, columns=columns, on_invalid=on_invalid, purpose="evaluation"
    )
    job = Job(scorer, data, ProblemReader(reading, separator, keep_reasoning), output, protocol, score_options)
    return Evaluator(job, threshold, tune_on, compare, report, seed).run()


@dataclass
class Evaluator:
    """`evaluate` in two parts. Making one refuses whatever can be refused before anything is scored."""

    job: Job
    threshold: float | None
    tune_on: float | None
    compare: StrPath | None
    report: StrPath | None
    seed: int

    def __post_init__(self) -> None:
        if self.threshold is not None and self.tune_on is not None:
            raise InputError("Give a threshold (--threshold) or tune_on (--tune-on), not both.")
        if not (0 <= (self.threshold or 0) <= 1 and (self.tune_on is None or 0 < self.tune_on < 1)):
            raise InputError("threshold and tune_on lie between 0 and 1.")
        problems = self.job.problems
        if bare := next((each for each in problems if each.step_labels is None), None):
            raise InputError(f"{bare.name} has no step labels. For Best-of-N candidates, use rerank.")
        check_has_wrong_label(labels for each in problems for labels in each.step_labels or ())
        self.job.check_outputs(["metrics.json"], self.report)
        reader = ProblemReader(ReadOptions(purpose="evaluation"))
        self._other = None if self.compare is None else Job(None, self.compare, reader).scored()
        if self._other:
            check_comparable(problems, self._other.problems, scored=False)

    def run(self) -> Evaluation:
        """Score, measure and write."""
        scored, other = self.job.scored(), self._other
        if other:
            check_comparable(scored.problems, other.problems)
        judged = self._judged(scored)
        evaluation = measure(judged, scored.record.get("protocol", "standard"), self._judged(other) if other else None)
        if self.job.folder:
            write_json(self.job.folder / "metrics.json", evaluation.to_dict())
        if self.report:
            from hf_bis.report.evaluation import write_evaluation_report

            write_evaluation_report(evaluation, judged, scored.images_of, self.report)
        return evaluation

    def _judged(self, scored: Scored) -> ThresholdedScores:
        saved = "the model's saved threshold" if "threshold" in scored.record else "the default"
        value, origin = (
            (scored.record.get("threshold", DEFAULT_THRESHOLD), saved)
            if self.threshold is None
            else (self.threshold, "given")
        )
        on_test = self.job.protocol == "authors" and self.threshold is None
        return ThresholdedScores(scored.problems, ThresholdChoice(value, origin, self.tune_on, on_test, self.seed))
