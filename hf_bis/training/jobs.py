"""What `hf-bis train` does with a recipe: the run itself, or an estimate of it."""

from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed

from hf_bis.curation.splitting import split_by_question
from hf_bis.data.loading import open_rollouts
from hf_bis.data.problem_files import load_problems
from hf_bis.data.sources.options import ReadOptions
from hf_bis.errors import InputError, refusals_as_input_errors
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.modeling.settings import METRIC_NAMES
from hf_bis.selection.selecting import select
from hf_bis.training.arguments import PRMTrainingArguments
from hf_bis.training.dry_run import estimate_run
from hf_bis.training.output_folder import check_holds_no_other_run
from hf_bis.training.recipe import TrainingRecipe, make_arguments
from hf_bis.training.resuming import checkpoint_to_resume
from hf_bis.training.run_record import describe_run
from hf_bis.training.start import set_up_run
from hf_bis.training.trainer import PRMTrainer


def run_recipe(recipe: TrainingRecipe, settings: dict[str, Any]) -> str:
    """Load, select, train, evaluate if there is an evaluation set, and save. The first process gets a report."""
    args = make_arguments(settings)
    rollouts, evaluation = _load_data(recipe, args)
    model = _load_model(recipe, args, recipe.model_kwargs)
    with refusals_as_input_errors("set up training"):
        trainer = PRMTrainer(model, args, rollouts, evaluation, peft_config=_peft_config(recipe))
        trainer.get_optimizer_cls_and_kwargs(args, model.backbone)
    with trainer.output_lock.held():
        trainer.train()
        if evaluation is not None and "metrics" not in model.settings.training:
            trainer.evaluate()
        trainer.save_model()
    lines = []
    for name, metrics in model.settings.training.get("metrics", {}).items():
        figures = ", ".join(f"{key} {value:.4f}" for key, value in metrics.items() if key in METRIC_NAMES)
        seen = f" ({metrics['trained_on']:.0%} of its questions were trained on)" if "trained_on" in metrics else ""
        lines.append(f"{name}: {figures}{seen}")
    return "\n".join([*lines, f"Saved the model to {args.output_dir}"]) if trainer.is_world_process_zero() else ""


def estimate_recipe(recipe: TrainingRecipe, settings: dict[str, Any]) -> str:
    """Check the recipe as a run would, and say what that run would take. No weights are read."""
    args = make_arguments(settings)
    rollouts, evaluation = _load_data(recipe, args)
    # The estimate is for a GPU, whatever machine makes it.
    precision = {} if args.fp16 or settings.get("bf16") is False else {"bf16": True}
    on_gpu = make_arguments(settings | precision | {"use_cpu": True}) if precision and not args.bf16 else args
    model_kwargs = recipe.model_kwargs | {"device_map": "meta"}
    if precision and not {"dtype", "torch_dtype"} & model_kwargs.keys():
        model_kwargs["dtype"] = "bfloat16"
    model = _load_model(recipe, args, model_kwargs)
    with refusals_as_input_errors("set up training"):
        rows, _ = set_up_run(model, on_gpu, rollouts, evaluation, _peft_config(recipe))
    assert rows is not None
    checkpoint_to_resume(args.resume_from_checkpoint, args.output_dir, model, describe_run(rows, model, args, {}))
    report = estimate_run(model, rows, on_gpu, args.device)
    return "" if args.process_index else report


def _load_data(recipe: TrainingRecipe, args: PRMTrainingArguments) -> tuple[Dataset, Any]:
    check_holds_no_other_run(Path(args.output_dir), args.resume_from_checkpoint)
    if args.eval_strategy != "no" and not (recipe.eval_dataset or recipe.validation_fraction):
        raise InputError("eval_strategy needs --eval-dataset or --validation-fraction.")
    with args.main_process_first():
        reading = {name: getattr(recipe, name) for name in ("images", "columns", "split", "revision", "on_invalid")}
        rollouts = open_rollouts(recipe.dataset, ReadOptions(recipe.config, **reading, purpose="training"))
    evaluation: dict[str, Any] = {}
    if recipe.validation_fraction:
        splits = split_by_question(rollouts, recipe.validation_fraction, seed=args.seed)
        rollouts, evaluation["validation"] = splits["train"], splits["validation"]
    if recipe.eval_dataset:
        evaluation["test"] = load_problems(recipe.eval_dataset, split=recipe.eval_split, images=recipe.eval_images)
    if recipe.fraction is not None:
        plan: dict[str, Any] = {"strategy": recipe.strategy, "alpha": recipe.alpha, "seed": recipe.selection_seed}
        rollouts = select(rollouts, recipe.fraction, **plan).dataset
    return rollouts, evaluation if len(evaluation) > 1 else next(iter(evaluation.values()), None)


def _load_model(recipe: TrainingRecipe, args: PRMTrainingArguments, model_kwargs: dict[str, Any]) -> ProcessRewardModel:
    set_seed(args.seed)
    options = {
        name: getattr(recipe, name) for name in ("preset", "head", "processor_kwargs", "max_length", "attention")
    }
    if args.fp16 and "torch_dtype" not in model_kwargs and (args.lora_rank or recipe.peft_config is not None):
        # Autocast would keep a float16 copy of every frozen weight for the backward pass.
        options["dtype"] = "float16"
    if recipe.load_in_4bit:
        options["load_in_4bit"] = True
    with refusals_as_input_errors(f"load {recipe.backbone}"):
        return ProcessRewardModel.from_backbone(recipe.backbone, **options | model_kwargs)


def _peft_config(recipe: TrainingRecipe) -> LoraConfig | None:
    if str((recipe.peft_config or {}).get("peft_type", "LORA")).upper() != "LORA":
        raise InputError("peft_config takes the options of LoRA, and no other peft_type.")
    return None if recipe.peft_config is None else LoraConfig(**recipe.peft_config)
