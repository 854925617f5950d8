"""What a run checks and prepares before it starts, whether it is real or a dry run."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig

from hf_bis.errors import InputError
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.training.arguments import PRMTrainingArguments
from hf_bis.training.evaluation import EvaluationSet, evaluation_set, full_metric_name
from hf_bis.training.output_folder import check_keeps_source
from hf_bis.training.preparation import prepare_model
from hf_bis.training.rows import TrainingRows, check_has_counts, inspect_rollouts


def set_up_run(
    model: ProcessRewardModel,
    args: PRMTrainingArguments,
    train_dataset: Any,
    eval_dataset: Any,
    peft_config: LoraConfig | None,
) -> tuple[TrainingRows | None, list[tuple[Any, EvaluationSet]]]:
    """Check the data, complete `args` and prepare the model. Returns the rows, and each evaluation set as checked."""
    rows = None if train_dataset is None else inspect_rollouts(train_dataset)
    named = eval_dataset if isinstance(eval_dataset, dict) else {"": eval_dataset}
    training = rows.pool if rows else None
    given = [data for data in named.values() if data is not None]
    evaluation_sets = [(data, evaluation_set(data, args.label_threshold, training)) for data in given]
    if args.metric_for_best_model:
        args.metric_for_best_model = full_metric_name(args.metric_for_best_model, list(named))
    if rows and model.has_uncertainty:
        if args.labels != "hard":
            raise InputError("The beta-binomial head learns from counts; leave labels out.")
        check_has_counts(rows)
    if rows:
        torch.manual_seed(args.seed)
        prepare_model(model, args, peft_config, has_images=rows.has_images)
        check_keeps_source(Path(args.output_dir), model)
    return rows, evaluation_sets
