"""One call of `solve_many`: what its folder holds already, the searches that are left, and its files."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

from tqdm import tqdm

from hf_bis.answers.grading import Grader
from hf_bis.data.problem_files import ProblemReader
from hf_bis.data.problem_inputs import read_problems
from hf_bis.data.problems import Problem
from hf_bis.data.sources.overwriting import refuse_overwriting
from hf_bis.errors import InputError
from hf_bis.generation.policy import Policy, RefusedPrompt
from hf_bis.generation.posing import pose
from hf_bis.io.atomic import StrPath, output_folder, write_bytes, write_json
from hf_bis.io.run_folder import Journal, RunFolder, search_folder
from hf_bis.ranking.scorers import Scores, lenient_scores, name_of
from hf_bis.search.comparison import AttemptGrader, compare
from hf_bis.search.methods import SearchPlan
from hf_bis.search.reading import StepReader
from hf_bis.search.solutions import Attempt
from hf_bis.search.solving import search, solving_policy, warn_of_unscored
from hf_bis.search.stored import PICTURES_FOLDER, Entry, Results, stored_results, write_solutions
from hf_bis.search.summary import Solving

_TABLE, _FIGURE = "comparison.json", "comparison.png"
_ONE_SAMPLE = SearchPlan("best-of-n", 1)
_UNSOLVED = _ONE_SAMPLE.solution([Attempt("", [], [], None, "length", 0)], 0)


@dataclass
class SearchRun:
    """`solve_many` in two parts. Making one refuses whatever can be refused without a policy."""

    problems: Any
    reader: ProblemReader
    scorer: Any
    plans: list[SearchPlan]
    output: StrPath | None
    seed: int
    grader: Grader | None
    loading: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (self.grader is None or callable(self.grader)):
            raise InputError("grader is a function of a solution and the gold answer.")
        self._folder = None if self.output is None else search_folder(output_folder(self.output))
        problems, inputs = read_problems(self.problems, self.reader)
        if self._folder:
            self._folder.holds({})
            for name in (self._folder.results.name, _TABLE, _FIGURE):
                refuse_overwriting(self._folder.path / name, inputs)
        for problem in problems if self.grader is None else ():
            problem.check_answer()
        self._posed = list(pose(problems, PICTURES_FOLDER))
        self._graded = [each for each in self._posed if each.problem.has_answer]
        self._reading = StepReader(self.reader.separator, self.reader.keep_reasoning)
        self._results: Results = {}
        self._journal: Journal | None = None

    def solve(self, policy: Policy) -> Solving:
        """Search where the folder has no result yet, and write."""
        policy, folder, plans = solving_policy(policy), self._folder, self.plans
        if self._graded and all(each.method == "beam" for each in plans):
            plans = [*plans, _ONE_SAMPLE]
        with ExitStack() as stack:
            if folder:
                stack.enter_context(folder.alone(self._identity(folder, policy)))
                self._results = stored_results(folder)
            spent = sum(self._search(plan, policy, stack) for plan in dict.fromkeys(plans))
            solving = self._judged(spent)
            warn_of_unscored(solving.solutions, stacklevel=4)
            if folder:
                self._write(folder, solving)
        return solving

    def _identity(self, folder: RunFolder, policy: Any) -> dict[str, Any]:
        asked = {each.key: each for each in self._posed}
        earlier: list[tuple[Problem, Scores]] = []

        def done() -> dict[int, Scores]:
            for solutions in stored_results(folder).values():
                for key in solutions.keys() & asked.keys():
                    posed, solution = asked[key], solutions[key]
                    problem = Problem(posed.problem.whole_question, [solution.steps], posed.problem.images)
                    earlier.append((problem, [solution.step_scores]))
            return dict(enumerate(scores for _, scores in earlier))

        def score_at(positions: list[int]) -> Iterator[Scores]:
            return lenient_scores(self.scorer, [earlier[at][0] for at in positions])

        separator = self._reading.separator
        return {
            "model": name_of(self.scorer, folder.record().get("model", ""), done, score_at),
            **{name: self.loading.get(name) for name in ("dtype", "max_length", "preset")},
            "policy": getattr(policy, "fingerprint", None),
            "seed": int(self.seed),
            "separator": getattr(separator, "__name__", "function") if callable(separator) else separator,
            "keep_reasoning": self._reading.keep_reasoning,
        }

    def _search(self, plan: SearchPlan, policy: Any, stack: ExitStack) -> int:
        """Returns the tokens that it generated."""
        known, distinct = self._results.setdefault(plan, {}), {each.key: each for each in reversed(self._posed)}
        if not (todo := [each for each in self._posed if each.key not in known and distinct[each.key] is each]):
            return 0
        if done := len(distinct) - len(todo):
            tqdm.write(f"Resuming: {done:,} of {len(distinct):,} problems are solved already.", sys.stderr)
        if hasattr(self.scorer, "score_many") and (most := max(todo, key=lambda each: len(each.pictures))).pictures:
            # Before anything is spent, a model that takes no images, or not so many, can say so.
            list(self.scorer.score_many([replace(most.problem, candidates=[])]))
        refusals, spent = [], 0
        found = stack.enter_context(closing(search(todo, policy, self.scorer, plan, self._reading, self.seed)))
        for posed, solution in tqdm(found, f"{plan.method}, n={plan.n}", len(todo), unit="problem", delay=2):
            if isinstance(solution, RefusedPrompt):
                refusals.append(solution)
                continue
            if self._folder:
                self._journal = self._journal or stack.enter_context(closing(self._folder.open_journal()))
                self._journal.add(Entry.of(plan, posed, solution))
            known[posed.key], spent = solution, spent + solution.generated_tokens
        if len(refusals) == len(distinct):
            raise InputError(f"The policy refused every problem. {refusals[0]}")
        if refusals:
            warnings.warn(f"The policy refused {len(refusals):,} of the problems. {refusals[0]}", stacklevel=5)
            known |= {each.key: _UNSOLVED for each in todo if each.key not in known}
        return spent

    def _judged(self, spent: int) -> Solving:
        is_right, graded, first = AttemptGrader(self.grader), self._graded, self._results[self.plans[0]]
        solutions = [first[each.key] for each in self._posed]
        correct = [
            is_right(each.problem, own.candidates[own.index]) if each.problem.has_answer else None
            for each, own in zip(self._posed, solutions, strict=True)
        ]
        if not graded:
            return Solving(solutions, correct, None, [], spent)
        # Earlier calls' plans count too, if they ended on all that this call could solve.
        needed = {each.key for each in graded if first[each.key] is not _UNSOLVED}
        whole = {
            plan: [known.get(each.key, _UNSOLVED) for each in graded]
            for plan, known in self._results.items()
            if needed <= known.keys()
        }
        points = compare([each.problem for each in graded], whole, is_right)
        return Solving(solutions, correct, correct.count(True) / len(graded), points, spent)

    def _write(self, folder: RunFolder, solving: Solving) -> None:
        for outdated in (_TABLE, _FIGURE):
            (folder.path / outdated).unlink(missing_ok=True)
        write_solutions(folder, self._posed, solving.solutions, solving.correct)
        if solving.comparison:
            from hf_bis.report.figures import cost_figure

            write_json(folder.path / _TABLE, solving.comparison)
            points = [(each.method, each.tokens, each.accuracy) for each in solving.comparison]
            write_bytes(folder.path / _FIGURE, cost_figure(points))
