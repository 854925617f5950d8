"""How both of our policies word a problem and sample its solutions."""

import re
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal

from hf_bis.answers.choices import with_choices
from hf_bis.answers.steps import BLANK_LINE
from hf_bis.errors import InputError, check_choice
from hf_bis.generation.policy import Prompt

StepsIn = Literal["auto", "assistant", "user"]

INSTRUCTION = (
    "Solve this step by step, and leave a blank line between steps. End with a line of the form "
    '"Answer: \\boxed{...}" that holds only the final answer, or the letter of the right option.'
)

_FOR_SOLVING: dict[str, Any] = {"temperature": 0.7, "top_p": 0.9, "top_k": 30, "max_new_tokens": 2048}
_STEPS_SO_FAR = "A solution begins with the steps below. Do not repeat or correct them. Write only the rest of it."
_FIRST_STEP = re.compile(r"\s*\S.*?(?=\n\s*\n)", re.DOTALL)


@dataclass(frozen=True)
class Sampling:
    """All that decides which completions a model gives. See `load_policy`.

    The defaults are VisualPRM's for annotating. `chosen` names the settings that the user gave.
    """

    instruction: str = INSTRUCTION
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 50
    max_new_tokens: int = 4096
    steps_in: StepsIn = "auto"
    chosen: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        check_choice("steps_in", self.steps_in, ("auto", "assistant", "user"))
        if not (self.temperature >= 0 and 0 < self.top_p <= 1):
            raise InputError("temperature is at least 0, and top_p above 0 and at most 1.")
        if not (isinstance(self.top_k, Integral) and isinstance(self.max_new_tokens, Integral)):
            raise InputError("top_k and max_new_tokens are whole numbers.")
        if self.top_k < 0 or self.max_new_tokens < 1:
            raise InputError("top_k is at least 0, which is no limit, and max_new_tokens at least 1.")

    @property
    def identity(self) -> dict[str, object]:
        """Equal for settings that give the same samples."""
        return {name: value for name, value in vars(self).items() if name != "chosen"} | {
            "temperature": float(self.temperature),
            "top_p": float(self.top_p),
            "steps_in": self.steps_in == "user",
        }

    def for_solving(self) -> "Sampling":
        """With the settings of the BIS authors' Best-of-N in place of those that the user did not choose."""
        return replace(self, **{name: value for name, value in _FOR_SOLVING.items() if name not in self.chosen})

    @property
    def continues_text(self) -> bool:
        """Whether a completion may go on in the middle of the last step's line."""
        return self.steps_in != "user"

    def turns(self, prompt: Prompt) -> tuple[str, str]:
        """The user's text, and the beginning of the assistant's."""
        # The pictures come first, and a server would take these tags for further ones.
        question = with_choices(prompt.question.replace("<image>", "").strip(), prompt.choices)
        parts, steps = [question, self.instruction], BLANK_LINE.join(prompt.steps).rstrip()
        if steps and self.steps_in == "user":
            parts, steps = [*parts, _STEPS_SO_FAR, steps], ""
        return BLANK_LINE.join(filter(None, parts)), steps


def first_step(text: str) -> str | None:
    """The text up to the blank line that ends its first step. None if there is none yet."""
    return match[0] if (match := _FIRST_STEP.match(text)) else None
