"""`solve_many`."""

from collections.abc import Sequence
from typing import Any

from hf_bis.answers.grading import Grader
from hf_bis.answers.steps import Separator
from hf_bis.data.formats.columns import ColumnMap
from hf_bis.data.problem_files import ProblemReader
from hf_bis.data.sources.options import OnInvalid, ReadOptions
from hf_bis.errors import InputError
from hf_bis.generation.policy import Policy
from hf_bis.io.atomic import StrPath
from hf_bis.ranking.ranking import StepScorer
from hf_bis.ranking.rules import Rule
from hf_bis.search.methods import GOOD_ENOUGH, WIDTH, Method, SearchPlan
from hf_bis.search.runs import SearchRun
from hf_bis.search.summary import Solving
from hf_bis.serving.opening import as_scorer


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
        config_name, split, revision, token, images=images, columns=columns, on_invalid=on_invalid, purpose="evaluation"
    )
    reader = ProblemReader(reading, separator, keep_reasoning, for_policy=True)
    plans = make_plans(method, n, rule, good_enough, width, discount)
    return SearchRun(problems, reader, as_scorer(model), plans, output, seed, grader).solve(policy)


def make_plans(
    methods: Any, sizes: Any, rule: Rule, good_enough: float, width: int, discount: float
) -> list[SearchPlan]:
    """One for each method and each n. Options that a method does not use do not tell its runs apart."""
    methods, sizes = (list(each) if isinstance(each, list | tuple | range) else [each] for each in (methods, sizes))
    if not (methods and sizes):
        raise InputError("Give at least one method and one n.")
    plans = (SearchPlan(method, n, rule, good_enough, width, discount) for method in methods for n in sizes)
    return [
        SearchPlan(each.method, each.n, rule, discount=discount) if each.method == "best-of-n" else each
        for each in plans
    ]
