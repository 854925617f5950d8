"""From a Hub id or a folder to the parts of a reward model, whether it holds one or a bare backbone."""

import os
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from hf_bis.errors import InputError
from hf_bis.io.atomic import StrPath
from hf_bis.modeling.backbones.internvl import is_authors_checkpoint
from hf_bis.modeling.backbones.loading import hub_arguments, load_backbone
from hf_bis.modeling.backbones.processors import Processor, load_processor, lower_to_paper_resolution
from hf_bis.modeling.backbones.vocabulary import add_marker
from hf_bis.modeling.checkpoints import find_settings, load_weights
from hf_bis.modeling.settings import SETTINGS_FILE, PRMSettings


def full_name(name: StrPath) -> str:
    """A Hub id, or a folder's absolute path, which an adapter can find from anywhere."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else os.fspath(name)


def open_model(
    name: str, processor_kwargs: dict[str, Any], model_kwargs: dict[str, Any]
) -> tuple[PreTrainedModel | PeftModel, Processor, PRMSettings]:
    """A saved reward model as it is, or a backbone with the step marker and the default settings."""
    hub = hub_arguments(model_kwargs)
    settings = find_settings(name, hub)
    backbone = load_weights(name, settings, **model_kwargs) if settings else load_backbone(name, **model_kwargs)
    processor = load_processor(name, backbone.config, **(hub | processor_kwargs))
    if settings:
        if backbone.dtype != torch.float32:
            settings.dtype = None
        return backbone, processor, settings
    settings = add_marker(backbone, processor)
    if is_authors_checkpoint(name, hub):
        settings.images_in = "assistant"
    else:
        lower_to_paper_resolution(processor, backbone.config, processor_kwargs)
    if not Path(name).is_dir():
        settings.training = {"base_model": name}
    return backbone, processor, settings


def check_is_reward_model(name: str, model_kwargs: dict[str, Any]) -> None:
    """Raise for a bare backbone, and for a folder whose saving was interrupted."""
    hub = hub_arguments(model_kwargs)
    if not find_settings(name, hub) and not is_authors_checkpoint(name, hub):
        raise InputError(
            f"{name} has no {SETTINGS_FILE}, so it is not a whole process reward model and its scores would mean "
            f"nothing. To start training from it, use ProcessRewardModel.from_backbone({name!r})."
        )
