"""A training run described by plain settings, as in a recipe file."""

import difflib
import re
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_args, get_origin

import msgspec
import yaml

from hf_bis.curation.formula import DEFAULT_ALPHA
from hf_bis.errors import InputError, refusals_as_input_errors
from hf_bis.training.arguments import PRMTrainingArguments


@dataclass
class TrainingRecipe:
    """What to train, and on what. A recipe's other keys are fields of `PRMTrainingArguments`."""

    backbone: str = ""
    preset: str | None = None
    head: str | None = None
    dataset: str | list = ""
    images: str | None = None
    columns: dict | None = None
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    on_invalid: str = "error"
    fraction: float | None = None
    strategy: str = "bis"
    alpha: float = DEFAULT_ALPHA
    selection_seed: int = 0
    eval_dataset: str | None = None
    eval_images: str | None = None
    eval_split: str | None = None
    validation_fraction: float | None = None
    max_length: int | None = None
    attention: str = "auto"
    load_in_4bit: bool = False
    peft_config: dict | None = None
    dry_run: bool = False
    processor_kwargs: dict = field(default_factory=dict)
    model_kwargs: dict = field(default_factory=dict)


_TYPES = {each.name: each.type for kind in (PRMTrainingArguments, TrainingRecipe) for each in fields(kind) if each.init}
_TYPES |= dict.fromkeys(["resume_from_checkpoint", "fsdp"], bool | str | None)


def read_settings(path: Path | None, flags: dict[str, Any]) -> tuple[TrainingRecipe, dict[str, Any]]:
    """The recipe and the training arguments from a YAML file and from flags, which beat it."""
    stored = _parse_yaml(path.read_bytes(), str(path)) or {} if path else {}
    if not isinstance(stored, dict):
        raise InputError(f"{path} must hold `key: value` lines.")
    settings = {}
    for source in (stored, flags):
        for key, value in source.items():
            name = str(key).replace("-", "_")
            if name not in _TYPES:
                close = difflib.get_close_matches(name, _TYPES, n=1)
                raise InputError(f"Unknown setting {key!r}.{f' Did you mean {close[0]}?' if close else ''}")
            settings[name] = _typed(name, value)
    if {"strategy", "alpha", "selection_seed"} & settings.keys() and settings.get("fraction") is None:
        raise InputError("strategy, alpha and selection_seed choose a subset, so they need a fraction.")
    recipe = TrainingRecipe(
        **{each.name: settings.pop(each.name) for each in fields(TrainingRecipe) if each.name in settings}
    )
    needed = {"backbone": recipe.backbone, "dataset": recipe.dataset, "output-dir": settings.get("output_dir")}
    if missing := [name for name, value in needed.items() if not value]:
        raise InputError(f"Give --{missing[0]}, or {missing[0].replace('-', '_')} in the recipe.")
    return recipe, settings


def make_arguments(settings: dict[str, Any]) -> PRMTrainingArguments:
    """Training arguments, with transformers' complaints about them as input errors."""
    with refusals_as_input_errors("use these settings"):
        return PRMTrainingArguments(**settings)


def _parse_yaml(text: str | bytes, where: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"{where} is not valid YAML: {error}") from error


def _typed(name: str, value: Any) -> Any:
    """A value as its field's type. YAML reads `1e-5` as text and `no` as false, and flags are all text."""
    members = [get_origin(each) or each for each in get_args(_TYPES[name]) or [_TYPES[name]]]
    if isinstance(value, str) and value.startswith(("{", "[")) and {dict, list} & {*members}:
        value = _parse_yaml(value, name)
    if isinstance(value, str) and float in members and re.fullmatch(r"\.\d+", value):
        value = float(value)
    if value in (None, "null") and type(None) in members:
        return None
    if value is False and bool not in members and str in members:
        return "no"
    for kind in (bool, int, float, dict, list, str):
        with suppress(msgspec.ValidationError):
            if kind in members:
                return msgspec.convert(value, kind, strict=False)
    if str in members and isinstance(value, int | float):
        return str(value)
    raise InputError(
        f"{name} is {value!r}; expected {' or '.join(getattr(each, '__name__', 'text') for each in members)}."
    )
