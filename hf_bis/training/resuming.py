"""Makes sure that a resumed run really continues from a whole checkpoint."""

import json
import re
from pathlib import Path
from typing import Any

from torch import nn

from hf_bis.errors import InputError


def last_whole_checkpoint(folder: Path) -> Path | None:
    """The latest checkpoint that was written to its end. `Trainer` writes its state last."""
    numbered = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return next(filter(is_whole, sorted(numbered, key=lambda path: -int(path.name.partition("-")[2]))), None)


def is_whole(checkpoint: Path) -> bool:
    """Whether a checkpoint was written to its end."""
    try:
        json.loads((checkpoint / "trainer_state.json").read_bytes())
    except (OSError, ValueError):
        return False
    return True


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
