"""How much memory a token takes, from a backbone's shape, and how many tokens a pass should hold."""

from dataclasses import dataclass
from typing import Self

import torch
from transformers import PreTrainedConfig

from hf_bis.modeling.devices import free_memory

# More tokens in a pass would make a GPU no faster, and would not fit a CPU's cache.
CUDA_BUDGET, SMALL_BUDGET = 16384, 2048
_LEAST_BUDGET = 512
_MAX_CACHE = 2 << 30


@dataclass(frozen=True)
class TokenBytes:
    """Bytes per token. `benchmarks/fake_cuda.py` holds them to the tensors of a 7B model.

    Attributes:
        layers: The language model's layers.
        kept: What one layer keeps for the backward pass.
        recomputed: What it keeps instead if the backward pass runs it again.
        layer_cache: One layer's keys and values.
        working: The temporary tensors of one layer.
        image: Those of the vision tower, for a token of an image.
    """

    layers: int
    kept: int
    recomputed: int
    layer_cache: int
    working: int
    image: int

    @classmethod
    def of(cls, config: PreTrainedConfig, dtype: torch.dtype, *, all_weights_train: bool = False) -> Self:
        """For a backbone that computes in `dtype`."""
        text, size = config.get_text_config(), dtype.itemsize
        # Where layers differ, as in Gemma 4, the last is of the larger kind.
        text = text.per_layer_config[-1] if text.is_heterogeneous else text
        hidden, inner = text.hidden_size, _inner_size(text)
        heads = getattr(text, "num_attention_heads", 1)
        head_size = getattr(text, "head_dim", None) or hidden // heads
        cache = 2 * (getattr(text, "num_key_value_heads", None) or heads) * head_size * size
        # Qwen3 and Gemma also normalise each head's queries and keys, in float32.
        head_norms = 4 * heads * head_size + 2 * cache // size if text.model_type.startswith(("qwen3", "gemma")) else 0
        # In mixed precision, the stream is then float32, norms keep their result, and each layer casts its own input.
        for_weights = (8 + 3 * size) * hidden + head_norms if all_weights_train else 0
        return cls(
            layers=text.num_hidden_layers,
            # Two norms keep float32 inputs; attention and the MLP keep their inputs and their inner tensors.
            kept=8 * hidden + size * (2 * hidden + 2 * heads * head_size + 4 * inner) + head_norms + for_weights,
            recomputed=(4 if all_weights_train else size) * hidden,
            layer_cache=cache,
            working=16 * hidden + 4 * size * inner,
            image=_image_bytes(config, size),
        )

    @property
    def cache(self) -> int:
        """The keys and values of all layers."""
        return self.layers * self.layer_cache


def largest_budget(device: torch.device) -> int:
    """The tokens in a pass where memory is no limit."""
    return CUDA_BUDGET if device.type == "cuda" else SMALL_BUDGET


def scoring_budget(sizes: TokenBytes, device: torch.device) -> int:
    """Tokens in a pass without gradients: a power of two that takes at most half of the free memory."""
    budget, free = largest_budget(device), free_memory(device)
    per_token = max(sizes.working, sizes.image) + 2 * sizes.cache
    while free is not None and budget > _LEAST_BUDGET and budget * per_token > free / 2:
        budget //= 2
    return budget


def default_cache_memory(device: torch.device) -> int:
    """Bytes for the keys and values that are kept between calls."""
    free = free_memory(device)
    return _MAX_CACHE if free is None else min(_MAX_CACHE, free // 4)


def incremental_room(sizes: TokenBytes, tokens: int, device: torch.device) -> tuple[int, int]:
    """How many questions can each keep that many tokens, in a quarter of the free memory, and the bytes for each."""
    free = free_memory(device)
    # A pass may take half, and a local policy needs the rest.
    total = 2 * _MAX_CACHE if free is None else free // 4
    each = min(tokens * sizes.cache, total)
    return total // each, each


def _inner_size(config: PreTrainedConfig) -> int:
    size = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    return max(size) if isinstance(size, list) else size


def _image_bytes(config: PreTrainedConfig, size: int) -> int:
    vision = getattr(config, "vision_config", None)
    if not hasattr(vision, "hidden_size"):
        return 0
    # How many patches, along each side, become one token.
    merged = getattr(vision, "spatial_merge_size", None) or getattr(config, "scale_factor", None)
    merged = merged or 1 / getattr(config, "downsample_ratio", 0.25)
    return int(merged**2 * (32 * vision.hidden_size + 3 * size * _inner_size(vision)))  # type: ignore[union-attr]
