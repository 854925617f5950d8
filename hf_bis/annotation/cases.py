"""Problems as annotation holds them, the beginnings of their solutions, and how a sample is graded."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import filterfalse
from pathlib import PurePath

import msgspec
import xxhash
from tqdm import tqdm

from hf_bis.answers.grading import Grader, agrees, asking, find_answer, read_answer, read_gold
from hf_bis.answers.marked import marked_answer
from hf_bis.answers.reasoning import reply_of
from hf_bis.answers.steps import BLANK_LINE
from hf_bis.data.problems import Problem
from hf_bis.errors import InputError
from hf_bis.generation.policy import Completion
from hf_bis.images.inputs import ImageInput, public_url
from hf_bis.images.pictures import check_image, image_name, open_image, read_image_bytes
from hf_bis.version import __version__

PICTURES_FOLDER = "rollouts.images"


@dataclass(slots=True, eq=False)
class Case:
    """A problem with all that decides its samples.

    Attributes:
        key: A hash of the question, the pictures' content and the choices.
        pictures: Where each picture goes in a run's folder. It is named for its content.
        choices: The options that the question's text does not list.
        refusals: Why the policy could not complete a prompt of a case, by its key. All cases share it.
    """

    problem: Problem
    key: int
    pictures: list[str]
    choices: Sequence[str]
    refusals: dict[int, str]
    rollouts: list["Rollout"] = field(default_factory=list)

    @property
    def refusal(self) -> str | None:
        """Its own, which copies of the problem have too."""
        return self.refusals.get(self.key)

    def picture_bytes(self) -> list[bytes]:
        """Raises if a file changed after the run began."""
        with self.problem.named_errors():
            contents = list(map(read_image_bytes, self.problem.images))
            if [xxhash.xxh3_128_hexdigest(each) for each in contents] != [
                PurePath(each).stem for each in self.pictures
            ]:
                raise InputError("its picture changed during the run. Run it again.")
        return contents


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
        # Text that was cut off may end on any number.
        if completion.finish == "length" and not marked_answer(reply_of(text), options)[1]:
            return None
        given = read_answer(find_answer(text, options), options)
        return None if given is None else agrees(given, self._gold(case))


def trailing_ones(mask: int) -> int:
    """How many bits are set from the lowest on, without a gap."""
    return (~mask & (mask + 1)).bit_length() - 1


def annotatable(problems: list[Problem], grader: Grader | None, *, skip: bool) -> list[Problem]:
    """Raise for problems without a gold answer or without their picture, or `skip` them."""
    has_pictures = any(each.images for each in problems)
    faults = {
        'no gold answer. Name its column with --column answer=COLUMN (columns={"answer": ...})': lambda each: (
            each.answer is None or str(each.answer).strip() in ("", "nan", "[]", "?")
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
    """Read every picture, so that a missing or broken one is found before anything is spent."""
    cases: list[Case] = []
    golds: dict[int, str] = {}
    refusals: dict[int, str] = {}
    checked: dict[str, str] = {}
    for problem in tqdm(problems, "Checking the problems", unit="problem", delay=2, leave=False):
        with problem.named_errors():
            # A URL is fetched once, and not for each request.
            images = [read_image_bytes(each) if public_url(each) else each for each in problem.images]
            pictures = [_stored_name(each, checked) for each in images]
        if any(map(public_url, problem.images)):
            problem = replace(problem, images=images)
        choices = problem.unlisted_options
        key = xxhash.xxh3_64_intdigest(msgspec.json.encode([problem.question, pictures, choices]))
        # Verdicts are kept by the key, so the same prompt with another gold answer needs its own.
        if golds.setdefault(key, gold := repr(problem.answer)) != gold:
            key = xxhash.xxh3_64_intdigest(gold.encode(), key)
        cases.append(Case(problem, key, pictures, choices, refusals))
    return cases


def _stored_name(image: ImageInput, checked: dict[str, str]) -> str:
    content = read_image_bytes(image)
    if (digest := xxhash.xxh3_128_hexdigest(content)) not in checked:
        check_image(content, name := image_name(image))
        checked[digest] = f"{PICTURES_FOLDER}/{digest}.{str(open_image(content, name).format).lower()}"
    return checked[digest]
