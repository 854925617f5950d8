"""Prompt formats, by which images, a question and steps become token ids, and the paper's among them."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from tokenizers import AddedToken, Tokenizer
from transformers import ProcessorMixin

from hf_bis.errors import InputError
from hf_bis.images.inputs import ImageInput
from hf_bis.images.pictures import load_image
from hf_bis.modeling.backbones.processors import Processor, tokenizer_of
from hf_bis.modeling.settings import PRMSettings

_TURN_START = "HFBISTURNSTART"
# No real tokenizer averages more than this, so longer text is past the limit before it is tokenised.
MAX_CHARS_PER_TOKEN = 64


@dataclass(frozen=True, eq=False)
class Prefix:
    """What comes before the first step of every rollout of a question: the template, the images and the question.

    Attributes:
        ids: Shape (tokens,).
        token_types: The processor's outputs with one value per token, such as `mm_token_type_ids`. They are 0 for
            text, and end with the template.
        image_inputs: The processor's image tensors.
        texts: What a format that tokenises the question with the steps keeps for that.
    """

    ids: np.ndarray
    token_types: dict[str, np.ndarray]
    image_inputs: dict[str, torch.Tensor]
    texts: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class EncodedRollout:
    """One rollout from its first token to its last marker.

    Attributes:
        ids: Shape (tokens,).
        markers: The position at which each step that fits the length limit is read, shape (steps,).
        cut: How many steps at the end did not fit.
    """

    ids: np.ndarray
    markers: np.ndarray
    cut: int

    def first_steps(self, count: int) -> "EncodedRollout":
        """Its beginning, up to the end of step number `count`."""
        return EncodedRollout(self.ids[: self.markers[count - 1] + 1], self.markers[:count], 0)


@dataclass(frozen=True, eq=False)
class EncodedGroup:
    """The rollouts of one question."""

    prefix: Prefix
    rollouts: list[EncodedRollout]


class PromptFormat:
    """Step positions are carried beside the ids, so no text can become a control token or gain a score."""

    def __init__(self, processor: Processor, settings: PRMSettings) -> None:
        self.processor = processor
        self.settings = settings
        self.takes_images = isinstance(processor, ProcessorMixin)
        self._text_tokenizer = without_control_tokens(tokenizer_of(processor).backend_tokenizer, self._is_control)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied tokenizer would read control tokens in text again.
        return type(self), (self.processor, self.settings)

    def encode(self, question: str, rollouts: Sequence[Sequence[str]], images: Sequence[ImageInput]) -> EncodedGroup:
        """Encode the rollouts of one question, leaving out the last steps of those past the length limit."""
        return self.encode_steps(self.encode_prefix(question, images), rollouts)

    def encode_prefix(self, question: str, images: Sequence[ImageInput]) -> Prefix:
        """Load and prepare the images, and encode what every rollout begins with."""
        raise NotImplementedError

    def encode_steps(self, prefix: Prefix, rollouts: Sequence[Sequence[str]]) -> EncodedGroup:
        """Continue a prefix with the steps of each rollout."""
        raise NotImplementedError

    def _is_control(self, token: AddedToken) -> bool:
        """Whether users' text must not become this added token."""
        return _is_not_blank(token)

    def _check_takes(self, images: Sequence[ImageInput]) -> None:
        if images and not self.takes_images:
            raise InputError(
                "This is a text-only model and the input has images. Use an image-text backbone, or leave the "
                'images out (--column images= or columns={"images": None}).'
            )

    def _opening(self, template: str, images: Sequence[ImageInput]) -> Prefix:
        """A piece of the template, with the images in their places."""
        pictures = {"images": [[load_image(image) for image in images]]} if images else {}
        outputs = dict(self.processor(text=[template], **pictures, add_special_tokens=False, return_tensors="pt"))
        ids = outputs.pop("input_ids")[0].numpy().astype(np.int64)
        outputs.pop("attention_mask", None)
        token_types = {name: outputs.pop(name)[0].numpy() for name in list(outputs) if name.endswith("token_type_ids")}
        return Prefix(ids, token_types if self.takes_images else {}, outputs)

    def _rendered(self, turns: Sequence[tuple[str, Sequence[str | int]]]) -> str:
        """A chat in the backbone's template. A turn is a role and its parts, each a text or a number of images."""
        messages = []
        for role, parts in turns:
            typed = [
                [{"type": "text", "text": each}] if isinstance(each, str) else [{"type": "image"}] * each
                for each in parts
            ]
            text = "".join(each for each in parts if isinstance(each, str))
            messages.append({"role": role, "content": list(chain(*typed)) if self.takes_images else text})
        return self.processor.apply_chat_template(messages, tokenize=False)


