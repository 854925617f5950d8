"""What differs between backbones."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel


@dataclass(frozen=True)
class Family:
    """How an architecture is run. Each way of sharing is listed only where a test shows that it is exact.

    Attributes:
        sharing: `packed`: one sequence holds the rollouts as a prefix tree. `copied`: when scoring, each rollout runs
            on a copy of its prefix's cache. `none`: padded batches. `alone`: batches of one.
        image_axis: The axis along which the image tensors of several questions join.
        image_grid: Whether images are grids of any size, with three-dimensional positions and attention in windows.
    """

    sharing: Literal["packed", "copied", "none", "alone"]
    image_axis: int = 0
    image_grid: bool = False


_IMAGE_TEXT = {
    "idefics3": Family("packed", image_axis=1),
    "smolvlm": Family("packed", image_axis=1),
    "internvl": Family("packed"),
    "qwen2_5_vl": Family("packed", image_grid=True),
    "qwen3_vl": Family("packed", image_grid=True),
    "qwen3_5": Family("copied", image_grid=True),
    "gemma3": Family("copied"),
    "gemma4": Family("copied"),
    "llava_onevision": Family("copied"),
}
_PACKED_DECODERS = {"llama", "mistral", "qwen2", "qwen3", "qwen2_5_vl_text", "qwen3_vl_text"}
_COPIED_DECODERS = {"gemma2", "gemma3_text", "gemma4_text", "qwen3_5_text"}
_CONNECTOR_NAMES = ("merger", "connector", "projector", "embed_vision")


def family_of(config: PreTrainedConfig, *, share: bool = True) -> Family:
    """The fastest exact way to run this backbone or, without `share`, the plain one."""
    text = config.get_text_config()
    # LongRoPE picks its frequencies from the longest sequence in the call, so neighbours would change a score.
    if (getattr(text, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        return Family("alone")
    family = Family("packed") if text is config else _IMAGE_TEXT.get(config.model_type)
    if not share or not family or text.model_type not in _PACKED_DECODERS | _COPIED_DECODERS:
        return Family("none")
    layer_types = set(getattr(text, "layer_types", None) or ())
    full_attention = layer_types == {"full_attention"} if layer_types else not getattr(text, "sliding_window", None)
    return family if full_attention and text.model_type in _PACKED_DECODERS else replace(family, sharing="copied")


def vision_tower(backbone: PreTrainedModel) -> list[nn.Module]:
    """The modules of the vision tower, without the projector, which Qwen keeps inside it."""
    tower = backbone.get_encoder(modality="image")
    if tower is backbone or tower is backbone.base_model:
        return []
    if not any(name in child for child, _ in tower.named_children() for name in _CONNECTOR_NAMES):
        return [tower]
    return [module for child, module in tower.named_children() if not any(name in child for name in _CONNECTOR_NAMES)]


def projector(backbone: PreTrainedModel) -> list[nn.Module]:
    """The modules that map the vision tower's output to the language model's input."""
    return [
        module
        for path, module in backbone.named_modules()
        if any(name in path.rpartition(".")[2] for name in _CONNECTOR_NAMES)
    ]


def audio_parts(backbone: PreTrainedModel) -> list[nn.Module]:
    """The modules that only sound passes through, as in Gemma 4."""
    return [module for name, module in backbone.base_model.named_children() if "audio" in name]
