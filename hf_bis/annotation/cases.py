"""Problems as annotation holds them, the beginnings of their solutions, and how a sample is graded."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import filterfalse

import xxhash

from hf_bis.answers.grading import Grader, agrees, asking, find_answer, read_answer, read_gold
from hf_bis.answers.steps import BLANK_LINE
from hf_bis.data.problems import Problem
from hf_bis.errors import InputError
from hf_bis.generation.policy import Completion
from hf_bis.generation.posing import Posed, key_after, pose
from hf_bis.version import __version__

PICTURES_FOLDER = "rollouts.images"


@dataclass(slots=True, eq=False)
class Case(Posed):
    """A problem with its rollouts.

    Attributes:
        refusals: Why the policy could not complete a prompt of a case, by its key. All cases share it.
    """

    refusals: dict[int, str]
    rollouts: list["Rollout"] = field(default_factory=list)

    @property
    def refusal(self) -> str | None:
        """Its own, which copies of the problem have too."""
        return self.refusals.get(self.key)


@dataclass(slots=True, eq=False)
class Prefix:
    """The first `depth` of `steps`, and what was drawn from there. In each mask, bit i stands for sample i.

    Attributes:
        key: A hash of the case and those steps.
        drawn: The samples that are stored.
        right: Those that reached the gold answer.
        asked: Those that are stored or on their way.
        tokens: What all stored ones cost.
    """

    key: int
    case: Case
    steps: Sequence[str]
    depth: int
    drawn: int = 0
    right: int = 0
    asked: int = 0
    tokens: int = 0

    def known(self, limit: int) -> int:
        """How many samples from the first are stored without a gap, up to `limit`."""
        return min(trailing_ones(self.drawn), limit)

    def successes(self, count: int) -> int:
        """How many of the first `count` samples are right."""
        return (self.right & ((1 << count) - 1)).bit_count()


@dataclass(slots=True, eq=False)
class Rollout:
    """A solution to annotate.

    Attributes:
        number: Its position among its case's candidates or samples.
        prefixes: One for each step. Rollouts that begin alike share them.
        is_right: Whether it ends in the gold answer; None if it states no answer, or the method has no use for it.
    """

    case: Case
    number: int
    steps: Sequence[str]
    prefixes: list[Prefix]
    is_right: bool | None


class Judge:
    """Our own grader, or the user's. Unless the policy `continues_text`, what it writes is a new step."""

    def __init__(self, grader: Grader | None, *, continues_text: bool) -> None:
        self._joint = "" if continues_text else BLANK_LINE
        self._gold = lru_cache(maxsize=1024)(lambda case: read_gold(case.problem.answer, case.problem.options))
        self.grader, self._ask = grader, None if grader is None else asking(grader)

    def name_for(self, case: Case) -> str | None:
        """Changes whenever a verdict could. None for a user's function, of which we cannot know that."""
        known = __version__ if self.grader is None else getattr(self.grader, "fingerprint", None)
        return known and xxhash.xxh3_64_hexdigest(f"{known} {case.problem.answer!r}".encode())

    def verdict(self, case: Case, steps: Sequence[str], completion: Completion) -> bool | None:
        """Whether the steps and what follows them end in the gold answer. None if they state no answer."""
        problem, rest = case.problem, completion.text
        joint = self._joint if steps and rest[:1].strip() else ""
        text, options = f"{BLANK_LINE.join(steps)}{joint}{rest}", problem.options
        if self._ask:
            with problem.named_errors():
                return self._ask(text, problem.answer, options)
        given = read_answer(find_answer(text, options, cut_off=completion.finish == "length"), options)
        return None if given is None else agrees(given, self._gold(case))


def trailing_ones(mask: int) -> int:
    """How many bits are set from the lowest on, without a gap."""
    return (~mask & (mask + 1)).bit_length() - 1


def annotatable(problems: list[Problem], grader: Grader | None, *, skip: bool) -> list[Problem]:
    """Raise for problems without a gold answer or without their picture, or `skip` them."""
    has_pictures = any(each.images for each in problems)
    faults = {
        'no gold answer. Name its column with --column answer=COLUMN (columns={"answer": ...})': lambda each: (
            not each.has_answer
        ),
        "an <image> tag and no picture. Give them one": lambda each: (
            has_pictures and not each.images and re.search(r"<image ?\d*>", each.question)
        ),
    }
    for fault, has_it in faults.items():
        if found := list(filter(has_it, problems)):
            message = f"{len(found):,} of {len(problems):,} problems have {fault}"
            if not skip or len(found) == len(problems):
                raise InputError(f"{message}, or skip them with --on-invalid skip. The first is {found[0].name}.")
            warnings.warn(f"Skipped: {message.partition('. ')[0]}. The first is {found[0].name}.", stacklevel=2)
            problems = list(filterfalse(has_it, problems))
    for problem in problems if grader is None else ():
        problem.check_answer()
    return problems


def make_cases(problems: Sequence[Problem]) -> list[Case]:
    """A case for each, once its pictures are checked."""
    cases: list[Case] = []
    golds: dict[int, str] = {}
    refusals: dict[int, str] = {}
    for each in pose(problems, PICTURES_FOLDER):
        # Verdicts are kept by the key, so the same prompt with another gold answer needs its own.
        is_first = golds.setdefault(each.key, gold := repr(each.problem.answer)) == gold
        key = each.key if is_first else key_after(each.key, gold)
        cases.append(Case(each.problem, key, each.pictures, each.choices, refusals))
    return cases
