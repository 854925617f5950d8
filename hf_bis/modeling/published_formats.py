"""The prompt formats of other people's models. Each rollout is tokenised as one text, as their own code does it."""

import re
import uuid
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken

from hf_bis.errors import InputError
from hf_bis.images.inputs import ImageInput
from hf_bis.modeling.backbones.processors import Processor, tokenizer_of
from hf_bis.modeling.prompts import (
    MAX_CHARS_PER_TOKEN,
    EncodedGroup,
    EncodedRollout,
    MarkerFormat,
    Prefix,
    PromptFormat,
)
from hf_bis.modeling.settings import MARKER, PRMSettings

_QUESTION, _STEP, _REPLY = "HFBISQUESTION", "HFBISSTEP", "HFBISREPLY"
_QWEN_SYSTEM = r"Please reason step by step, and put your final answer within \boxed{}."


class PromptLayout(NamedTuple):
    """A prompt is `opening`, the question, `joint`, and the steps with `separator` between them.

    `closing` follows each step, which is scored at its last token.
    """

    opening: str
    joint: str
    closing: str
    separator: str


class WholeTextFormat(PromptFormat):
    """Users' text stays text here too: the layout's control tokens go in under names that nobody can guess.

    A question's last token may merge with a step's first, so the prefix ends at the last control token before the
    question. Rollouts that are packed together still share all that they have in common.
    """

    def __init__(self, processor: Processor, settings: PRMSettings) -> None:
        super().__init__(processor, settings)
        tokenizer: Any = self._text_tokenizer
        secret = uuid.uuid4().hex
        added = tokenizer_of(processor).backend_tokenizer.get_added_tokens_decoder()
        controls = {index: token for index, token in added.items() if self._is_control(token)}
        self._aliases = {token.content: f"\0{secret}:{index}\0" for index, token in controls.items()}
        # It parts two texts that must not merge, and leaves no token.
        self._gap = f"\0{secret}\0"
        aliases = [
            AddedToken(self._aliases[each.content], normalized=False, lstrip=each.lstrip, rstrip=each.rstrip)
            for each in controls.values()
        ]
        tokenizer.add_tokens([*aliases, AddedToken(self._gap, normalized=False)])
        tokenizer.post_processor = None
        self._gap_id = tokenizer.token_to_id(self._gap)
        self._real_ids = np.arange(self._gap_id + 1)
        self._real_ids[[tokenizer.token_to_id(each.content) for each in aliases]] = list(controls)
        self._control = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)")
        self._layout(0)

    def encode_prefix(self, question: str, images: Sequence[ImageInput]) -> Prefix:
        self._check_takes(images)
        opening, *layout = self._layout(len(images))
        end = max((match.end() for match in self._control.finditer(opening)), default=0)
        joint, closing, separator = (self._control.sub(lambda match: self._aliases[match[0]], each) for each in layout)
        lead_in = self._resumption() + opening[end:] + self._question(question, len(images)) + joint
        return replace(self._opening(opening[:end], images), texts=(lead_in, closing, separator))

    def encode_steps(self, prefix: Prefix, rollouts: Sequence[Sequence[str]]) -> EncodedGroup:
        (lead_in, closing, separator), limit = prefix.texts, self.settings.max_length
        texts, ends = [], []
        for steps in rollouts:
            pieces = [(separator if at else lead_in) + self._step(step, at) + closing for at, step in enumerate(steps)]
            # Aliases are long, and each is one token.
            room = limit * (MAX_CHARS_PER_TOKEN + len(self._gap))
            ends.append([end for end in accumulate(map(len, pieces)) if end <= room])
            texts.append("".join(pieces[: len(ends[-1])]))
        encoded = []
        for steps, own, encoding in zip(rollouts, ends, self._text_tokenizer.encode_batch(texts), strict=True):
            kept = [
                (token, start)
                for token, (start, _) in zip(encoding.ids, encoding.offsets, strict=True)
                if token != self._gap_id
            ]
            ids, starts = np.array([token for token, _ in kept], np.int64), [start for _, start in kept]
            markers = np.array([len(prefix.ids) + bisect_left(starts, end) - 1 for end in own], np.int64)
            markers = markers[markers < limit]
            whole = np.concatenate([prefix.ids, self._real_ids[ids]])
            encoded.append(
                EncodedRollout(whole[: max(markers + 1, default=len(prefix.ids))], markers, len(steps) - len(markers))
            )
        return EncodedGroup(prefix, encoded)

    def _layout(self, image_count: int) -> PromptLayout:
        raise NotImplementedError

    def _is_control(self, token: AddedToken) -> bool:
        """SentencePiece's own whole pieces, such as runs of spaces, are added tokens too."""
        is_word = token.normalized and not token.special and not token.content.startswith("<")
        return bool(token.content.replace("\u2581", " ").strip()) and not is_word

    def _resumption(self) -> str:
        """Some tokenizers put a space before a text, but not after a control token."""
        return self._gap

    def _question(self, text: str, image_count: int) -> str:
        """The images stand where tags at its start would put them."""
        return re.sub(rf"^(?:<image>\n?){{0,{image_count}}}", "", text)

    def _step(self, text: str, index: int) -> str:
        return text

    def _chat_layout(self, turns: list[tuple[str, list[Any]]], marker: str = "") -> PromptLayout:
        """From a chat of two steps. Each is closed by `marker`, or else by all that comes before the reply."""
        if not self.processor.chat_template:
            raise InputError(f"The format {self.settings.prompt_format} needs a backbone with a chat template.")
        opening, _, rest = self._rendered(turns).partition(_QUESTION)
        joint, between, *_ = rest.split(_STEP)
        if marker:
            return PromptLayout(opening, joint, marker, between.removeprefix(marker))
        # A space belongs to the reply's token.
        closing = between.partition(_REPLY)[0].rstrip(" ")
        return PromptLayout(opening, joint, closing, between[len(closing) :].replace(_REPLY, "+"))

    def _dialogue(self, *first: Any) -> PromptLayout:
        return self._chat_layout(
            [("user", [*first]), ("assistant", [_REPLY]), ("user", [_STEP]), ("assistant", [_REPLY])]
        )


