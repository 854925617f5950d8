"""One SGD update, made by the trainer or by one plain pass per rollout. Run as a module, it is a rank of torchrun."""

import sys
from pathlib import Path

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
    return ("visual." in name or "vision_" in name) and "merger" not in name


def assert_same_weights(model, expected):
    for name, parameter in model.backbone.named_parameters():
        torch.testing.assert_close(
            parameter.detach(),
            expected[name],
            atol=2e-6 + 1e-5 * float(expected[name].abs().max()),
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
    trainer.is_fsdp_enabled = True


def main(mode, output, *backbones):
    for backbone in map(Path, backbones):
        for name, rows in DATASETS.items():
            model = ProcessRewardModel.from_backbone(backbone, dtype="float32")
            options = (
                {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}
                if mode == "fsdp"
                else {"activation_checkpointing": True}
            )
            folder = Path(output, backbone.name, name)
            args = PRMTrainingArguments(
                str(folder), rollouts_per_update=12, per_device_train_batch_size=4, token_budget=120, **SGD, **options
            )
            trainer = PRMTrainer(model, args, as_dataset(rows), as_dataset(DATASETS["mixed"][:9]))
            if mode == "fsdp":
                shard_on_the_cpu(trainer)
            trainer.train()
            assert args.world_size == 2
            assert isinstance(next(model.backbone.parameters()), torch.distributed.tensor.DTensor) == (mode == "fsdp")
            trainer.evaluate()
            trainer.save_model()
            trainer.accelerator.wait_for_everyone()


if __name__ == "__main__":
    main(*sys.argv[1:])
