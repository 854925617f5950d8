"""What differs between backbones."""

from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel


@dataclass(frozen=True)
class Family:
    """An architecture on which the shared-prefix pass is known to be exact.

    Attributes:
        image_axis: The axis along which the image tensors of several questions join.
        grid_positions: Whether image tokens take three-dimensional rotary positions.
    """

    image_axis: int = 0
    grid_positions: bool = False


_IMAGE_TEXT = {
    "idefics3": Family(image_axis=1),
    "smolvlm": Family(image_axis=1),
    "internvl": Family(),
    "qwen2_5_vl": Family(grid_positions=True),
    "qwen3_vl": Family(grid_positions=True),
}
_DECODERS = {"llama", "mistral", "qwen2", "qwen3", "qwen2_5_vl_text", "qwen3_vl_text"}
_CONNECTOR_NAMES = ("merger", "connector", "projector")


def packing_family(config: PreTrainedConfig) -> Family | None:
    """How to pack this backbone, or None if it must take the plain padded path."""
    text = config.get_text_config()
    layer_types = set(getattr(text, "layer_types", None) or ())
    full_attention = layer_types == {"full_attention"} if layer_types else not getattr(text, "sliding_window", None)
    if text.model_type not in _DECODERS or not full_attention:
        return None
    # LongRoPE picks its frequencies from the longest sequence in the call, so neighbours would change a score.
    if (getattr(text, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        return None
    return Family() if text is config else _IMAGE_TEXT.get(config.model_type)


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
