"""A policy that transformers runs in this process."""

import copy
import json
import random
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import (
    Cache,
    LogitsProcessorList,
    ProcessorMixin,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from hf_bis.errors import InputError, refusals_as_input_errors
from hf_bis.generation.policy import Completion, Finish, Prompt, RefusedPrompt
from hf_bis.generation.sampling import Sampling, first_step
from hf_bis.images.pictures import image_key, load_image
from hf_bis.modeling.backbones.loading import hub_arguments, load_backbone
from hf_bis.modeling.backbones.processors import load_processor, tokenizer_of
from hf_bis.modeling.devices import default_device
from hf_bis.modeling.fingerprints import stored_fingerprint
from hf_bis.modeling.opening import full_name
from hf_bis.modeling.prompts import without_control_tokens

_USER, _ASSISTANT = "HFBISUSERTEXT", "HFBISASSISTANTTEXT"


@dataclass(frozen=True)
class _Computed:
    """A question up to the end of the user's text.

    Attributes:
        offset: What to add to a later token's index to get its position. Qwen's pictures take fewer than their tokens.
    """

    cache: Cache
    length: int
    offset: int


class LocalPolicy:
    """Computes a question and its pictures once for its prompts in a row, and a prompt's steps once for its samples."""

    concurrency: int
    _kept: dict[tuple[str, ...], _Computed] | None

    def __init__(
        self,
        name: str,
        sampling: Sampling,
        batch_size: int,
        *,
        processor_kwargs: dict[str, Any] | None = None,
        **model_kwargs: Any,
    ) -> None:
        name, processor_kwargs = full_name(name), processor_kwargs or {}
        model_kwargs.setdefault("device_map", default_device())
        with refusals_as_input_errors(f"load {name}"):
            self.model = load_backbone(name, **model_kwargs)
            self.processor = load_processor(name, self.model.config, **hub_arguments(model_kwargs) | processor_kwargs)
        if not self.processor.chat_template:
            raise InputError(f"{name} has no chat template. A policy is a model that follows instructions.")
        self._sampling, self._batch_size, self._kept = sampling, batch_size, None
        self._source = stored_fingerprint(name, model_kwargs.get("revision"), {})
        self._loading = [processor_kwargs, bool(model_kwargs.get("load_in_4bit"))]
        self._tokenizer = tokenizer_of(self.processor)
        self._text_tokenizer = without_control_tokens(self._tokenizer.backend_tokenizer)
        ends = self.model.generation_config.eos_token_id
        self._ends = {self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self.continues_text, self._lock = sampling.continues_text, threading.Lock()

    @property
    def max_new_tokens(self) -> int:
        """The length limit of one sample."""
        return self._sampling.max_new_tokens

    @property
    def fingerprint(self) -> str:
        """Changes with whatever decides the samples."""
        return json.dumps([self._source, self._sampling.identity, *self._loading], sort_keys=True, default=str)

    def for_solving(self) -> Self:
        """A copy for one call of `solve`, with its sampling defaults.

        It takes one problem at a time, and keeps that question's keys and values from one round to the next.
        """
        own = copy.copy(self)
        own._sampling, own._kept, own.concurrency = self._sampling.for_solving(), {}, 1
        return own

    def complete(self, prompts: Sequence[Prompt]) -> Iterator[list[Completion]]:
        """Each prompt's completions, in order."""
        latest = {} if self._kept is None else self._kept
        for prompt in prompts:
            text, beginning = self._sampling.turns(prompt)
            before, after = self._template(len(prompt.images), continuing=bool(beginning))
            with self._lock, torch.inference_mode():
                key = (before, text, *(image_key(load_image(each)) for each in prompt.images))
                if key not in latest:
                    latest.clear()
                    latest[key] = self._question(key, prompt)
                completions = self._sample(latest[key], self._ids(after, beginning), prompt)
            yield completions

    def _template(self, pictures: int, *, continuing: bool) -> tuple[str, str]:
        """The chat template before the user's text, and from there to the assistant's."""
        takes_images = isinstance(self.processor, ProcessorMixin)
        if pictures and not takes_images:
            raise InputError("The policy is a text-only model, and the problems have images.")
        turns = []
        for role, text, count in [("user", _USER, pictures), ("assistant", _ASSISTANT, 0)][: 1 + continuing]:
            parts = [*[{"type": "image"}] * count, {"type": "text", "text": text}]
            turns.append({"role": role, "content": parts if takes_images else text})
        whole = self.processor.apply_chat_template(turns, tokenize=False, add_generation_prompt=not continuing)
        before, _, after = whole.partition(_ASSISTANT)[0].partition(_USER)
        return before, after

    def _ids(self, template: str, text: str, template_ids: list[int] | None = None) -> list[int]:
        """A piece of the template, then a user's text, in which nothing can become a control token."""
        # A space belongs to the first token of the text that follows it.
        opening = template.rstrip(" ") if text else template
        if template_ids is None:
            template_ids = self._tokenizer.encode(opening, add_special_tokens=False)
        return template_ids + self._text_tokenizer.encode(template[len(opening) :] + text, add_special_tokens=False).ids

    def _question(self, key: tuple[str, ...], prompt: Prompt) -> _Computed:
        (before, text, *_), model = key, self.model
        pictures = {"images": [list(map(load_image, prompt.images))]} if prompt.images else {}
        inputs = dict(
            self.processor(text=[before.rstrip(" ")], **pictures, add_special_tokens=False, return_tensors="pt")
        )
        inputs.pop("attention_mask", None)
        ids = self._ids(before, text, inputs["input_ids"][0].tolist())
        self._room_after(len(ids))
        for name in [name for name in inputs if name.endswith("token_type_ids")]:
            types = inputs.pop(name)
            inputs |= {name: torch.nn.functional.pad(types, (0, len(ids) - types.shape[1]))} if pictures else {}
        inputs["input_ids"] = torch.tensor([ids])
        inputs = {
            name: each.to(model.device, model.dtype if each.is_floating_point() else None)
            for name, each in inputs.items()
        }
        outputs = model(**inputs, use_cache=True, logits_to_keep=1)
        offset = getattr(model.base_model, "rope_deltas", None) if pictures else None
        return _Computed(outputs.cache, len(ids), 0 if offset is None else int(offset))

    def _room_after(self, tokens: int) -> int:
        context = (
            getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
            or tokens + self.max_new_tokens
        )
        if tokens >= context:
            raise RefusedPrompt(f"The prompt has {tokens:,} tokens, and the policy's context {context:,}.")
        return min(context - tokens, self.max_new_tokens)

    def _sample(self, question: _Computed, ids: list[int], prompt: Prompt) -> list[Completion]:
        room, cache = self._room_after(question.length + len(ids)), copy.deepcopy(question.cache)
        logits, completions = self._next([ids], cache, question.length + question.offset), []
        seeds = range(prompt.seed, prompt.seed + prompt.n)
        for start in range(0, prompt.n, self._batch_size):
            own = cache if start + self._batch_size >= prompt.n else copy.deepcopy(cache)
            position = question.length + question.offset + len(ids)
            completions += self._decode(
                logits, own, position, seeds[start : start + self._batch_size], room, prompt.one_step
            )
        return completions

    def _next(self, rows: list[list[int]], cache: Cache, position: int) -> torch.Tensor:
        """The logits after each row's tokens, shape (rows, vocabulary)."""
        ids = torch.tensor(rows, device=self.model.device)
        positions = torch.arange(position, position + ids.shape[1], device=ids.device).expand_as(ids)
        return self.model(input_ids=ids, position_ids=positions, cache=cache, use_cache=True, logits_to_keep=1).logits[
            :, -1
        ]

    def _decode(
        self, logits: torch.Tensor, cache: Cache, position: int, seeds: range, room: int, one_step: bool
    ) -> list[Completion]:
        """Each sample has a generator of its own, so it does not depend on what it is drawn with."""
        generators, written = [random.Random(seed) for seed in seeds], [[] for _ in seeds]  # type: ignore[var-annotated]
        done: dict[int, Completion] = {}
        active, rows, warp = list(range(len(seeds))), [0] * len(seeds), _warpers(self._sampling)
        while True:
            sums = warp(None, logits.float()).softmax(-1).cumsum(-1)[rows]
            draws = torch.tensor([[1 - generators[at].random()] for at in active], device=sums.device) * sums[:, -1:]
            for at, token in zip(active, torch.searchsorted(sums, draws)[:, 0].tolist(), strict=True):
                written[at].append(token)
                if completion := self._finished(written[at], room, one_step):
                    done[at] = completion
            kept = [row for row, at in zip(rows, active, strict=True) if at not in done]
            if not (active := [at for at in active if at not in done]):
                return [done[at] for at in range(len(seeds))]
            if kept != list(range(len(logits))):
                cache.reorder_cache(torch.tensor(kept))
            logits = self._next([written[at][-1:] for at in active], cache, position + len(written[active[0]]) - 1)
            rows = list(range(len(active)))

    def _finished(self, tokens: list[int], room: int, one_step: bool) -> Completion | None:
        finish: Finish | None = "end" if tokens[-1] in self._ends else "length" if len(tokens) == room else None
        if not (finish or one_step):
            return None
        text = self._tokenizer.decode(tokens[: len(tokens) - (finish == "end")], skip_special_tokens=True)
        if one_step and (step := first_step(text)):
            return Completion(step, len(tokens), "step")
        return finish and Completion(text, len(tokens), finish)


def _warpers(sampling: Sampling) -> LogitsProcessorList:
    warpers = [TemperatureLogitsWarper(float(sampling.temperature))] if sampling.temperature else []
    warpers += [TopKLogitsWarper(top_k)] if (top_k := sampling.top_k if sampling.temperature else 1) else []
    return LogitsProcessorList([*warpers, *[TopPLogitsWarper(sampling.top_p)] * (sampling.top_p < 1)])
