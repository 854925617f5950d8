"""`PRMTrainingArguments`: the arguments of `Trainer`, with the paper's recipe as their defaults."""

import math
import os
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from transformers import TrainingArguments

from hf_bis.data.validation import check_labels
from hf_bis.errors import InputError, check_choice
from hf_bis.modeling.devices import has_bfloat16_gpu

PAPER_ROLLOUTS_PER_UPDATE = 512
_MICRO_BATCH = 32


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(repr=False)
class PRMTrainingArguments(TrainingArguments):
    """`TrainingArguments` for a process reward model. Each field's help text is in its metadata.

    An update holds 512 rollouts unless you set `rollouts_per_update`, or set `per_device_train_batch_size` and
    `gradient_accumulation_steps`, which count rollouts as they count samples in any `Trainer`. None of them affects
    GPU memory; `token_budget` does.
    """

    rollouts_per_update: int | None = _option(
        None, "Rollouts in one optimizer update, over all processes. Default 512."
    )
    token_budget: int | None = _option(None, "Tokens in one forward pass. Default: by the GPU's memory; 2048 on a CPU.")
    group_by_question: bool = _option(True, "Keep a question's rollouts together, so that its prefix is computed once.")
    labels: str = _option("hard", "hard: 1 above label_threshold, else 0. soft: the MC score itself.")
    label_threshold: float = _option(0.0, "A step is right when its MC score is above this.")
    evidence_weight: float = _option(0.05, "For the beta-binomial head: the penalty on being sure and wrong.")
    freeze_vision_tower: bool = _option(True, "Train only the projector and the language model.")
    lora_rank: int | None = _option(None, "Train a LoRA adapter of this rank instead of all weights.")
    lora_alpha: int | None = _option(None, "The adapter's scale. Default twice the rank.")

    learning_rate: float = _option(1e-5, "Peak learning rate of AdamW.")
    weight_decay: float = _option(0.05, "Weight decay of AdamW.")
    lr_scheduler_type: str = _option("cosine", "The learning-rate schedule.")
    warmup_steps: float = _option(0.05, "Warm-up updates, or below 1 their share of all updates.")
    num_train_epochs: float = _option(1.0, "Passes over the rollouts.")
    per_device_train_batch_size: int | None = _option(None, "Rollouts that a process prepares at once.")
    gradient_accumulation_steps: int | None = _option(None, "Such batches per process in one update.")
    bf16: bool | None = _option(None, "Mixed bfloat16 precision. Default on for a GPU that supports it.")
    dataloader_num_workers: int | None = _option(None, "Threads that prepare images. Default 4 on a GPU, else 0.")
    activation_checkpointing: bool | None = _option(
        None, "Recompute activations in backward. Default: those that do not fit the GPU."
    )
    use_cpu: bool = _option(False, "Train on the CPU although there is a GPU.")
    logging_steps: float = _option(1, "Updates between logs.")
    save_steps: float = _option(50, "Updates between checkpoints.")
    save_total_limit: int | None = _option(2, "Checkpoints to keep; the best one is always kept.")
    hub_strategy: str = _option("end", "Only end: the model is pushed when it is saved, never a checkpoint.")

    def __post_init__(self) -> None:
        check_labels(self.labels, self.label_threshold)
        check_choice("hub_strategy", self.hub_strategy, ("end",))
        for name, least in {
            "lora_rank": 1,
            "learning_rate": 0,
            "seed": 0,
            "evidence_weight": 0,
            "dataloader_num_workers": 0,
        }.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise InputError(f"{name} is {value}; it must be at least {least}.")
        if self.max_steps == 0 or (self.max_steps < 0 and self.num_train_epochs <= 0):
            raise InputError("A run needs an update: num_train_epochs or max_steps must be above 0.")
        if self.learning_rate == 0:
            warnings.warn("With a learning_rate of 0, no weight will change.", stacklevel=3)
        if self.auto_find_batch_size:
            raise InputError("auto_find_batch_size has no effect on memory here; lower token_budget instead.")
        self._size_updates()
        on_gpu = torch.cuda.is_available() and not self.use_cpu
        if self.bf16 is None:
            self.bf16 = on_gpu and not self.fp16 and has_bfloat16_gpu()
        if self.dataloader_num_workers is None:
            self.dataloader_num_workers = 4 if on_gpu else 0
        as_needed = self.activation_checkpointing is None and vars(self)["gradient_checkpointing"] is None
        # Without this, accelerate runs each process that torchrun starts on a CPU as a training of its own.
        if not torch.accelerator.is_available():
            self.use_cpu = True
        super().__post_init__()
        if self.fsdp_plugin_args and "state_dict_type" not in self.fsdp_config and not self.save_only_model:
            # A whole state dict passes through one process's memory, and the checkpoint holds its weights twice.
            self.fsdp_plugin_args["state_dict_type"] = "SHARDED_STATE_DICT"
        # FSDP can do the checkpointing itself.
        by_fsdp = (self.fsdp_plugin_args or {}).get("activation_checkpointing")
        if as_needed and not (by_fsdp or parse_flag_from_env("FSDP_ACTIVATION_CHECKPOINTING")):
            self.activation_checkpointing = self.gradient_checkpointing = None
        if self.deepspeed_plugin and self.deepspeed_plugin.zero_stage == 3:
            # Without it, saving the model writes no weights.
            zero = self.deepspeed_plugin.deepspeed_config["zero_optimization"]
            zero["stage3_gather_16bit_weights_on_model_save"] = True

    def _size_updates(self) -> None:
        total, batch, accumulation = (
            self.rollouts_per_update,
            self.per_device_train_batch_size,
            self.gradient_accumulation_steps,
        )
        if any(value is not None and value < 1 for value in (total, batch, accumulation, self.token_budget)):
            raise InputError("Batch sizes, accumulation steps and the token budget must be at least 1.")
        processes = int(os.environ.get("WORLD_SIZE", 1))
        if total is None:
            total = (
                (batch or 8) * (accumulation or 1) * processes if batch or accumulation else PAPER_ROLLOUTS_PER_UPDATE
            )
        share = math.ceil(total / processes)
        batch = batch or math.ceil(share / (accumulation or math.ceil(share / _MICRO_BATCH)))
        if accumulation and accumulation != math.ceil(share / batch):
            raise InputError(
                f"{accumulation} batches of {batch} on {processes} processes do not make rollouts_per_update={total}. "
                "Set only rollouts_per_update."
            )
        self.rollouts_per_update, self.per_device_train_batch_size = total, batch
        self.gradient_accumulation_steps = math.ceil(share / batch)
