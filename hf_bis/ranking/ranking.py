"""Best-of-N: candidates in order of their scores."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Protocol

from hf_bis.answers.steps import Candidate, split_into
from hf_bis.data.step_scores import discounted, uncertainties_of
from hf_bis.errors import InputError, printable
from hf_bis.images.inputs import ImageInput
from hf_bis.io.results import AsJson
from hf_bis.ranking.rules import DEFAULT_THRESHOLD, Rule, candidate_score
from hf_bis.ranking.scorers import check_discount


class StepScorer(Protocol):
    """Anything that gives each step of each candidate a probability of being right."""

    def score(
        self, question: str, candidates: Sequence[Candidate], *, images: Sequence[ImageInput] | None = None
    ) -> list[list[float]]:
        """One list of step scores per candidate."""


@dataclass(frozen=True)
class RankedCandidate(AsJson):
    """One candidate's place in a ranking.

    Attributes:
        index: Its position among the candidates that were given.
        score: Its step scores combined by the ranking's rule.
        step_scores: One probability per step.
        steps: The steps' text, or nothing if only scores were given.
        first_doubtful: The index of the first step that scores below the threshold, if there is one.
        uncertainties: The standard deviation of each step score, if the model gives those.
    """

    index: int
    score: float
    step_scores: list[float]
    steps: list[str]
    first_doubtful: int | None
    uncertainties: list[float] | None = None

    def __str__(self) -> str:
        lines = [f"candidate {self.index}: {self.score:.3f}"]
        for score, text, doubtful in self._rows():
            text = textwrap.shorten(printable(text), 100, placeholder="...")
            lines.append(f"  {score}  {text}{'  <- first doubtful step' if doubtful else ''}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><td>{score}</td><td style="text-align:left;white-space:pre-wrap">{escape(text)}</td>'
            f"<td>{'<mark>first doubtful step</mark>' if doubtful else ''}</td></tr>"
            for score, text, doubtful in self._rows()
        )
        return f"<table><caption>candidate {self.index}: {self.score:.3f}</caption>{rows}</table>"

    def _rows(self) -> list[tuple[str, str, bool]]:
        texts = self.steps or [f"step {number + 1}" for number in range(len(self.step_scores))]
        spreads = [f" +-{each:.2f}" for each in self.uncertainties or ()] or [""] * len(texts)
        rows = enumerate(zip(self.step_scores, spreads, texts, strict=True))
        return [(f"{score:.2f}{spread}", text, step == self.first_doubtful) for step, (score, spread, text) in rows]


class Ranking(list[RankedCandidate]):
    """A list of candidates, best first, that shows each step's score in a terminal and in a notebook."""

    def to_list(self) -> list[dict[str, Any]]:
        """Each candidate's `to_dict()`."""
        return [candidate.to_dict() for candidate in self]

    def to_json(self) -> str:
        """The same as JSON text."""
        return f"[{','.join(candidate.to_json() for candidate in self)}]"

    def __repr__(self) -> str:
        return "\n".join(map(str, self))

    def _repr_html_(self) -> str:
        return "".join(candidate._repr_html_() for candidate in self)


def rank_scores(
    step_scores: Sequence[Sequence[float]],
    candidates: Sequence[Candidate] | None = None,
    *,
    rule: Rule = "mean",
    threshold: float = DEFAULT_THRESHOLD,
    discount: float = 0.0,
) -> Ranking:
    """Rank candidates by step scores that came from any `StepScorer` or from a file.

    Among equal scores the earlier candidate wins. Empty candidates come last.

    Args:
        step_scores: One list of probabilities per candidate.
        candidates: The candidates' text, to show beside the scores.
        rule: How step scores combine: `mean`, `min`, `last`, `product` or `log-odds`.
        threshold: A step that scores below it is doubtful.
        discount: For scores with uncertainties, each counts less by this many times its own.
    """
    check_discount(discount)
    counts = [len(each) for each in step_scores]
    steps = [[] for _ in counts] if candidates is None else list(map(split_into, candidates, counts))
    if candidates is not None and (len(candidates), list(map(len, steps))) != (len(counts), counts):
        raise InputError("step_scores must hold one score for each step of each candidate.")
    ranked = [
        RankedCandidate(
            index=index,
            score=candidate_score(discounted(scores, discount), rule),
            step_scores=[float(score) for score in scores],
            steps=steps[index],
            first_doubtful=next((step for step, score in enumerate(scores) if score < threshold), None),
            uncertainties=uncertainties_of(scores),
        )
        for index, scores in enumerate(step_scores)
    ]
    return Ranking(sorted(ranked, key=lambda each: (-each.score, not each.step_scores)))
