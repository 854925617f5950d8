"""`rerank`: the best of each problem's candidates, and how often that is a right one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from hf_bis.answers.grading import Grader
from hf_bis.answers.steps import Separator
from hf_bis.data.formats.columns import ColumnMap
from hf_bis.data.problem_files import ProblemReader
from hf_bis.data.sources.options import OnInvalid, ReadOptions
from hf_bis.errors import InputError, check_choice
from hf_bis.evaluation.choices import Reranking, choose
from hf_bis.io.atomic import StrPath, write_bytes, write_json
from hf_bis.judging.jobs import Job
from hf_bis.ranking.ranking import StepScorer
from hf_bis.ranking.rules import DEFAULT_THRESHOLD, RULES, Rule
from hf_bis.ranking.scorers import check_discount
from hf_bis.ranking.voting import VoteKey

_CHOICES, _ACCURACY, _FIGURE = "choices.jsonl", "accuracy.json", "accuracy.png"


def rerank(
    scorer: StepScorer | StrPath | None,
    data: Any,
    output: StrPath | None = None,
    *,
    rule: Rule = "mean",
    discount: float = 0.0,
    grader: Grader | None = None,
    key: VoteKey | None = None,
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
) -> Reranking:
    """Choose the best of each problem's candidates, as `hf-bis rerank` does.

    The options from `config_name` to `keep_reasoning` are those of `load_problems`.

    Args:
        scorer: Any `StepScorer`, or a model's Hub id, folder or URL. With None, the scores saved in `data` are used.
        data: Problems with candidates: what `load_problems` takes or gives, a `Dataset`, or an earlier run's folder.
        output: A folder for the scores, the choices and the accuracy. Calling again resumes a run that was stopped.
        rule: How a candidate's step scores combine.
        discount: With the Beta-Binomial head, each step score counts less by this many times its uncertainty.
        grader: Your own `is_correct(solution, answer)`. It overrules the data's labels wherever there is an answer.
        key: Your own function from a solution to what it votes for, as in `vote`.
        report: An HTML file to write, with the problems where a right candidate lost.
        seed: The seed of the resamples.
        **score_options: Arguments of the scorer's `score`, such as `on_overflow` and `token_budget`.
    """
    reading = ReadOptions(
        config_name, split, revision, token, images=images, columns=columns, on_invalid=on_invalid, purpose="evaluation"
    )
    reader = ProblemReader(reading, separator, keep_reasoning, for_reranking=True)
    return Reranker(
        Job(scorer, data, reader, output, score_options=score_options), rule, grader, key, report, seed, discount
    ).run()


@dataclass(frozen=True)
class Reranker:
    """`rerank` in two parts. Making one refuses whatever can be refused before anything is scored."""

    job: Job
    rule: Rule
    grader: Grader | None
    key: VoteKey | None
    report: StrPath | None
    seed: int
    discount: float

    def __post_init__(self) -> None:
        check_choice("rule", self.rule, tuple(RULES))
        check_discount(self.discount, self.job.scorer)
        if not all(each is None or callable(each) for each in (self.grader, self.key)):
            raise InputError("grader and key are functions.")
        if self.grader and not any(each.has_answer for each in self.job.problems):
            raise InputError(
                "The grader needs gold answers, and there are none. Name them with --column answer=COLUMN."
            )
        for problem in self.job.problems if not self.grader else ():
            if problem.correct is None:
                problem.check_answer()
        self.job.check_outputs([_CHOICES, _ACCURACY, _FIGURE], self.report)

    def run(self) -> Reranking:
        """Score, choose and write."""
        scored = self.job.scored()
        reranking = choose(scored.problems, self.rule, self.grader, self.key, self.seed, self.discount)
        if self.job.folder:
            _write(reranking, self.job.folder)
        if self.report:
            from hf_bis.report.reranking import write_reranking_report

            threshold = scored.record.get("threshold", DEFAULT_THRESHOLD)
            write_reranking_report(reranking, scored.problems, threshold, scored.images_of, self.report)
        return reranking


def _write(reranking: Reranking, folder: Path) -> None:
    for outdated in (_ACCURACY, _FIGURE):
        (folder / outdated).unlink(missing_ok=True)
    write_bytes(folder / _CHOICES, msgspec.json.Encoder().encode_lines(reranking.choices))
    if reranking.curves:
        from hf_bis.report.figures import accuracy_figure

        facts = {
            name: getattr(reranking, name) for name in ("rule", "discount", "per_source", "without_answer", "gave_up")
        }
        write_json(folder / _ACCURACY, facts | vars(reranking.curves))
        write_bytes(folder / _FIGURE, accuracy_figure(reranking.curves))
