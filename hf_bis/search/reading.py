"""From what a policy wrote after some steps to a solution with its steps and its answer."""

from dataclasses import dataclass

from hf_bis.answers.choices import Options
from hf_bis.answers.grading import find_answer
from hf_bis.answers.reasoning import reply_of
from hf_bis.answers.steps import BLANK_LINE, Separator, TooManySteps, split_steps
from hf_bis.generation.policy import Completion
from hf_bis.search.methods import Draw
from hf_bis.search.solutions import Attempt


@dataclass(frozen=True)
class StepReader:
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
        try:
            steps = self._steps(text, [] if draw.one_step else kept, rest, is_whole=finish != "step")
        except TooManySteps:
            steps, finish = [text], "length"
        answer = None if finish == "step" else find_answer(text, options, cut_off=finish == "length")
        return Attempt(text, steps, [], answer, finish, int(completion.tokens))

    def _steps(self, text: str, kept: list[str], rest: str, *, is_whole: bool) -> list[str]:
        reply = text if self.keep_reasoning else reply_of(text)
        # The kept steps stand between blank lines, which the rest may not have.
        if kept and reply == text:
            return kept + split_steps(rest, self.separator, keep_reasoning=True)
        if not is_whole and self.separator is None and BLANK_LINE not in reply:
            return [reply] if reply else []
        return split_steps(text if is_whole else reply, self.separator, keep_reasoning=self.keep_reasoning)
