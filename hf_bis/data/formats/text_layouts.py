"""Layouts that hold a rollout's question, steps and labels inside running text.

Each parser returns the question, the steps and their scores, or raises `ValueError` with the cause.
"""

import re
from typing import Any

Parsed = tuple[str, list[str], list[Any]]

MMPRM_QUESTION, MMPRM_PROCESS, MMPRM_MARKER = "Question: ", "\nProcess: ", "<prm>"

_SIGNS = {"+": 1.0, "-": 0.0}
_SHEPHERD_MARKER = "ки"


def parse_conversation(turns: list[dict[str, Any]] | None) -> Parsed:
    """The mmprm format, or VisualPRM400K's format of one turn per step."""
    said = [turn.get("value") for turn in turns or [] if turn.get("from") != "system"]
    prompts, replies = said[::2], said[1::2]
    if not said:
        return "", [], []
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if len(texts) != len(prompts) or len(prompts) != len(replies):
        raise ValueError("a conversation must be pairs of a human turn with text and a gpt turn with labels.")
    if len(replies) == 1 and isinstance(replies[0], list):
        return _parse_mmprm(texts[0], replies[0])
    match = re.match(r"(?:<image>\s*)*### Question:\n(.*?)\n\n### Solution Process:\n(.*)", texts[0], re.DOTALL)
    if not match:
        raise ValueError("the first human turn has no '### Question:' and '### Solution Process:'.")
    return match[1], [match[2], *texts[1:]], [_sign(reply) for reply in replies]


def parse_math_shepherd(text: str | None, labelled: str | None) -> Parsed:
    """Math-Shepherd: `text` ends each step with a marker, and `labelled` has + or - in the marker's place."""
    *pieces, _ = (text or "").split(_SHEPHERD_MARKER)
    if not labelled:
        return text or "", [], []
    steps, scores, position, pending = [], [], 0, ""
    for piece in pieces:
        if not labelled.startswith(piece, position):
            raise ValueError("input and label differ in more than their step markers.")
        position += len(piece)
        if labelled.startswith(_SHEPHERD_MARKER, position):
            pending += piece + _SHEPHERD_MARKER
            position += len(_SHEPHERD_MARKER)
            continue
        steps.append(pending + piece)
        scores.append(_sign(labelled[position : position + 1]))
        position, pending = position + 1, ""
    if not steps:
        return text or "", [], []
    question, found, first = steps[0].partition("Step 1:")
    if not found:
        raise ValueError("input has no 'Step 1:', so the question cannot be told from the first step.")
    return question.strip(), [step.strip() for step in [found + first, *steps[1:]]], scores


def _parse_mmprm(text: str, scores: list[Any]) -> Parsed:
    match = re.match(rf"(?:<image>\s*)*{MMPRM_QUESTION}(.*?){MMPRM_PROCESS}(.*)", text, re.DOTALL)
    if not match:
        raise ValueError("the human turn has no 'Question: ' and 'Process: '.")
    *steps, rest = match[2].split(MMPRM_MARKER)
    if rest.strip():
        raise ValueError(f"the last step does not end in {MMPRM_MARKER}.")
    return match[1], [step.removeprefix("\n\n") for step in steps], scores


def _sign(label: Any) -> float:
    if not isinstance(label, str) or label.strip() not in _SIGNS:
        raise ValueError(f"a step's label is {label!r:.40}, not + or -.")
    return _SIGNS[label.strip()]
