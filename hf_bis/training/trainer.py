"""`PRMTrainer`: a `transformers.Trainer` on packed, shared-prefix batches."""

import math
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from huggingface_hub import CommitInfo
from peft import PeftModel
from torch import nn
from transformers import Trainer, TrainerControl
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from hf_bis.errors import InputError
from hf_bis.io.repo import Repo
from hf_bis.modeling.checkpoints import save_checkpoint
from hf_bis.modeling.engine.packing import Pack
from hf_bis.modeling.model import ProcessRewardModel, default_token_budget
from hf_bis.modeling.publishing import METRIC_NAMES, check_adapter_base, push_model_folder
from hf_bis.training.arguments import PRMTrainingArguments
from hf_bis.training.batches import BatchLoader, Collator, EvaluationBatches, MicroBatch, TrainingBatches
from hf_bis.training.evaluation import Solution, evaluation_metrics, solutions_in
from hf_bis.training.loss import summed_step_loss
from hf_bis.training.preparation import (
    check_evaluation,
    describe_run,
    inspect_rollouts,
    labelled_problems,
    prepare_model,
)
from hf_bis.training.progress import NoInputGradients, Progress
from hf_bis.training.resuming import check_restored, checkpoint_to_resume
from hf_bis.training.schedule import Schedule


