"""A run does what its arguments say, and the model says only what is true of its own weights."""

import copy
import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import Trainer, TrainerCallback

from hf_bis import InputError, PRMTrainer, ProcessRewardModel
from hf_bis.training.output_folder import disk_needed
from hf_bis.training.saving import SavingTrainer
from tests.samples import as_dataset, flat, training_rows, write_jsonl
from tests.training.test_trainer import arguments

ROWS = training_rows(images=lambda _: 0)
OTHERS = [row | {"question": f"Other {row['question']}"} for row in ROWS]


def trained(model, folder, resume=None, peft_config=None, **options):
    trainer = PRMTrainer(
        model, arguments(folder, **options), as_dataset(ROWS), as_dataset(OTHERS), peft_config=peft_config
    )
    trainer.train(resume)
    return trainer


def card(trainer):
    trainer.create_model_card()
    return Path(trainer.args.output_dir, "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("schedule", ["cosine", "linear", "constant_with_warmup", "polynomial"])
@pytest.mark.parametrize(("updates", "start"), [(1, [1]), (60, [1 / 3, 2 / 3, 1])])
def test_the_first_update_is_not_lost_to_warm_up(tiny, schedule, updates, start, tmp_path):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == 3

    model = tiny("llama")
    before = model.score("Q?", ["a"])
    if schedule == "polynomial" and updates == 1:
        updates, start = 2, [1, 1]
    args = arguments(tmp_path, max_steps=updates, lr_scheduler_type=schedule)
    trainer = PRMTrainer(model, args, as_dataset(ROWS), callbacks=[Stop])
    trainer.train()
    assert [logs["learning_rate"] / 1e-5 for logs in trainer.state.log_history[:-1]] == pytest.approx(start)
    assert model.score("Q?", ["a"]) != before


def test_the_recorded_rank_is_the_adapters(tiny, tmp_path):
    for options in ({"lora_rank": 16}, {"lora_rank": 4, "lora_alpha": 4}):
        with pytest.raises(InputError, match="has an adapter with"):
            trained(tiny("llama").add_lora(4), tmp_path, **options)
    with pytest.raises(InputError, match="needs lora_rank"):
        trained(tiny("llama"), tmp_path, lora_alpha=4)
    with pytest.raises(InputError, match="not both"):
        trained(tiny("llama"), tmp_path, lora_rank=4, peft_config=LoraConfig())
    for trainer in (
        trained(tiny("llama").add_lora(4, alpha=3), tmp_path),
        trained(tiny("llama"), tmp_path, peft_config=LoraConfig(r=4, lora_alpha=3)),
    ):
        assert trainer.reward_model.settings.training["arguments"] == {"lora_rank": 4, "lora_alpha": 3}


def test_the_recorded_rate_is_the_optimizers(tiny, tmp_path):
    model = tiny("llama")
    made = {"optimizers": (torch.optim.SGD(model.backbone.parameters(), lr=0.5), None)}
    for own, rate in [(made, 0.5), ({"optimizer_cls_and_kwargs": (torch.optim.SGD, {})}, 1e-3)]:
        trainer = PRMTrainer(model, arguments(tmp_path), as_dataset(ROWS), **own)
        trainer.train()
        recorded = model.settings.training["arguments"]
        assert (recorded["optim"], recorded["learning_rate"]) == ("SGD", rate)
        assert trainer.state.log_history[0]["learning_rate"] == rate


def test_resuming_refuses_what_the_checkpoint_would_overrule(tiny, tmp_path):
    trained(tiny("llama"), tmp_path, save_strategy="epoch", lora_rank=2)
    for name, value in {"learning_rate": 1e-3, "weight_decay": 0.0, "adam_beta2": 0.9, "lora_rank": 4}.items():
        with pytest.raises(InputError, match=f"other {name}"):
            trained(tiny("llama"), tmp_path, True, **{"lora_rank": 2, name: value})
    assert trained(tiny("llama").add_lora(2), tmp_path, True, num_train_epochs=2).progress.rollouts == len(ROWS)


@pytest.mark.parametrize(("then", "now"), [(0, None), (None, 0)])
def test_a_data_seed_of_zero_is_another_order_than_none(tiny, tmp_path, then, now):
    trained(tiny("llama"), tmp_path, save_strategy="epoch", data_seed=then)
    with pytest.raises(InputError, match="other data_seed"):
        trained(tiny("llama"), tmp_path, True, data_seed=now)


def test_resuming_refuses_another_base_or_adapter(tiny, backbone_folder, tmp_path):
    trained(tiny("llama"), tmp_path / "run", save_strategy="epoch", peft_config=LoraConfig())
    other = ProcessRewardModel.from_backbone(shutil.copytree(backbone_folder("llama"), tmp_path / "other"))
    for message, model, options in [
        ("weights under its adapter", other, {}),
        ("load_in_4bit", tiny("llama", load_in_4bit=True), {}),
        ("target_modules", tiny("llama"), {"target_modules": ["q_proj"]}),
        ("use_rslora", tiny("llama"), {"use_rslora": True}),
    ]:
        with pytest.raises(InputError, match=f"other {message}"):
            trained(model, tmp_path / "run", True, LoraConfig(**options))


def test_a_new_adapter_points_at_the_merged_weights_once_they_are_saved(tiny, tmp_path):
    model = trained(tiny("llama"), tmp_path / "first", lora_rank=4, learning_rate=0.01).reward_model.merge_lora()
    with pytest.warns(UserWarning, match="not stored anywhere"):
        trained(copy.deepcopy(model), tmp_path / "unsaved", lora_rank=2)
    model.save_pretrained(tmp_path / "merged")
    assert "lora_rank" not in model.add_lora(2).settings.training["arguments"]
    trained(model, tmp_path / "second", learning_rate=0.01).save_model()
    loaded = ProcessRewardModel.from_pretrained(tmp_path / "second")
    assert loaded.score("Q?", ["a"])[0] == pytest.approx(model.score("Q?", ["a"])[0], abs=1e-5)


def test_a_checkpoint_that_lacks_weights_is_not_resumed(tiny, tmp_path):
    trained(tiny("llama"), tmp_path, save_strategy="epoch")
    path = tmp_path / "checkpoint-1" / "model.safetensors"
    save_file({name: each for name, each in load_file(path).items() if name != "model.norm.weight"}, path)
    with pytest.raises(InputError, match=r"does not restore 1 weights, such as model\.norm\.weight"):
        trained(tiny("llama"), tmp_path, True, num_train_epochs=2)


def test_thresholds_and_metrics_belong_to_their_weights(tiny, tmp_path):
    model = tiny("llama")
    trainer = trained(model, tmp_path)
    trainer.evaluate()
    model.settings.threshold = 0.01
    assert '"eval" at threshold 0.5.' in card(trainer) and "at least 0.01 is predicted right" in card(trainer)
    with pytest.raises(InputError, match="no whole checkpoint"):
        trained(model, tmp_path, True, learning_rate=0.1)
    assert (model.settings.threshold, model.settings.training["arguments"]) == (0.01, {})
    with pytest.warns(UserWarning, match="threshold 0.01 belonged to the weights before"):
        trained(model, tmp_path)
    assert model.settings.threshold == 0.5 and "metrics" not in model.settings.training


def test_evaluating_on_training_questions_is_said_and_recorded(tiny, tmp_path):
    model, rows = tiny("internvl"), training_rows()
    other_pictures = [row | {"images": rows[0]["images"]} for row in rows[6:]]
    with pytest.warns(UserWarning, match="2 of the 4 evaluation questions are in the training set"):
        trainer = PRMTrainer(model, arguments(tmp_path), as_dataset(rows), as_dataset(rows[:6] + other_pictures))
    assert trainer.evaluate()["eval_trained_on"] == 0.5
    assert "trained on 50% of its questions" in card(trainer)


def test_arguments_serve_a_second_trainer(tiny, tmp_path):
    args = arguments(tmp_path, metric_for_best_model="auc", eval_strategy="epoch")
    before, rows = args.to_dict(), as_dataset(ROWS)
    PRMTrainer(tiny("llama"), args, rows, {"a": as_dataset(OTHERS)}).train()
    PRMTrainer(tiny("llama"), args, rows, as_dataset(OTHERS)).train()
    assert args.to_dict() == before


def test_a_run_destroys_no_model_and_no_other_run(tiny, backbone_folder, tmp_path):
    backbone = shutil.copytree(backbone_folder("llama"), tmp_path / "backbone")
    with pytest.raises(InputError, match="that this run starts from"):
        trained(ProcessRewardModel.from_backbone(backbone), backbone / ".." / "backbone")
    with pytest.raises(InputError, match=r"holds model\.safetensors"):
        trained(tiny("llama"), backbone)
    for name in ("first", "second"):
        trained(tiny("llama"), tmp_path / name, save_strategy="epoch")
    for resume in (None, str(tmp_path / "second" / "checkpoint-1")):
        with pytest.raises(InputError, match="checkpoints of an earlier run"):
            trained(tiny("llama"), tmp_path / "first", resume)


def test_two_runs_on_one_folder_are_refused(tiny, backbone_folder, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", ROWS)
    flags = [
        "--backbone",
        backbone_folder("llama"),
        "--dataset",
        tmp_path / "rows.jsonl",
        "--output-dir",
        tmp_path / "out",
    ]
    refusals = []

    class Intrude(TrainerCallback):
        def on_step_end(self, *_, **__):
            command = [sys.executable, "-m", "hf_bis", "train", *flags]
            refusals.append(subprocess.run(command, capture_output=True, text=True).stderr)

    PRMTrainer(tiny("llama"), arguments(tmp_path / "out"), as_dataset(ROWS), callbacks=[Intrude]).train()
    assert "Error: Another run is writing to" in refusals[0]
    trained(tiny("llama"), tmp_path / "out")


@pytest.mark.parametrize("lora_rank", [None, 32])
def test_the_disk_is_checked_first_against_what_the_run_writes(tiny, lora_rank, tmp_path, monkeypatch):
    options = {"save_strategy": "steps", "save_steps": 1, "max_steps": 4, "lora_rank": lora_rank}
    trainer = trained(tiny("llama"), tmp_path / "a", **options)
    checkpoint, peak = disk_needed(trainer.reward_model, trainer.args, 4)
    assert checkpoint == pytest.approx(sum(each.stat().st_size for each in tmp_path.glob("a/*-4/*")), rel=0.1)
    assert peak == 3 * checkpoint
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=peak - 1))
    with pytest.raises(InputError, match="--save-total-limit"):
        trained(tiny("llama"), tmp_path / "b", **options)
    assert not list(tmp_path.glob("b/checkpoint*"))


