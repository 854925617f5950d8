"""Each scored problem's choice, by Best-of-N and by both votes, and how often those are right."""

from collections.abc import Sequence
from dataclasses import dataclass

from tqdm import tqdm

from hf_bis.answers.grading import Grader, agrees, asking, giving_up_note, read_gold
from hf_bis.data.problems import Problem
from hf_bis.data.step_scores import discounted
from hf_bis.evaluation.best_of_n import METHODS, AccuracyCurves, Outcome, accuracy_curves
from hf_bis.io.results import AsJson
from hf_bis.io.text_table import format_table
from hf_bis.ranking.ranking import rank_scores
from hf_bis.ranking.rules import Rule
from hf_bis.ranking.voting import Ballot, VoteKey


@dataclass(frozen=True)
class Choice(AsJson):
    """One problem's result. `choice` and the votes are indices of candidates, and `correct` has a flag for each."""

    id: str
    choice: int
    answer: str | None
    choice_is_correct: bool | None
    majority_vote: int
    weighted_vote: int
    candidate_scores: list[float]
    step_scores: Sequence[Sequence[float]]
    correct: list[bool] | None


@dataclass(frozen=True, repr=False)
class Reranking(AsJson):
    """The result of `rerank`. It prints as a table.

    Attributes:
        choices: One for each problem.
        accuracy: The share of graded problems whose choice is right. This and `curves` are None if none is graded.
        curves: Accuracy against the number of candidates, beside the votes, a random pick and pass@N.
        per_source: For each source, its graded `problems` and each method's accuracy on all their candidates.
        without_answer: How many candidates state no final answer.
        gave_up: How many answers were past the limits of the comparison.
    """

    rule: str
    choices: list[Choice]
    accuracy: float | None
    curves: AccuracyCurves | None
    per_source: dict[str, dict[str, float]]
    without_answer: int
    gave_up: int
    discount: float = 0.0

    def source_table(self) -> list[list[str]]:
        """The header and a row per source, as text."""
        rows = [
            [name, f"{own['problems']:,}", *(f"{100 * own[method]:.1f}" for method in METHODS)]
            for name, own in self.per_source.items()
        ]
        return [["source", "problems", *METHODS], *rows]

    def notes(self) -> list[str]:
        """What the tables do not say, as sentences."""
        less = f", with each step score less {self.discount:g} times its uncertainty" * bool(self.discount)
        notes, candidates = [f"Rule: {self.rule}{less}."], sum(len(each.candidate_scores) for each in self.choices)
        if ungraded := sum(each.correct is None for each in self.choices):
            notes.append(f"{ungraded:,} of the {len(self.choices):,} problems have neither labels nor an answer.")
        if self.without_answer:
            notes.append(f"{self.without_answer:,} of {candidates:,} candidates state no final answer.")
        return [*notes, giving_up_note(self.gave_up)] if self.gave_up else notes

    def __repr__(self) -> str:
        sources = [format_table(self.source_table()), ""] if len(self.per_source) > 1 else []
        return "\n".join([*sources, str(self.curves or f"Ranked {len(self.choices):,} problems."), *self.notes()])


def choose(
    problems: Sequence[Problem],
    rule: Rule,
    grader: Grader | None,
    key: VoteKey | None,
    seed: int,
    discount: float = 0.0,
) -> Reranking:
    """Rank and grade scored problems. The arguments are those of `rerank`."""
    choices, outcomes = [], []
    sources: dict[str, list[list[float]]] = {}
    without_answer = gave_up = 0
    for problem in tqdm(problems, "Comparing answers", unit="problem", delay=2, leave=False):
        with problem.named_errors():
            scores = problem.step_scores or []
            counted = [discounted(each, discount) for each in scores]
            ranking = rank_scores(counted, rule=rule)
            ballot = Ballot(problem.solutions, counted, rule, problem.options, key)
            correct, hard_gold = _graded(problem, ballot, grader)
        best, in_order = ranking[0].index, [each.score for each in sorted(ranking, key=lambda each: each.index)]
        majority, weighted = (ballot.result(weighted=each).index for each in (False, True))
        is_correct = correct[best] if correct else None
        choices.append(
            Choice(problem.id, best, ballot.answers[best], is_correct, majority, weighted, in_order, scores, correct)
        )
        without_answer, gave_up = without_answer + ballot.answers.count(None), gave_up + ballot.gave_up + hard_gold
        if correct:
            outcomes.append(Outcome([each.index for each in ranking], correct, ballot))
            hits = [correct[best], correct[weighted], correct[majority], sum(correct) / len(correct), any(correct)]
            sources.setdefault(problem.source, []).append(hits)
    per_source = {
        name: {"problems": len(rows)}
        | {method: sum(hits) / len(rows) for method, *hits in zip(METHODS, *rows, strict=True)}
        for name, rows in sorted(sources.items())
    }
    curves = accuracy_curves(outcomes, seed) if outcomes else None
    accuracy = curves.accuracy[METHODS[0]][-1].value if curves else None
    return Reranking(rule, choices, accuracy, curves, per_source, without_answer, gave_up, discount)


def _graded(problem: Problem, ballot: Ballot, grader: Grader | None) -> tuple[list[bool] | None, int]:
    """Which candidates are right, if that can be known, and how many gold answers were past the limits."""
    if not problem.has_answer or (problem.correct is not None and not grader):
        return problem.correct and list(problem.correct), 0  # type: ignore[return-value]
    if grader:
        ask = asking(grader)
        return [ask(each, problem.answer, problem.options) for each in problem.solutions], 0
    gold = read_gold(problem.answer, problem.options)
    return [agrees(each, gold) for each in ballot.meanings], sum(each.gave_up for each in gold)
