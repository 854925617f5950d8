"""Attention over a packed prefix tree, and in a vision tower's windows, registered with transformers.

Each branch's new tokens attend to the tokens on its path, with the causal mask aligned at the lower right. The cost
is linear in the number of branches, where one dense mask over the pack would be quadratic.
"""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from hf_bis.errors import InputError
from hf_bis.modeling.backbones.families import Family
from hf_bis.modeling.devices import to_device
from hf_bis.modeling.engine import kernels
from hf_bis.modeling.engine.prefix_cache import PrefixCache

Kernel = Literal["auto", "portable", "varlen"]

_TREE = "hf_bis_prefix_tree"
# Qwen's towers hand over all windows at once only to an attention with "flash" in its name.
_WINDOWS = {"auto": "hf_bis_flash_windows", "varlen": "hf_bis_flash_windows", "portable": "sdpa"}
# A CPU computes all that a mask hides, so long branches attend in blocks that end at their last query.
_CPU_QUERY_BLOCK = 256


def use_own_attention(backbone: PreTrainedModel, family: Family, kernel: Kernel) -> None:
    """Make the backbone call the functions below. Neither name is saved, and both also serve its ordinary use."""
    # `set_attn_implementation` looks for the flash-attn package when it meets the second name.
    if family.sharing == "packed":
        backbone.config.get_text_config()._attn_implementation = _TREE
    if family.image_grid:
        backbone.get_encoder(modality="image").config._attn_implementation = _WINDOWS[kernel]


class TreeLayout:
    """Who attends to whom in one pack. Not a dataclass, because FSDP copies those on their way into a layer.

    Args:
        paths: For each branch with new tokens, the slots of all its tokens.
        lengths: For each of them, how many tokens at its end are new.
        new_slots: The slot of each token of the pack. Without a cache, that is its position.
        cache: Holds the slots.
        kernel: Which kernel to use.
    """

    def __init__(
        self,
        paths: list[np.ndarray],
        lengths: list[int],
        new_slots: np.ndarray,
        cache: PrefixCache | None,
        kernel: Kernel,
    ) -> None:
        self.lengths, self.path_lengths, self.cache, self.kernel = lengths, list(map(len, paths)), cache, kernel
        bounds = [np.array([0, *accumulate(each)], np.int32) for each in (lengths, self.path_lengths)]
        self._indices = [torch.from_numpy(each) for each in (new_slots, np.concatenate(paths), *bounds)]
        self._on_device: dict[torch.device, list[torch.Tensor]] = {}
        self._masks: dict[tuple[Any, ...], torch.Tensor] = {}

    def indices(self, device: torch.device) -> list[torch.Tensor]:
        """The new slots, all paths end to end, and the bounds of the branches' queries and of their paths."""
        if device not in self._on_device:
            self._on_device[device] = [to_device(each, device) for each in self._indices]
        return self._on_device[device]

    def mask(self, queries: int, keys: int, like: torch.Tensor) -> torch.Tensor:
        """An additive causal mask, aligned at the lower right, built once for all layers."""
        name = (queries, keys, like.device, like.dtype)
        if name not in self._masks:
            self._masks[name] = like.new_full((queries, keys), -torch.inf).triu_(keys - queries + 1)
        return self._masks[name]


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
    if (layout := tree_layout) is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    query, key, value = _token_major(query, key, value)
    scale, dropout = kwargs.get("scaling"), kwargs.get("dropout", 0.0)
    new_slots, paths, query_bounds, key_bounds = layout.indices(key.device)
    fused = layout.kernel != "portable" and kernels.has_fused_kernel(query, key, dropout)
    if layout.kernel == "varlen" and not fused and not dropout:
        raise InputError(
            f'attention="varlen" needs 16-bit weights on a CUDA device from Ampere on; got {query.dtype} on '
            f"{query.device}. Leave it out to use that kernel wherever it can run."
        )
    if layout.cache:
        key = layout.cache.write(("keys", module.layer_idx), new_slots, key)
        value = layout.cache.write(("values", module.layer_idx), new_slots, value)
    if fused:
        key, value = key.index_select(0, paths), value.index_select(0, paths)
        bounds, longest = (query_bounds, key_bounds), (max(layout.lengths), max(layout.path_lengths))
        return kernels.fused_attention(query, key, value, bounds, longest, causal=True, scale=scale)[None], None
    outputs = []
    branches = query.split(layout.lengths), _on_paths(key, paths, layout), _on_paths(value, paths, layout)
    for queries, keys, values in zip(*branches, strict=True):
        end = len(keys) - len(queries)
        for block in queries.tensor_split(-(-len(queries) // _CPU_QUERY_BLOCK) if end and query.is_cpu else 1):
            end += len(block)
            mask = layout.mask(len(block), end, block) if end > len(block) else None
            options = {"is_causal": mask is None, "dropout_p": dropout, "scale": scale}
            outputs.append(kernels.portable_attention(block, keys[:end], values[:end], mask, **options))
    return torch.cat(outputs)[None], None


def window_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    cu_seq_lens_q: torch.Tensor,
    max_length_q: int,
    scaling: float,
    dropout: float,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Attend within each window of a pack's images, whose bounds are `cu_seq_lens_q`. Shapes are as above."""
    query, key, value = _token_major(query, key, value)
    if kernels.has_fused_kernel(query, key, dropout):
        bounds, longest = (cu_seq_lens_q, cu_seq_lens_q), (max_length_q, max_length_q)
        return kernels.fused_attention(query, key, value, bounds, longest, causal=False, scale=scaling)[None], None
    sizes = cu_seq_lens_q.diff().tolist()
    windows = zip(query.split(sizes), key.split(sizes), value.split(sizes), strict=True)
    outputs = [kernels.portable_attention(*each, None, dropout_p=dropout, scale=scaling) for each in windows]
    return torch.cat(outputs)[None], None


def _token_major(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
    # Gathering a path then copies whole rows. Rotary embeddings can leave autocast's dtype.
    return [each.squeeze(0).transpose(0, 1).to(value.dtype) for each in (query, key, value)]


def _on_paths(values: torch.Tensor, paths: torch.Tensor, layout: TreeLayout) -> Iterable[torch.Tensor]:
    if values.requires_grad:
        # The backward pass of each gather fills a tensor of the whole pack's size, so there is only one.
        return values.index_select(0, paths).split(layout.path_lengths)
    return (values.index_select(0, path) for path in paths.split(layout.path_lengths))


AttentionInterface.register(_TREE, tree_attention)
AttentionMaskInterface.register(_TREE, sdpa_mask)
AttentionInterface.register(_WINDOWS["auto"], window_attention)
