"""Settings that should be equivalent give the update of one plain full batch."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from hf_bis import PRMTrainer, PRMTrainingArguments, ProcessRewardModel
from tests.samples import as_dataset
from tests.training.updates import DATASETS, SGD, assert_same_weights, in_tower, plain_update, with_counts

FAMILIES = ["qwen2_5_vl", "internvl"]
ROWS = DATASETS["mixed"]


def trained(model, folder, rows=ROWS, **options):
    PRMTrainer(model, PRMTrainingArguments(str(folder), **SGD | options), as_dataset(rows)).train()
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"token_budget": 100},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 12},
        {"rollouts_per_update": 12, "per_device_train_batch_size": 5, "group_by_question": False},
        {"activation_checkpointing": True},
        {"dataloader_num_workers": 2},
    ],
    ids=str,
)
def test_one_process(tiny, family, options, tmp_path):
    assert_same_weights(trained(tiny(family), tmp_path, **options), plain_update(tiny(family), ROWS, in_tower))


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5", "qwen3_vl", "idefics3"])
def test_other_families(tiny, family, tmp_path):
    assert_same_weights(trained(tiny(family), tmp_path), plain_update(tiny(family), ROWS, in_tower))


@pytest.mark.parametrize(
    ("options", "target"),
    [({"labels": "soft"}, float), ({"label_threshold": 0.0625}, lambda score: float(score > 0.0625))],
)
def test_labels(tiny, options, target, tmp_path):
    expected = plain_update(tiny("internvl"), ROWS, in_tower, target)
    assert_same_weights(trained(tiny("internvl"), tmp_path, **options), expected)


def test_an_unfrozen_tower_trains(tiny, tmp_path):
    expected = plain_update(tiny("internvl"), ROWS, lambda _: False)
    assert_same_weights(trained(tiny("internvl"), tmp_path, freeze_vision_tower=False), expected)


def test_checkpointing_sends_no_gradient_through_a_frozen_tower(tiny, tmp_path):
    model, needs_gradient = tiny("internvl"), []
    model.backbone.model.vision_tower.register_forward_hook(
        lambda *call: needs_gradient.append(call[2][0].requires_grad)
    )
    trained(model, tmp_path, activation_checkpointing=True)
    assert needs_gradient and not any(needs_gradient)


@pytest.mark.parametrize("mode", ["ddp", "fsdp", "deepspeed"])
def test_two_processes(tiny, backbone_folder, mode, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    launch += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [*launch, "-m", "tests.training.updates", mode, tmp_path, *map(backbone_folder, FAMILIES)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-6000:]
    for family in FAMILIES:
        for name, rows in DATASETS.items():
            model = ProcessRewardModel.from_pretrained(tmp_path / family / name, dtype="float32", device_map="cpu")
            assert_same_weights(model, plain_update(tiny(family), rows, in_tower))
            recorded = model.settings.training["metrics"]["eval"]["loss"]
            alone = PRMTrainer(model, PRMTrainingArguments(str(tmp_path), **SGD)).evaluate(as_dataset(ROWS[:9]))
            assert recorded == pytest.approx(alone["eval_loss"], abs=1e-5)
    for unbroken in tmp_path.glob("unbroken-*"):
        resumed = tmp_path / unbroken.name.replace("unbroken", "resumed")
        files = [path.name for path in unbroken.glob("*.safetensors")]
        assert len(files) == 1 + ("beta" in unbroken.name)
        for name in files:
            torch.testing.assert_close(*(load_file(each / name) for each in (unbroken, resumed)))
    alone = trained(
        tiny(FAMILIES[-1], head="beta-binomial"), tmp_path / "alone", with_counts(DATASETS["one-without-images"])
    )
    assert alone.head.own_weights()["weight"].any()
    assert_same_weights(
        ProcessRewardModel.from_pretrained(tmp_path / "counts"), dict(alone.backbone.named_parameters())
    )
    for folder in tmp_path.glob("mixed-precision-*"):
        (weights,) = map(load_file, folder.glob("*.safetensors"))
        assert {each.dtype for name, each in weights.items() if "language" in name} == {torch.float32}
        model = ProcessRewardModel.from_pretrained(folder)
        recorded = model.settings.training["metrics"]["eval"]["loss"]
        measured = PRMTrainer(model, PRMTrainingArguments(str(tmp_path), **SGD)).evaluate(as_dataset(ROWS[:9]))
        assert recorded == pytest.approx(measured["eval_loss"], abs=0.02)
