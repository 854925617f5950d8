"""Makes sure that a resumed run really continues from a whole checkpoint."""

import json
import re
from pathlib import Path
from typing import Any

from torch import nn

from hf_bis.errors import InputError
from hf_bis.modeling.publishing import SETTINGS_FILE
from hf_bis.modeling.settings import read_settings

_FIXED = ("labels", "label_threshold", "rollouts_per_update", "group_by_question", "lora_rank", "seed", "data_seed")


def checkpoint_to_resume(wanted: str | bool | None, output_dir: str, record: dict[str, Any]) -> str | None:
    """The folder to resume from, if any: the one named, or with True the last whole one of the run in `record`."""
    if not wanted:
        return None
    folder = last_whole_checkpoint(Path(output_dir)) if wanted is True else Path(wanted)
    if folder is None or not _is_whole(folder):
        raise InputError(f"There is no whole checkpoint to resume from in {folder or output_dir}.")
    _check_same_run(folder, record)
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


def _check_same_run(checkpoint: Path, record: dict[str, Any]) -> None:
    """Raise if the checkpoint was trained on other rollouts, or on other labels or batches of them."""
    # FSDP's sharded checkpoints hold no settings.
    if not (checkpoint / SETTINGS_FILE).is_file():
        return
    stored = read_settings(checkpoint / SETTINGS_FILE).training
    changed = [name for name in _FIXED if stored.get("arguments", {}).get(name) != record["arguments"].get(name)]
    if stored.get("data", {}).get("digest") != record["data"]["digest"]:
        changed.insert(0, "rollouts")
    if changed:
        raise InputError(
            f"{checkpoint} was trained with other {changed[0]}, so this run cannot resume it. To train it further, "
            "load it with from_pretrained and start a new run."
        )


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
