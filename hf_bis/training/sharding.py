"""What FSDP or DeepSpeed divides among processes, whether the arguments or `accelerate launch` asked for it."""

import os
from dataclasses import dataclass
from typing import Self

from accelerate.utils import parse_flag_from_env

from hf_bis.training.arguments import PRMTrainingArguments


@dataclass(frozen=True)
class Sharding:
    """How a run holds its model.

    Attributes:
        weights: Whether each process holds only a share of the weights.
        state: The same for gradients and the optimizer's state.
        offloads_state: Whether those are in host memory.
        whole_state_dict: Whether FSDP's checkpoints hold whole weights of their own, beside the model's.
    """

    weights: bool = False
    state: bool = False
    offloads_state: bool = False
    whole_state_dict: bool = False

    @classmethod
    def of(cls, args: PRMTrainingArguments) -> Self:
        """Read from the arguments, and else from the variables that the launcher sets."""
        if plugin := args.deepspeed_plugin:
            offloads = plugin.hf_ds_config.get_value("zero_optimization.offload_optimizer.device") in ("cpu", "nvme")
            return cls(plugin.zero_stage == 3, plugin.zero_stage > 0, offloads)
        if not args.fsdp and not parse_flag_from_env("ACCELERATE_USE_FSDP"):
            return cls()
        options = args.fsdp_plugin_args or {}
        kind = options.get("state_dict_type") or os.environ.get("FSDP_STATE_DICT_TYPE", "")
        return cls(
            True,
            True,
            options.get("cpu_offload") or parse_flag_from_env("FSDP_OFFLOAD_PARAMS"),
            kind == "FULL_STATE_DICT",
        )
