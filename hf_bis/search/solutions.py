"""What a search writes, and what `solve` returns."""

from dataclasses import dataclass

from hf_bis.errors import printable
from hf_bis.generation.policy import Finish
from hf_bis.io.results import AsJson
from hf_bis.ranking.ranking import RankedCandidate, rank_scores
from hf_bis.ranking.rules import Rule


@dataclass(frozen=True)
class Attempt(AsJson):
    """One solution that a search wrote.

    Attributes:
        text: All of it, with any reasoning block.
        steps: Its steps.
        step_scores: One probability for each; NaN past the reward model's length limit.
        answer: Its final answer, if it states one.
        finish: `end`, or `length` if the policy's limit cut it off. While a beam grows, `step`.
        tokens: What it cost, without the steps that it took over from another.
    """

    text: str
    steps: list[str]
    step_scores: list[float]
    answer: str | None
    finish: Finish
    tokens: int


@dataclass(frozen=True, repr=False)
class Solution(AsJson):
    """The result of `solve`. It prints its steps with their scores.

    Attributes:
        answer: The best candidate's final answer; None if it states none.
        steps: Its steps.
        step_scores: One probability for each.
        finished: False only if every candidate was cut off.
        index: Its position among the candidates.
        candidates: All whole solutions in the order written, each with `text`, `steps`, `step_scores`, `answer`,
            `finish` and `tokens`.
        generated_tokens: All that the policy wrote, also for beginnings that were dropped.
        rule: How step scores were combined.
    """

    answer: str | None
    steps: list[str]
    step_scores: list[float]
    finished: bool
    index: int
    candidates: list[Attempt]
    generated_tokens: int
    rule: Rule

    def __repr__(self) -> str:
        return f"{self._ranked()}\nAnswer: {printable(str(self.answer))} ({self._cost()})"

    def _ranked(self) -> RankedCandidate:
        scores, steps = [each.step_scores for each in self.candidates], [each.steps for each in self.candidates]
        return next(each for each in rank_scores(scores, steps, rule=self.rule) if each.index == self.index)

    def _cost(self) -> str:
        count, cut = len(self.candidates), "" if self.finished else "cut off; "
        return f"{cut}{count} candidate{'s' * (count != 1)}, {self.generated_tokens:,} tokens"
