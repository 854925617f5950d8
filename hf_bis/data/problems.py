"""A problem: one question, its images, and the candidate solutions to score."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property

import msgspec
from PIL import Image

from hf_bis.data.steps import Candidate, split_steps
from hf_bis.errors import InputError
from hf_bis.images.pictures import ImageInput


@dataclass(frozen=True)
class Problem:
    """What a reward model scores in one go, and whatever is known about the right answer.

    Attributes:
        question: The problem's text.
        candidates: Solutions, each a list of steps or a string that is split at blank lines.
        images: PIL images or paths.
        id: Its id in its file.
        place: Its file and line, for messages.
        source: The benchmark or corpus that it comes from.
        answer: The gold answer.
        correct: Whether each candidate's final answer is right.
        step_labels: For each candidate, one label per step: 1 right, -1 wrong, 0 neutral.
        step_scores: For each candidate, step scores that were saved earlier.
    """

    question: str
    candidates: Sequence[Candidate]
    images: Sequence[ImageInput] = ()
    _: KW_ONLY
    id: str = ""
    place: str = ""
    source: str = "all"
    answer: str | None = None
    correct: Sequence[bool] | None = None
    step_labels: Sequence[Sequence[int]] | None = None
    step_scores: Sequence[Sequence[float]] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.question, str):
            raise InputError(f"A question is a string; got {type(self.question).__name__}.")
        if isinstance(self.candidates, str):
            raise InputError("candidates is a list of solutions; put a single solution in a list.")
        if self.images is None:
            object.__setattr__(self, "images", ())
        if hasattr(self.images, "shape"):
            raise InputError("images is a list of PIL images or paths; convert an array with Image.fromarray.")
        if isinstance(self.images, str | os.PathLike | Image.Image | Mapping):
            object.__setattr__(self, "images", [self.images])

    @cached_property
    def steps(self) -> list[list[str]]:
        """Each candidate's steps."""
        return [split_steps(candidate) for candidate in self.candidates]

    @property
    def name(self) -> str:
        """What messages call it."""
        return self.place or (f"Problem {self.id}" if self.id else f"The question {self.question[:40]!r}")

    def checked(self) -> "Problem":
        """The problem with `correct` as flags, if all that it says about its candidates fits them.

        Raises:
            ValueError: With the cause, for the caller to add the place.
        """
        if not self.candidates:
            raise ValueError("the problem has no candidates.")
        for steps, labels in zip(self.steps, self.step_labels or (), strict=False):
            fits = isinstance(labels, list) and len(labels) == len(steps)
            if not fits or any(label is False or label not in (1, 0, -1) for label in labels):
                raise ValueError(f"{len(steps)} steps need as many labels of 1, 0 or -1; found {labels!r:.60}.")
        if any(flag not in (0, 1) for flag in self.correct or ()):
            raise ValueError(f"candidates' labels are 1 or 0; found {self.correct!r:.60}.")
        lists = {"labels": self.correct, "lists of step labels": self.step_labels, "lists of scores": self.step_scores}
        for name, values in lists.items():
            if values is not None and len(values) != len(self.candidates):
                raise ValueError(f"{len(self.candidates)} candidates but {len(values)} {name}.")
        if any(score < 0 or score > 1 for each in self.step_scores or () for score in each):
            raise ValueError("a saved step score is not between 0 and 1.")
        try:
            msgspec.json.encode([self.question, self.steps])
        except UnicodeEncodeError:
            raise ValueError("the text holds half of a surrogate pair, which is not Unicode.") from None
        return replace(self, correct=self.correct and list(map(bool, self.correct)))

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        """Put the problem's name in front of any input error that the block raises."""
        try:
            yield
        except InputError as error:
            raise type(error)(f"{self.name}: {error}") from error