class VisualPRMFormat(WholeTextFormat):
    """A turn for each step, to which the reply is + or -."""

    def _layout(self, image_count: int) -> PromptLayout:
        return self._dialogue("### Question:\n", image_count, f"{_QUESTION}\n\n### Solution Process:\n{_STEP}")


class RLHFlowFormat(WholeTextFormat):
    """The same without headings."""

    def _layout(self, image_count: int) -> PromptLayout:
        return self._dialogue(image_count, f"{_QUESTION} {_STEP}")

    def _question(self, text: str, image_count: int) -> str:
        # Llama's template trims each turn.
        return super()._question(text, image_count).lstrip()

    def _step(self, text: str, index: int) -> str:
        return text.strip()


class MMPRMFormat(WholeTextFormat):
    """As in MM-PRM's evaluation, nothing stands between a marker and the next step."""

    def _layout(self, image_count: int) -> PromptLayout:
        text = f"Question: {_QUESTION}\nProcess: {_STEP}{MARKER}{_STEP}"
        return self._chat_layout([("user", [""]), ("assistant", [image_count, text])], MARKER)


class QwenMathFormat(WholeTextFormat):
    """The user asks, and the assistant's steps each end in a marker."""

    def _layout(self, image_count: int) -> PromptLayout:
        turns = [("system", [_QWEN_SYSTEM]), ("user", [image_count, _QUESTION])]
        return self._chat_layout([*turns, ("assistant", [f"{_STEP}<extra_0>{_STEP}"])], "<extra_0>")  # type: ignore[list-item]


class _BareFormat(WholeTextFormat):
    """No chat template, and no images."""

    def _start(self, image_count: int) -> str:
        if image_count:
            raise InputError(f"The format {self.settings.prompt_format} has no place for images.")
        tokenizer = tokenizer_of(self.processor)
        return tokenizer.bos_token or tokenizer.eos_token


class MathShepherdFormat(_BareFormat):
    """Numbered steps on lines of their own, each scored at a tag."""

    def _layout(self, image_count: int) -> PromptLayout:
        return PromptLayout(self._start(image_count), " ", " ки", "\n")

    def _resumption(self) -> str:
        """There the tokenizer itself adds the first token."""
        return ""

    def _step(self, text: str, index: int) -> str:
        return text if re.match(r"[\s#*]*Step \d", text) else f"Step {index + 1}: {text}"


class SkyworkFormat(_BareFormat):
    """Each line and each line break is tokenised alone. A step is scored at the break after its last line."""

    def _layout(self, image_count: int) -> PromptLayout:
        return PromptLayout(self._start(image_count), f"\n{self._gap}", f"{self._gap}\n", self._gap)

    def _step(self, text: str, index: int) -> str:
        return text.replace("\n", f"{self._gap}\n{self._gap}")


PROMPT_FORMATS: dict[str, type[PromptFormat]] = {
    "marker": MarkerFormat,
    "visualprm": VisualPRMFormat,
    "mm-prm": MMPRMFormat,
    "qwen-math": QwenMathFormat,
    "rlhflow": RLHFlowFormat,
    "math-shepherd": MathShepherdFormat,
    "skywork": SkyworkFormat,
}
