"""Which weights a LoRA adapter covers."""

from peft import LoraConfig
from torch import nn
from transformers import PreTrainedModel

from hf_bis.modeling.backbones.families import vision_tower


def lora_config(backbone: PreTrainedModel, marker_id: int, rank: int, alpha: int, dropout: float) -> LoraConfig:
    """Every linear layer outside the vision tower and the language head, and the one embedding of the marker."""
    skipped = {module for part in vision_tower(backbone) for module in part.modules()}
    skipped.add(backbone.get_output_embeddings())
    linear = {name: module for name, module in backbone.named_modules() if isinstance(module, nn.Linear)}
    return LoraConfig(
        r=rank,
        lora_alpha=alpha,
        lora_dropout=dropout,
        target_modules=[name for name, module in linear.items() if module not in skipped],
        trainable_token_indices=[marker_id],
    )