class PRMTrainer(Trainer):
    """Trains a `ProcessRewardModel` in place. The loss of an update is the mean over all its steps, on all processes.

    Args:
        model: The reward model. It is `reward_model` here; `model` is its backbone, as `Trainer` expects.
        args: The arguments.
        train_dataset: A `Dataset` of rollouts in any layout that `load_rollouts` knows.
        eval_dataset: Such a dataset, the result of `load_problems`, or a dict of them.
        **trainer_kwargs: `callbacks`, `optimizers` and `optimizer_cls_and_kwargs`.
    """

    loss_is_scaled_for_ga = True
    control: TrainerControl

    def __init__(
        self,
        model: ProcessRewardModel,
        args: PRMTrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        **trainer_kwargs: Any,
    ) -> None:
        args = args or PRMTrainingArguments()
        if not isinstance(model, ProcessRewardModel) or not isinstance(args, PRMTrainingArguments):
            raise InputError("PRMTrainer takes a ProcessRewardModel and PRMTrainingArguments.")
        if unused := trainer_kwargs.keys() & {"data_collator", "compute_metrics", "compute_loss_func", "model_init"}:
            raise InputError(f"PRMTrainer builds its own batches, loss and metrics, and does not take {unused.pop()}.")
        if args.n_gpu > 1 and not getattr(model.backbone, "hf_device_map", None):
            warnings.warn("Training on one GPU. Start with torchrun or accelerate launch to use all.", stacklevel=2)
            args._n_gpu = 1
        self.reward_model, self.progress, self._for_resuming = model, Progress(), False
        self._rows = None if train_dataset is None else inspect_rollouts(train_dataset)
        if self._rows:
            torch.manual_seed(args.seed)
            prepare_model(model, args, self._rows.has_images)
        check_evaluation(eval_dataset, args)
        if trainer_kwargs.pop("processing_class", model.processor) is not model.processor:
            raise InputError("The processor belongs to the model; leave processing_class out.")
        super().__init__(model.backbone, args, None, train_dataset, eval_dataset, model.processor, **trainer_kwargs)
        self.add_callback(self.progress)
        self.add_callback(NoInputGradients())

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> TrainOutput:
        """Train. `resume_from_checkpoint=True` takes the last checkpoint that was written whole."""
        if self._rows is None:
            raise InputError("Training needs a train_dataset.")
        run = describe_run(self.train_dataset, self._rows, self.args)
        resume = checkpoint_to_resume(
            resume_from_checkpoint or self.args.resume_from_checkpoint, self.args.output_dir, run
        )
        if self.is_fsdp_enabled:
            # Deferring the reduction would keep every gradient whole on every GPU.
            self.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True
        record = self.reward_model.settings.training
        record.update(run)
        if not isinstance(self.model, PeftModel):
            self.reward_model.weights_changed()
        output = super().train(resume, **kwargs)
        if self.progress.rollouts and not self.progress.steps:
            limit = self.reward_model.settings.max_length
            raise InputError(f"Nothing was learned: no rollout's first step fits max_length={limit}. Raise it.")
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint:
            record.pop("metrics", None)
            for logs in self.state.log_history:
                if logs["step"] == self.state.best_global_step:
                    self._record_metrics(logs)
        self.model.eval()
        return output

    def get_train_dataloader(self) -> BatchLoader:
        assert self._rows is not None
        args, rows = self.args, self._rows.rows
        collator = self._collator(self._rows.has_images)
        batches = TrainingBatches(self.train_dataset, len(rows), collator, args.labels == "soft", args.label_threshold)
        groups = self._rows.questions if args.group_by_question else rows
        return self._loader(batches, rows, groups, args.rollouts_per_update, args.gradient_accumulation_steps)

    def get_resumed_dataloader(self, dataloader: BatchLoader, num_batches: int) -> BatchLoader:
        schedule = replace(dataloader.schedule, skip=num_batches)
        return BatchLoader(dataloader.dataset, schedule, dataloader.num_workers, dataloader.multiprocessing_context)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> BatchLoader:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        problems = labelled_problems(
            self.eval_dataset[data] if isinstance(data, str) else data, self.args.label_threshold
        )
        batches = EvaluationBatches(problems, self._collator(any(each.images for each in problems)))
        rows = np.arange(len(problems))
        return self._loader(batches, rows, rows, self.args.per_device_eval_batch_size * self.args.world_size, 1)

    def get_test_dataloader(self, test_dataset: Any) -> BatchLoader:
        raise InputError("Use trainer.evaluate(dataset) for metrics, and the model's add_scores for step scores.")

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[Any, int]:
        batches = [_checked(next(epoch_iterator)) for _ in range(num_batches)]
        own = [[each.steps, each.rollouts, sum(pack.num_tokens for pack in each.packs), each.cut] for each in batches]
        steps, *counts = self.accelerator.reduce(torch.tensor(own, device=device).sum(dim=0), "sum").tolist()
        self.progress.count(steps, *counts)
        self.reward_model.settings.training.pop("metrics", None)
        return [{"passes": self._passes(each, self._training_collator)} for each in batches], max(steps, 1)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        """Forward and backward for each pack of a micro-batch. Only the last may synchronise or step."""
        loss, synchronise = torch.zeros((), device=self.args.device), self.accelerator.sync_gradients
        for number, (pack, targets) in enumerate(inputs["passes"], start=1):
            last = number == len(inputs["passes"])
            self.accelerator.sync_gradients = synchronise and last
            with nullcontext() if last or self._sharded else self.accelerator.no_sync(model):
                pass_inputs = {"pack": pack, "targets": torch.from_numpy(targets)}
                loss += super().training_step(model, pass_inputs, num_items_in_batch).to(loss.device)
        if not loss.isfinite():
            raise InputError(
                f"The loss is {loss.item()} in update {self.state.global_step + 1}; lower the learning rate."
            )
        return loss

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *_: Any, num_items_in_batch: int) -> torch.Tensor:
        log_odds = self.reward_model.step_forward.log_odds(model, inputs["pack"])
        # Gradients are averaged over processes, and the count of steps is already over all of them.
        return summed_step_loss(log_odds, inputs["targets"]) * self.args.world_size / num_items_in_batch

    def evaluation_loop(self, dataloader: BatchLoader, *_: Any, metric_key_prefix: str, **__: Any) -> EvalLoopOutput:
        if self._sharded and self.optimizer is None:
            raise InputError(
                "With FSDP or DeepSpeed the model is set up by train(); use eval_on_start, or hf-bis eval."
            )
        model = (self.model_wrapped if self._sharded else self.model).eval()
        self.callback_handler.eval_dataloader = dataloader
        solutions: list[Solution] = []
        for batch in map(_checked, dataloader):
            for pack, targets in self._passes(batch, dataloader.dataset.collator):
                with torch.no_grad(), self.accelerator.autocast():
                    log_odds = self.reward_model.step_forward.log_odds(model, pack).cpu().numpy()
                solutions += solutions_in(pack, log_odds, targets, batch.sources)
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        solutions = gather_object(solutions)
        figures = evaluation_metrics(solutions, self.reward_model.settings.threshold)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in figures.items()}
        self._record_metrics(metrics)
        return EvalLoopOutput(None, None, metrics, len(solutions))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs | self.progress.report() if "loss" in logs else logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if _internal_call:
            self._for_resuming = True
            super().save_model(output_dir, _internal_call)
            return
        self._export(output_dir)
        if self.args.push_to_hub:
            self.push_to_hub()

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Check that the push at the end can work. The repo is created only then."""
        repo = self._repo(None, token, private, None)
        if isinstance(self.model, PeftModel):
            check_adapter_base(self.model.active_peft_config.base_model_name_or_path, repo)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        *,
        repo_id: str | None = None,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        base_model: str | None = None,
    ) -> CommitInfo | None:
        """Upload the model and its card to `repo_id`, `hub_model_id`, or a repo named as the output folder.

        A new repo is private. Checkpoints, logs and the pickled arguments are not uploaded.
        """
        repo = self._repo(repo_id, token, private, revision)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.args.output_dir) as folder:
            self._export(folder)
            if not self.is_world_process_zero():
                return None
            return push_model_folder(Path(folder), repo, commit_message=commit_message, base_model=base_model)

    def _export(self, output_dir: str | None) -> None:
        self._for_resuming = False
        if self.is_fsdp_enabled:
            # With a sharded state dict, `Trainer` would save nothing.
            self._save(output_dir, self.accelerator.get_state_dict(self.model))
        else:
            super().save_model(output_dir, _internal_call=True)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if self.args.should_save:
            model, folder = self.reward_model, Path(output_dir or self.args.output_dir)
            # An old state file would make a checkpoint that is being overwritten pass for whole.
            if self._for_resuming:
                (folder / "trainer_state.json").unlink(missing_ok=True)
            parts = (model.backbone, model.processor, model.settings)
            save_checkpoint(folder, *parts, state_dict=state_dict, for_resuming=self._for_resuming)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        check_restored(self.model, load_result)

    def _repo(self, repo_id: str | None, token: str | None, private: bool | None, revision: str | None) -> Repo:
        args = self.args
        return Repo(
            repo_id or args.hub_model_id or Path(args.output_dir).resolve().name,
            "model",
            private=args.hub_private_repo if private is None else private,
            token=token or args.hub_token,
            revision=revision or args.hub_revision,
        )

    def _collator(self, has_images: bool) -> Collator:
        model, args = self.reward_model, self.args
        budget = args.token_budget or default_token_budget(args.device)
        pixels = torch.bfloat16 if args.bf16 else torch.float32
        return Collator(model.encoder, model.step_forward.family, budget, has_images and args.world_size > 1, pixels)

    @property
    def _sharded(self) -> bool:
        return self.is_fsdp_enabled or self.is_deepspeed_enabled

    @property
    def _training_collator(self) -> Collator:
        return self.callback_handler.train_dataloader.dataset.collator

    def _loader(self, batches: Any, rows: np.ndarray, groups: np.ndarray, per_update: int, micro: int) -> BatchLoader:
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        schedule = Schedule(rows, groups, per_update, micro, args.world_size, args.process_index, seed)
        return BatchLoader(batches, schedule, args.dataloader_num_workers, args.dataloader_multiprocessing_context)

    def _passes(self, batch: MicroBatch, collator: Collator) -> list[tuple[Pack, np.ndarray]]:
        """The batch's packs and targets. With sharded weights, all processes must make equally many passes."""
        count = torch.tensor([max(len(batch.packs), 1)], device=self.args.device)
        missing = int(self.accelerator.gather(count).max() if self._sharded else count) - len(batch.packs)
        fillers = [(collator.filler, np.array([np.nan], np.float32)) for _ in range(missing)]
        return [*zip(batch.packs, batch.targets, strict=True), *fillers]

    def _record_metrics(self, logs: dict[str, float]) -> None:
        """Keep evaluation results for the card, until the weights change."""
        for prefix in [key.removesuffix("_overall_f1") for key in logs if key.endswith("_overall_f1")]:
            values = {
                name: logs[f"{prefix}_{name}"] for name in METRIC_NAMES if math.isfinite(logs[f"{prefix}_{name}"])
            }
            self.reward_model.settings.training.setdefault("metrics", {})[prefix] = values


def _checked(batch: MicroBatch | InputError) -> MicroBatch:
    if isinstance(batch, InputError):
        raise batch
    return batch
