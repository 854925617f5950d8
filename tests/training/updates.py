"""One SGD update, made by the trainer or by one plain pass per rollout. Run as a module, it is a rank of torchrun."""

import sys
from pathlib import Path
from unittest import mock

import torch

from benchmarks.plain_model import batch_inputs, plain_log_odds
from hf_bis import PRMTrainer, PRMTrainingArguments, ProcessRewardModel
from tests.samples import as_dataset, training_rows

SGD = {"optim": "sgd", "learning_rate": 0.1, "weight_decay": 0.0, "max_grad_norm": 0.0, "warmup_steps": 0}
SGD |= {"lr_scheduler_type": "constant", "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
DATASETS = {
    "mixed": training_rows(4, 3, images=lambda question: question % 3),
    # Whichever process gets the first question has no image at all.
    "one-without-images": training_rows(2, 3, images=lambda question: question),
    "one-idle": training_rows(1, 1),
}


def with_counts(rows):
    """The second step of each was never sampled."""
    return [row | {"mc_samples": [16 * (at != 1) for at in range(len(row["steps"]))]} for row in rows]


def plain_update(model, rows, frozen, target=lambda score: float(score > 0)):
    """The weights after one update on the mean loss over all steps."""
    inputs = [batch_inputs(model, [(row["question"], row["steps"], row["images"])]) for row in rows]
    log_odds = torch.cat([plain_log_odds(model, each)[0] for each in inputs])
    targets = torch.tensor([target(score) for row in rows for score in row["mc_scores"]])
    logits = torch.stack([log_odds, torch.zeros_like(log_odds)], dim=1)
    torch.nn.functional.cross_entropy(logits, torch.stack([targets, 1 - targets], dim=1)).backward()
    return {
        name: parameter.detach() - (0 if parameter.grad is None or frozen(name) else 0.1 * parameter.grad)
        for name, parameter in model.backbone.named_parameters()
    }


def in_tower(name):
    return ("visual." in name or "vision_" in name) and "merger" not in name and "embed_vision" not in name


def assert_same_weights(model, expected):
    for name, parameter in model.backbone.named_parameters():
        torch.testing.assert_close(
            parameter.detach(),
            expected[name],
            atol=2e-6 + 1e-5 * float(expected[name].detach().abs().max()),
            rtol=0,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def shard_on_the_cpu(trainer):
    """accelerate turns FSDP on only for accelerators, although FSDP2 itself runs on CPUs."""
    from accelerate import PartialState
    from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin

    state = trainer.accelerator.state
    # Every new handle on the state copies the type from the partial state again.
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args)
    if trainer.args.bf16:
        state.fsdp_plugin.set_mixed_precision("bf16")
    trainer.is_fsdp_enabled = True


def deepspeed_arguments(folder, **options):
    """accelerate starts DeepSpeed only on accelerators, although ZeRO itself runs on CPUs."""
    import deepspeed
    from accelerate import DistributedType, PartialState

    # Its shared-memory collectives would be compiled first.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    sizes = dict.fromkeys(
        ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
    )
    # No weight is so small that it stays whole.
    config = sizes | {
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5}
    }
    with (
        mock.patch("torch.accelerator.is_available"),
        mock.patch("transformers.training_args.is_torch_bf16_gpu_available"),
    ):
        return PRMTrainingArguments(str(folder), deepspeed=config, **options | {"use_cpu": False})


def make_trainer(mode, backbone, folder, rows, head=None, **options):
    options = SGD | {"rollouts_per_update": 12, "per_device_train_batch_size": 4, "token_budget": 120} | options
    if mode == "deepspeed":
        args = deepspeed_arguments(folder, **options)
    else:
        own = {"fsdp": True} if mode == "fsdp" else {"activation_checkpointing": True}
        args = PRMTrainingArguments(str(folder), **own | options)
    model = ProcessRewardModel.from_backbone(backbone, head=head, dtype="bfloat16" if args.bf16 else "float32")
    trainer = PRMTrainer(model, args, as_dataset(rows), as_dataset(DATASETS["mixed"][:9]))
    if mode == "fsdp":
        shard_on_the_cpu(trainer)
    return trainer


def run(mode, *arguments, resume=None, **options):
    trainer = make_trainer(mode, *arguments, **options)
    trainer.train(resume)
    weight = next(trainer.model.parameters())
    assert trainer.args.world_size == 2
    assert isinstance(weight, torch.distributed.tensor.DTensor) == (mode == "fsdp")
    assert hasattr(weight, "ds_tensor") == (mode == "deepspeed")
    if mode == "fsdp" and not options.get("lora_rank"):
        # Otherwise every process holds a float32 copy of the whole model in host memory.
        assert trainer.accelerator.state.fsdp_plugin.cpu_ram_efficient_loading
    trainer.evaluate()
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    return trainer


def check_soft_labels_stay_float32(backbone, folder, rows):
    rows = [row | {"mc_scores": [0.3] * len(row["steps"])} for row in rows]
    trainer = make_trainer("deepspeed", backbone, folder, rows, bf16=True, labels="soft")
    head = trainer.reward_model.head
    with mock.patch.object(head, "summed_loss", wraps=head.summed_loss) as loss:
        trainer.train()
    targets = torch.cat([call.args[1] for call in loss.call_args_list])
    assert set(targets[targets.isfinite()].tolist()) == {torch.tensor(0.3).item()}


def main(mode, output, *backbones):
    for backbone in map(Path, backbones):
        for name, rows in DATASETS.items():
            run(mode, backbone, Path(output, backbone.name, name), rows)
    rows = DATASETS["mixed"]
    longer = {"optim": "adamw_torch", "learning_rate": 1e-3, "rollouts_per_update": 4, "per_device_train_batch_size": 2}
    longer |= {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    whole_files = {"fsdp_config": {"state_dict_type": "FULL_STATE_DICT"}} if mode == "fsdp" else {}
    for name, first in {"default": {}, "whole-files": whole_files}.items() if whole_files else [("default", {})]:
        unbroken = Path(output, f"unbroken-{name}")
        run(mode, backbone, unbroken, rows, **longer | first)
        resumed = run(
            mode, backbone, Path(output, f"resumed-{name}"), rows, resume=str(unbroken / "checkpoint-2"), **longer
        )
        assert resumed.progress.rollouts == 4
    for rank in [None, 2][: 1 + (mode != "deepspeed")]:
        own, name = longer | {"head": "beta-binomial", "lora_rank": rank}, f"beta-binomial-{rank}"
        run(mode, backbone, Path(output, f"unbroken-{name}"), with_counts(rows), **own)
        resume = str(Path(output, f"unbroken-{name}", "checkpoint-2"))
        run(mode, backbone, Path(output, f"resumed-{name}"), with_counts(rows), resume=resume, **own)
    run(mode, backbone, Path(output, "counts"), with_counts(DATASETS["one-without-images"]), head="beta-binomial")
    if mode == "deepspeed":
        check_soft_labels_stay_float32(backbone, Path(output, "soft"), rows)
    else:
        for rank in (None, 2):
            run(mode, backbone, Path(output, f"mixed-precision-{rank}"), rows, bf16=True, lora_rank=rank)


if __name__ == "__main__":
    main(*sys.argv[1:])
