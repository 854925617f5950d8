"""Attention over sequences of different lengths that lie end to end: in one fused call, or portably.

Tensors are token-major, shape (tokens, heads, head size). Keys and values may have fewer heads than queries.
"""

import inspect
from typing import Any

import torch
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention

# Torch 2.11 takes grouped heads without being told.
_GROUPED: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}
)


def has_fused_kernel(query: torch.Tensor, key: torch.Tensor, dropout: float) -> bool:
    """Whether this device, precision and head size have torch's FlashAttention."""
    if not query.is_cuda or dropout or query.shape[-1] % 8:
        return False
    query, key = (each.transpose(0, 1)[None] for each in (query, key))
    cuda = torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(query, key, key, None, 0.0, False, True))


def fused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bounds: tuple[torch.Tensor, torch.Tensor],
    longest: tuple[int, int],
    *,
    causal: bool,
    scale: float | None,
) -> torch.Tensor:
    """All sequences in one call. A causal mask is aligned at the lower right, so queries are the last of their keys.

    Args:
        query: All queries.
        key: All keys.
        value: All values.
        bounds: Where each sequence's queries, and its keys, start and end; int32, shape (sequences + 1,).
        longest: The most queries, and the most keys, in a sequence.
        causal: Whether a query sees only the keys up to its own.
        scale: The factor on the dot products.
    """
    # On recent cards torch prefers cuDNN, which builds a plan for every new shape. It does not for a causal call with
    # two tensors of bounds, or for a window, even one that holds everything.
    window = (-1, 0) if causal else (longest[1], longest[1])
    query, key, value = (each.contiguous() for each in (query, key, value))
    output = varlen.varlen_attn(query, key, value, *bounds, *longest, scale=scale, window_size=window, **_GROUPED)
    assert isinstance(output, torch.Tensor)
    return output


def portable_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, **options: Any
) -> torch.Tensor:
    """One sequence on any device. `mask` is additive, shape (queries, keys); `options` are those of torch's SDPA."""
    groups = query.shape[1] // key.shape[1]
    if query.is_cuda and groups > 1:
        # CUDA's memory-efficient kernel does not take grouped heads.
        key, value = (each.repeat_interleave(groups, dim=1) for each in (key, value))
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    output = scaled_dot_product_attention(query, key, value, mask, enable_gqa=key.shape[1] != query.shape[1], **options)
    return output[0].transpose(0, 1)
