"""A problem: one question, its images, and the candidate solutions to score."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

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

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        """Put the problem's name in front of any input error that the block raises."""
        try:
            yield
        except InputError as error:
            raise type(error)(f"{self.name}: {error}") from error
