"""From a Hub id or a folder to the parts of a reward model: ours, a published one, or a new one on a bare backbone."""

import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import GotOcr2ImageProcessorPil, PreTrainedConfig, PreTrainedModel

from hf_bis.errors import InputError, check_choice
from hf_bis.io.atomic import StrPath
from hf_bis.modeling.backbones.internvl import is_authors_checkpoint
from hf_bis.modeling.backbones.loading import hub_arguments, load_backbone
from hf_bis.modeling.backbones.processors import Processor, load_processor, lower_to_paper_resolution, tokenizer_of
from hf_bis.modeling.backbones.vocabulary import new_settings
from hf_bis.modeling.checkpoints import find_settings, load_head_weights, load_weights, published_weights
from hf_bis.modeling.heads import HEADS
from hf_bis.modeling.presets import OURS, PRESETS, Preset, preset_named, recognised_preset
from hf_bis.modeling.settings import SETTINGS_FILE, HeadName, PRMSettings
from hf_bis.ranking.rules import DEFAULT_THRESHOLD


@dataclass(frozen=True)
class Parts:
    """What a `ProcessRewardModel` is made of. Without `head_weights`, the head's own weights are new."""

    backbone: PreTrainedModel | PeftModel
    processor: Processor
    settings: PRMSettings
    head_weights: dict[str, torch.Tensor]


@dataclass(frozen=True)
class Opener:
    """The arguments of `from_backbone`. With `trained`, those of `from_pretrained`."""

    name: str
    processor_kwargs: dict[str, Any]
    model_kwargs: dict[str, Any]
    preset: str | None
    head: HeadName | None
    trained: bool

    def open(self) -> Parts:
        """A saved or published reward model as it is, or a backbone with new settings."""
        check_choice("head", self.head or "yes-no", tuple(HEADS))
        hub, named = hub_arguments(self.model_kwargs), preset_named(self.preset) if self.preset else None
        if settings := find_settings(self.name, hub):
            if named and (named.prompt_format, named.images_in) != (settings.prompt_format, settings.images_in):
                raise InputError(f"{self.name} was trained in the format {settings.prompt_format}; leave preset out.")
            return self._saved(settings, hub)
        known = recognised_preset(self.name, PreTrainedConfig.get_config_dict(self.name, **hub)[0])
        if known and named and named is not known:
            raise InputError(f"{self.name} was trained in the format {known.prompt_format}; leave preset out.")
        known = known or (PRESETS["bis-authors"] if is_authors_checkpoint(self.name, hub) else None)
        if self.trained and not (named or known):
            raise InputError(
                f"{self.name} has no {SETTINGS_FILE}, so it is not a whole process reward model and its scores would "
                f"mean nothing. If it is a copy of a published one, name that with preset (--preset): "
                f"{', '.join(PRESETS)}. To start training from it, use ProcessRewardModel.from_backbone({self.name!r})."
            )
        return self._by_preset(named or known or OURS, hub, is_trained=self.trained or known is not None)

    def _saved(self, settings: PRMSettings, hub: dict[str, Any]) -> Parts:
        head = self._head_after(settings.head)
        backbone = load_weights(self.name, settings, **self.model_kwargs)
        processor = self._processor(backbone.config, settings.prompt_format, hub)
        if backbone.dtype != torch.float32:
            settings.dtype = None
        if head != settings.head:
            settings.training.pop("metrics", None)
            return Parts(backbone, processor, replace(settings, head=head, threshold=DEFAULT_THRESHOLD), {})
        has_own = head != "yes-no" and not self._is_shape_only
        return Parts(backbone, processor, settings, load_head_weights(self.name, hub) if has_own else {})

    def _by_preset(self, preset: Preset, hub: dict[str, Any], *, is_trained: bool) -> Parts:
        name, weights = self.name, {}
        head = self._head_after(preset.head) if is_trained else self.head or preset.head
        if preset.head_weights and head == preset.head and not self._is_shape_only:
            found = published_weights(name, list(preset.head_weights.values()), hub)
            if (missing := [each for each in preset.head_weights.values() if each not in found]) and is_trained:
                raise InputError(f"{name} lacks the weight {missing[0]}, so it is not the model of that preset.")
            weights = {} if missing else {own: found[theirs] for own, theirs in preset.head_weights.items()}
        elif Path(name).is_dir() and not self._is_shape_only:
            self._check_drops_no_head(hub)
        backbone = load_backbone(name, needs_language_head=HEADS[head].reads_rows, **self.model_kwargs)
        processor = self._processor(backbone.config, preset.prompt_format, hub)
        if is_trained and preset.marker and preset.marker not in tokenizer_of(processor).get_vocab():
            raise InputError(f"{name} lacks the token {preset.marker}, so it is not the model of that preset.")
        settings = new_settings(backbone, processor, replace(preset, head=head))
        if preset.paper_resolution or not (is_trained or backbone.config.model_type == "internvl"):
            lower_to_paper_resolution(processor, backbone.config, self.processor_kwargs)
        if not Path(name).is_dir():
            settings.training = {"base_model": name}
        return Parts(backbone, processor, settings, weights)

    def _check_drops_no_head(self, hub: dict[str, Any]) -> None:
        """A copy of a published model may not say what it is. As a backbone, so may a policy with a value head."""
        owners = {each.head_weights["weight"]: name for name, each in PRESETS.items() if each.head_weights}
        for weight in published_weights(self.name, list(owners), hub):
            message = f"{self.name} has a trained head ({weight}), which only the preset {owners[weight]} would use."
            if self.trained:
                raise InputError(message)
            warnings.warn(message, stacklevel=6)

    def _processor(self, config: PreTrainedConfig, prompt_format: str, hub: dict[str, Any]) -> Processor:
        processor = load_processor(self.name, config, **(hub | self.processor_kwargs))
        if config.model_type == "internvl" and prompt_format != "marker":
            # These models' own code resizes with Pillow. torchvision rounds a few pixels otherwise.
            processor.image_processor = GotOcr2ImageProcessorPil.from_dict(processor.image_processor.to_dict())
        return processor

    def _head_after(self, trained: HeadName) -> HeadName:
        """A trained model can change its head only for one that goes on from the same rows."""
        if self.head not in (None, trained) and not (HEADS[trained].reads_rows and HEADS[self.head or ""].reads_rows):
            raise InputError(f"{self.name} was trained with the head {trained}, which {self.head} would throw away.")
        return self.head or trained

    @property
    def _is_shape_only(self) -> bool:
        return self.model_kwargs.get("device_map") == "meta"


def full_name(name: StrPath) -> str:
    """A Hub id, or a folder's absolute path, which an adapter can find from anywhere."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else os.fspath(name)
