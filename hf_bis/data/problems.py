"""A problem: one question, its images, and the candidate solutions to score."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from hf_bis.answers.choices import Choices, Options, options_of, with_choices
from hf_bis.answers.grading import check_gold
from hf_bis.answers.steps import Candidate, split_into
from hf_bis.data.messages import Messages, read_messages
from hf_bis.errors import InputError
from hf_bis.images.inputs import ImageInput, image_list


@dataclass(frozen=True)
class Problem:
    """What a reward model scores in one go, and whatever is known about the right answer.

    Attributes:
        question: The problem's text. Chat messages may be given; their text and images are taken.
        candidates: Solutions, each a list of steps or a text for `split_steps`.
        images: PIL images, paths, URLs, data URIs, bytes, arrays or tensors.
        id: Its id in its file.
        place: Its file and line, for messages.
        source: The benchmark or corpus that it comes from.
        answer: The gold answer, as `is_correct` takes it.
        choices: The options of a multiple-choice problem. By default those that the question lists. Others are shown to
            the model after the question.
        correct: Whether each candidate's final answer is right.
        step_labels: For each candidate, one label per step: 1 right, -1 wrong, 0 neutral.
        step_scores: For each candidate, step scores that were saved earlier.
        texts: Each candidate as it was written, if `candidates` holds its steps. Answers are read from these.
    """

    question: str
    candidates: Sequence[Candidate] = ()
    images: Sequence[ImageInput] = ()
    _: KW_ONLY
    id: str = ""
    place: str = ""
    source: str = "all"
    answer: Any = None
    choices: Choices = None
    correct: Sequence[bool] | None = None
    step_labels: Sequence[Sequence[int]] | None = None
    step_scores: Sequence[Sequence[float]] | None = None
    texts: Sequence[Candidate] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.candidates, str):
            raise InputError("candidates is a list of solutions; put a single solution in a list.")
        question, images = self.question, self.images if isinstance(self.images, tuple) else image_list(self.images)
        if not isinstance(question, str):
            question, images = read_messages(question, images)
        object.__setattr__(self, "question", question)
        object.__setattr__(self, "images", images)

    @classmethod
    def of(cls, question: str | Messages, candidates: Sequence[Candidate], images: Any) -> "Problem":
        """From the arguments of a scoring call."""
        return cls(question, candidates, images)  # type: ignore[arg-type]

    @cached_property
    def steps(self) -> list[list[str]]:
        """Each candidate's steps. A text with labels or saved scores is split as it was when those were made."""
        marks = self.step_labels or (self.step_scores if self.has_probabilities else None) or ()
        counts = dict(enumerate(len(each) if hasattr(each, "__len__") else None for each in marks))
        return [split_into(candidate, counts.get(index)) for index, candidate in enumerate(self.candidates)]

    @property
    def solutions(self) -> Sequence[Candidate]:
        """The candidates, with nothing left out by splitting them."""
        return self.texts or self.candidates

    @cached_property
    def options(self) -> Options:
        """The text of each choice."""
        return options_of(self.choices) or options_of(self.question)

    @cached_property
    def unlisted_options(self) -> Options:
        """Those that a model has to be shown besides the question."""
        if self.choices is None or options_of(self.question) or self.question.endswith(with_choices("", self.options)):
            return ()
        return self.options

    @property
    def whole_question(self) -> str:
        """With the choices, as a reward model sees it."""
        return with_choices(self.question, self.unlisted_options)

    @property
    def wordings(self) -> list[tuple[str, Sequence[ImageInput]]]:
        """The texts that its rollouts may have, with and without the choices, each beside the images."""
        return [(text, self.images) for text in dict.fromkeys([self.question, self.whole_question])]

    @property
    def has_answer(self) -> bool:
        """Whether there is a gold answer. Test splits hold an empty one, or a question mark."""
        return self.answer is not None and str(self.answer).strip() not in ("", "nan", "[]", "?")

    @property
    def has_probabilities(self) -> bool:
        """Whether each candidate has saved step scores, all between 0 and 1. Other tools save other numbers."""
        fit = self.step_scores is not None and len(self.step_scores) == len(self.candidates)
        return fit and not any(score < 0 or score > 1 for each in self.step_scores or () for score in each)

    @property
    def name(self) -> str:
        """What messages call it."""
        return self.place or (f"Problem {self.id}" if self.id else f"The question {self.question[:40]!r}")

    def checked(self) -> "Problem":
        """The problem with `correct` as flags and its labels as numbers, if they fit its candidates.

        Raises:
            ValueError: With the cause, for the caller to add the place.
        """
        for steps, labels in zip(self.steps, self.step_labels or (), strict=False):
            fits = isinstance(labels, Sequence) and len(labels) == len(steps)
            if not fits or any(label not in (1, 0, -1) for label in labels):
                raise ValueError(f"{len(steps)} steps need as many labels of 1, 0 or -1; found {labels!r:.60}.")
        if any(flag not in (0, 1) for flag in self.correct or ()):
            raise ValueError(f"candidates' labels are 1 or 0; found {self.correct!r:.60}.")
        for name, values in {
            "labels": self.correct,
            "texts": self.texts,
            "lists of step labels": self.step_labels,
        }.items():
            if values is not None and len(values) != len(self.candidates):
                raise ValueError(f"{len(self.candidates)} candidates but {len(values)} {name}.")
        check_unicode(self.whole_question, self.steps)
        numbers = self.step_labels and [list(map(signed, each)) for each in self.step_labels]
        return replace(self, correct=self.correct and list(map(bool, self.correct)), step_labels=numbers)

    def check_answer(self) -> None:
        """Raise if the gold answer is the position of one of the given choices."""
        if self.choices is not None and self.answer is not None:
            with self.named_errors():
                check_gold(self.answer, self.options)

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        """Put the problem's name in front of any input error that the block raises."""
        try:
            yield
        except InputError as error:
            raise type(error)(f"{self.name}: {error}") from error


def check_unicode(*texts: Any) -> None:
    """Raise for text, in any nesting of lists, that no tokenizer takes."""
    try:
        msgspec.json.encode(texts)
    except UnicodeEncodeError:
        raise InputError("the text holds half of a surrogate pair, which is not Unicode.") from None


def signed(label: Any) -> Any:
    """A step's label as a number. False is a wrong step, where 0 is a neutral one."""
    return (1 if label else -1) if isinstance(label, bool | np.bool_) else label
