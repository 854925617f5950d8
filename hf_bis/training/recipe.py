"""A training run described by plain settings, as in a recipe file."""

import difflib
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_args, get_origin

import msgspec
import yaml
from transformers import set_seed

from hf_bis.curation.selection import select
from hf_bis.curation.splitting import split_by_question
from hf_bis.data.loading import load_rollouts
from hf_bis.data.problem_files import load_problems
from hf_bis.errors import InputError, refusals_as_input_errors
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.training.arguments import PRMTrainingArguments
from hf_bis.training.resuming import last_whole_checkpoint
from hf_bis.training.trainer import PRMTrainer


@dataclass
class Recipe:
    """What to train, and on what. A recipe's other keys are fields of `PRMTrainingArguments`."""

    backbone: str = ""
    dataset: str | list = ""
    images: str | None = None
    columns: dict | None = None
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    on_invalid: str = "error"
    fraction: float | None = None
    strategy: str = "bis"
    alpha: float = 0.05
    eval_dataset: str | None = None
    eval_images: str | None = None
    validation_fraction: float | None = None
    max_length: int | None = None
    attention: str = "portable"
    processor_kwargs: dict = field(default_factory=dict)
    model_kwargs: dict = field(default_factory=dict)


_TYPES = {each.name: each.type for kind in (PRMTrainingArguments, Recipe) for each in fields(kind) if each.init}
_TYPES |= dict.fromkeys(["resume_from_checkpoint", "fsdp"], bool | str | None)


def read_settings(path: Path | None, flags: dict[str, Any]) -> tuple[Recipe, dict[str, Any]]:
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
    if {"strategy", "alpha"} & settings.keys() and settings.get("fraction") is None:
        raise InputError("strategy and alpha choose a subset, so they need a fraction.")
    recipe = Recipe(**{each.name: settings.pop(each.name) for each in fields(Recipe) if each.name in settings})
    needed = {"backbone": recipe.backbone, "dataset": recipe.dataset, "output-dir": settings.get("output_dir")}
    if missing := [name for name, value in needed.items() if not value]:
        raise InputError(f"Give --{missing[0]}, or {missing[0].replace('-', '_')} in the recipe.")
    return recipe, settings


def make_arguments(settings: dict[str, Any]) -> PRMTrainingArguments:
    """Training arguments, with transformers' complaints about them as input errors."""
    with refusals_as_input_errors("use these settings"):
        return PRMTrainingArguments(**settings)


def run_recipe(recipe: Recipe, settings: dict[str, Any]) -> PRMTrainer:
    """Load, select, train, evaluate if there is an evaluation set, and save."""
    args = make_arguments(settings)
    if not args.resume_from_checkpoint and last_whole_checkpoint(Path(args.output_dir)):
        raise InputError(
            f"{args.output_dir} holds checkpoints. Pass --resume-from-checkpoint true, or another --output-dir."
        )
    if args.eval_strategy != "no" and not (recipe.eval_dataset or recipe.validation_fraction):
        raise InputError("eval_strategy needs --eval-dataset or --validation-fraction.")
    with args.main_process_first():
        reading = {name: getattr(recipe, name) for name in ("images", "columns", "split", "revision", "on_invalid")}
        rollouts = load_rollouts(recipe.dataset, recipe.config, **reading)
    evaluation: dict[str, Any] = {}
    if recipe.validation_fraction:
        splits = split_by_question(rollouts, recipe.validation_fraction, seed=args.seed)
        rollouts, evaluation["validation"] = splits["train"], splits["validation"]
    if recipe.eval_dataset:
        evaluation["test"] = load_problems(recipe.eval_dataset, images=recipe.eval_images)
    if recipe.fraction is not None:
        rollouts = select(rollouts, recipe.fraction, strategy=recipe.strategy, alpha=recipe.alpha).dataset  # type: ignore[arg-type]
    set_seed(args.seed)
    with refusals_as_input_errors(f"load {recipe.backbone}"):
        options = {name: getattr(recipe, name) for name in ("processor_kwargs", "max_length", "attention")}
        model = ProcessRewardModel.from_backbone(recipe.backbone, **options, **recipe.model_kwargs)
    with refusals_as_input_errors("set up training"):
        eval_dataset = evaluation if len(evaluation) > 1 else next(iter(evaluation.values()), None)
        trainer = PRMTrainer(model, args, rollouts, eval_dataset)
        trainer.get_optimizer_cls_and_kwargs(args, model.backbone)
    trainer.train()
    if evaluation and "metrics" not in model.settings.training:
        trainer.evaluate()
    trainer.save_model()
    return trainer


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
