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
        scores += _continued(model, cache, texts[start : start + batch_size])
    return scores


@torch.no_grad()
def lasting_cache_scores(model: ProcessRewardModel, rounds: Sequence[Problem]) -> list[list[float]]:
    """The strongest baseline for a search: one growing cache, and a pass a round whose mask keeps candidates apart."""
    cache, tokenizer = _question_cache(model, rounds[0]), getattr(model.processor, "tokenizer", model.processor)
    # From a candidate to its places in the cache, and from a marker's place to its score.
    paths: dict[tuple[str, ...], list[int]] = {(): list(range(cache.get_seq_length()))}
    scores: dict[int, float] = {}
    for problem in rounds:
        start, ids, seen = cache.get_seq_length(), [], []
        for steps in (each for each in map(tuple, problem.steps) if each not in paths):
            known = max(count for count in range(len(steps)) if steps[:count] in paths)
            text = ("\n\n" if known else " ") + "\n\n".join(f"{step.strip()}<prm>" for step in steps[known:])
            own = tokenizer(text, add_special_tokens=False).input_ids
            paths[steps] = path = [*paths[steps[:known]], *range(start + len(ids), start + len(ids) + len(own))]
            ids, seen = ids + own, seen + [path[: end + 1] for end in range(len(path) - len(own), len(path))]
        if not ids:
            continue
        mask = torch.full((1, 1, len(ids), start + len(ids)), -torch.inf)
        for row, places in zip(mask[0, 0], seen, strict=True):
            row[places] = 0
        markers = [at for at, token in enumerate(ids) if token == model.settings.marker_id]
        inputs = {"input_ids": torch.tensor([ids]), "position_ids": torch.tensor([[len(each) - 1 for each in seen]])}
        output = model.backbone(**inputs, attention_mask=mask, cache=cache, logits_to_keep=torch.tensor(markers))
        scores |= zip((start + at for at in markers), _yes_shares(model, output.logits[0]).tolist(), strict=True)
    return [[scores[at] for at in paths[tuple(steps)] if at in scores] for each in rounds for steps in each.steps]


def _yes_shares(model: ProcessRewardModel, logits: torch.Tensor) -> torch.Tensor:
    return (logits[:, model.settings.yes_id] - logits[:, model.settings.no_id]).float().sigmoid()


def _question_cache(model: ProcessRewardModel, problem: Problem) -> Any:
    text = prompt(model, problem.question, [""], len(problem.images)).removesuffix(" <prm>")
    images = {"images": [[load_image(image) for image in problem.images]]} if problem.images else {}
    inputs = model.processor(text=[text], **images, add_special_tokens=False, return_tensors="pt").to(model.device)
    return model.backbone(**inputs, use_cache=True, logits_to_keep=1).cache


def _continued(model: ProcessRewardModel, cache: Any, texts: list[str]) -> list[list[float]]:
    """The scores of texts that each go on from a copy of the cache."""
    settings, tokenizer = model.settings, getattr(model.processor, "tokenizer", model.processor)
    options = {"padding": True, "padding_side": "right", "add_special_tokens": False, "return_tensors": "pt"}
    ids = tokenizer(texts, **options).input_ids.to(model.device)
    is_marker, own = ids == settings.marker_id, copy.deepcopy(cache)
    if len(ids) > 1:
        own.reorder_cache(torch.zeros(len(ids), dtype=torch.long))
    kept = is_marker.any(dim=0).nonzero()[:, 0]
    logits = model.backbone(input_ids=ids, cache=own, use_cache=True, logits_to_keep=kept).logits[is_marker[:, kept]]
    return [each.tolist() for each in _yes_shares(model, logits).split(is_marker.sum(dim=1).tolist())]
