"""Budgets, recomputation and the dry run."""

import re
import shutil

import pytest
import torch

from benchmarks.random_models import random_backbone
from hf_bis import InputError, PRMTrainer, PRMTrainingArguments, ProcessRewardModel, load_rollouts
from hf_bis.training.memory_plan import MemoryPlan
from tests.samples import as_dataset, training_rows, write_corpus
from tests.training.updates import DATASETS, SGD, assert_same_weights, in_tower, plain_update


def figures(output):
    return dict(re.findall(r"^(\S.*?)  +(\S.*)$", output, re.MULTILINE))


@pytest.mark.parametrize(("room_for", "runs"), [(0, [1, 1, 1, 1]), (3, [2, 2, 2, 1]), (4, [2, 2, 2, 2])])
def test_only_the_layers_that_do_not_fit_run_again(room_for, runs, tmp_path, monkeypatch):
    def four_layers():
        backbone, processor = random_backbone("internvl")
        backbone.config.text_config.num_hidden_layers, backbone.config.text_config.layer_types = (
            4,
            ["full_attention"] * 4,
        )
        torch.manual_seed(0)
        return ProcessRewardModel(type(backbone)(backbone.config).eval(), processor)

    model, rows, calls = four_layers(), DATASETS["mixed"], []
    args = PRMTrainingArguments(str(tmp_path), token_budget=10**4, **SGD)
    (pack,) = next(iter(PRMTrainer(model, args, as_dataset(rows)).get_train_dataloader())).packs
    plan, loaded = MemoryPlan.of(model, args, 1), sum(each.nbytes for each in model.backbone.parameters())
    memory = plan.peak(pack.num_tokens, room_for, pack.attended_tokens) if room_for < 4 else 0
    monkeypatch.setattr("hf_bis.training.recomputation.free_memory", lambda _: memory - loaded)
    layers = model.backbone.get_decoder().layers
    for layer in layers:
        layer.input_layernorm.register_forward_pre_hook(lambda norm, _: calls.append(norm))
    PRMTrainer(model, args, as_dataset(rows)).train()
    assert [calls.count(layer.input_layernorm) for layer in layers] == runs
    assert not model.backbone.is_activation_checkpointing
    assert_same_weights(model, plain_update(four_layers(), rows, in_tower))


def test_the_launchers_fsdp_is_planned_as_that_of_the_arguments(tiny, tmp_path, monkeypatch):
    model, args = tiny("llama"), PRMTrainingArguments(str(tmp_path))
    sharded, whole = (
        MemoryPlan.of(model, PRMTrainingArguments(str(tmp_path), fsdp=True), 8),
        MemoryPlan.of(model, args, 8),
    )
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    assert MemoryPlan.of(model, args, 8) == sharded != whole


def test_running_out_of_memory_in_training_names_the_budget(tiny, tmp_path):
    def fail(_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    model = tiny("internvl")
    model.backbone.lm_head.weight.register_hook(fail)
    with pytest.raises(InputError, match="--token-budget"):
        PRMTrainer(model, PRMTrainingArguments(str(tmp_path), **SGD), as_dataset(training_rows())).train()


def test_a_dry_run_needs_no_weights_and_counts_what_the_run_does(cli, backbone_folder, tmp_path):
    write_corpus(tmp_path / "corpus")
    shutil.copytree(backbone_folder("qwen2_5_vl"), tmp_path / "shape", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = ["--dataset", "corpus", "--output-dir", "out", "--rollouts-per-update", "20", "--max-length", "170"]
    flags += ["--lora-rank", "2", "--token-budget", "999"]
    found = figures(cli("train", "--backbone", "shape", *flags, "--dry-run").stdout)
    assert not (tmp_path / "out").exists()
    for more, message in [
        ("--max-length=5", "max_length"),
        ("--resume-from-checkpoint", "no whole checkpoint"),
        ("--num-train-epochs=0", "above 0"),
        ("--metric-for-best-model=acc", "overall_f1"),
    ]:
        assert message in cli("train", "--backbone", "shape", *flags, "--dry-run", more, fails=True).stderr
    model = ProcessRewardModel.from_backbone(backbone_folder("qwen2_5_vl"), max_length=170)
    args = PRMTrainingArguments("out", rollouts_per_update=20, lora_rank=2, token_budget=999, use_cpu=True)
    trainer = PRMTrainer(model, args, load_rollouts("corpus"))
    assert found["updates"].startswith(f"{trainer.train().global_step} of")
    assert found["tokens computed"] == f"{trainer.progress.tokens:,}"
    assert int(found["rollouts cut at 170 tokens"]) == trainer.progress.cut > 0
    assert found["trained parameters"] == f"{trainer.get_num_trainable_parameters():,}"
    assert float(found["saving from sharing"].removesuffix("x")) > 1.5


def test_a_dry_run_fits_a_7b_model_to_each_card(cli, tmp_path):
    backbone, processor = random_backbone("qwen2_5_vl", full_size=True, device="meta")
    backbone.config.save_pretrained(tmp_path / "7b")
    processor.save_pretrained(tmp_path / "7b")
    write_corpus(tmp_path / "corpus")

    def estimate(*flags):
        common = ["--backbone", "7b", "--dataset", "corpus", "--output-dir", "out", "--dry-run"]
        return figures(cli("train", *common, *flags).stdout)

    lora, four_bit = estimate("--lora-rank", "16"), estimate("--lora-rank", "16", "--load-in-4bit")
    assert "too much" not in lora["24 GB"] and " 0 of 28" not in lora["24 GB"] and " 0 of 28" in lora["80 GB"]
    assert int(four_bit["24 GB"].split()[1]) < int(lora["24 GB"].split()[1])
    full, sharded = estimate(), estimate("--fsdp")
    assert "too much" in full["80 GB"] and "too much" not in sharded["4 x 80 GB"]
    assert sharded["disk for a checkpoint"] == "93.2 GB"
