"""Tells a reasoning block from the reply after it."""

import re

_NAMES = "think|thinking|reasoning|seed:think"
OPENING = rf"<(?:{_NAMES})>|◁think▷|\[THINK\]|<\|begin_of_thought\|>"
CLOSING = rf"</(?:{_NAMES})>|◁/think▷|\[/THINK\]|<\|end_of_thought\|>"

# Many chat templates open the block themselves, so that the model writes only its end.
_UP_TO_LAST_CLOSING = re.compile(rf".*(?:{CLOSING})", re.DOTALL)
_OPENING = re.compile(rf"\s*(?:{OPENING})")


def reply_of(text: str) -> str:
    """What follows the reasoning block, if there is one. Nothing if the text stops inside it."""
    if closed := _UP_TO_LAST_CLOSING.match(text):
        text = text[closed.end() :]
    if not _OPENING.match(text):
        return text.strip()
    return "".join(text.rpartition("<answer>")[1:]).strip() if text.rstrip().endswith("</answer>") else ""
