"""A checkpoint on disk: a stock backbone or an adapter, its processor, and the PRM settings."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError
from peft import PeftConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from hf_bis.errors import InputError, MissingFileError, refusals_as_input_errors
from hf_bis.io.atomic import staging_folder, write_json
from hf_bis.modeling.backbones.loading import hub_arguments, load_backbone
from hf_bis.modeling.backbones.processors import Processor
from hf_bis.modeling.backbones.vocabulary import make_room_for_marker
from hf_bis.modeling.heads import HEADS, OWN
from hf_bis.modeling.settings import SETTINGS_FILE, PRMSettings, read_settings

ADAPTER_FILE = "adapter_config.json"
HEAD_FILE = "prm_head.safetensors"

_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(adapter_)?config\.json")


def is_weights_file(name: str) -> bool:
    """Whether a file left from an earlier model could be loaded in place of, or on top of, a new one."""
    return _WEIGHTS.fullmatch(name) is not None or name == HEAD_FILE


def save_checkpoint(
    folder: Path,
    backbone: PreTrainedModel | PeftModel,
    processor: Processor,
    settings: PRMSettings,
    head_weights: dict[str, torch.Tensor],
    *,
    state_dict: dict[str, Any] | None = None,
    for_resuming: bool = False,
) -> None:
    """Write a checkpoint. The settings go last, so `from_pretrained` refuses a folder that is not whole.

    Args:
        folder: Where to write. Weights of an earlier model there are replaced; other files stay.
        backbone: The model. Of a `PeftModel` only the adapter is written.
        processor: Its processor.
        settings: Its settings.
        head_weights: The head's own, which get a file of their own so that stock transformers loads the rest.
        state_dict: The weights, if the model holds only a shard of them.
        for_resuming: Keep the names that weights have in memory. `Trainer` silently restores nothing from the names
            under which Qwen2.5-VL and InternVL are published.
    """
    check_keeps_base(folder, backbone)
    if isinstance(backbone, PeftModel) and not (for_resuming or backbone.active_peft_config.base_model_name_or_path):
        raise InputError("The weights under this adapter are not stored anywhere; call merge_lora() before saving.")
    with staging_folder(folder) as scratch:
        if isinstance(backbone, PeftModel):
            backbone.save_pretrained(scratch, state_dict=state_dict, save_embedding_layers=False)
            (scratch / "README.md").unlink(missing_ok=True)
        else:
            if head_weights and not for_resuming:
                whole = backbone.state_dict() if state_dict is None else state_dict
                state_dict = {name: each for name, each in whole.items() if f".{OWN}" not in name}
            backbone.save_pretrained(scratch, state_dict=state_dict, save_original_format=not for_resuming)
        if head_weights:
            save_file(head_weights, scratch / HEAD_FILE)
        processor.save_pretrained(scratch)
        (folder / SETTINGS_FILE).unlink(missing_ok=True)
        for stale in [path for path in folder.iterdir() if is_weights_file(path.name)]:
            stale.unlink()
        for path in [path for path in scratch.rglob("*") if path.is_file()]:
            target = folder / path.relative_to(scratch)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
    write_json(folder / SETTINGS_FILE, settings)


def check_keeps_base(folder: Path, backbone: PreTrainedModel | PeftModel) -> None:
    """Raise if saving into `folder` would replace the very model that an adapter needs."""
    base = backbone.active_peft_config.base_model_name_or_path if isinstance(backbone, PeftModel) else None
    if base and Path(base).resolve() == folder.resolve():
        raise InputError(f"{folder} holds this adapter's base model; save the adapter in another folder.")


def find_settings(name: str, hub: dict[str, Any]) -> PRMSettings | None:
    """The settings stored in a folder or a Hub repo, if there are any."""
    path = find_file(name, SETTINGS_FILE, hub)
    return read_settings(path) if path else None


def load_weights(name: str, settings: PRMSettings, **model_kwargs: Any) -> PreTrainedModel | PeftModel:
    """Load a checkpoint's backbone, or its adapter on its base, as it was saved unless `model_kwargs` say otherwise."""
    hub, needed = hub_arguments(model_kwargs), HEADS[settings.head].reads_rows
    if settings.dtype and not {"dtype", "torch_dtype"} & model_kwargs.keys():
        model_kwargs["dtype"] = getattr(torch, settings.dtype)
    if find_file(name, ADAPTER_FILE, hub) is None:
        return load_backbone(name, needs_language_head=needed, **model_kwargs)
    if model_kwargs.get("load_in_4bit") is not False:
        model_kwargs.setdefault("quantization_config", settings.quantization)
    adapter = PeftConfig.from_pretrained(name, **hub)
    if not adapter.base_model_name_or_path:
        raise InputError(f"{name} is an adapter whose base was never saved, so it can only resume its own run.")
    base_kwargs = {**model_kwargs, "revision": adapter.revision, "subfolder": ""}
    base = load_backbone(adapter.base_model_name_or_path, needs_language_head=needed, **base_kwargs)
    make_room_for_marker(base, settings.marker_id)
    if model_kwargs.get("device_map") == "meta":
        adapter.inference_mode = False
        return get_peft_model(base, adapter, revision=adapter.revision).eval()
    return PeftModel.from_pretrained(base, name, is_trainable=True, torch_device="cpu", **hub).eval()


def load_head_weights(name: str, hub: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Those of a checkpoint whose head has weights of its own."""
    if not (path := find_file(name, HEAD_FILE, hub)):
        raise InputError(f"{name} lacks {HEAD_FILE}, which holds the weights of its head.")
    return load_file(path)


def published_weights(name: str, wanted: list[str], hub: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Those of these weights that a model's files hold. A pickle is read by torch's loader for tensors alone."""
    for single in ("model.safetensors", "pytorch_model.bin"):
        if index := find_file(name, f"{single}.index.json", hub):
            shards = json.loads(index.read_bytes())["weight_map"]
            paths = [find_file(name, each, hub) for each in {shards[key] for key in wanted if key in shards}]
        elif not (paths := [find_file(name, single, hub)])[0]:
            continue
        with refusals_as_input_errors(f"read the weights of {name}"):
            files = [load_state_dict(str(path), weights_only=True) for path in paths if path]
        return {key: file[key].float().clone() for file in files for key in wanted if key in file}
    return {}


def find_file(name: str, filename: str, hub: dict[str, Any]) -> Path | None:
    """A file of a folder or a Hub repo, if it has one."""
    if Path(name).is_dir():
        path = Path(name, hub.get("subfolder") or "", filename)
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(name, filename, **hub))
    except HFValidationError as error:
        raise MissingFileError(f"{name} is neither a folder nor a Hub id.") from error
    except RemoteEntryNotFoundError:
        return None
    except FileNotFoundError:
        # Offline or behind a mirror, a missing file looks like a failed download. Reaching the repo tells them apart.
        if filename == SETTINGS_FILE:
            hf_hub_download(name, "config.json", **hub)
        return None
