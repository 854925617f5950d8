"""The usual ways to run a process reward model, on stock transformers. Tests hold hf_bis to the first of them.

The prompt is one string, tokenised whole, and steps are found by searching for the marker.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from hf_bis import Problem, ProcessRewardModel, load_image

Rollout = tuple[str, Sequence[str], Sequence[Any]]


def prompt(model: ProcessRewardModel, question: str, steps: Sequence[str], image_count: int) -> str:
    """The chat prompt up to the last marker."""
    text = f"Question: {question.strip()}\nProcess: " + "\n\n".join(f"{step.strip()}<prm>" for step in steps)
    if model.prompt_format.takes_images:
        user = [*[{"type": "image"}] * image_count, {"type": "text", "text": ""}]
        contents = [user, [{"type": "text", "text": text}]]
    else:
        contents = ["", text]
    turns = [{"role": role, "content": each} for role, each in zip(("user", "assistant"), contents, strict=True)]
    whole = model.processor.apply_chat_template(turns, tokenize=False)
    return whole[: whole.index(text) + len(text)]


def batch_inputs(model: ProcessRewardModel, rollouts: Sequence[Rollout]) -> Any:
    """A right-padded batch in which each rollout has its own copy of its images."""
    texts = [prompt(model, question, steps, len(images)) for question, steps, images in rollouts]
    images = [[load_image(image) for image in each] for _, _, each in rollouts]
    options = {"padding": True, "padding_side": "right", "add_special_tokens": False, "return_tensors": "pt"}
    inputs = model.processor(text=texts, **({"images": images} if any(images) else {}), **options)
    return inputs.to(model.backbone.device)


def plain_log_odds(model: ProcessRewardModel, inputs: Any) -> list[torch.Tensor]:
    """One forward pass with logits for the whole vocabulary at every position. Returns Yes minus No at the markers."""
    logits, settings = model.backbone(**inputs, use_cache=False).logits, model.settings
    is_marker = inputs["input_ids"] == settings.marker_id
    pairs = logits[is_marker][:, [settings.yes_id, settings.no_id]].float()
    return list((pairs[:, 0] - pairs[:, 1]).split(is_marker.sum(dim=1).tolist()))


@torch.no_grad()
def plain_scores(model: ProcessRewardModel, problem: Problem, batch_size: int = 4) -> list[list[float]]:
    """The paper's authors' way to score candidates."""
    rollouts = [(problem.question, steps, problem.images) for steps in problem.steps]
    batches = [
        batch_inputs(model, rollouts[start : start + batch_size]) for start in range(0, len(rollouts), batch_size)
    ]
    return [each.sigmoid().tolist() for inputs in batches for each in plain_log_odds(model, inputs)]


@torch.no_grad()
def cached_prefix_scores(model: ProcessRewardModel, problem: Problem, batch_size: int = 1) -> list[list[float]]:
    """A stronger baseline: the images and the question once, then candidates on copies of that cache.

    A CPU is fastest on one candidate at a time, without padding, and a GPU on a batch.
    """
    cache, scores = _question_cache(model, problem), []
    texts = [" " + "\n\n".join(f"{step.strip()}<prm>" for step in steps) for steps in problem.steps]
    for start in range(0, len(texts), batch_size):
        scores += _continued(model, cache, texts[start : start + batch_size])[1]
    return scores


@torch.no_grad()
def lasting_cache_scores(model: ProcessRewardModel, rounds: Sequence[Problem]) -> list[list[float]]:
    """The strongest baseline for a search: each candidate goes on from the cache of its longest beginning so far."""
    kept: dict[tuple[str, ...], tuple[Any, list[float]]] = {(): (_question_cache(model, rounds[0]), [])}
    candidates = [tuple(steps) for each in rounds for steps in each.steps]
    for steps in dict.fromkeys(candidates):
        known = max(count for count in range(len(steps)) if steps[:count] in kept)
        cache, before = kept[steps[:known]]
        text = ("\n\n" if known else " ") + "\n\n".join(f"{step.strip()}<prm>" for step in steps[known:])
        cache, (scores,) = _continued(model, cache, [text])
        kept[steps] = cache, before + scores
    return [kept[steps][1] for steps in candidates]


def _question_cache(model: ProcessRewardModel, problem: Problem) -> Any:
    text = prompt(model, problem.question, [""], len(problem.images)).removesuffix(" <prm>")
    images = {"images": [[load_image(image) for image in problem.images]]} if problem.images else {}
    inputs = model.processor(text=[text], **images, add_special_tokens=False, return_tensors="pt").to(model.device)
    return model.backbone(**inputs, use_cache=True, logits_to_keep=1).cache


def _continued(model: ProcessRewardModel, cache: Any, texts: list[str]) -> tuple[Any, list[list[float]]]:
    """A copy of the cache that has the texts too, and their scores."""
    settings, tokenizer = model.settings, getattr(model.processor, "tokenizer", model.processor)
    options = {"padding": True, "padding_side": "right", "add_special_tokens": False, "return_tensors": "pt"}
    ids = tokenizer(texts, **options).input_ids.to(model.device)
    is_marker, own = ids == settings.marker_id, copy.deepcopy(cache)
    if len(ids) > 1:
        own.reorder_cache(torch.zeros(len(ids), dtype=torch.long))
    kept = is_marker.any(dim=0).nonzero()[:, 0]
    logits = model.backbone(input_ids=ids, cache=own, use_cache=True, logits_to_keep=kept).logits[is_marker[:, kept]]
    found = (logits[:, settings.yes_id] - logits[:, settings.no_id]).float().sigmoid()
    return own, [each.tolist() for each in found.split(is_marker.sum(dim=1).tolist())]
