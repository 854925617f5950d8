"""A checkpoint on disk: a stock backbone or an adapter, its processor, and the PRM settings."""

import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError
from peft import PeftConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel

from hf_bis.errors import InputError, MissingFileError
from hf_bis.io.atomic import staging_folder, write_json
from hf_bis.modeling.backbones.loading import hub_arguments, load_backbone
from hf_bis.modeling.backbones.processors import Processor
from hf_bis.modeling.backbones.vocabulary import make_room_for_marker
from hf_bis.modeling.settings import SETTINGS_FILE, PRMSettings, read_settings

ADAPTER_FILE = "adapter_config.json"

_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(adapter_)?config\.json")


def is_weights_file(name: str) -> bool:
    """Whether a file left from an earlier model could be loaded in place of, or on top of, a new one."""
    return _WEIGHTS.fullmatch(name) is not None


def save_checkpoint(
    folder: Path,
    backbone: PreTrainedModel | PeftModel,
    processor: Processor,
    settings: PRMSettings,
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
            backbone.save_pretrained(scratch, state_dict=state_dict, save_original_format=not for_resuming)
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
    hub = hub_arguments(model_kwargs)
    if settings.dtype and not {"dtype", "torch_dtype"} & model_kwargs.keys():
        model_kwargs["dtype"] = getattr(torch, settings.dtype)
    if find_file(name, ADAPTER_FILE, hub) is None:
        return load_backbone(name, **model_kwargs)
    if model_kwargs.get("load_in_4bit") is not False:
        model_kwargs.setdefault("quantization_config", settings.quantization)
    adapter = PeftConfig.from_pretrained(name, **hub)
    if not adapter.base_model_name_or_path:
        raise InputError(f"{name} is an adapter whose base was never saved, so it can only resume its own run.")
    base_kwargs = {**model_kwargs, "revision": adapter.revision, "subfolder": ""}
    base = load_backbone(adapter.base_model_name_or_path, **base_kwargs)
    make_room_for_marker(base, settings.marker_id)
    if model_kwargs.get("device_map") == "meta":
        adapter.inference_mode = False
        return get_peft_model(base, adapter, revision=adapter.revision).eval()
    return PeftModel.from_pretrained(base, name, is_trainable=True, torch_device="cpu", **hub).eval()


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
