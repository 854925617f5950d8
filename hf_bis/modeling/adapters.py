"""LoRA adapters: which weights they cover, and folding one into its base."""

import copy
import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import nn
from transformers import PreTrainedModel

from hf_bis.errors import InputError
from hf_bis.modeling.backbones.families import audio_parts, vision_tower
from hf_bis.modeling.devices import free_memory


def completed_config(config: LoraConfig, backbone: PreTrainedModel, marker_id: int | None) -> LoraConfig:
    """A copy of `config` that also trains any marker's embedding, which the base does not have.

    Without target modules, or with `all-linear`, it covers the linear layers outside the vision tower and the head.
    """
    if not isinstance(config, LoraConfig):
        raise InputError(f"peft_config must be a peft.LoraConfig; got {type(config).__name__}.")
    config = copy.deepcopy(config)
    config.task_type, config.inference_mode = None, False
    modules = dict(backbone.named_modules())
    if config.target_modules in (None, "all-linear"):
        skipped = {module for part in (*vision_tower(backbone), *audio_parts(backbone)) for module in part.modules()}
        skipped.add(backbone.get_output_embeddings())
        config.target_modules = {
            name for name, module in modules.items() if isinstance(module, nn.Linear) and module not in skipped
        }
    embeddings, head = (
        next(name for name, module in modules.items() if module is wanted)
        for wanted in (backbone.get_input_embeddings(), backbone.get_output_embeddings())
    )
    if not isinstance(config.target_modules, str) and {embeddings.rpartition(".")[2], head} & {*config.target_modules}:
        raise InputError("peft_config cannot target the embeddings or the language head; list them in modules_to_save.")
    if isinstance(config.trainable_token_indices, dict):
        raise InputError("Give peft_config.trainable_token_indices as a list of token ids.")
    if not embeddings.endswith(saved := tuple(config.modules_to_save or ())):
        if head.endswith(saved) and modules[head].weight is modules[embeddings].weight:
            raise InputError(f"{head} is tied to {embeddings}; list both in peft_config.modules_to_save, or neither.")
        if marker_id is not None:
            config.trainable_token_indices = sorted({marker_id, *(config.trainable_token_indices or ())})
    return config


def merged(adapted: PeftModel) -> PreTrainedModel:
    """The base with the adapter folded in, in float32: most of what an adapter changes is below one bfloat16 step."""
    base = adapted.get_base_model()
    if getattr(base, "is_quantized", False):
        # PEFT would round the sum to 4 bits again.
        config, weights = adapted.active_peft_config, get_peft_model_state_dict(adapted, save_embedding_layers=False)
        base = adapted.unload()
        _make_room_for_float32(base)
        adapted = get_peft_model(base.dequantize(torch.float32), config)
        set_peft_model_state_dict(adapted, weights)
    else:
        _make_room_for_float32(base)
    return adapted.float().merge_and_unload().requires_grad_(True).eval()


def _make_room_for_float32(base: PreTrainedModel) -> None:
    free = free_memory(base.device)
    growth = 4 * base.num_parameters() - base.get_memory_footprint()
    if free is not None and 1.2 * growth > free and len({each.device for each in base.parameters()}) == 1:
        warnings.warn("The merged model is float32 and does not fit the GPU, so it is on the CPU now.", stacklevel=4)
        base.to("cpu")
