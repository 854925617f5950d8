"""What a policy is asked, and what it answers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from hf_bis.errors import InputError
from hf_bis.images.inputs import ImageInput

Finish = Literal["end", "step", "length"]

# For text whose tokens nobody counted.
CHARS_A_TOKEN = 4


@dataclass(frozen=True)
class Prompt:
    """A request for solutions to one problem, or for continuations of one solution.

    Attributes:
        question: The problem's own text. The policy adds its instruction and the choices.
        images: Its pictures. hf_bis gives your own policy PIL images.
        steps: The solution so far; empty for a new one.
        n: How many completions to draw.
        seed: Completion j is drawn with `seed + j`.
        one_step: Stop after the next step.
        choices: The options of a multiple-choice problem, unless the question lists them.
    """

    question: str
    images: Sequence[ImageInput] = ()
    steps: Sequence[str] = ()
    n: int = 1
    seed: int = 0
    one_step: bool = False
    choices: Sequence[str] = ()


@dataclass(frozen=True)
class Completion:
    """What follows a prompt's steps.

    Attributes:
        text: It does not repeat them.
        tokens: How many tokens were generated for it.
        finish: Whether the solution came to its `end`, one `step` did, or the `length` limit cut it off.
    """

    text: str
    tokens: int
    finish: Finish = "end"


class Policy(Protocol):
    """Any object that completes prompts."""

    def complete(self, prompts: Sequence[Prompt]) -> Iterable[Sequence[Completion]]:
        """`prompt.n` completions for each prompt, in order. Yield each as it is ready, so that it is stored at once."""


class RefusedPrompt(InputError):
    """A policy cannot complete one prompt, such as one that is too long, and may well complete others."""
