"""Gets a model ready for a run: its adapter, what is frozen, and the precision of what is not."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft import LoraConfig, PeftModel
from peft.tuners.lora import LoraLayer
from torch import nn

from hf_bis.errors import InputError
from hf_bis.modeling.backbones.families import audio_parts, projector, vision_tower
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.training.arguments import PRMTrainingArguments


def prepare_model(
    model: ProcessRewardModel, args: PRMTrainingArguments, peft_config: LoraConfig | None, *, has_images: bool
) -> None:
    """Add the adapter, and freeze what does not train."""
    _add_adapter(model, args, peft_config)
    backbone, adapted = model.engine.backbone, isinstance(model.backbone, PeftModel)
    if not adapted and (model.settings.quantization or getattr(backbone, "is_quantized", False)):
        raise InputError("Quantized weights cannot be trained. Add an adapter with lora_rank (--lora-rank).")
    if adapted and not model.backbone.active_peft_config.base_model_name_or_path:
        warnings.warn(
            "The weights under this adapter are not stored anywhere, so it can be saved only after merge_lora(). To "
            "keep it apart, call save_pretrained before adding it.",
            stacklevel=4,
        )
    tower = vision_tower(backbone)
    if adapted and not args.freeze_vision_tower and not any(trains(module) for module in tower):
        raise InputError("LoRA leaves the vision tower frozen; drop freeze_vision_tower=False or the adapter.")
    for module in tower:
        if args.freeze_vision_tower or not has_images or not adapted:
            module.requires_grad_(has_images and not args.freeze_vision_tower)
    for module in [*audio_parts(backbone), *([] if has_images else projector(backbone))]:
        module.requires_grad_(False)
    if not model.head.reads_rows and model.head.weight is not backbone.get_input_embeddings().weight:
        model.head.weight.requires_grad_(False)


def keep_trained_weights_in_float32(model: ProcessRewardModel, args: PRMTrainingArguments) -> None:
    """At the paper's learning rate, most updates are below the resolution of a 16-bit weight."""
    for parameter in model.backbone.parameters():
        if parameter.requires_grad and parameter.dtype != torch.float32:
            parameter.data = parameter.data.float()
    if args.mixed_precision == "no" and not isinstance(model.backbone, PeftModel):
        model.backbone.float()
    model.weights_version += 1


@contextmanager
def adapters_leave_casting_to_autocast(model: nn.Module) -> Iterator[None]:
    """PEFT casts each input of an adapter to float32, and autocast casts it back and keeps that copy for backward."""
    # `peft.helpers.disable_input_dtype_casting` does this, but fails on the layer that trains the marker's embedding.
    layers = [each for each in model.modules() if isinstance(each, LoraLayer) and each.cast_input_dtype_enabled]
    try:
        for layer in layers:
            layer.cast_input_dtype_enabled = False
        yield
    finally:
        for layer in layers:
            layer.cast_input_dtype_enabled = True


def trains(module: nn.Module) -> bool:
    """Whether any of the module's weights get gradients."""
    return any(parameter.requires_grad for parameter in module.parameters())


def _add_adapter(model: ProcessRewardModel, args: PRMTrainingArguments, peft_config: LoraConfig | None) -> None:
    if peft_config is not None and (args.lora_rank or args.lora_alpha):
        raise InputError("Give peft_config, or lora_rank and lora_alpha, but not both.")
    if peft_config is not None:
        model.add_adapter(peft_config)
    elif isinstance(model.backbone, PeftModel):
        own = model.backbone.active_peft_config
        for name, wanted, present in (("rank", args.lora_rank, own.r), ("alpha", args.lora_alpha, own.lora_alpha)):
            if wanted not in (None, present):
                raise InputError(
                    f"lora_{name} is {wanted}, but the model has an adapter with {name} {present}. Leave lora_{name} "
                    "out to train that adapter further, or call merge_lora() first to start a new one."
                )
    elif args.lora_rank:
        model.add_lora(args.lora_rank, alpha=args.lora_alpha)
    elif args.lora_alpha:
        raise InputError("lora_alpha is the scale of an adapter, so it needs lora_rank (--lora-rank).")
