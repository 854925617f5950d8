"""From what a policy wrote after some steps to a solution with its steps and its answer."""

from dataclasses import dataclass

from hf_bis.answers.choices import Options
from hf_bis.answers.grading import find_answer
from hf_bis.answers.steps import BLANK_LINE, Separator, TooManySteps, split_steps
from hf_bis.generation.policy import Completion
from hf_bis.search.methods import Draw
from hf_bis.search.solutions import Attempt


@dataclass(frozen=True)
class Reading:
    """How text becomes steps.

    Attributes:
        continues_text: Whether the policy may go on in the middle of the last step's line.
    """

    separator: Separator = None
    keep_reasoning: bool = False
    continues_text: bool = False

    def attempt(self, draw: Draw, completion: Completion, options: Options) -> Attempt:
        """The solution so far, without scores."""
        kept, rest, finish = list(draw.steps), completion.text, completion.finish
        if kept and self.continues_text and not draw.one_step and rest.lstrip(" \t")[:1] not in "\r\n":
            rest = kept.pop() + rest
        text = BLANK_LINE.join(filter(None, [*kept, rest.strip()]))
        if finish == "step" and not (draw.one_step and rest.strip()):
            finish = "end"
        is_paragraph = draw.one_step and (finish == "step" or bool(kept))
        separator = BLANK_LINE if is_paragraph else self.separator
        try:
            steps = kept + split_steps(rest, separator, keep_reasoning=self.keep_reasoning or is_paragraph)
        except TooManySteps:
            steps, finish = [*kept, rest], "length"
        answer = None if finish == "step" else find_answer(text, options, cut_off=finish == "length")
        return Attempt(text, steps, [], answer, finish, int(completion.tokens))
