"""`solve`."""

import math
import warnings
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

from hf_bis.answers.choices import Choices
from hf_bis.answers.steps import Separator
from hf_bis.data.messages import Messages
from hf_bis.data.problems import Problem
from hf_bis.generation.dispatch import dispatching
from hf_bis.generation.policy import Policy, RefusedPrompt
from hf_bis.generation.posing import Posed, pose
from hf_bis.images.inputs import ImageInput
from hf_bis.io.atomic import StrPath
from hf_bis.ranking.ranking import StepScorer
from hf_bis.ranking.rules import Rule
from hf_bis.ranking.scorers import check_discount
from hf_bis.search.methods import GOOD_ENOUGH, WIDTH, Method, SearchPlan
from hf_bis.search.reading import StepReader
from hf_bis.search.searcher import Found, Searcher
from hf_bis.search.solutions import Solution
from hf_bis.search.stored import PICTURES_FOLDER
from hf_bis.serving.opening import as_scorer, loaded


def solve(
    question: str | Messages,
    policy: Policy,
    model: StepScorer | StrPath,
    *,
    images: Sequence[ImageInput] | None = None,
    choices: Choices = None,
    n: int = 16,
    method: Method = "adaptive",
    rule: Rule = "mean",
    good_enough: float = GOOD_ENOUGH,
    width: int = WIDTH,
    discount: float = 0.0,
    seed: int = 0,
    separator: Separator = None,
    keep_reasoning: bool = False,
) -> Solution:
    """Answer a question: the policy writes solutions, and the reward model picks among them.

    Args:
        question: The problem's text, or chat messages.
        policy: What `load_policy` gives, or any object with its method `complete`.
        model: Any `StepScorer`, or a model's Hub id, folder or URL.
        images: The problem's images, in any form that `load_image` takes.
        choices: The options of a multiple-choice problem, if the question does not list them.
        n: The most solutions to write; for `beam`, the most tries at each step.
        method: `adaptive` stops once the best solution is good enough, and until then rewrites it from before a
            doubtful step. `best-of-n` writes all n. `beam` keeps the best beginnings, step by step.
        rule: How a solution's step scores combine.
        good_enough: The score of a weakest step at which to stop sampling. Lower it to save tokens.
        width: The most samples in a round, and how many beginnings `beam` keeps.
        discount: With the Beta-Binomial head, each step score counts less by this many times its uncertainty.
        seed: Decides the samples.
        separator: As for `split_steps`.
        keep_reasoning: As for `split_steps`.
    """
    plan, scorer = SearchPlan(method, n, rule, good_enough, width, discount), as_scorer(model)
    posed = list(pose([replace(Problem.of(question, [], images), choices=choices)], PICTURES_FOLDER))
    ((_, found),) = search(posed, solving_policy(policy), scorer, plan, StepReader(separator, keep_reasoning), seed)
    if isinstance(found, RefusedPrompt):
        raise found
    warn_of_unscored([found], stacklevel=3)
    return found


def warn_of_unscored(solutions: Sequence[Solution], *, stacklevel: int) -> None:
    """Where even the best solution has a step without a score, the choice was blind."""
    if count := sum(any(map(math.isnan, each.step_scores)) for each in solutions):
        warnings.warn(
            f"In {count:,} of {len(solutions):,} problems, the chosen solution is past the reward model's length "
            "limit, so scores did not decide. Raise its max_length (--max-length).",
            stacklevel=stacklevel,
        )


def solving_policy(policy: Any) -> Any:
    """Our own policies sample more narrowly here than when annotating, unless the user chose otherwise."""
    # A wrapper that hands attributes on to one of ours must stay in use.
    return policy.for_solving() if hasattr(type(policy), "for_solving") else policy


def search(
    problems: Sequence[Posed], policy: Any, scorer: Any, plan: SearchPlan, reading: StepReader, seed: int
) -> Generator[Found, None, None]:
    """Each problem's result, in the order in which they end."""
    check_discount(plan.discount, scorer)
    reading = replace(reading, continues_text=getattr(policy, "continues_text", False))
    with dispatching(policy, continuing=plan.method == "beam") as dispatcher:
        can_continue = getattr(policy, "can_continue", True)
        yield from Searcher(plan, dispatcher, loaded(scorer), reading, int(seed), can_continue).run(problems)
