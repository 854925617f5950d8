"""Loads a stock backbone and its processor, and gives them the step marker."""

import copy
import inspect
import os
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from hf_bis.errors import InputError
from hf_bis.modeling.backbones import internvl
from hf_bis.modeling.backbones.internvl_processor import added_tokens, build_processor
from hf_bis.modeling.prompts import Processor, tokenizer_of
from hf_bis.modeling.settings import MARKER, PRMSettings

HUB_ARGUMENTS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")
# Cross-attention and prefix-LM models do not read images as tokens of one causal sequence.
_REFUSED = ("mllama", "idefics", "blip", "blip-2", "instructblip", "git", "kosmos-2", "paligemma", "fuyu")


def hub_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of `arguments` that say where and how to download."""
    return {name: arguments[name] for name in HUB_ARGUMENTS if name in arguments}


def default_device() -> str:
    """This process's GPU, or the CPU."""
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"


def has_bfloat16_gpu() -> bool:
    """Whether there is a GPU that computes bfloat16 natively."""
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def load_backbone(name: str, **model_kwargs: Any) -> PreTrainedModel:
    """Load an image-text or text-only language model without running any code from its repo."""
    if model_kwargs.pop("trust_remote_code", False):
        raise InputError("hf_bis never runs remote code. Use a checkpoint that transformers supports natively.")
    # Most CPUs emulate bfloat16, several times slower than they compute float32.
    on_gpu = has_bfloat16_gpu() and str(model_kwargs.get("device_map")) != "cpu"
    model_kwargs.setdefault("dtype", model_kwargs.pop("torch_dtype", torch.bfloat16 if on_gpu else torch.float32))
    hub = hub_arguments(model_kwargs)
    stored = _stored_config(name, hub)
    if stored["model_type"] == internvl.ORIGINAL_TYPE:
        return internvl.load_original(name, stored, hub, model_kwargs)
    backbone, report = _auto_class(name, hub).from_pretrained(
        name, trust_remote_code=False, output_loading_info=True, **model_kwargs
    )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} lacks {len(missing)} weights, such as {missing[0]}; they would be random.")
    return backbone


def load_processor(name: str, config: PreTrainedConfig, **processor_kwargs: Any) -> Processor:
    """Load the processor of an image-text model, or the tokenizer of a text-only one."""
    hub = hub_arguments(processor_kwargs)
    options = copy.deepcopy({key: value for key, value in processor_kwargs.items() if key not in hub})
    if config.model_type.startswith("qwen") and "size" in options:
        # The min_pixels and max_pixels in Qwen's published settings would win over the size.
        edges = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
        options = {name: options["size"][edge] for name, edge in edges.items() if edge in options["size"]} | options
    if stored := _original_internvl_config(name, hub):
        folder = internvl.original_folder(name, hub, internvl.TOKENIZER_FILES)
        processor = build_processor(folder, stored, config, **options)
    else:
        auto = AutoProcessor if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else AutoTokenizer
        processor = auto.from_pretrained(name, **(hub | options | {"trust_remote_code": False}))
    if images := getattr(processor, "image_processor", None):
        known = {*images.valid_kwargs.__annotations__, *inspect.signature(type(processor)).parameters, "backend"}
        if unknown := [key for key in options if key not in known and not hasattr(type(tokenizer_of(processor)), key)]:
            raise InputError(f"{type(processor).__name__} has no setting {unknown[0]!r}, so it would have no effect.")
    return processor


def is_authors_checkpoint(name: str, hub: dict[str, Any]) -> bool:
    """Whether this is a reward model trained with the paper's authors' code: original InternVL with the marker."""
    if not _original_internvl_config(name, hub):
        return False
    return MARKER in added_tokens(internvl.original_folder(name, hub, internvl.TOKENIZER_FILES))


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
    if marker_id >= backbone.config.get_text_config().vocab_size:
        backbone.resize_token_embeddings(marker_id + 1, mean_resizing=False)
        _start_at_the_mean(backbone.get_output_embeddings().weight, marker_id)


def _start_at_the_mean(weight: torch.Tensor, row: int) -> None:
    # Under ZeRO-3 a process holds no whole matrix, and the row keeps transformers' random start.
    if weight.ndim == 2:
        with torch.no_grad():
            weight[row] = weight[:row].mean(dim=0, dtype=torch.float32)


def _original_internvl_config(name: str, hub: dict[str, Any]) -> dict[str, Any] | None:
    stored, _ = PreTrainedConfig.get_config_dict(name, **hub)
    return stored if stored.get("model_type") == internvl.ORIGINAL_TYPE else None


def _stored_config(name: str, hub: dict[str, Any]) -> dict[str, Any]:
    stored, _ = PreTrainedConfig.get_config_dict(name, **hub)
    if "model_type" not in stored:
        raise InputError(
            f"{name} has no config.json with a model_type, so it is not a transformers backbone. "
            "If it is an adapter, load it with from_pretrained, or merge it first."
        )
    if stored["model_type"] not in CONFIG_MAPPING and stored["model_type"] != internvl.ORIGINAL_TYPE:
        raise InputError(f"{name} is a {stored['model_type']} model, which needs remote code. hf_bis never runs that.")
    return stored


def _auto_class(name: str, hub: dict[str, Any]) -> Any:
    config = AutoConfig.from_pretrained(name, trust_remote_code=False, **hub)
    encoder_only = any("MaskedLM" in each for each in config.architectures or ())
    if not (config.is_encoder_decoder or encoder_only or config.model_type in _REFUSED):
        if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return AutoModelForImageTextToText
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM
    raise InputError(
        f"{name} is a {config.model_type} model. A process reward model needs a causal decoder that reads its images "
        "as tokens, such as Qwen2.5-VL, Qwen3-VL, InternVL, SmolVLM or a text-only language model."
    )
