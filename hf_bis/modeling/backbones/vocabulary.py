"""Gives a backbone and its tokenizer the step marker."""

import torch
from peft.utils.integrations import gather_params_ctx
from transformers import PreTrainedModel

from hf_bis.errors import InputError
from hf_bis.modeling.backbones.processors import Processor, tokenizer_of
from hf_bis.modeling.settings import MARKER, PRMSettings


def add_marker(backbone: PreTrainedModel, processor: Processor) -> PRMSettings:
    """Add the step marker to the vocabulary unless it is there, and return the settings that name it."""
    tokenizer = tokenizer_of(processor)
    answers = [tokenizer.encode(word, add_special_tokens=False) for word in ("Yes", "No")]
    if any(len(ids) != 1 for ids in answers):
        raise InputError("This backbone's tokenizer has no single tokens for Yes and No, which scoring needs.")
    is_new = MARKER not in tokenizer.get_vocab()
    if is_new:
        tokenizer.add_tokens([MARKER], special_tokens=True)
    marker_id = tokenizer.convert_tokens_to_ids(MARKER)
    if is_new:
        make_room_for_marker(backbone, marker_id)
        _start_at_the_mean(backbone.get_input_embeddings().weight, marker_id)
    settings = PRMSettings(marker_id=marker_id, yes_id=answers[0][0], no_id=answers[1][0])
    context = getattr(backbone.config.get_text_config(), "max_position_embeddings", settings.max_length)
    settings.max_length = min(settings.max_length, context)
    return settings


def make_room_for_marker(backbone: PreTrainedModel, marker_id: int) -> None:
    """Grow the embeddings if needed. Padded vocabularies, such as Qwen's, must not shrink."""
    if marker_id < backbone.config.get_text_config().vocab_size:
        return
    backbone.resize_token_embeddings(marker_id + 1, mean_resizing=False)
    _start_at_the_mean(backbone.get_output_embeddings().weight, marker_id)
    if getattr(backbone.config.get_text_config(), "hidden_size_per_layer_input", 0):
        # Gemma 4 has a second table. An adapter does not store its new row, so that must not be random.
        _start_at_the_mean(backbone.get_per_layer_input_embeddings().weight, marker_id)


def _start_at_the_mean(weight: torch.Tensor, row: int) -> None:
    # Under ZeRO-3 no process holds the whole matrix.
    with gather_params_ctx([weight]), torch.no_grad():
        weight[row] = weight[:row].mean(dim=0, dtype=torch.float32)
