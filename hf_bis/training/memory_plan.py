"""Fits a run to a GPU: how many tokens a pass holds, and how many layers its backward pass runs again."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from peft import PeftModel
from torch import nn
from transformers.quantizers.quantizers_utils import should_convert_module

from hf_bis.modeling.backbones.families import vision_tower
from hf_bis.modeling.memory import TokenBytes
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.training.arguments import PRMTrainingArguments
from hf_bis.training.preparation import trains
from hf_bis.training.sharding import Sharding

# A question's rollouts must share a pass to share their prefix, which saves more than recomputing costs.
_SHARING_BUDGET = 4096
_BUDGET_STEP = 512
# For gaps between the allocator's blocks, and for the workspaces of kernels and collectives.
_GAPS, _WORKSPACES = 1.1, 1 << 29
# Four bits, and a share of the block's scale.
_QUANTIZED_BYTES = 0.52


@dataclass(frozen=True)
class MemoryPlan:
    """An estimate of one process's GPU memory in training, in bytes.

    Attributes:
        sizes: What a token takes.
        resident: Weights, gradients and the optimizer's state.
        passing: What a pass takes for a moment at its start and end, however short it is.
        recomputes: Whether every layer is recomputed, or none. With None, as few as the memory allows.
        given_budget: The token budget that the user chose, if any.
    """

    sizes: TokenBytes
    resident: int
    passing: int
    recomputes: bool | None
    given_budget: int | None

    @classmethod
    def of(cls, model: ProcessRewardModel, args: PRMTrainingArguments, processes: int) -> Self:
        """For a model that `prepare_model` has been through, which may be on the meta device."""
        backbone, adapted = model.engine.backbone, isinstance(model.backbone, PeftModel)
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision)
        mixed, dtype = dtype is not None, dtype or (backbone.dtype if adapted else torch.float32)
        sizes = TokenBytes.of(backbone.config, dtype, all_weights_train=not adapted)
        trained, frozen, sharding = trained_parameters(model), frozen_bytes(model), Sharding.of(args)
        state = 0 if sharding.offloads_state else trained * (8 + optimizer_bytes(args))
        text = backbone.config.get_text_config()
        embeddings = dtype.itemsize * text.hidden_size * text.vocab_size
        if sharding.weights:
            # The embeddings, the head and two layers are whole at a time, with their gradients.
            resident = (frozen + state) / processes + 4 * embeddings + 8 * trained / sizes.layers
        elif sharding.state:
            resident = frozen + 4 * trained + state / processes
        else:
            # Autocast keeps a copy of each weight that is not in its precision, and DDP one of the gradients.
            uncast = (each for each in backbone.parameters() if each.is_floating_point() and each.dtype != dtype)
            copied = trained + sum(each.numel() for each in uncast if not each.requires_grad)
            resident = frozen + state + 2 * copied * mixed + 4 * trained * (processes > 1)
        recomputes = args.activation_checkpointing
        estimable = model.engine.family.sharing == "packed" and not any(map(trains, vision_tower(backbone)))
        if recomputes is None and (not estimable or len({each.device for each in backbone.parameters()}) > 1):
            recomputes = True
        # Training the marker's embedding copies the whole table. Training all of it makes two float32 gradients.
        return cls(sizes, int(resident), embeddings * (2 if adapted else 4), recomputes, args.token_budget)

    def peak(self, tokens: int, recomputed: int, attended: int | None = None) -> int:
        """The most that a pass of `tokens` takes, if it gathers `attended` keys and recomputes that many layers."""
        sizes = self.sizes
        layer = tokens * sizes.kept + (attended or 2 * tokens) * sizes.layer_cache
        # The last layers keep their activations, and have freed them before any earlier one runs again.
        kept = max(sizes.layers - recomputed, 1) * layer + tokens * recomputed * sizes.recomputed
        # Half of a layer's temporary tensors are among those that it keeps.
        activations = kept + tokens * sizes.working // 2
        return int(self.resident + _GAPS * max(activations, tokens * sizes.image, self.passing) + _WORKSPACES)

    def layers_to_recompute(self, memory: int, tokens: int, attended: int | None = None) -> int:
        """How many layers, from the first on, must give up their activations for this pass to fit in `memory`."""
        layers = self.sizes.layers
        if self.recomputes is not None:
            return layers * self.recomputes
        return next((count for count in range(layers) if self.peak(tokens, count, attended) <= memory), layers)

    def token_budget(self, memory: int | None, largest: int) -> int:
        """The given budget, or else the most that fits without recomputing, but what sharing needs if that fits."""
        if self.given_budget or memory is None:
            return self.given_budget or largest

        def most(recomputed: int) -> int:
            budgets = range(largest, 0, -_BUDGET_STEP)
            return next((tokens for tokens in budgets if self.peak(tokens, recomputed) <= memory), _BUDGET_STEP)

        if self.recomputes is False:
            return most(0)
        return min(max(most(0), _SHARING_BUDGET), most(self.sizes.layers))


def trained_parameters(model: ProcessRewardModel) -> int:
    """How many numbers get a gradient."""
    return sum(_count(each) for each in model.backbone.parameters() if each.requires_grad)


def frozen_bytes(model: ProcessRewardModel) -> int:
    """The size of the weights that get none."""
    backbone, quantization = model.engine.backbone, model.settings.quantization
    sizes = {each: _count(each) * each.element_size() for each in backbone.parameters() if not each.requires_grad}
    if quantization and backbone.device.type == "meta":
        # Nothing is quantized without weights.
        skipped, width = (
            quantization.get("llm_int8_skip_modules"),
            1 if quantization["load_in_8bit"] else _QUANTIZED_BYTES,
        )
        for name, module in backbone.named_modules():
            if type(module) is nn.Linear and module.weight in sizes and should_convert_module(name, skipped):
                sizes[module.weight] = math.ceil(module.weight.numel() * width)
    return sum(sizes.values())


def optimizer_bytes(args: PRMTrainingArguments) -> int:
    """The optimizer's state for one trained number."""
    name = str(getattr(args.optim, "value", args.optim))
    return 0 if name in ("sgd", "adafactor") else 2 if name.endswith(("8bit", "4bit")) else 8


def _count(parameter: nn.Parameter) -> int:
    # Under ZeRO-3 a parameter is empty between its uses.
    return getattr(parameter, "ds_numel", parameter.numel())
