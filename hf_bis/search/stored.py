"""A search's folder: each problem's result under each plan, and the file of solutions that `rerank` reads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from hf_bis.data.problem_lines import problem_line
from hf_bis.data.step_scores import all_scores, all_uncertainties
from hf_bis.generation.posing import Posed
from hf_bis.io.atomic import whole_file
from hf_bis.io.run_folder import RunFolder
from hf_bis.search.methods import SearchPlan
from hf_bis.search.solutions import Attempt, Solution

PICTURES_FOLDER = "solutions.images"

# For each plan, the solutions by their problems' keys.
Results = dict[SearchPlan, dict[int, Solution]]


class Entry(msgspec.Struct):
    """One line of the journal."""

    plan: SearchPlan
    problem: str
    tokens: int
    candidates: list[dict[str, Any]]
    uncertainties: Any = None

    @classmethod
    def of(cls, plan: SearchPlan, posed: Posed, solution: Solution) -> "Entry":
        """For a search that just ended."""
        attempts = solution.candidates
        uncertainties = all_uncertainties([each.step_scores for each in attempts])
        return cls(plan, f"{posed.key:016x}", solution.generated_tokens, list(map(vars, attempts)), uncertainties)

    def solution(self) -> Solution:
        """As it was when the search ended."""
        scores = all_scores([each["step_scores"] for each in self.candidates], self.uncertainties)
        attempts = [
            replace(Attempt(**each), step_scores=own) for each, own in zip(self.candidates, scores, strict=True)
        ]
        return self.plan.solution(attempts, self.tokens)


def stored_results(folder: RunFolder) -> Results:
    """All that earlier calls found."""
    results: Results = {}
    for entry in folder.journal(Entry):
        results.setdefault(entry.plan, {})[int(entry.problem, 16)] = entry.solution()
    return results


def write_solutions(
    folder: RunFolder, problems: Sequence[Posed], solutions: Sequence[Solution], verdicts: Sequence[bool | None]
) -> None:
    """A line for each problem, with all its candidates and which was chosen."""
    for posed in problems:
        posed.copy_pictures(folder.path)
    with whole_file(folder.results) as partial, partial.open("wb") as file:
        file.writelines(map(_line, problems, solutions, verdicts))


def _line(posed: Posed, solution: Solution, verdict: bool | None) -> bytes:
    attempts = solution.candidates
    problem = replace(
        posed.problem,
        question=posed.problem.whole_question,
        images=posed.pictures,
        candidates=[each.steps for each in attempts],
        texts=[each.text for each in attempts],
        step_scores=[each.step_scores for each in attempts],
        correct=None,
        step_labels=None,
    )
    return problem_line(
        problem,
        finished=[each.finish == "end" for each in attempts],
        choice=solution.index,
        chosen_answer=solution.answer,
        choice_is_correct=verdict,
        generated_tokens=solution.generated_tokens,
    )
