"""The one forward pass, for training and for scoring."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from hf_bis.modeling.backbones.families import Family
from hf_bis.modeling.engine.attention import ATTENTION_NAME, Kernel, KeysAndValues, TreeLayout
from hf_bis.modeling.engine.packing import Branch, Pack
from hf_bis.modeling.prompts import Head
from hf_bis.modeling.settings import PRMSettings


@dataclass
class Carry:
    """The last branch of a pack, for the next pack to continue from."""

    keys_and_values: KeysAndValues = field(default_factory=dict)
    length: int = 0
    outputs: torch.Tensor | None = None


class StepForward:
    """Runs packs through a backbone and returns what it computes at the markers."""

    def __init__(self, backbone: PreTrainedModel, settings: PRMSettings, family: Family | None, kernel: Kernel) -> None:
        self.backbone, self.settings, self.family, self.kernel = backbone, settings, family, kernel
        if family:
            nested = backbone.config.get_text_config() is not backbone.config
            backbone.set_attn_implementation({"text_config": ATTENTION_NAME} if nested else ATTENTION_NAME)

    def log_odds(self, module: nn.Module, pack: Pack) -> torch.Tensor:
        """Logit of Yes minus logit of No for each step of each branch, in float32, shape (steps,).

        Args:
            module: The backbone, inside whatever wraps it. DDP, FSDP and adapters need the call to go through them.
            pack: The rollouts.
        """
        logits = self.at_markers(module, pack, Carry(), [self.settings.yes_id, self.settings.no_id])
        return logits[:, 0] - logits[:, 1]

    def at_markers(self, module: nn.Module, pack: Pack, carry: Carry, rows: list[int] | None) -> torch.Tensor:
        """For each step, the logits of the language head's `rows` or, with None, its input. Updates `carry`."""
        with self._head_reduced_to(rows):
            return self._packed(module, pack, carry) if self.family else self._padded(module, pack)

    def _packed(self, module: nn.Module, pack: Pack, carry: Carry) -> torch.Tensor:
        device = self.backbone.device
        paths, slots, markers = _trace(pack.branches, carry)
        lengths = [len(branch.ids) - branch.shared for branch in pack.branches]
        on_device = torch.from_numpy(np.concatenate(paths)).to(device).split([len(path) for path in paths])
        layout = TreeLayout(list(on_device), lengths, carry.keys_and_values, keep=pack.continues, kernel=self.kernel)
        outputs = [] if carry.outputs is None else [carry.outputs]
        logits = module(
            input_ids=_tensor(np.concatenate([each.ids[each.shared :] for each in pack.branches])[None], device),
            position_ids=self._positions(pack.branches).to(device),
            # A four-dimensional mask passes through unread, which keeps transformers from building a dense one.
            attention_mask=torch.zeros((1, 1, 1, 1), device=device),
            use_cache=False,
            logits_to_keep=_tensor(markers, device),
            tree_layout=layout,
            **self._image_inputs(pack),
        ).logits
        result = torch.cat([*outputs, logits[0]])[_tensor(np.concatenate(slots), logits.device)]
        carry.keys_and_values = layout.kept or {}
        carry.length = len(paths[-1]) if pack.continues else 0
        carry.outputs = result[-len(slots[-1]) :] if pack.continues else None
        return result

    @contextmanager
    def _head_reduced_to(self, rows: list[int] | None) -> Iterator[None]:
        """Make the language head return float32 logits for only `rows`, or with None its input.

        In bfloat16 the head would round logits to steps of about 0.1, and many candidates would tie.
        """
        head = self.backbone.get_output_embeddings()

        def reduce(module: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
            hidden = inputs[0].float()
            if rows is None:
                return hidden
            if type(module) is not nn.Linear or module.weight.device != hidden.device:
                return output[..., rows].float()
            bias = None if module.bias is None else module.bias[rows].float()
            with torch.autocast(hidden.device.type, enabled=False):
                return nn.functional.linear(hidden, module.weight[rows].float(), bias)

        # First among the hooks, while FSDP and DeepSpeed still hold the whole weight.
        with head.register_forward_hook(reduce, prepend=True):
            yield

    def _padded(self, module: nn.Module, pack: Pack) -> torch.Tensor:
        device, branches = self.backbone.device, pack.branches
        width = max(len(branch.ids) for branch in branches)

        def batch(rows: list[np.ndarray]) -> torch.Tensor:
            return _tensor(np.stack([np.pad(row, (0, width - len(row))) for row in rows]), device)

        ids = batch([branch.ids for branch in branches])
        mask = batch([np.ones_like(branch.ids) for branch in branches])
        no_types = np.zeros(0, dtype=np.int64)
        names = {name for branch in branches for name in branch.head.token_types}
        types = {name: batch([branch.head.token_types.get(name, no_types) for branch in branches]) for name in names}
        kept, column = np.unique(np.concatenate([branch.markers for branch in branches]), return_inverse=True)
        logits = module(
            # Token 0 could be the image token, so the marker pads instead.
            input_ids=ids.masked_fill(mask == 0, self.settings.marker_id),
            attention_mask=mask,
            use_cache=False,
            logits_to_keep=_tensor(kept, device),
            **types,
            **self._image_inputs(pack),
        ).logits
        row = np.repeat(np.arange(len(branches)), [len(branch.markers) for branch in branches])
        return logits[_tensor(row, logits.device), _tensor(column, logits.device)]

    def _image_inputs(self, pack: Pack) -> dict[str, Any]:
        device, dtype = self.backbone.device, self.backbone.dtype
        return {
            name: value.to(device, dtype if value.is_floating_point() else None)
            for name, value in pack.image_inputs.items()
        }

    def _positions(self, branches: list[Branch]) -> torch.Tensor:
        """Each token's position within its own rollout: shape (1, tokens), or (3, 1, tokens) on a grid."""
        if not (self.family and self.family.grid_positions):
            return torch.cat([torch.arange(branch.shared, len(branch.ids)) for branch in branches])[None]
        heads = {head: self._grid_positions(head) for head in {branch.head for branch in branches}}
        pieces = []
        for branch in branches:
            head = heads[branch.head]
            text = torch.arange(len(branch.ids) - head.shape[1]) + head.max() + 1
            pieces.append(torch.cat([head, text.expand(3, -1)], dim=1)[:, branch.shared :])
        return torch.cat(pieces, dim=1)[:, None]

    def _grid_positions(self, head: Head) -> torch.Tensor:
        ids = torch.from_numpy(head.ids)[None]
        positions, _ = self.backbone.base_model.get_rope_index(
            ids,
            mm_token_type_ids=(ids == self.backbone.config.image_token_id).int(),
            image_grid_thw=None if head.image_grid is None else torch.from_numpy(head.image_grid),
        )
        return positions[:, 0]


def _trace(branches: list[Branch], carry: Carry) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
    """Each branch's token positions and output rows, counting the carried ones first, and where new markers lie."""
    tokens, rows = carry.length, 0 if carry.outputs is None else len(carry.outputs)
    paths, slots, markers = [np.arange(tokens)], [np.arange(rows)], []
    for branch in branches:
        new_tokens, new_markers = len(branch.ids) - branch.shared, branch.markers[branch.markers >= branch.shared]
        shared_steps = len(branch.markers) - len(new_markers)
        paths.append(np.concatenate([paths[-1][: branch.shared], tokens + np.arange(new_tokens)]))
        slots.append(np.concatenate([slots[-1][:shared_steps], rows + np.arange(len(new_markers))]))
        markers.append(paths[-1][new_markers] - carry.length)
        tokens, rows = tokens + new_tokens, rows + len(new_markers)
    return paths[1:], slots[1:], np.concatenate(markers)


def _tensor(values: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(values).to(device)
