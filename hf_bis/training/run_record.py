"""Keeps what a model says about itself true while its weights change."""

import math
import warnings
from dataclasses import MISSING, fields
from enum import Enum
from typing import Any

import msgspec
from peft import LoraConfig, PeftModel
from transformers import TrainerCallback

from hf_bis.data.provenance import public
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.modeling.settings import METRIC_NAMES
from hf_bis.ranking.rules import DEFAULT_THRESHOLD
from hf_bis.training.arguments import PAPER_ROLLOUTS_PER_UPDATE, PRMTrainingArguments
from hf_bis.training.rows import TrainingRows

_NOT_RECORDED = (
    *("hub_", "push_", "log", "save_", "do_", "dataloader_", "disable_", "local_", "use_cpu", "run_", "output_"),
    *("per_device_", "gradient_accumulation", "gradient_checkpointing", "report_", "resume_", "project", "trackio_"),
    "ddp_",
)


class RecordKeeper(TrainerCallback):
    """At each update, gives the model this run's record and takes away what was measured on its earlier weights.

    Attributes:
        run: What `describe_run` gave for the current run.
    """

    def __init__(self, model: ProcessRewardModel) -> None:
        self.model = model
        self.run: dict[str, Any] = {}

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step:
            self._weights_changed()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._weights_changed()

    def on_train_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint and state.best_global_step != state.global_step:
            self._weights_changed()
        if args.load_best_model_at_end and state.best_model_checkpoint:
            for logs in state.log_history:
                if logs["step"] == state.best_global_step:
                    self.add_metrics(logs)

    def add_metrics(self, logs: dict[str, float]) -> None:
        """Keep evaluation results for the card, until the weights change."""
        for prefix in [key.removesuffix("_overall_f1") for key in logs if key.endswith("_overall_f1")]:
            values = {
                name: logs.get(f"{prefix}_{name}", math.nan) for name in (*METRIC_NAMES, "threshold", "trained_on")
            }
            finite = {name: value for name, value in values.items() if math.isfinite(value)}
            self.model.settings.training.setdefault("metrics", {})[prefix] = finite

    def _weights_changed(self) -> None:
        model, settings = self.model, self.model.settings
        if settings.threshold != DEFAULT_THRESHOLD:
            warnings.warn(
                f"The threshold {settings.threshold:g} belonged to the weights before this update, so it is "
                f"{DEFAULT_THRESHOLD} again. Tune it after training.",
                stacklevel=2,
            )
        settings.threshold = DEFAULT_THRESHOLD
        settings.training.pop("metrics", None)
        settings.training.update(self.run)
        model.weights_changed()


def adapter_arguments(config: LoraConfig) -> dict[str, Any]:
    """The arguments that would give an adapter this rank and scale. None stands for the default."""
    return {"lora_rank": config.r, "lora_alpha": None if config.lora_alpha == 2 * config.r else config.lora_alpha}


def describe_run(
    rows: TrainingRows, model: ProcessRewardModel, args: PRMTrainingArguments, optimizer: dict[str, Any]
) -> dict[str, Any]:
    """The data, and the settings that differ from the defaults. Free text could be a path, and is left out.

    The model's adapter, and the settings in `optimizer`, take the place of the arguments that they overrule.
    """
    origin = public(rows.pool.provenance)
    data = {
        "rollouts": len(rows.rows),
        "digest": rows.digest,
        "content": rows.content,
        "inputs": msgspec.to_builtins(origin.inputs),
        "changed": origin.changed or bool(origin.is_selection and origin.selected_by and origin.selected_by.changed),
        "selected_by": None if origin.changed else msgspec.to_builtins(origin.selected_by),
    }
    defaults = {each.name: each.default for each in fields(PRMTrainingArguments) if each.default is not MISSING}
    defaults["rollouts_per_update"] = PAPER_ROLLOUTS_PER_UPDATE
    actual = optimizer
    if isinstance(model.backbone, PeftModel):
        actual = actual | adapter_arguments(model.backbone.active_peft_config)
    changed = {}
    for name, default in defaults.items():
        value = actual.get(name, getattr(args, name, None))
        recorded = isinstance(value, int | float | Enum) or name in ("labels", *actual)
        # `Trainer` turns many a default of None into False or 0, but 0 is a seed of its own.
        is_set = value != default and (value or default or name == "data_seed")
        if recorded and is_set and not name.startswith(_NOT_RECORDED):
            changed[name] = value.value if isinstance(value, Enum) else value
    return {"data": data, "arguments": changed}
