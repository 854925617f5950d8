"""`prm_reward`."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hf_bis.answers.steps import BLANK_LINE, Separator, TooManySteps, split_steps
from hf_bis.data.messages import read_messages
from hf_bis.data.problems import Problem
from hf_bis.errors import InputError, check_choice
from hf_bis.images.inputs import image_list
from hf_bis.images.pictures import image_identity
from hf_bis.io.atomic import StrPath
from hf_bis.ranking.ranking import StepScorer
from hf_bis.ranking.rules import RULES, Rule, finite_score
from hf_bis.ranking.scorers import lenient_scores
from hf_bis.serving.opening import as_scorer, loaded


def prm_reward(
    model: StepScorer | StrPath,
    *,
    rule: Rule = "min",
    question_column: str | None = None,
    separator: Separator = None,
    keep_reasoning: bool = True,
) -> "Reward":
    """A reward function for trl's `GRPOTrainer`, called as `reward(prompts=, completions=, **columns)`.

    A step past the model's length limit counts as 0, and so does an empty completion.

    Args:
        model: Any `StepScorer`, or a model's Hub id, folder or URL.
        rule: How a completion's step scores combine. Under `mean`, easy steps that say nothing raise the reward.
        question_column: The dataset's column with the bare question, if the prompt adds instructions to it.
        separator: As for `split_steps`.
        keep_reasoning: Score the steps inside a `<think>` block too. Otherwise a policy can hide its mistakes there.
    """
    check_choice("rule", rule, tuple(RULES))
    split_steps("", separator)
    return Reward(loaded(as_scorer(model)), rule, question_column, separator, keep_reasoning)


@dataclass(frozen=True)
class Reward:
    """Not a torch module, which trl would take for a text classifier."""

    scorer: Any
    rule: Rule
    question_column: str | None
    separator: Separator
    keep_reasoning: bool

    # trl logs a reward under this name.
    __name__ = "prm_reward"

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float]:
        """One finite number for each completion. Those of one prompt share its computation."""
        if self.question_column and self.question_column not in columns:
            raise InputError(f"The dataset has no column {self.question_column!r}, which question_column names.")
        pictures = columns.get("images") or columns.get("image") or [None] * len(prompts)
        groups: dict[tuple[Any, ...], tuple[str, list[Any], dict[int, list[str]]]] = {}
        for at, (prompt, completion, images) in enumerate(zip(prompts, completions, pictures, strict=True)):
            question, images, beginning = _read_prompt(prompt, image_list(images))
            question = str(columns[self.question_column][at]) if self.question_column else question
            _, _, own = groups.setdefault((question, *map(image_identity, images)), (question, images, {}))
            own[at] = self._steps(beginning + _text_of(completion))
        problems = [Problem(question, list(own.values()), images) for question, images, own in groups.values()]
        rewards: dict[int, float] = {}
        for (_, _, own), scores in zip(groups.values(), lenient_scores(self.scorer, problems), strict=True):
            rewards |= {at: finite_score(each, self.rule) for at, each in zip(own, scores, strict=True)}
            if any(scores) and all(math.isnan(each[0]) for each in scores if each):
                warnings.warn("A prompt leaves no room for a step in the reward model's max_length.", stacklevel=2)
        return [rewards[at] for at in range(len(prompts))]

    def _steps(self, text: str) -> list[str]:
        try:
            return split_steps(
                text.encode(errors="replace").decode(), self.separator, keep_reasoning=self.keep_reasoning
            )
        except TooManySteps:
            return []


def _read_prompt(prompt: Any, images: list[Any]) -> tuple[str, list[Any], str]:
    """The question, its images, and any beginning of the reply that the prompt gives."""
    if isinstance(prompt, str):
        return prompt, images, ""
    is_begun = len(prompt) > 1 and prompt[-1].get("role") == "assistant"
    question, found = read_messages(prompt[:-1] if is_begun else prompt, images)
    # trl puts the column's images into the messages, and passes the column as well.
    is_doubled = len(found) == 2 * len(images)
    return question, found[: len(images)] if is_doubled else found, _text_of(prompt[-1:]) if is_begun else ""


def _text_of(completion: str | Sequence[Mapping[str, Any]]) -> str:
    """What the policy wrote, without what tools answered."""
    if isinstance(completion, str):
        return completion
    own = (each for each in completion if each.get("role", "assistant") == "assistant")
    return BLANK_LINE.join(map(_turn, own))


def _turn(message: Mapping[str, Any]) -> str:
    text, _ = read_messages([{"role": "user", "content": message.get("content")}], [])
    # A tokenizer with a response schema takes the reasoning block out.
    return f"<think>\n{reasoning}\n</think>\n\n{text}" if (reasoning := message.get("reasoning_content")) else text
