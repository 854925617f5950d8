"""`PRMTrainer`: a `transformers.Trainer` on packed, shared-prefix batches."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from peft import LoraConfig, PeftModel
from torch import nn
from transformers import TrainerControl
from transformers.trainer_utils import EvalLoopOutput, TrainOutput
from transformers.training_args import ParallelMode

from hf_bis.errors import InputError
from hf_bis.modeling.devices import naming_the_budget, without_planned_attention
from hf_bis.modeling.engine.packing import Pack
from hf_bis.modeling.heads import BetaBinomialHead
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.training.arguments import PRMTrainingArguments
from hf_bis.training.batches import Collator, MicroBatch
from hf_bis.training.evaluation import SolutionOutputs, evaluation_metrics, evaluation_set, solutions_in
from hf_bis.training.loaders import BatchLoader, EvaluationBatches, evaluation_loader, training_loader
from hf_bis.training.optimizers import own_optimizer_settings, without_idle_start
from hf_bis.training.output_folder import FolderLock, check_disk, check_holds_no_other_run
from hf_bis.training.preparation import (
    adapters_leave_casting_to_autocast,
    keep_trained_weights_in_float32,
)
from hf_bis.training.progress import Progress
from hf_bis.training.recomputation import Recomputation
from hf_bis.training.resuming import checkpoint_to_resume, match_fsdp_format
from hf_bis.training.run_record import RecordKeeper, describe_run
from hf_bis.training.saving import SavingTrainer
from hf_bis.training.start import set_up_run


class PRMTrainer(SavingTrainer):
    """Trains a `ProcessRewardModel` in place. The loss of an update is the mean over all its steps, on all processes.

    Args:
        model: The reward model. It is `reward_model` here; `model` is its backbone, as `Trainer` expects.
        args: The arguments. The trainer works on a copy, `trainer.args`.
        train_dataset: A `Dataset` of rollouts in any layout that `load_rollouts` knows.
        eval_dataset: Such a dataset, the result of `load_problems`, or a dict of them.
        peft_config: Train an adapter with these options, in place of `lora_rank`.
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
        *,
        peft_config: LoraConfig | None = None,
        **trainer_kwargs: Any,
    ) -> None:
        args = copy.copy(args or PRMTrainingArguments())
        if not isinstance(model, ProcessRewardModel) or not isinstance(args, PRMTrainingArguments):
            raise InputError("PRMTrainer takes a ProcessRewardModel and PRMTrainingArguments.")
        if unused := trainer_kwargs.keys() & {"data_collator", "compute_metrics", "compute_loss_func", "model_init"}:
            raise InputError(f"PRMTrainer builds its own batches, loss and metrics, and does not take {unused.pop()}.")
        if trainer_kwargs.pop("processing_class", model.processor) is not model.processor:
            raise InputError("The processor belongs to the model; leave processing_class out.")
        if args.fsdp and args.parallel_mode != ParallelMode.DISTRIBUTED:
            raise InputError("fsdp needs several processes; start them with torchrun or accelerate launch.")
        if args.n_gpu > 1 and len({each.device for each in model.backbone.parameters()}) == 1:
            warnings.warn("Training on one GPU. Start with torchrun or accelerate launch to use all.", stacklevel=2)
            args._n_gpu = 1
        if args.ddp_find_unused_parameters is None:
            # Fillers make every pass use the projector and the language model. Other parts may lie idle.
            args.ddp_find_unused_parameters = model.engine.family.sharing != "packed" or not args.freeze_vision_tower
        self._rows, self._evaluation_sets = set_up_run(model, args, train_dataset, eval_dataset, peft_config)
        self.reward_model = model
        super().__init__(model.backbone, args, None, train_dataset, eval_dataset, model.processor, **trainer_kwargs)
        self.output_lock = FolderLock(Path(args.output_dir), is_writer=self.is_world_process_zero())
        self.progress, self._record = Progress(), RecordKeeper(model)
        self._recomputation = Recomputation(model, args, self.accelerator)
        self._own_optimizer = own_optimizer_settings(self)
        for callback in (self.progress, self._record, self._recomputation):
            self.add_callback(callback)

    @property
    def token_budget(self) -> int:
        """The tokens in a pass: the arguments' budget, or else what suits the device."""
        return self._recomputation.token_budget

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> TrainOutput:
        """Train. `resume_from_checkpoint=True` takes the last checkpoint that was written whole."""
        if self._rows is None:
            raise InputError("Training needs a train_dataset.")
        args, wanted = self.args, resume_from_checkpoint or self.args.resume_from_checkpoint
        self._record.run = describe_run(self._rows, self.reward_model, args, self._own_optimizer)
        autocast = args.mixed_precision != "no" and not self._sharded
        with self.output_lock.held(), adapters_leave_casting_to_autocast(self.model) if autocast else nullcontext():
            resume = checkpoint_to_resume(wanted, args.output_dir, self.reward_model, self._record.run)
            check_holds_no_other_run(Path(args.output_dir), resume)
            if args.should_save:
                updates = self.get_train_dataloader().schedule.updates(args.num_train_epochs, args.max_steps)
                check_disk(self.reward_model, args, updates)
            self.restore_head(resume)
            self._set_up_precision_and_sharding(resume)
            output = super().train(resume, **kwargs)
            self.restore_head(self.state.best_model_checkpoint if args.load_best_model_at_end else None)
        if self.progress.rollouts and not self.progress.steps:
            limit = self.reward_model.settings.max_length
            raise InputError(f"Nothing was learned: no rollout's first step fits max_length={limit}. Raise it.")
        self.model.eval()
        return output

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        if self.lr_scheduler is None:
            stock = super().create_scheduler(num_training_steps, optimizer)
            self.lr_scheduler: Any = without_idle_start(stock, self.args.get_warmup_steps(num_training_steps))
        return self.lr_scheduler

    def get_train_dataloader(self) -> BatchLoader:
        assert self._rows is not None
        return training_loader(
            self._rows, self._collator(self._rows.has_images, self.reward_model.has_uncertainty), self.args
        )

    def get_resumed_dataloader(self, dataloader: BatchLoader, num_batches: int) -> BatchLoader:
        return replace(dataloader, schedule=replace(dataloader.schedule, skip=num_batches))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> BatchLoader:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if data is None:
            raise InputError("Evaluating needs an eval_dataset.")
        checked = next((checked for given, checked in self._evaluation_sets if given is data), None)
        checked = checked or evaluation_set(data, self.args.label_threshold, self._rows.pool if self._rows else None)
        collator = self._collator(any(each.images for each in checked.problems))
        return evaluation_loader(EvaluationBatches(checked, collator), self.args)

    def get_test_dataloader(self, test_dataset: Any) -> BatchLoader:
        raise InputError("Use trainer.evaluate(dataset) for metrics, and the model's add_scores for step scores.")

    def get_batch_samples(
        self, epoch_iterator: Iterator[MicroBatch], num_batches: int, device: torch.device
    ) -> tuple[Any, int]:
        batches = [next(epoch_iterator) for _ in range(num_batches)]
        own = [[each.steps, each.rollouts, sum(pack.num_tokens for pack in each.packs), each.cut] for each in batches]
        steps, *counts = self.accelerator.reduce(torch.tensor(own, device=device).sum(dim=0), "sum").tolist()
        self.progress.count(steps, *counts)
        collator = self.callback_handler.train_dataloader.dataset.collator
        return [{"passes": self._passes(each, collator)} for each in batches], max(steps, 1)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        """Forward and backward for each pack of a micro-batch. Only the last may synchronise or step."""
        loss, synchronise = torch.zeros((), device=self.args.device), self.accelerator.sync_gradients
        for number, (pack, targets) in enumerate(inputs["passes"], start=1):
            last = number == len(inputs["passes"])
            self.accelerator.sync_gradients = synchronise and last
            self._recomputation.before_pass(pack)
            deferring = nullcontext() if last or self._sharded else self.accelerator.no_sync(model)
            with deferring, without_planned_attention(), naming_the_budget(pack.num_tokens, self.token_budget):
                # As an array, because `Trainer` would cast a tensor of soft labels to DeepSpeed's 16 bits.
                pass_inputs = {"pack": pack, "targets": targets}
                loss += super().training_step(model, pass_inputs, num_items_in_batch).to(loss.device)
        if not loss.isfinite():
            raise InputError(
                f"The loss is {loss.item()} in update {self.state.global_step + 1}; lower the learning rate."
            )
        return loss

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *_: Any, num_items_in_batch: int) -> torch.Tensor:
        outputs = self.reward_model.engine(model, inputs["pack"])
        head, targets = self.reward_model.head, torch.from_numpy(inputs["targets"])
        if isinstance(head, BetaBinomialHead):
            loss = head.count_loss(outputs, targets, self.args.evidence_weight)
        else:
            loss = head.summed_loss(outputs, targets)
        # Gradients are averaged over processes, and the count of steps is already over all of them.
        return loss * self.args.world_size / num_items_in_batch

    def evaluation_loop(self, dataloader: BatchLoader, *_: Any, metric_key_prefix: str, **__: Any) -> EvalLoopOutput:
        if self._sharded and self.optimizer is None:
            raise InputError(
                "With FSDP or DeepSpeed the model is set up by train(); use eval_on_start, or hf-bis eval."
            )
        assert isinstance(dataloader.dataset, EvaluationBatches)
        reward_model, module = self.reward_model, self.model_wrapped if self._sharded else self.model
        module.eval()
        runner = replace(reward_model.runner(self.token_budget), module=module)
        self.callback_handler.eval_dataloader = dataloader
        solutions: list[SolutionOutputs] = []
        for batch in dataloader:
            for pack, targets in self._passes(batch, dataloader.dataset.collator):
                with self.accelerator.autocast():
                    solutions += solutions_in(pack, runner(pack), targets, batch.sources)
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        solutions = gather_object(solutions)
        figures = evaluation_metrics(solutions, reward_model.head, reward_model.settings.threshold)
        if trained_on := dataloader.dataset.data.trained_on:
            figures["trained_on"] = trained_on
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in figures.items()}
        self._record.add_metrics(metrics)
        return EvalLoopOutput(None, None, metrics, len(solutions))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs | self.progress.report() if "loss" in logs else logs, start_time)

    @property
    def _sharded(self) -> bool:
        return self.is_fsdp_enabled or self.is_deepspeed_enabled

    def _set_up_precision_and_sharding(self, resume: str | None) -> None:
        # DeepSpeed keeps its own float32 copy of the weights. For FSDP in mixed precision, accelerate makes one.
        if not self.is_deepspeed_enabled and not (self.is_fsdp_enabled and self.args.mixed_precision != "no"):
            keep_trained_weights_in_float32(self.reward_model, self.args)
        if not self.is_fsdp_enabled:
            return
        plugin = self.accelerator.state.fsdp_plugin
        # Deferring the reduction would keep every gradient whole on every GPU.
        self.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True
        chosen = "cpu_ram_efficient_loading" in (self.args.fsdp_config or {})
        if plugin.fsdp_version == 2 and not chosen and not isinstance(self.model, PeftModel):
            # Only the first process then holds that copy. As an argument this would also set a variable in the
            # environment, under which every later model loads without weights in the other processes.
            plugin.cpu_ram_efficient_loading = True
        match_fsdp_format(plugin, resume)

    def _collator(self, has_images: bool, counts: bool = False) -> Collator:
        model, args = self.reward_model, self.args
        return Collator(
            model.prompt_format,
            model.engine.family,
            self.token_budget,
            always_images=has_images and args.world_size > 1,
            pixel_dtype=torch.bfloat16 if args.bf16 else torch.float32,
            pin_for=args.device if args.dataloader_pin_memory and args.device.type == "cuda" else None,
            counts=counts,
        )

    def _passes(self, batch: MicroBatch, collator: Collator) -> list[tuple[Pack, np.ndarray]]:
        """The batch's packs and targets. With sharded weights, all processes must make equally many passes."""
        count = max(len(batch.packs), 1)
        if self._sharded:
            count = int(self.accelerator.gather(torch.tensor([count], device=self.args.device)).max())
        fillers = [(collator.filler, collator.no_target) for _ in range(count - len(batch.packs))]
        return [*zip(batch.packs, batch.targets, strict=True), *fillers]
