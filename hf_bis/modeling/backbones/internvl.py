"""Opens InternVL 2, 2.5 and 3 checkpoints that were published as remote code, without running that code."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import InternVLConfig, InternVLForConditionalGeneration, PreTrainedConfig

from hf_bis.errors import InputError
from hf_bis.modeling.backbones.internvl_processor import IMAGE_TOKEN, added_tokens
from hf_bis.modeling.settings import MARKER

ORIGINAL_TYPE = "internvl_chat"
TOKENIZER_FILES = ["*.json", "tokenizer.model", "merges.txt"]

_TEXT_TYPES = {"InternLM2ForCausalLM": "llama", "LlamaForCausalLM": "llama", "Qwen2ForCausalLM": "qwen2"}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "hidden_act")
_TEXT_KEYS = (*_SIZES, "vocab_size", "num_key_value_heads", "max_position_embeddings", "rms_norm_eps")
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_VISION_KEYS = (*_SIZES, "image_size", "patch_size", "layer_norm_eps")
_RENAMES = {
    "vision_model.": {
        r"^vision_model\.": "model.vision_tower.",
        r"class_embedding$": "cls_token",
        r"position_embedding$": "position_embeddings",
        r"patch_embedding\.": "patch_embeddings.projection.",
        r"\.layers\.": ".layer.",
        r"\.ls([12])$": r".lambda_\1",
        r"\.attn\.proj\.": ".attention.projection_layer.",
        r"\.attn\.": ".attention.",
        r"\.norm1\.": ".layernorm_before.",
        r"\.norm2\.": ".layernorm_after.",
    },
    "mlp1.": {
        r"^mlp1\.0": "model.multi_modal_projector.layer_norm",
        r"^mlp1\.1": "model.multi_modal_projector.linear_1",
        r"^mlp1\.3": "model.multi_modal_projector.linear_2",
    },
    "language_model.": {
        r"^language_model\.(output|lm_head)\.": "lm_head.",
        r"^language_model\.model\.": "model.language_model.",
        r"tok_embeddings": "embed_tokens",
        r"\.attention\.wo\.": ".self_attn.o_proj.",
        r"\.attention\.": ".self_attn.",
        r"feed_forward\.w1": "mlp.gate_proj",
        r"feed_forward\.w3": "mlp.up_proj",
        r"feed_forward\.w2": "mlp.down_proj",
        r"attention_norm": "input_layernorm",
        r"ffn_norm": "post_attention_layernorm",
    },
}


def original_config(name: str, hub: dict[str, Any]) -> dict[str, Any] | None:
    """The stored config of a checkpoint in the original layout, or None for any other model."""
    stored, _ = PreTrainedConfig.get_config_dict(name, **hub)
    return stored if stored.get("model_type") == ORIGINAL_TYPE else None


def is_authors_checkpoint(name: str, hub: dict[str, Any]) -> bool:
    """Whether this is a reward model trained with the paper's authors' code: the original layout with the marker."""
    return bool(original_config(name, hub)) and MARKER in added_tokens(original_folder(name, hub, TOKENIZER_FILES))


def original_folder(name: str, hub: dict[str, Any], patterns: list[str]) -> Path:
    """The folder that holds the checkpoint's files that match `patterns`, downloaded if `name` is a Hub id."""
    options = {key: value for key, value in hub.items() if key != "subfolder"}
    root = name if Path(name).is_dir() else snapshot_download(name, allow_patterns=patterns, **options)
    return Path(str(root), hub.get("subfolder") or "")


def load_original(
    name: str, stored: dict[str, Any], hub: dict[str, Any], model_kwargs: dict[str, Any]
) -> InternVLForConditionalGeneration:
    """The native model with the weights of a checkpoint in the original layout, whose config is `stored`."""
    folder = original_folder(name, hub, [*TOKENIZER_FILES, "*.safetensors"])
    config = native_config(name, stored, hub)
    weights = {
        new_name: new_tensor
        for path in sorted(folder.glob("*.safetensors"))
        for old_name, tensor in load_file(path).items()
        for new_name, new_tensor in _native_weights(old_name, tensor, config.text_config)
    }
    if stored["llm_config"].get("tie_word_embeddings") and "model.language_model.embed_tokens.weight" in weights:
        weights.setdefault("lm_head.weight", weights["model.language_model.embed_tokens.weight"].clone())
    options = {key: value for key, value in model_kwargs.items() if key not in hub}
    backbone, report = InternVLForConditionalGeneration.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True, **options
    )
    if wrong := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise InputError(f"{name} does not convert: {len(wrong)} weights are missing or unknown, such as {wrong[0]}.")
    backbone.name_or_path = backbone.config.name_or_path = name
    return backbone


def native_config(name: str, stored: dict[str, Any], hub: dict[str, Any]) -> InternVLConfig:
    """The config of the native model for a checkpoint in the original layout. No weights are fetched."""
    image_token_id = added_tokens(original_folder(name, hub, TOKENIZER_FILES))[IMAGE_TOKEN]
    text, vision = stored["llm_config"], stored["vision_config"]
    architecture = text["architectures"][0]
    if architecture not in _TEXT_TYPES or stored.get("ps_version") != "v2":
        raise InputError(f"InternVL converts with ps_version v2 on {', '.join(_TEXT_TYPES)}; got {architecture}.")
    rope = {"rope_type": "default", "rope_theta": text.get("rope_theta", 10000.0)}
    if scaling := text.get("rope_scaling"):
        rope |= {key: value for key, value in scaling.items() if key != "type"}
        rope["rope_type"] = scaling.get("rope_type") or scaling["type"]
    text_config = {key: text[key] for key in (*_TEXT_KEYS, *_TOKEN_KEYS) if key in text}
    text_config |= {"model_type": _TEXT_TYPES[architecture], "rope_parameters": rope, "tie_word_embeddings": False}
    if architecture == "InternLM2ForCausalLM":
        text_config["attention_bias"] = text.get("bias", True)
    vision_config = {key: vision[key] for key in _VISION_KEYS if key in vision}
    vision_config |= {
        "attention_bias": vision.get("qkv_bias", False),
        "use_qk_norm": vision.get("qk_normalization", True),
        "norm_type": vision.get("norm_type", "rms_norm"),
    }
    ratio = stored.get("downsample_ratio", 0.5)
    return InternVLConfig(
        vision_config=vision_config,
        text_config=text_config,
        image_token_id=image_token_id,
        image_seq_length=int((vision["image_size"] // vision["patch_size"] * ratio) ** 2),
        downsample_ratio=ratio,
        vision_feature_layer=stored.get("select_layer", -1),
        tie_word_embeddings=False,
    )


def _native_weights(name: str, tensor: torch.Tensor, text: Any) -> Iterator[tuple[str, torch.Tensor]]:
    renames = next((rules for prefix, rules in _RENAMES.items() if name.startswith(prefix)), {})
    for old, new in renames.items():
        name = re.sub(old, new, name)
    if ".wqkv." in name:
        # InternLM2 stores, for each key-value head, its query heads and then its key and its value.
        groups = text.num_attention_heads // text.num_key_value_heads
        by_head = tensor.unflatten(0, (text.num_key_value_heads, groups + 2, -1))
        parts = [part.flatten(0, 2) for part in by_head.split([groups, 1, 1], dim=1)]
    elif ".qkv." in name:
        parts = list(tensor.chunk(3))
    else:
        yield name, tensor
        return
    for letter, part in zip("qkv", parts, strict=True):
        yield re.sub(r"\.w?qkv\.", f".{letter}_proj.", name), part.clone()
