"""Gives a backbone and its tokenizer the step marker."""

import torch
from peft.utils.integrations import gather_params_ctx
from transformers import PreTrainedModel

from hf_bis.errors import InputError
from hf_bis.modeling.backbones.processors import Processor, tokenizer_of
from hf_bis.modeling.heads import HEADS
from hf_bis.modeling.presets import OURS, Preset
from hf_bis.modeling.settings import PRMSettings


def new_settings(backbone: PreTrainedModel, processor: Processor, preset: Preset = OURS) -> PRMSettings:
    """Add the preset's marker to the vocabulary unless it is there, and return the settings that name its tokens."""
    tokenizer = tokenizer_of(processor)
    yes, no = None, None
    if HEADS[preset.head].reads_rows:
        answers = [tokenizer.encode(word, add_special_tokens=False) for word in preset.answers]
        if any(len(ids) != 1 for ids in answers):
            words = " and ".join(preset.answers)
            raise InputError(f"This backbone's tokenizer has no single tokens for {words}, which scoring needs.")
        (yes,), (no,) = answers
    marker_id = _marker_id(backbone, processor, preset.marker) if preset.marker else None
    settings = PRMSettings(marker_id, yes, no, preset.prompt_format, preset.head, images_in=preset.images_in)
    context = getattr(backbone.config.get_text_config(), "max_position_embeddings", settings.max_length)
    settings.max_length = min(settings.max_length, context)
    return settings


def _marker_id(backbone: PreTrainedModel, processor: Processor, marker: str) -> int:
    tokenizer = tokenizer_of(processor)
    if marker not in tokenizer.get_vocab():
        tokenizer.add_tokens([marker], special_tokens=True)
        make_room_for_marker(backbone, marker_id := tokenizer.convert_tokens_to_ids(marker))
        _start_at_the_mean(backbone.get_input_embeddings().weight, marker_id)
    return tokenizer.convert_tokens_to_ids(marker)


def make_room_for_marker(backbone: PreTrainedModel, marker_id: int | None) -> None:
    """Grow the embeddings if needed. Padded vocabularies, such as Qwen's, must not shrink."""
    if marker_id is None or marker_id < backbone.config.get_text_config().vocab_size:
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
