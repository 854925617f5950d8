"""Activation checkpointing of as few layers as each pass needs."""

import warnings
from typing import Any

import torch
from accelerate import Accelerator
from transformers import GradientCheckpointingLayer, TrainerCallback

from hf_bis.io.text_table import format_size
from hf_bis.modeling.devices import free_memory
from hf_bis.modeling.engine.packing import Pack
from hf_bis.modeling.memory import largest_budget
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.training.arguments import PRMTrainingArguments
from hf_bis.training.memory_plan import MemoryPlan


class Recomputation(TrainerCallback):
    """Applies a `MemoryPlan` to the memory that the device has when the trainer is made.

    Attributes:
        token_budget: The arguments' budget, or else the plan's.
    """

    def __init__(self, model: ProcessRewardModel, args: PRMTrainingArguments, accelerator: Accelerator) -> None:
        self._model, self._plan = model, MemoryPlan.of(model, args, args.world_size)
        self._memory = free_memory(args.device)
        self._layers: list[GradientCheckpointingLayer] = []
        self._fixed_tokens = 0
        if self._memory is not None:
            loaded = [each for each in model.backbone.parameters() if each.device.type == args.device.type]
            # A device map spreads the weights, and with them their gradients and activations.
            devices = {each.device for each in loaded} or {args.device}
            own = sum(free_memory(device) or 0 for device in devices) + sum(each.nbytes for each in loaded)
            self._memory = int(accelerator.gather(torch.tensor([own], device=args.device)).min())
        self.token_budget = self._plan.token_budget(self._memory, largest_budget(args.device))
        if args.deepspeed_plugin and args.deepspeed_plugin.zero_stage == 3:
            # There a recomputed layer gathers its weights again, so all processes must always recompute the same.
            self._fixed_tokens = max(self.token_budget, model.settings.max_length)

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        backbone, plan = self._model.engine.backbone, self._plan
        if self._memory is not None:
            needed = plan.peak(self.token_budget, plan.layers_to_recompute(self._memory, self.token_budget))
            if needed > self._memory:
                warnings.warn(
                    f"This run needs about {format_size(needed)} with a token_budget (--token-budget) of "
                    f"{self.token_budget}, and the GPU has {format_size(self._memory)}. "
                    "LoRA, a 4-bit base or FSDP need less.",
                    stacklevel=2,
                )
        if args.activation_checkpointing is None and self._memory is not None:
            backbone.activation_checkpointing_enable()
            backbone.disable_input_require_grads()
            layers = backbone.get_decoder().modules()
            self._layers = [layer for layer in layers if isinstance(layer, GradientCheckpointingLayer)]
        # Checkpointing asks for gradients at every input, which sends backward through a frozen tower. Only the
        # reentrant kind needs them, and it is torch's default when other options are given.
        options = args.activation_checkpointing_kwargs or {}
        others = options.keys() - {"every_n_layers", "offload"}
        if args.activation_checkpointing and not options.get("use_reentrant", bool(others)):
            backbone.disable_input_require_grads()

    def before_pass(self, pack: Pack) -> None:
        """Choose the layers that this pass recomputes."""
        if self._layers and self._memory is not None:
            size = (self._fixed_tokens, None) if self._fixed_tokens else (pack.num_tokens, pack.attended_tokens)
            count = self._plan.layers_to_recompute(self._memory, *size)
            for index, layer in enumerate(self._layers):
                layer.gradient_checkpointing = index < count

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._layers:
            self._model.engine.backbone.activation_checkpointing_disable()
            self._layers = []
