"""Attention over a packed prefix tree, registered with transformers.

Each branch's new tokens attend to the tokens on its path, with the causal mask aligned at the lower right. The cost
is linear in the number of branches, where one dense mask over the pack would be quadratic.
"""

from itertools import accumulate
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

ATTENTION_NAME = "hf_bis_prefix_tree"

Kernel = Literal["portable", "varlen"]
KeysAndValues = dict[int, tuple[torch.Tensor, torch.Tensor]]


class TreeLayout:
    """Who attends to whom in one pack. Not a dataclass, because FSDP copies those on their way into a layer.

    Attributes:
        paths: For each branch, the positions of all its tokens among the carried tokens followed by the pack's.
        lengths: For each branch, how many of those tokens, at the end, are new.
        carried: Per layer, the keys and values of the last branch of the pack before.
        kept: Per layer, those of this pack's last branch. Filled during the pass unless it is None.
    """

    def __init__(
        self, paths: list[torch.Tensor], lengths: list[int], carried: KeysAndValues, *, keep: bool, kernel: Kernel
    ) -> None:
        self.paths, self.lengths, self.carried, self.kernel = paths, lengths, carried, kernel
        self.kept: KeysAndValues | None = {} if keep else None
        self._masks: dict[tuple[int, torch.device, torch.dtype], torch.Tensor] = {}

    def mask(self, branch: int, like: torch.Tensor) -> torch.Tensor:
        """The additive mask of a branch, shape (new tokens, path tokens), built once for all layers."""
        key = (branch, like.device, like.dtype)
        if key not in self._masks:
            new, total = self.lengths[branch], len(self.paths[branch])
            self._masks[key] = like.new_full((new, total), -torch.inf).triu_(total - new + 1)
        return self._masks[key]


def tree_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    tree_layout: TreeLayout | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Attend within a pack. Without a layout this is stock attention, so the backbone still works on its own.

    Args:
        module: The attention layer.
        query: Shape (1, heads, tokens, head size).
        key: Shape (1, key-value heads, tokens, head size).
        value: The same shape as `key`.
        attention_mask: Used only without a layout.
        tree_layout: The pack's layout.
        **kwargs: The layer's `scaling`, `dropout` and whatever else it passes.

    Returns:
        The output, shape (1, tokens, heads, head size), and no attention weights.
    """
    if tree_layout is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    # Token-major, so that gathering a path copies whole rows. Rotary embeddings can leave autocast's dtype.
    query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    layer: Any = module.layer_idx
    if tree_layout.carried:
        old_key, old_value = tree_layout.carried[layer]
        key, value = torch.cat([old_key, key]), torch.cat([old_value, value])
    if tree_layout.kept is not None:
        last = tree_layout.paths[-1].to(key.device)
        tree_layout.kept[layer] = (key.index_select(0, last), value.index_select(0, last))
    dropout = kwargs.get("dropout", 0.0)
    if tree_layout.kernel == "varlen" and not dropout:
        return _varlen(query, key, value, tree_layout, kwargs.get("scaling"))[None], None
    return _portable(query, key, value, tree_layout, kwargs.get("scaling"), dropout)[None], None


def _portable(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: TreeLayout, scale: float | None, dropout: float
) -> torch.Tensor:
    if query.is_cuda:
        # CUDA's memory-efficient kernel takes a mask or grouped heads, but not both.
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    outputs = []
    for branch, queries in enumerate(query.split(layout.lengths)):
        if not len(queries):
            continue
        path = layout.paths[branch].to(key.device)
        whole = len(path) == len(queries)
        output = scaled_dot_product_attention(
            queries.transpose(0, 1)[None],
            key.index_select(0, path).transpose(0, 1)[None],
            value.index_select(0, path).transpose(0, 1)[None],
            attn_mask=None if whole else layout.mask(branch, queries),
            is_causal=whole,
            dropout_p=dropout,
            scale=scale,
            enable_gqa=key.shape[1] != query.shape[1],
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _varlen(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: TreeLayout, scale: float | None
) -> torch.Tensor:
    from torch.nn.attention.varlen import varlen_attn

    paths = [path for path, length in zip(layout.paths, layout.lengths, strict=True) if length]
    query_lengths, key_lengths = [length for length in layout.lengths if length], [len(path) for path in paths]
    index = torch.cat(paths).to(key.device)
    query_bounds, key_bounds = (
        torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=key.device)
        for lengths in (query_lengths, key_lengths)
    )
    output = varlen_attn(
        query.contiguous(),
        key.index_select(0, index),
        value.index_select(0, index),
        query_bounds,
        key_bounds,
        max(query_lengths),
        max(key_lengths),
        scale=scale,
        window_size=(-1, 0),
        enable_gqa=key.shape[1] != query.shape[1],
    )
    assert isinstance(output, torch.Tensor)
    return output


AttentionInterface.register(ATTENTION_NAME, tree_attention)
AttentionMaskInterface.register(ATTENTION_NAME, sdpa_mask)