class MarkerFormat(PromptFormat):
    """The paper's format: one assistant turn that holds the question, and each step followed by a marker token.

    The template, the question and each step are tokenised apart.
    """

    def encode_prefix(self, question: str, images: Sequence[ImageInput]) -> Prefix:
        self._check_takes(images)
        template = self._template(len(images))
        # A space belongs to the first token of the text that follows it.
        opening = template.rstrip(" ")
        prefix = self._opening(opening, images)
        text = f"{self.settings.question_prefix}{question.strip()}{self.settings.process_prefix.rstrip(' ')}"
        (own,) = self._tokenize([template[len(opening) :] + text])
        return replace(prefix, ids=np.append(prefix.ids, np.array(own, np.int64)))

    def encode_steps(self, prefix: Prefix, rollouts: Sequence[Sequence[str]]) -> EncodedGroup:
        lead_in, separator = self.settings.process_prefix, self.settings.step_separator
        first = lead_in[len(lead_in.rstrip(" ")) :]
        texts = [(separator if at else first) + step.strip() for steps in rollouts for at, step in enumerate(steps)]
        pieces = iter(self._tokenize(texts))
        return EncodedGroup(prefix, [self._join(prefix.ids, [next(pieces) for _ in steps]) for steps in rollouts])

    def _join(self, prefix: np.ndarray, steps: list[list[int]]) -> EncodedRollout:
        ends = len(prefix) + np.cumsum([len(step) + 1 for step in steps], dtype=np.int64)
        fitting = int(np.searchsorted(ends, self.settings.max_length, side="right"))
        tail = [token for step in steps[:fitting] for token in (*step, self.settings.marker_id)]
        ids = np.concatenate([prefix, np.array(tail, dtype=np.int64)])
        return EncodedRollout(ids, ends[:fitting] - 1, cut=len(steps) - fitting)

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        limit = self.settings.max_length
        too_long = [len(text) > limit * MAX_CHARS_PER_TOKEN for text in texts]
        encodings = self._text_tokenizer.encode_batch_fast(
            ["" if long else text for text, long in zip(texts, too_long, strict=True)], add_special_tokens=False
        )
        return [[0] * limit if long else each.ids for each, long in zip(encodings, too_long, strict=True)]

    def _template(self, image_count: int) -> str:
        """The chat template up to where the assistant's text starts."""
        if not self.processor.chat_template:
            image_token = getattr(self.processor, "image_token", "")
            return (tokenizer_of(self.processor).bos_token or "") + f"{image_token}\n" * image_count
        texts = {"user": "", "assistant": _TURN_START}
        turns = [(role, (image_count * (role == self.settings.images_in), text)) for role, text in texts.items()]
        return self._rendered(turns).partition(_TURN_START)[0]


def _is_not_blank(token: AddedToken) -> bool:
    return bool(token.content.strip())


def without_control_tokens(original: Tokenizer, is_control: Callable[[AddedToken], bool] = _is_not_blank) -> Tokenizer:
    """A copy that reads the names of control tokens as ordinary text."""
    tokenizer = copy.deepcopy(original)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # Only special tokens can be switched off, and some templates' tokens, like <think>, are not marked so.
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values() if is_control(token)]
    tokenizer.add_special_tokens([AddedToken(content, special=True, normalized=False) for content in added])
    tokenizer.encode_special_tokens = True
    return tokenizer