def test_a_script_without_a_main_guard_trains_where_processes_do_not_fork(backbone_folder, tmp_path):
    (tmp_path / "script.py").write_text(
        "import multiprocessing; multiprocessing.set_start_method('spawn', force=True)\n"
        "from hf_bis import PRMTrainer, PRMTrainingArguments, ProcessRewardModel\n"
        "from tests.samples import as_dataset, training_rows\n"
        f"model = ProcessRewardModel.from_backbone({str(backbone_folder('qwen2_5_vl'))!r})\n"
        "args = PRMTrainingArguments('out', dataloader_num_workers=4, rollouts_per_update=2)\n"
        "print('updates', PRMTrainer(model, args, as_dataset(training_rows())).train().global_step)\n"
    )
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.endswith("updates 6\n"), result.stderr


def test_the_command_continues_an_adapter_on_a_four_bit_base(cli, backbone_folder, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", ROWS)
    common = ["train", "--dataset", "rows.jsonl", "--learning-rate", ".01", "--use-cpu"]
    first = [*common, "--backbone", backbone_folder("llama"), "--output-dir", "first", "--load-in-4bit"]
    assert "--lora-rank" in cli(*first, fails=True).stderr
    cli(*first, "--peft-config", "{r: 2, use_rslora: true}")
    result = cli(*common, "--backbone", "first", "--output-dir", "second", "--eval-dataset", "rows.jsonl")
    assert "100% of its questions were trained on" in result.stdout
    models = [ProcessRewardModel.from_pretrained(name) for name in ("first", "second")]
    assert models[1].settings.quantization["bnb_4bit_quant_type"] == "nf4"
    assert "metrics" in models[1].settings.training
    assert "metrics" not in ProcessRewardModel.from_pretrained("second", load_in_4bit=False).settings.training
    assert json.loads((tmp_path / "second" / "adapter_config.json").read_bytes())["use_rslora"]
    assert flat(models[0].score("Q?", ["a"])) != pytest.approx(flat(models[1].score("Q?", ["a"])), abs=1e-3)


def test_the_private_names_that_we_rely_on_still_exist(tmp_path):
    ours = vars(SavingTrainer)
    overridden = [name for name in ours if name.startswith("_") and not name.endswith("__") and hasattr(Trainer, name)]
    assert overridden == ["_save", "_issue_warnings_after_load"]
    for name in [*overridden, "save_model"]:
        assert list(inspect.signature(ours[name]).parameters) == list(inspect.signature(vars(Trainer)[name]).parameters)
        assert f"self.{name}(" in inspect.getsource(Trainer)
    args = arguments(tmp_path)
    args._n_gpu = 7
    assert args.n_gpu == 7
