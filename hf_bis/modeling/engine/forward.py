"""The one forward pass, for training and for scoring, whole or incremental."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import Cache, PreTrainedModel

from hf_bis.errors import InputError
from hf_bis.modeling.backbones.families import Family
from hf_bis.modeling.devices import to_device, without_planned_attention
from hf_bis.modeling.engine.attention import Kernel, TreeLayout, use_own_attention
from hf_bis.modeling.engine.packing import Branch, Pack
from hf_bis.modeling.engine.prefix_cache import PrefixCache
from hf_bis.modeling.prompts import Prefix


class Engine:
    """Runs packs through a backbone and returns what it computes at the markers.

    Args:
        backbone: The stock model, under any adapter, with its head installed.
        family: How it shares work.
        kernel: The attention kernel of packs.
    """

    def __init__(self, backbone: PreTrainedModel, family: Family, kernel: Kernel) -> None:
        self.backbone, self.family, self.kernel = backbone, family, kernel
        self._lock = threading.RLock()
        use_own_attention(backbone, family, kernel)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @contextmanager
    def scoring(self, module: nn.Module) -> Iterator[None]:
        """No gradients and no dropout. Threads take turns, so that memory stays within one budget."""
        with self._lock, torch.no_grad(), without_planned_attention():
            was_training = module.training
            try:
                if was_training:
                    module.eval()
                yield
            finally:
                if was_training:
                    module.train()

    def __call__(
        self, module: nn.Module, pack: Pack, cache: PrefixCache | Cache | None = None, *, hidden: bool = False
    ) -> torch.Tensor:
        """The head's outputs for each step of each branch, in float32, shape (steps, columns).

        Args:
            module: The backbone, inside whatever wraps it. DDP, FSDP and adapters need the call to go through them.
            pack: The rollouts.
            cache: Holds their cached tokens, and takes the new ones. A backbone that does not pack has transformers'
                own kind, with a row for each branch, and then returns only the new steps.
            hidden: Return the head's inputs instead.
        """
        run = self._packed if self.family.sharing == "packed" else self._padded
        return run(module, pack, cache, hidden)

    def _packed(self, module: nn.Module, pack: Pack, cache: PrefixCache | None, hidden: bool) -> torch.Tensor:
        new_slots, paths = _trace(pack, cache)
        step_slots = np.concatenate([path[branch.markers] for branch, path in zip(pack.branches, paths, strict=True)])
        is_marker = np.isin(new_slots, step_slots)
        if working := [(each, path) for each, path in zip(pack.branches, paths, strict=True) if each.new_tokens]:
            lengths = [branch.new_tokens for branch, _ in working]
            inputs = {
                "input_ids": np.concatenate([branch.ids[branch.shared :] for branch, _ in working])[None],
                "position_ids": np.concatenate(self._positions(pack.branches), axis=-1)[..., None, :],
                # A four-dimensional mask passes through unread, which keeps transformers from building a dense one.
                "attention_mask": np.zeros((1, 1, 1, 1), np.float32),
            }
            layout = TreeLayout([path for _, path in working], lengths, new_slots, cache, self.kernel)
            outputs = self._run(module, pack, inputs, is_marker[None], hidden, tree_layout=layout, use_cache=False)
            if cache is None:
                return outputs[_tensor(np.searchsorted(new_slots[is_marker], step_slots), outputs.device)]
            cache.write("outputs", _tensor(new_slots[is_marker], outputs.device), outputs)
        assert cache is not None
        for branch, path in zip(pack.branches, paths, strict=True):
            cache.remember(branch, path)
        outputs = cache.read("outputs")
        return outputs[_tensor(step_slots, outputs.device)]

    def _padded(self, module: nn.Module, pack: Pack, cache: Cache | None, hidden: bool) -> torch.Tensor:
        branches = pack.branches
        width = max(branch.new_tokens for branch in branches)

        def batch(rows: list[np.ndarray], mode: Any = "constant") -> np.ndarray:
            padding = [(0, 0)] * (rows[0].ndim - 1)
            return np.stack([np.pad(row, [*padding, (0, width - row.shape[-1])], mode) for row in rows], axis=-2)

        # Padding follows a row's last marker, so it needs no mask. It repeats that token, which is never an image's.
        inputs = {"input_ids": batch([branch.ids[branch.shared :] for branch in branches], "edge")}
        if cache is not None:
            inputs["position_ids"] = batch(self._positions(branches), "edge")
        if not branches[0].shared:
            for name in branches[0].prefix.token_types:
                inputs[name] = batch([branch.prefix.token_types[name] for branch in branches])
        is_marker = batch([np.isin(np.arange(branch.shared, len(branch.ids)), branch.markers) for branch in branches])
        caching = {"use_cache": False} if cache is None else {"use_cache": True, "cache": cache}
        return self._run(module, pack, inputs, is_marker, hidden, **caching)

    def _run(
        self,
        module: nn.Module,
        pack: Pack,
        inputs: dict[str, np.ndarray],
        is_marker: np.ndarray,
        hidden: bool,
        **options: Any,
    ) -> torch.Tensor:
        device = self.backbone.device
        tensors = {name: _tensor(values, device) for name, values in inputs.items()}
        # A mask on the CPU selects rows on any device, without waiting for it to count them.
        mask = torch.from_numpy(is_marker)
        if hidden:
            options["output_hidden_states"] = [-1]
        outputs = module(**tensors, **self._image_inputs(pack), logits_to_keep=mask, **options)
        if outputs.logits.ndim != 2:
            raise InputError(
                f"{type(self.backbone).__name__} cannot compute logits at chosen positions, as scoring needs."
            )
        return outputs.hidden_states[-1][mask].float() if hidden else outputs.logits

    def _image_inputs(self, pack: Pack) -> dict[str, torch.Tensor]:
        device, dtype = self.backbone.device, self.backbone.dtype
        joined: dict[str, list[torch.Tensor]] = {}
        for prefix in pack.prefixes_with_images:
            for name, value in prefix.image_inputs.items():
                moved = to_device(value, device, dtype if value.is_floating_point() else None)
                joined.setdefault(name, []).append(moved)
        return {name: torch.cat(parts, self.family.image_axis) for name, parts in joined.items()}

    def _positions(self, branches: list[Branch]) -> list[np.ndarray]:
        """The position of each new token within its own rollout: shape (tokens,), or (3, tokens) on a grid."""
        if not self.family.image_grid:
            return [np.arange(branch.shared, len(branch.ids)) for branch in branches]
        prefixes = {prefix: self._grid_positions(prefix) for prefix in {branch.prefix for branch in branches}}
        positions = []
        for branch in branches:
            prefix = prefixes[branch.prefix]
            text = np.arange(len(branch.ids) - prefix.shape[1]) + prefix.max() + 1
            positions.append(np.concatenate([prefix, np.tile(text, (3, 1))], axis=1)[:, branch.shared :])
        return positions

    def _grid_positions(self, prefix: Prefix) -> np.ndarray:
        ids = torch.from_numpy(prefix.ids)[None]
        positions, _ = self.backbone.base_model.get_rope_index(
            ids,
            mm_token_type_ids=(ids == self.backbone.config.image_token_id).int(),
            image_grid_thw=prefix.image_inputs.get("image_grid_thw"),
        )
        return positions[:, 0].numpy()


def _trace(pack: Pack, cache: PrefixCache | None) -> tuple[np.ndarray, list[np.ndarray]]:
    """The slots of the pack's tokens, and for each branch those of all its tokens."""
    stored = {each: cache.slots(each.path[: each.shared]) for each in pack.branches if cache and each.cached}
    new_slots = cache.reserve(pack.num_tokens, list(stored.values())) if cache else np.arange(pack.num_tokens)
    paths, start = [new_slots[:0]], 0
    for branch in pack.branches:
        shared = stored[branch] if branch.cached else paths[-1][: branch.shared]
        paths.append(np.concatenate([shared, new_slots[start : start + branch.new_tokens]]))
        start += branch.new_tokens
    return new_slots, paths[1:]


def _tensor(values: np.ndarray, device: torch.device) -> torch.Tensor:
    return to_device(torch.from_numpy(values), device)
