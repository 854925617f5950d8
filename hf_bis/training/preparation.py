"""Gets the rollouts and the model ready for a run, and records the run for the model card."""

import warnings
from dataclasses import MISSING, dataclass, fields
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from datasets import Dataset
from peft import PeftModel

from hf_bis.curation.pools import DatasetPool
from hf_bis.data.dataset_rows import as_rollouts, check_has_question, numbered, rollout_tables, visible_rows
from hf_bis.data.image_checks import check_rollout_images
from hf_bis.data.problems import Problem
from hf_bis.data.recipe import public_recipe, story_of
from hf_bis.data.rollout_problems import rollouts_as_problems
from hf_bis.data.validation import count_reasons, describe_counts
from hf_bis.errors import InputError, check_choice
from hf_bis.modeling.backbones.families import projector, vision_tower
from hf_bis.modeling.checkpoints import check_keeps_base
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.modeling.publishing import METRIC_NAMES
from hf_bis.training.arguments import PAPER_ROLLOUTS_PER_UPDATE, PRMTrainingArguments

# Looking for more images than this would delay the start on a network file system.
_IMAGES_CHECKED_FIRST = 20_000
_NOT_RECORDED = (
    *("hub_", "push_", "log", "save_", "do_", "dataloader_", "disable_", "local_", "use_cpu", "run_", "output_"),
    *("per_device_", "gradient_accumulation", "gradient_checkpointing", "report_", "resume_", "project", "trackio_"),
)


@dataclass(frozen=True)
class TrainingRows:
    """The usable rollouts of a dataset.

    Attributes:
        rows: Their positions.
        questions: A hash of the question and images of each.
        has_images: Whether any rollout has an image.
        digest: A hash of their text and scores, in order.
    """

    rows: np.ndarray
    questions: np.ndarray
    has_images: bool
    digest: str


def inspect_rollouts(dataset: Any) -> TrainingRows:
    """Validate a training set and look for its images, without opening one."""
    if not isinstance(dataset, Dataset):
        raise InputError(
            f"train_dataset must be a datasets.Dataset, such as selection.dataset; got {type(dataset).__name__}. "
            "select(stream, 1.0).dataset stores a stream as one."
        )
    check_has_question(dataset)
    profile = DatasetPool(dataset).profile
    if not profile.usable.any():
        raise InputError("train_dataset has no usable rollout.")
    if left_out := count_reasons(profile.reason):
        warnings.warn(f"Unusable rollouts left out of training: {describe_counts(left_out)}.", stacklevel=3)
    tables, order = visible_rows(dataset)
    rollouts = (as_rollouts(table, numbers) for table, numbers in numbered(tables, order))
    every = 1 + len(np.unique(profile.question)) // _IMAGES_CHECKED_FIRST
    images = check_rollout_images((table.filter(checked.reasons == 0) for table, checked in rollouts), every)
    rows = np.flatnonzero(profile.usable)
    digest = xxhash.xxh3_64_hexdigest(profile.text[rows].tobytes() + profile.score_sum[rows].tobytes())
    return TrainingRows(rows, profile.question[rows], images > 0, digest)


def labelled_problems(data: Any, label_threshold: float) -> list[Problem]:
    """An evaluation set, given as rollouts or as the result of `load_problems`."""
    problems = rollouts_as_problems(rollout_tables(data), label_threshold) if isinstance(data, Dataset) else list(data)
    if not problems or not all(isinstance(each, Problem) and each.step_labels for each in problems):
        raise InputError("An evaluation set is a Dataset of rollouts, or a list of problems with step labels.")
    return problems


def check_evaluation(eval_dataset: Any, args: PRMTrainingArguments) -> None:
    """Check the evaluation sets and the metric that picks the best model now, and not an hour into the run."""
    named = eval_dataset if isinstance(eval_dataset, dict) else {"": eval_dataset}
    for each in named.values():
        if each is not None:
            labelled_problems(each, args.label_threshold)
    if args.metric_for_best_model:
        choices = [f"{prefix}_{name}".lstrip("_") for prefix in named for name in METRIC_NAMES]
        metric = args.metric_for_best_model.removeprefix("eval_")
        # With several sets, a bare name means the first.
        args.metric_for_best_model = metric if metric not in METRIC_NAMES else choices[list(METRIC_NAMES).index(metric)]
        check_choice("metric_for_best_model", args.metric_for_best_model, tuple(choices))


def prepare_model(model: ProcessRewardModel, args: PRMTrainingArguments, has_images: bool) -> None:
    """Add the adapter, freeze what does not train, and keep what does in float32."""
    if args.lora_rank and not isinstance(model.backbone, PeftModel):
        model.add_lora(args.lora_rank, alpha=args.lora_alpha)
    backbone = model.step_forward.backbone
    check_keeps_base(Path(args.output_dir), model.backbone)
    if not isinstance(model.backbone, PeftModel):
        for module in vision_tower(backbone):
            module.requires_grad_(has_images and not args.freeze_vision_tower)
    elif not args.freeze_vision_tower:
        raise InputError("LoRA leaves the vision tower frozen; drop freeze_vision_tower=False or the adapter.")
    if not has_images:
        for module in projector(backbone):
            module.requires_grad_(False)
    if args.deepspeed_plugin and args.deepspeed_plugin.zero_stage == 3:
        # Without it, saving the model writes no weights.
        args.deepspeed_plugin.deepspeed_config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    # At the paper's learning rate, most updates are below the resolution of a 16-bit weight. DeepSpeed keeps its own
    # float32 copy.
    if not args.deepspeed_plugin:
        for parameter in model.backbone.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        if args.mixed_precision == "no" and not isinstance(model.backbone, PeftModel):
            model.backbone.float()


def describe_run(dataset: Dataset, rows: TrainingRows, args: PRMTrainingArguments) -> dict[str, Any]:
    """The data, and the settings that differ from the defaults. Free text could be a path, and is left out."""
    story = public_recipe(story_of(dataset))
    data = {
        "rollouts": len(rows.rows),
        "digest": rows.digest,
        "inputs": story.get("inputs", []),
        "selected_by": story.get("selected_by"),
    }
    defaults = {each.name: each.default for each in fields(PRMTrainingArguments) if each.default is not MISSING}
    defaults["rollouts_per_update"] = PAPER_ROLLOUTS_PER_UPDATE
    changed = {}
    for name, default in defaults.items():
        value = getattr(args, name, None)
        recorded = (isinstance(value, int | float | Enum) or name == "labels") and not name.startswith(_NOT_RECORDED)
        if recorded and value != default and (value or default):
            changed[name] = value.value if isinstance(value, Enum) else value
    return {"data": data, "arguments": changed}
