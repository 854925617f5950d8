"""A question that comes as chat messages, in the forms of transformers, OpenAI and ShareGPT."""

from collections.abc import Mapping, Sequence
from typing import Any

from hf_bis.errors import InputError

Messages = Sequence[Mapping[str, Any]]

_SPEAKERS = {"user": "User", "human": "User", "assistant": "Assistant", "gpt": "Assistant"}
_IMAGE_KEYS = ("image", "image_url", "url", "path", "base64")


def read_messages(messages: Any, images: Sequence[Any]) -> tuple[str, list[Any]]:
    """The question's text and all its images. `images` take the places of parts that hold none, or come last.

    System messages are left out: they instruct the policy, and a reward model is trained on bare questions.
    """
    if not (isinstance(messages, Sequence) and messages and all(isinstance(each, Mapping) for each in messages)):
        raise InputError(f"A question is a string or a list of chat messages; got {messages!r:.60}.")
    given, found, turns = list(images), [], []
    for message in messages:
        role, content = message.get("role") or message.get("from"), message.get("content") or message.get("value")
        if role in ("system", "developer"):
            continue
        texts = []
        for part in content if isinstance(content, list | tuple) else [content or ""]:
            kind = part.get("type") or ("text" if "text" in part else "image") if isinstance(part, Mapping) else None
            if isinstance(part, str) or kind in ("text", "input_text"):
                texts.append(part if isinstance(part, str) else str(part.get("text") or ""))
            elif kind in ("image", "image_url", "input_image"):
                found.append(_image_in(part, given))
            else:
                raise InputError(f"A message holds text and images; found {kind or type(part).__name__}.")
        turns.append((_SPEAKERS.get(str(role), str(role).title()), "\n".join(texts)))
    if not turns or turns[-1][0] != "User":
        raise InputError("A question's messages end with the user's. Give the assistant's reply as a candidate.")
    is_dialogue = any(speaker != "User" for speaker, _ in turns)
    # A row may name the same file in a message and in a column.
    named = {each for each in found if isinstance(each, str)}
    given = [each for each in given if not (isinstance(each, Mapping) and each.get("path") in named)]
    return "\n\n".join(f"{speaker}: {text}" if is_dialogue else text for speaker, text in turns), [*found, *given]


def _image_in(part: Mapping[str, Any], given: list[Any]) -> Any:
    key = next((key for key in _IMAGE_KEYS if part.get(key) is not None), None)
    if key is None and not given:
        raise InputError("A message has a place for an image, but there is no image for it; pass it in images.")
    image = given.pop(0) if key is None else part[key]
    if key == "base64" and not image.startswith("data:"):
        return f"data:application/octet-stream;base64,{image}"
    return image.get("url", image) if isinstance(image, Mapping) else image
