"""What a run asks of a GPU, as far as a CPU can see it."""

from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import pytest
import torch

from hf_bis import PRMTrainer, PRMTrainingArguments, Problem, ProcessRewardModel
from hf_bis.modeling.devices import default_device, without_planned_attention
from hf_bis.modeling.memory import CUDA_BUDGET, TokenBytes, scoring_budget
from tests.samples import as_dataset, picture, training_rows, write_jsonl
from tests.training.test_trainer import arguments

ROWS = as_dataset(training_rows())


@pytest.mark.parametrize("wanted", [True, False])
def test_pixels_are_pinned_for_this_processs_gpu_when_asked(tiny, wanted, tmp_path):
    trainer, gpu = (
        PRMTrainer(tiny("internvl"), arguments(tmp_path), ROWS),
        torch.device("cuda:3"),
    )
    trainer.args.dataloader_pin_memory = wanted
    with (
        mock.patch.object(PRMTrainingArguments, "device", gpu),
        mock.patch("torch.cuda.device") as on_device,
        mock.patch.object(torch.Tensor, "pin_memory") as pin,
    ):
        prefix = next(iter(trainer.get_train_dataloader())).packs[0].branches[0].prefix
    assert (prefix.image_inputs["pixel_values"] is pin.return_value) == wanted
    assert {call.args for call in on_device.call_args_list} == ({(gpu,)} if wanted else set())


def test_apples_gpu_scores_and_gets_a_budget_for_its_memory(tiny, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    monkeypatch.setattr("torch.mps.current_allocated_memory", lambda: 0)
    sizes, budgets = replace(TokenBytes.of(tiny("llama").backbone.config, torch.float32), working=10**6), []
    for memory in (2 * 10**9, 10**12):
        monkeypatch.setattr("torch.mps.recommended_max_memory", lambda memory=memory: memory)
        budgets.append(scoring_budget(sizes, torch.device(default_device())))
    assert default_device() == "mps"
    assert budgets[0] < budgets[1] < CUDA_BUDGET


@pytest.mark.parametrize(
    ("family", "options", "searches"),
    [("qwen2_5_vl", {}, False), ("qwen2_5_vl", {"ddp_find_unused_parameters": True}, True), ("gemma4", {}, True)],
)
def test_ddp_searches_for_unused_parameters_only_where_there_can_be_some(tiny, family, options, searches, tmp_path):
    trainer = PRMTrainer(tiny(family), arguments(tmp_path, **options), ROWS)
    assert trainer.args.ddp_find_unused_parameters is searches


def test_no_pass_leaves_attention_to_cudnn(tiny, tmp_path):
    model, allowed = tiny("internvl"), []
    layer = model.backbone.get_decoder().layers[0]
    layer.register_forward_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    model.score("Q?", ["a"], images=[picture()])
    list(model.hidden_states([Problem("Q?", ["a"])]))
    PRMTrainer(model, arguments(tmp_path), ROWS).train()
    assert len(allowed) > 2 and not any(allowed)
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_passes_that_overlap_in_time_give_cudnn_back():
    first, second = ExitStack(), ExitStack()
    for each in (first, second):
        each.enter_context(without_planned_attention())
    for each in (first, second):
        each.close()
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_an_adapter_in_float16_gets_a_float16_base(cli, backbone_folder, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", [row | {"images": []} for row in training_rows()])
    flags = ["--backbone", backbone_folder("llama"), "--dataset", "rows.jsonl", "--output-dir", "out", "--dry-run"]
    with mock.patch.object(ProcessRewardModel, "from_backbone", wraps=ProcessRewardModel.from_backbone) as load:
        cli("train", *flags, "--fp16", "--lora-rank", "2")
        cli("train", *flags, "--fp16")
    assert [call.kwargs.get("dtype") for call in load.call_args_list] == ["float16", None]


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_parts_that_only_sound_reaches_do_not_train(tiny, lora_rank, tmp_path):
    model = tiny("gemma4")
    model.backbone.base_model.audio_tower = torch.nn.Sequential(torch.nn.Linear(4, 4))
    PRMTrainer(model, arguments(tmp_path, lora_rank=lora_rank), ROWS)
    audio = [each for name, each in model.backbone.named_parameters() if "audio" in name]
    assert len(audio) == 2 and not any(each.requires_grad for each in audio)
