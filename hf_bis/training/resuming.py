"""Makes sure that a resumed run really continues from a whole checkpoint."""

import json
import re
import warnings
from pathlib import Path
from typing import Any

from accelerate.utils.constants import FSDP_MODEL_NAME
from peft import LoraConfig, PeftConfig, PeftModel
from torch import nn

from hf_bis.errors import InputError
from hf_bis.modeling.checkpoints import ADAPTER_FILE
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.modeling.settings import SETTINGS_FILE, read_settings
from hf_bis.training.run_record import adapter_arguments

# The saved optimizer brings its own settings back, and the others decide which rollouts and labels come next.
_FIXED = (
    *("learning_rate", "weight_decay", "optim", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
    *("lr_scheduler_type", "warmup_steps", "lora_rank", "lora_alpha", "freeze_vision_tower"),
    *("labels", "label_threshold", "evidence_weight", "rollouts_per_update", "group_by_question", "seed", "data_seed"),
)
_FIXED_IN_ADAPTER = ("target_modules", "modules_to_save", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")


def checkpoint_to_resume(
    wanted: str | bool | None, output_dir: str, model: ProcessRewardModel, record: dict[str, Any]
) -> str | None:
    """The folder to resume from, if any: the one named, or with True the last whole one of the run in `record`."""
    if not wanted:
        return None
    folder = last_whole_checkpoint(Path(output_dir)) if wanted is True else Path(wanted)
    if folder is None or not _is_whole(folder):
        raise InputError(f"There is no whole checkpoint to resume from in {folder or output_dir}.")
    _check_same_run(folder, model, record)
    return str(folder)


def last_whole_checkpoint(folder: Path) -> Path | None:
    """The latest checkpoint that was written to its end. `Trainer` writes its state last."""
    numbered = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return next(filter(_is_whole, sorted(numbered, key=lambda path: -int(path.name.partition("-")[2]))), None)


def _is_whole(checkpoint: Path) -> bool:
    """Whether a checkpoint was written to its end."""
    try:
        json.loads((checkpoint / "trainer_state.json").read_bytes())
    except (OSError, ValueError):
        return False
    return True


def _check_same_run(checkpoint: Path, model: ProcessRewardModel, record: dict[str, Any]) -> None:
    """Raise if the checkpoint is of another model, or was trained on other rollouts or with other settings."""
    # Version 1 wrote no settings beside FSDP's shards.
    if not (checkpoint / SETTINGS_FILE).is_file():
        return
    settings = read_settings(checkpoint / SETTINGS_FILE)
    stored = settings.training
    arguments, written = stored.get("arguments", {}), json.loads((checkpoint / SETTINGS_FILE).read_bytes())
    if written["format_version"] == 1 and "data_seed" not in arguments and record["arguments"].get("data_seed") == 0:
        warnings.warn(f"{checkpoint} does not record whether its data_seed was 0. This run assumes so.", stacklevel=2)
        arguments["data_seed"] = 0
    adapter = PeftConfig.from_pretrained(str(checkpoint)) if (checkpoint / ADAPTER_FILE).is_file() else None
    arguments |= adapter_arguments(adapter) if adapter else {}
    changed = [name for name in _FIXED if arguments.get(name) != record["arguments"].get(name)]
    changed += [
        f"{name} settings"
        for name in ("prompt_format", "head")
        if getattr(settings, name) != getattr(model.settings, name)
    ]
    if adapter and isinstance(model.backbone, PeftModel):
        changed += _differences(adapter, model.backbone.active_peft_config)
    # Version 1 does not say.
    if written.get("quantization", model.settings.quantization) != model.settings.quantization:
        changed.append("load_in_4bit")
    # Version 1 has only the digest.
    then = {"digest": None, "content": record["data"]["content"]} | stored.get("data", {})
    if any(then[key] != record["data"][key] for key in ("digest", "content")):
        changed.insert(0, "rollouts")
    if changed:
        raise InputError(
            f"{checkpoint} was trained with other {changed[0]}, so this run cannot resume it. To train it further, "
            "start a new run from it, with from_pretrained or --backbone."
        )


def _differences(stored: LoraConfig, present: LoraConfig) -> list[str]:
    changed = [name for name in _FIXED_IN_ADAPTER if getattr(stored, name) != getattr(present, name)]
    # The base's folder may have moved since.
    if len({Path(each.base_model_name_or_path or "").name for each in (stored, present)}) > 1:
        changed.append(f"weights under its adapter ({stored.base_model_name_or_path})")
    return changed


def check_restored(model: nn.Module, load_result: Any) -> None:
    """Raise if loading a checkpoint left weights as they were, of which `Trainer` only warns."""
    missing, state = set(load_result.missing_keys), model.state_dict()
    # A tied weight is stored under one of its names.
    loaded = {tensor.data_ptr() for name, tensor in state.items() if name not in missing}
    if lost := sorted(name for name in missing if state[name].data_ptr() not in loaded):
        raise InputError(
            f"The checkpoint does not restore {len(lost)} weights, such as {lost[0]}. Resume from a checkpoint-N "
            "folder of the same model; to train an exported model further, load it with from_pretrained."
        )


def match_fsdp_format(plugin: Any, checkpoint: str | None) -> None:
    """Continue in the form that the checkpoint has: whole files, or shards."""
    if checkpoint:
        whole = Path(checkpoint, f"{FSDP_MODEL_NAME}.bin").is_file()
        plugin.state_dict_config = plugin.optim_state_dict_config = None
        plugin.set_state_dict_type("FULL_STATE_DICT" if whole else "SHARDED_STATE_DICT")
