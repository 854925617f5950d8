"""`solve_many`."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

from tqdm import tqdm

from hf_bis.answers.grading import Grader
from hf_bis.answers.steps import Separator
from hf_bis.data.formats.columns import ColumnMap
from hf_bis.data.problem_files import ProblemReader
from hf_bis.data.problem_inputs import read_problems
from hf_bis.data.problems import Problem
from hf_bis.data.sources.options import OnInvalid, ReadOptions
from hf_bis.data.sources.overwriting import refuse_overwriting
from hf_bis.errors import InputError
from hf_bis.generation.policy import Policy, RefusedPrompt
from hf_bis.generation.posing import pose
from hf_bis.io.atomic import StrPath, output_folder, write_bytes, write_json
from hf_bis.io.results import AsJson
from hf_bis.io.run_folder import Journal, RunFolder, search_folder
from hf_bis.ranking.ranking import StepScorer
from hf_bis.ranking.rules import Rule
from hf_bis.ranking.scorers import Scores, lenient_scores, name_of
from hf_bis.search.comparison import Marker, Point, compare, comparison_table
from hf_bis.search.methods import GOOD_ENOUGH, WIDTH, Method, Plan
from hf_bis.search.reading import Reading
from hf_bis.search.solutions import Attempt, Solution
from hf_bis.search.solving import search, solving_policy, warn_of_unscored
from hf_bis.search.stored import PICTURES_FOLDER, Entry, Results, stored_results, write_solutions
from hf_bis.serving.opening import as_scorer

_TABLE, _FIGURE = "comparison.json", "comparison.png"
_ONE_SAMPLE = Plan("best-of-n", 1)
_UNSOLVED = _ONE_SAMPLE.solution([Attempt("", [], [], None, "length", 0)], 0)


@dataclass(frozen=True, repr=False)
class Solving(AsJson):
    """The result of `solve_many`. It prints as a table.

    Attributes:
        solutions: One for each problem, by the first method. That of a problem which the policy refused is empty.
        correct: Whether each is right; None for a problem without a gold answer.
        accuracy: The share that is right, of those that have one.
        comparison: For each way to answer, its `method`, `n`, `accuracy` and `tokens`. Empty without gold answers.
        generated_tokens: What this call spent.
    """

    solutions: list[Solution]
    correct: list[bool | None]
    accuracy: float | None
    comparison: list[Point]
    generated_tokens: int

    def __repr__(self) -> str:
        count, graded = len(self.solutions), len(self.correct) - self.correct.count(None)
        notes = [f"Solved {count:,} problem{'s' * (count != 1)}. This call generated {self.generated_tokens:,} tokens."]
        if self.comparison:
            caption = f"Accuracy in % [95% interval] on {graded:,} problems, and generated tokens a problem."
            notes = [comparison_table(self.comparison), "", caption, *notes]
        if graded < count:
            notes.append(f"{count - graded:,} of them have no gold answer.")
        if unanswered := sum(each.answer is None for each in self.solutions):
            cut_off = sum(not each.finished for each in self.solutions)
            notes.append(f"{unanswered:,} of the solutions state no answer; {cut_off:,} were cut off or refused.")
        return "\n".join(notes)


def solve_many(
    problems: Any,
    policy: Policy,
    model: StepScorer | StrPath,
    output: StrPath | None = None,
    *,
    n: int | Sequence[int] = 16,
    method: Method | Sequence[Method] = "adaptive",
    rule: Rule = "mean",
    good_enough: float = GOOD_ENOUGH,
    width: int = WIDTH,
    discount: float = 0.0,
    seed: int = 0,
    grader: Grader | None = None,
    config_name: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    images: StrPath | None = None,
    columns: ColumnMap | None = None,
    on_invalid: OnInvalid = "error",
    separator: Separator = None,
    keep_reasoning: bool = False,
) -> Solving:
    """`solve` many problems at once, as `hf-bis solve` does, and compare the methods where there are gold answers.

    The options from `rule` to `seed` are those of `solve`, and from `config_name` on those of `load_problems`.

    Args:
        problems: A path, a Hub id, a `Dataset`, or a list of `Problem`s or dicts. Their candidates are ignored.
        policy: As for `solve`.
        model: As for `solve`.
        output: A folder for the solutions, which `rerank` reads. Calling again resumes, or adds to the comparison.
        n: As for `solve`, or several values.
        method: As for `solve`, or several. The solutions are those of the first, with the first `n`.
        grader: Your own `is_correct(solution, answer)`.
    """
    reading = ReadOptions(
        config_name, split, revision, token, False, images, columns, on_invalid=on_invalid, purpose="evaluation"
    )
    reader = ProblemReader(reading, separator, keep_reasoning, for_policy=True)
    plans = make_plans(method, n, rule, good_enough, width, discount)
    return Run(problems, reader, as_scorer(model), plans, output, seed, grader).solve(policy)


def make_plans(methods: Any, sizes: Any, rule: Rule, good_enough: float, width: int, discount: float) -> list[Plan]:
    """One for each method and each n. Options that a method does not use do not tell its runs apart."""
    methods, sizes = (list(each) if isinstance(each, list | tuple | range) else [each] for each in (methods, sizes))
    if not (methods and sizes):
        raise InputError("Give at least one method and one n.")
    plans = (Plan(method, n, rule, good_enough, width, discount) for method in methods for n in sizes)
    return [
        Plan(each.method, each.n, rule, discount=discount) if each.method == "best-of-n" else each for each in plans
    ]


@dataclass
class Run:
    """`solve_many` in two parts. Making one refuses whatever can be refused without a policy."""

    problems: Any
    reader: ProblemReader
    scorer: Any
    plans: list[Plan]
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
        self._reading = Reading(self.reader.separator, self.reader.keep_reasoning)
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
                    problem = Problem(posed.whole_question, [solution.steps], posed.problem.images)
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

    def _search(self, plan: Plan, policy: Any, stack: ExitStack) -> int:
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
        marker, graded, first = Marker(self.grader), self._graded, self._results[self.plans[0]]
        solutions = [first[each.key] for each in self._posed]
        correct = [
            marker(each.problem, own.candidates[own.index]) if each.problem.has_answer else None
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
        points = compare([each.problem for each in graded], whole, marker)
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
