"""Loads a stock backbone: whole, in 4 bits, or only its shape."""

from importlib.util import find_spec
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from hf_bis.errors import InputError, MissingExtraError
from hf_bis.modeling.backbones import internvl
from hf_bis.modeling.devices import default_device, has_bfloat16_gpu

HUB_ARGUMENTS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")
# The head's two rows are the scores, and a vision tower is too small to be worth the loss of precision.
NOT_QUANTIZED = ["lm_head", r".*\b(visual|vision_\w+|embed_vision|connector|multi_modal_projector)"]
# Cross-attention and prefix-LM models do not read images as tokens of one causal sequence.
_REFUSED = ("mllama", "idefics", "blip", "blip-2", "instructblip", "git", "kosmos-2", "paligemma", "fuyu")


def hub_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of `arguments` that say where and how to download."""
    return {name: arguments[name] for name in HUB_ARGUMENTS if name in arguments}


def load_backbone(name: str, *, needs_language_head: bool = True, **model_kwargs: Any) -> PreTrainedModel:
    """Load an image-text or text-only language model without running any code from its repo.

    Besides the options of transformers, this takes `load_in_4bit`. With `device_map="meta"` no weights are fetched.
    """
    options, hub = _with_defaults(model_kwargs), hub_arguments(model_kwargs)
    stored = _stored_config(name, hub)
    original = stored["model_type"] == internvl.ORIGINAL_TYPE
    if original:
        config = internvl.native_config(name, stored, hub)
    else:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False, **hub)
    auto = _auto_class(name, config)
    # ZeRO-3 breaks a class that is first imported while it builds a model, and nested models are imported late.
    for part in config.sub_configs:
        MODEL_MAPPING.get(type(getattr(config, part)), None)
    if options.get("device_map") == "meta":
        with torch.device("meta"):
            shape = auto.from_config(config, dtype=config.dtype if options["dtype"] == "auto" else options["dtype"])
        if "quantization_config" in options:
            shape.config.quantization_config = options["quantization_config"]
        return shape.eval()
    if original:
        return _without_repacking(internvl.load_original(name, stored, hub, options))
    backbone, report = auto.from_pretrained(name, trust_remote_code=False, output_loading_info=True, **options)
    # It names remote code, which a saved copy would not have.
    vars(backbone.config).pop("auto_map", None)
    missing = sorted(report["missing_keys"])
    if missing == ["lm_head.weight"] and not needs_language_head:
        torch.nn.init.zeros_(backbone.get_output_embeddings().weight)
    elif missing:
        raise InputError(f"{name} lacks {len(missing)} weights, such as {missing[0]}; they would be random.")
    return _without_repacking(backbone)


def quantization_of(backbone: PreTrainedModel) -> dict[str, Any] | None:
    """The settings with which bitsandbytes quantized the backbone, if it did."""
    config = getattr(backbone.config, "quantization_config", None) or {}
    stored = config if isinstance(config, dict) else config.to_dict()
    if stored.get("quant_method") != "bitsandbytes":
        return None
    return {key: value for key, value in stored.items() if not key.startswith(("_", "quant_method"))}


def _without_repacking(backbone: PreTrainedModel) -> PreTrainedModel:
    """On CPUs with bfloat16, scoring would leave 4-bit layers rounded, in a layout that has no backward pass."""
    for module in backbone.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return backbone


def _with_defaults(model_kwargs: dict[str, Any]) -> dict[str, Any]:
    options = dict(model_kwargs)
    if options.pop("trust_remote_code", False):
        raise InputError("hf_bis never runs remote code. Use a checkpoint that transformers supports natively.")
    # Most CPUs emulate bfloat16, several times slower than they compute float32.
    on_gpu = has_bfloat16_gpu() and str(options.get("device_map")) != "cpu"
    options.setdefault("dtype", options.pop("torch_dtype", torch.bfloat16 if on_gpu else torch.float32))
    quantization = options.pop("quantization_config", None)
    if options.pop("load_in_4bit", False) and quantization is None:
        quantization = {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_compute_dtype": torch.bfloat16 if options["dtype"] == "auto" else options["dtype"],
            "llm_int8_skip_modules": NOT_QUANTIZED,
        }
    if isinstance(quantization, dict):
        quantization = BitsAndBytesConfig(**quantization)
    if isinstance(quantization, BitsAndBytesConfig) and not find_spec("bitsandbytes"):
        raise MissingExtraError('A 4-bit base needs bitsandbytes: pip install "hf_bis[train,4bit]".')
    if quantization is not None:
        # Weights are quantized on the device that they are loaded to.
        options = {"device_map": default_device(), "quantization_config": quantization} | options
    return options


def _stored_config(name: str, hub: dict[str, Any]) -> dict[str, Any]:
    stored, _ = PreTrainedConfig.get_config_dict(name, **hub)
    if "model_type" not in stored:
        raise InputError(
            f"{name} has no config.json with a model_type, so it is not a transformers backbone. "
            "If it is an adapter from another tool, merge it first."
        )
    if stored["model_type"] not in CONFIG_MAPPING and stored["model_type"] != internvl.ORIGINAL_TYPE:
        raise InputError(f"{name} is a {stored['model_type']} model, which needs remote code. hf_bis never runs that.")
    return stored


def _auto_class(name: str, config: PreTrainedConfig) -> Any:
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
