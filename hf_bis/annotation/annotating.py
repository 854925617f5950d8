"""`annotate`."""

import random
import uuid
import warnings
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from datasets import Dataset

from hf_bis.annotation.cases import Case, Judge, annotatable, make_cases
from hf_bis.annotation.drawing import Budget
from hf_bis.annotation.methods import AnnotatedRollout
from hf_bis.annotation.results import Annotation, Cost, full_tokens
from hf_bis.annotation.rollouts import Writing
from hf_bis.annotation.rows import write_rows
from hf_bis.annotation.run import AnnotationRun, Method, Scheme
from hf_bis.annotation.samples import Samples
from hf_bis.answers.grading import Grader
from hf_bis.answers.steps import Separator
from hf_bis.curation.add_bis import add_bis
from hf_bis.curation.formula import DEFAULT_ALPHA
from hf_bis.curation.strategies import Plan, Ties
from hf_bis.data.cache import cache_folder
from hf_bis.data.datasets_api import features_of
from hf_bis.data.formats.columns import ColumnMap
from hf_bis.data.loading import load_rollouts
from hf_bis.data.problem_files import ProblemReader
from hf_bis.data.problem_inputs import read_problems
from hf_bis.data.schema import SCHEMA
from hf_bis.data.sources.options import OnInvalid, ReadOptions
from hf_bis.data.sources.overwriting import refuse_overwriting
from hf_bis.errors import InputError, check_choice
from hf_bis.generation.dispatch import dispatching
from hf_bis.generation.policy import Policy
from hf_bis.io.atomic import StrPath, output_folder
from hf_bis.io.run_folder import annotation_folder

_MAX_CONTINUATIONS = 4096
_DRY_RUN_PROBLEMS = (2, 32)


def annotate(
    problems: Any,
    policy: Policy,
    output: StrPath | None = None,
    *,
    fraction: float | None = None,
    method: Method | None = None,
    rollouts: int = 4,
    continuations: int = 16,
    max_steps: int = 12,
    grader: Grader | None = None,
    seed: int = 0,
    max_tokens: int | None = None,
    dry_run: bool = False,
    alpha: float = DEFAULT_ALPHA,
    ties: Ties = "hash",
    per_source: bool = True,
    config_name: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    images: StrPath | None = None,
    columns: ColumnMap | None = None,
    on_invalid: OnInvalid = "error",
    separator: Separator = None,
    keep_reasoning: bool = False,
) -> Annotation:
    """Give each step of some solutions its MC score: the share of its continuations that reach the gold answer.

    `alpha`, `ties` and `per_source` are those of `select`, and the options after them those of `load_problems`.

    Args:
        problems: Questions with gold answers: a path, a Hub id, a `Dataset`, or a list of `Problem`s or dicts. One that
            has candidates is annotated as it is.
        policy: What `load_policy` gives, or any object with its method `complete`.
        output: A folder for the rows and every sample. A later call reuses those, also with another method or fraction.
            By default a new one in the `datasets` cache.
        fraction: Keep only this share of the rollouts, by BIS.
        method: `full` samples every step. `exact` gives the rows that `full` and then `select` would, and samples only
            what can change them. `fast` gives hard labels for the least cost. By default `exact` with a fraction.
        rollouts: How many solutions to write for a problem that has none.
        continuations: How many to draw from a step.
        max_steps: Steps of a new solution are merged until there are at most this many.
        grader: Your own `is_correct(solution, answer)`.
        seed: Decides the samples.
        max_tokens: Stop before this call has generated more tokens.
        dry_run: Annotate a few problems, write no rows, and estimate what all would cost.
    """
    reading = ReadOptions(config_name, split, revision, token, images=images, columns=columns, on_invalid=on_invalid)
    reader = ProblemReader(reading, separator, keep_reasoning, for_policy=True)
    plan = None if fraction is None else Plan(fraction, alpha=alpha, ties=ties, per_source=per_source)
    scheme = make_scheme(method, continuations, Writing(rollouts, max_steps, separator, keep_reasoning), plan)
    return Annotator(problems, reader, output, scheme, grader, seed, max_tokens, dry_run).run(policy)


def make_scheme(method: Method | None, continuations: int, writing: Writing, plan: Plan | None) -> Scheme:
    """Raises for options that do not fit."""
    method = method or ("exact" if plan else "full")
    check_choice("method", method, ("full", "exact", "fast"))
    if method == "exact" and not plan:
        raise InputError("The method exact finds a subset, so it needs a fraction, such as 0.1.")
    for name, value in {
        "continuations": continuations,
        "rollouts": writing.count,
        "max_steps": writing.max_steps,
    }.items():
        if not (isinstance(value, Integral) and 1 <= value <= _MAX_CONTINUATIONS):
            raise InputError(f"{name} is {value!r}; it must be a whole number from 1 to {_MAX_CONTINUATIONS:,}.")
    return Scheme(method, int(continuations), replace(writing, count=int(writing.count)), plan)


