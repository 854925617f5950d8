"""The one place where images, a question and steps become token ids."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_bis.data.images import ImageInput, load_image
from hf_bis.errors import InputError
from hf_bis.modeling.settings import PRMSettings

Processor: TypeAlias = ProcessorMixin | PreTrainedTokenizerBase

_TURN_START = "HFBISTURNSTART"
# No real tokenizer averages more than this, so longer text is past the limit before it is tokenised.
_MAX_CHARS_PER_TOKEN = 64


@dataclass(frozen=True, eq=False)
class Head:
    """The chat template's tokens, image tokens included, that open every rollout of a question.

    Attributes:
        ids: Shape (tokens,).
        token_types: The processor's other outputs with one value per token, such as `mm_token_type_ids`.
        image_grid: Each image's size in patches, shape (images, 3), for backbones that need it.
    """

    ids: np.ndarray
    token_types: dict[str, np.ndarray]
    image_grid: np.ndarray | None


@dataclass(frozen=True, eq=False)
class EncodedRollout:
    """One rollout from its first token to its last marker.

    Attributes:
        ids: Shape (tokens,).
        markers: The position of the marker of each step that fits the length limit, shape (steps,).
        cut: How many steps at the end did not fit.
    """

    ids: np.ndarray
    markers: np.ndarray
    cut: int


@dataclass(frozen=True, eq=False)
class EncodedGroup:
    """The rollouts of one question, with the images that they share."""

    head: Head
    image_inputs: dict[str, torch.Tensor]
    rollouts: list[EncodedRollout]


def tokenizer_of(processor: Processor) -> PreTrainedTokenizerBase:
    """The tokenizer of a processor. A text-only model's processor is its tokenizer."""
    return getattr(processor, "tokenizer", processor)


class PromptEncoder:
    """Encodes for training and for scoring.

    The template and the user's text are tokenised apart, and step positions are carried beside the ids, so no text
    can become a control token or gain a score.
    """

    def __init__(self, processor: Processor, settings: PRMSettings) -> None:
        self.processor = processor
        self.settings = settings
        self.takes_images = isinstance(processor, ProcessorMixin)

    def encode(self, question: str, rollouts: Sequence[Sequence[str]], images: Sequence[ImageInput]) -> EncodedGroup:
        """Encode the rollouts of one question, leaving out the last steps of those past the length limit."""
        if images and not self.takes_images:
            raise InputError(
                "This is a text-only model and the input has images. Use an image-text backbone, or leave the "
                'images out (--column images= or columns={"images": None}).'
            )
        settings = self.settings
        head, image_inputs = self._encode_head([load_image(image) for image in images])
        # The space before the first step belongs to that step's first token.
        lead_in = settings.process_prefix.rstrip(" ")
        first = settings.process_prefix[len(lead_in) :]
        texts = [f"{self._turn_space}{settings.question_prefix}{question.strip()}{lead_in}"]
        for steps in rollouts:
            texts += [(settings.step_separator if index else first) + step.strip() for index, step in enumerate(steps)]
        pieces = iter(self._tokenize(texts))
        prefix = np.concatenate([head.ids, np.array(next(pieces), dtype=np.int64)])
        return EncodedGroup(head, image_inputs, [self._join(prefix, [next(pieces) for _ in each]) for each in rollouts])

    def _join(self, prefix: np.ndarray, steps: list[list[int]]) -> EncodedRollout:
        ends = len(prefix) + np.cumsum([len(step) + 1 for step in steps], dtype=np.int64)
        fitting = int(np.searchsorted(ends, self.settings.max_length, side="right"))
        tail = [token for step in steps[:fitting] for token in (*step, self.settings.marker_id)]
        ids = np.concatenate([prefix, np.array(tail, dtype=np.int64)])
        return EncodedRollout(ids, ends[:fitting] - 1, cut=len(steps) - fitting)

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        limit = self.settings.max_length
        too_long = [len(text) > limit * _MAX_CHARS_PER_TOKEN for text in texts]
        # Set on each call, because pickling for loader workers drops it.
        self._text_tokenizer.encode_special_tokens = True
        encodings = self._text_tokenizer.encode_batch_fast(
            ["" if long else text for text, long in zip(texts, too_long, strict=True)], add_special_tokens=False
        )
        return [[0] * limit if long else each.ids for each, long in zip(encodings, too_long, strict=True)]

    @cached_property
    def _text_tokenizer(self) -> Any:
        tokenizer = copy.deepcopy(tokenizer_of(self.processor).backend_tokenizer)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        # Only special tokens can be switched off, and some templates' tokens, like <think>, are not marked so.
        added = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.content.strip()]
        tokenizer.add_special_tokens([AddedToken(content, special=True, normalized=False) for content in added])
        return tokenizer

    @cached_property
    def _turn_space(self) -> str:
        """Spaces that the template puts before the assistant's text. They tokenise with that text."""
        template = self._template(0)
        return template[len(template.rstrip(" ")) :]

    def _template(self, image_count: int) -> str:
        """The chat template up to where the assistant's text starts."""
        if not self.processor.chat_template:
            image_token = getattr(self.processor, "image_token", "")
            return (tokenizer_of(self.processor).bos_token or "") + f"{image_token}\n" * image_count
        turns: list[dict[str, Any]] = []
        for role, text in (("user", ""), ("assistant", _TURN_START)):
            images = [{"type": "image"}] * (image_count if role == self.settings.images_in else 0)
            content = [*images, {"type": "text", "text": text}] if self.takes_images else text
            turns.append({"role": role, "content": content})
        return self.processor.apply_chat_template(turns, tokenize=False).partition(_TURN_START)[0]

    def _encode_head(self, images: list[Image.Image]) -> tuple[Head, dict[str, torch.Tensor]]:
        image_arguments = {"images": [images]} if images else {}
        text = self._template(len(images)).rstrip(" ")
        outputs = dict(self.processor(text=[text], **image_arguments, add_special_tokens=False, return_tensors="pt"))
        ids = outputs.pop("input_ids")[0].numpy().astype(np.int64)
        outputs.pop("attention_mask", None)
        token_types = {name: outputs.pop(name)[0].numpy() for name in list(outputs) if name.endswith("token_type_ids")}
        grid = outputs["image_grid_thw"].numpy() if "image_grid_thw" in outputs else None
        return Head(ids, token_types if self.takes_images else {}, grid), outputs
