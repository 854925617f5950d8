"""Each scored problem's choice, by Best-of-N and by both votes."""

from collections.abc import Sequence
from dataclasses import dataclass

from tqdm import tqdm

from hf_bis.data.problems import Problem
from hf_bis.errors import InputError
from hf_bis.evaluation.best_of_n import Outcome
from hf_bis.ranking.answers import same_answer
from hf_bis.ranking.ranking import rank_scores
from hf_bis.ranking.rules import Rule
from hf_bis.ranking.voting import Ballot


@dataclass(frozen=True)
class Choice:
    """One problem's result. `choice` and the votes are indices of candidates."""

    id: str
    choice: int
    answer: str | None
    choice_is_correct: bool | None
    majority_vote: int
    weighted_vote: int
    candidate_scores: list[float]
    step_scores: Sequence[Sequence[float]]


def choose(problems: Sequence[Problem], rule: Rule) -> tuple[list[Choice], list[Outcome]]:
    """The choice for every problem, and the outcome of those with correctness flags or a gold answer."""
    choices, outcomes = [], []
    for problem in tqdm(problems, "Comparing answers", unit="problem", delay=2, leave=False):
        with problem.named_errors():
            scores = problem.step_scores or []
            if len(scores) != len(problem.candidates):
                raise InputError(f"{len(problem.candidates)} candidates but {len(scores)} lists of step scores.")
            ranking, ballot = rank_scores(scores, rule=rule), Ballot(problem.steps, scores, rule)
            majority, weighted = ballot.result(weighted=False).index, ballot.result(weighted=True).index
        correct, gold = problem.correct, problem.answer
        if correct is None and gold is not None:
            correct = [answer is not None and same_answer(gold, answer) for answer in ballot.answers]
        best = ranking[0].index
        in_order = [each.score for each in sorted(ranking, key=lambda each: each.index)]
        choices.append(
            Choice(
                problem.id,
                best,
                ballot.answers[best],
                correct[best] if correct else None,
                majority,
                weighted,
                in_order,
                scores,
            )
        )
        if correct:
            outcomes.append(Outcome([each.index for each in ranking], correct, ballot))
    return choices, outcomes