@dataclass
class Annotator:
    """`annotate` in two parts. Making one refuses whatever can be refused without a policy."""

    problems: Any
    reader: ProblemReader
    output: StrPath | None
    scheme: Scheme
    grader: Grader | None
    seed: int
    max_tokens: int | None
    dry_run: bool

    def __post_init__(self) -> None:
        if not (self.grader is None or callable(self.grader)):
            raise InputError("grader is a function of a solution and the gold answer.")
        if self.max_tokens is not None and not self.max_tokens >= 0:
            raise InputError(f"max_tokens is {self.max_tokens}; it must be at least 0.")
        path = cache_folder() / "annotations" / uuid.uuid4().hex if self.output is None else output_folder(self.output)
        self._folder = annotation_folder(path)
        self._folder.holds({})
        problems, inputs = read_problems(self.problems, self.reader)
        refuse_overwriting(self._folder.results, inputs)
        problems = annotatable(problems, self.grader, skip=self.reader.options.on_invalid == "skip")
        if plan := self.scheme.plan:
            count = self.scheme.writing.count
            sizes = Counter(each.source for each in problems for _ in each.candidates or range(count))
            plan.check_sources(sizes, sizes.total())
        self._cases = make_cases(problems)

    def run(self, policy: Policy) -> Annotation:
        """Sample what is missing, and write the rows."""
        folder, (cases, scheme) = self._folder, self._trial() if self.dry_run else (self._cases, self.scheme)
        budget = Budget(
            None if self.max_tokens is None else int(self.max_tokens), getattr(policy, "max_new_tokens", None)
        )
        identity = {"policy": getattr(policy, "fingerprint", None), "seed": int(self.seed)}
        judge = Judge(self.grader, continues_text=getattr(policy, "continues_text", False))
        with (
            dispatching(policy, continuing=True) as dispatcher,
            folder.alone(identity),
            closing(Samples(folder, judge, int(self.seed))) as samples,
        ):
            run = AnnotationRun(cases, scheme, samples, dispatcher, budget)
            annotated = run.annotate()
            refusals = [case.refusal for case in cases if case.refusal]
            if len(refusals) == len(cases):
                raise InputError(f"The policy refused every problem. {refusals[0]}")
            if refusals:
                warnings.warn(
                    f"Left out {len(refusals):,} of the problems, which the policy refused. {refusals[0]}", stacklevel=3
                )
            if budget.is_spent and not self.dry_run:
                warnings.warn(
                    f"Stopped at the limit of {self.max_tokens:,} tokens. Repeat the run to go on.", stacklevel=3
                )
            annotated, finished = [] if self.dry_run else annotated, not (budget.is_spent or self.dry_run)
            dataset = self._written(annotated, is_finished=finished)
        if self.dry_run and budget.is_spent:
            raise InputError(f"The dry run needs more than {self.max_tokens:,} tokens. Repeat it to go on.")
        scale, spent, seen = len(self._cases) / len(cases), samples.spent, samples.seen
        full = round(scale * full_tokens(samples.prefixes.values(), self.scheme.limit))
        estimate = full if self.scheme.method == "full" else round(scale * seen["tokens"])
        return Annotation(
            folder=str(folder.path),
            method=self.scheme.method,
            fraction=scheme.plan.fraction if scheme.plan else None,
            problems=len(self._cases),
            rollouts=sum(len(case.rollouts) for case in cases),
            rows=len(annotated),
            finished=finished,
            cost=Cost(
                spent["tokens"], spent["continuations"], spent["rollouts"], seen["tokens"] - spent["tokens"], full
            ),
            estimated_tokens=estimate if self.dry_run else None,
            samples={name: seen[name] for name in ("count", "right", "unanswered", "cut_off")},
            left_out={"refused": len(refusals), "empty": run.empty},
            dataset=dataset,
        )

    def _trial(self) -> tuple[list[Case], Scheme]:
        """A twentieth of the problems, ranked together. For `full`, one sample a step shows the cost of all."""
        (least, most), scheme = _DRY_RUN_PROBLEMS, self.scheme
        count = min(max(len(self._cases) // 20, least), most, len(self._cases))
        scheme = replace(scheme, limit=1) if scheme.method == "full" else scheme
        plan = scheme.plan and replace(scheme.plan, per_source=False)
        return random.Random(self.seed).sample(self._cases, count), replace(scheme, plan=plan)

    def _written(self, annotated: list[AnnotatedRollout], *, is_finished: bool) -> Dataset:
        """Only a finished call replaces the folder's rollouts."""
        if is_finished and not annotated:
            raise InputError("There is nothing to annotate: every solution is empty.")
        unfinished = self._folder.path / "unfinished.jsonl"
        path, plan = self._folder.results if is_finished else unfinished, self.scheme.plan
        if not annotated:
            return Dataset.from_dict({name: [] for name in SCHEMA.names}, features_of(SCHEMA))
        write_rows(annotated, path)
        if is_finished:
            unfinished.unlink(missing_ok=True)
        return add_bis(load_rollouts(path), alpha=plan.alpha) if plan else load_rollouts(path)
