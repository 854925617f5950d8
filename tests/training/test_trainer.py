import io
import json
import math
import random
import shutil
import subprocess
import sys

import pytest
import torch
from datasets import Dataset
from PIL import Image
from transformers import Trainer

from hf_bis import InputError, PRMTrainer, PRMTrainingArguments, ProcessRewardModel, step_metrics
from tests.samples import as_dataset, flat, training_rows, write_jsonl


def arguments(folder, **options):
    return PRMTrainingArguments(str(folder), **{"use_cpu": True, "disable_tqdm": True, "save_strategy": "no"} | options)


def test_defaults_are_the_papers_recipe(tmp_path):
    args = PRMTrainingArguments(str(tmp_path))
    assert issubclass(PRMTrainer, Trainer)
    assert (args.learning_rate, args.weight_decay, args.lr_scheduler_type, args.num_train_epochs) == (
        1e-5,
        0.05,
        "cosine",
        1,
    )
    assert args.get_warmup_steps(1000) == 50
    assert args.rollouts_per_update == args.per_device_train_batch_size * args.gradient_accumulation_steps == 512
    assert arguments(tmp_path, per_device_train_batch_size=4).rollouts_per_update == 4
    with pytest.raises(InputError, match="rollouts_per_update"):
        arguments(tmp_path, rollouts_per_update=9, per_device_train_batch_size=2, gradient_accumulation_steps=2)


def colour_rows(count, seed):
    """Each text is right for one picture and wrong for the other."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        shade, buffer = rng.randint(180, 255), io.BytesIO()
        Image.new("RGB", (56, 56), (shade, 0, 0) if number % 2 else (0, 0, shade)).save(buffer, "PNG")
        row = {"id": str(number), "source": "colours", "question": "Red?", "steps": ["Yes"]}
        rows.append(row | {"images": [{"bytes": buffer.getvalue(), "path": None}], "mc_scores": [float(number % 2)]})
    return rows


def test_each_family_learns_from_the_image_and_loads_in_a_new_process(tiny, tmp_path):
    unseen, expected = colour_rows(8, seed=1), {}
    runs = [("qwen2_5_vl", None), ("qwen3_vl", None), ("internvl", None), ("idefics3", None), ("qwen2_5_vl", 8)]
    for family, lora_rank in runs:
        model, folder = tiny(family), tmp_path / f"{family}-{lora_rank}"
        args = arguments(folder, learning_rate=3e-3, rollouts_per_update=8, max_steps=40, lora_rank=lora_rank)
        trainer = PRMTrainer(model, args, as_dataset(colour_rows(32, seed=0)))
        trainer.train()
        trainer.save_model()
        scores = [model.score("Red?", [["Yes"]], images=row["images"])[0][0] for row in unseen]
        assert [score > 0.5 for score in scores] == [bool(row["mc_scores"][0]) for row in unseen], family
        expected[str(folder)] = scores
    as_dataset(unseen).to_parquet(tmp_path / "unseen.parquet")
    code = (
        "import json, sys, hf_bis; problems = hf_bis.load_problems(sys.argv[1])\n"
        "load = lambda name: hf_bis.ProcessRewardModel.from_pretrained(name, device_map='cpu')\n"
        "print(json.dumps([[s[0] for each in load(name).score_many(problems) for s in each] for name in sys.argv[2:]]))"
    )
    output = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "unseen.parquet", *expected], capture_output=True, check=True
    )
    for loaded, scores in zip(json.loads(output.stdout), expected.values(), strict=True):
        assert loaded == pytest.approx(scores, abs=1e-4)


KILLED_RUN = """
import os, signal, sys
from transformers import TrainerCallback
from tests.training.test_trainer import resumable

class Kill(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 5:
            if not runs:
                os.kill(os.getpid(), signal.SIGKILL)
            control.should_training_stop = True

runs = sys.argv[1:]
while runs:
    trainer = resumable(runs.pop(), runs.pop(), int(runs.pop()))
    trainer.add_callback(Kill)
    trainer.train()
"""


def resumable(backbone, folder, lora_rank):
    model = ProcessRewardModel.from_backbone(backbone, dtype="float32")
    if lora_rank:
        torch.manual_seed(0)
        model.add_lora(lora_rank, dropout=0.1)
    sizes = {"rollouts_per_update": 4, "per_device_train_batch_size": 2, "num_train_epochs": 3}
    args = arguments(folder, learning_rate=1e-2, save_strategy="steps", save_steps=4, **sizes)
    return PRMTrainer(model, args, as_dataset(training_rows(5, 2)))


def test_a_killed_run_resumes_to_the_same_weights(backbone_folder, tmp_path):
    runs = [
        (backbone_folder(family), tmp_path / f"{family}{rank}", rank)
        for family, rank in [("qwen2_5_vl", 0), ("internvl", 0), ("internvl", 2)]
    ]
    words = [str(word) for run in runs for word in run[::-1]]
    killed = subprocess.run([sys.executable, "-c", KILLED_RUN, *words], capture_output=True, text=True)
    assert killed.returncode == -9, killed.stderr
    for backbone, folder, rank in runs:
        # As if the kill had come while a later checkpoint was being written.
        shutil.copytree(
            folder / "checkpoint-4", folder / "checkpoint-8", ignore=shutil.ignore_patterns("trainer_state.json")
        )
        resumed = resumable(backbone, folder, rank)
        resumed.train(resume_from_checkpoint=True)
        unbroken = resumable(backbone, tmp_path / f"unbroken-{folder.name}", rank)
        unbroken.train()
        assert 0 < resumed.progress.rollouts < unbroken.progress.rollouts == 30
        torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("family", "lora_rank"), [("qwen2_5_vl", None), ("internvl", None), ("llama", None), ("internvl", 4)]
)
def test_the_best_model_is_really_restored(tiny, family, lora_rank, tmp_path):
    rows = training_rows(images=lambda _: int(family != "llama"))
    opposite = [row | {"mc_scores": [float(score == 0) for score in row["mc_scores"]]} for row in rows]
    every_step = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    args = arguments(
        tmp_path, learning_rate=3e-3, max_steps=8, load_best_model_at_end=True, lora_rank=lora_rank, **every_step
    )
    model = tiny(family)
    trainer = PRMTrainer(model, args, as_dataset(rows), as_dataset(opposite))
    trainer.train()
    losses = [logs["eval_loss"] for logs in trainer.state.log_history if "eval_loss" in logs]
    assert min(losses) < losses[-1] - 0.01
    assert model.settings.training["metrics"]["eval"]["loss"] == min(losses)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(min(losses), abs=1e-6)
    assert ProcessRewardModel.from_pretrained(trainer.state.best_model_checkpoint).score("Q?", ["a"])


def test_evaluation_agrees_with_scoring(tiny, tmp_path):
    model, rows = tiny("qwen2_5_vl"), training_rows()
    metrics = PRMTrainer(model, arguments(tmp_path)).evaluate(as_dataset(rows))
    scores = [model.score(row["question"], [row["steps"]], images=row["images"])[0] for row in rows]
    labels = [[1 if score else -1 for score in row["mc_scores"]] for row in rows]
    expected = step_metrics(scores, labels, [row["source"] for row in rows])
    assert metrics["eval_overall_f1"] == pytest.approx(expected.overall_f1)
    assert metrics["eval_auc"] == pytest.approx(expected.auc, abs=0.01)


def test_long_rollouts_lose_whole_steps_and_are_counted(tiny, tmp_path):
    model, row = tiny("qwen2_5_vl"), training_rows(1, 1)[0] | {"steps": ["Some step."] * 5, "mc_scores": [1.0] * 5}
    no_step_fits = row | {"question": "Long. " * 99}
    (rollout,) = model.prompt_format.encode(row["question"], [row["steps"]], row["images"]).rollouts
    model.settings.max_length = int(rollout.markers[2]) - 3
    trainer = PRMTrainer(model, arguments(tmp_path, rollouts_per_update=1), as_dataset([row, no_step_fits]))
    assert sorted(batch.steps for batch in trainer.get_train_dataloader()) == [0, 2]
    with pytest.warns(UserWarning, match="lose their last steps"):
        trainer.train()
    logs = trainer.state.log_history[:2]
    assert [each["rollouts_cut"] for each in logs] == [1, 2] and all(math.isfinite(each["loss"]) for each in logs)
    assert {"rollouts_per_second", "tokens_per_second"} <= logs[0].keys()
    assert all(parameter.isfinite().all() for parameter in model.backbone.parameters())
    with pytest.raises(InputError, match="Nothing was learned"):
        PRMTrainer(model, arguments(tmp_path), as_dataset([no_step_fits])).train()


def test_a_diverging_run_stops(tiny, tmp_path):
    args = arguments(tmp_path, learning_rate=1e30, rollouts_per_update=1)
    with pytest.raises(InputError, match="The loss is nan"):
        PRMTrainer(tiny("internvl"), args, as_dataset(training_rows())).train()


def test_a_run_resumes_only_on_its_own_rollouts_and_labels(tiny, tmp_path):
    rows = as_dataset(training_rows())
    PRMTrainer(tiny("internvl"), arguments(tmp_path, save_strategy="epoch"), rows).train()
    for dataset, options, message in [(rows.select(range(5)), {}, "rollouts"), (rows, {"labels": "soft"}, "labels")]:
        with pytest.raises(InputError, match=f"other {message}"):
            PRMTrainer(tiny("internvl"), arguments(tmp_path, **options), dataset).train(resume_from_checkpoint=True)


def test_an_adapter_never_loses_its_base(tiny, tmp_path):
    model, rows = tiny("internvl"), as_dataset(training_rows(1))
    model.save_pretrained(tmp_path / "base")
    with pytest.raises(InputError, match="base model"):
        PRMTrainer(
            ProcessRewardModel.from_pretrained(tmp_path / "base"), arguments(tmp_path / "base", lora_rank=2), rows
        )
    PRMTrainer(model, arguments(tmp_path / "full"), rows).train()
    with pytest.raises(InputError, match="merge_lora"):
        PRMTrainer(model, arguments(tmp_path / "adapter", lora_rank=2), rows).save_model()


def test_the_best_models_metric_is_checked_at_the_start(tiny, tmp_path):
    rows, options = as_dataset(training_rows(2)), {"eval_strategy": "epoch", "save_strategy": "epoch"}
    with pytest.raises(InputError, match="overall_f1"):
        PRMTrainer(tiny("internvl"), arguments(tmp_path, metric_for_best_model="f1", **options), rows, rows)
    trainer = PRMTrainer(
        tiny("internvl"), arguments(tmp_path, load_best_model_at_end=True, **options), rows, {"a": rows, "b": rows}
    )
    trainer.train()
    assert trainer.reward_model.settings.training["metrics"].keys() == {"eval_a", "eval_b"}


def test_boolean_labels_supervise_each_step_once_with_the_ids_of_scoring(tiny, tmp_path):
    model, steps = tiny("llama"), ["Ends in a stop.", "Ends in a space ", "Ends in a newline\n"]
    rows = Dataset.from_list([{"prompt": "Q?", "completions": steps, "labels": [True, False, True]}])
    batch = next(iter(PRMTrainer(model, arguments(tmp_path), rows).get_train_dataloader()))
    assert flat(batch.targets) == [1, 0, 1]
    assert (
        batch.packs[0].branches[0].ids.tolist()
        == model.prompt_format.encode("Q?", [steps], []).rollouts[0].ids.tolist()
    )


def test_bad_rows_stop_the_run_with_their_name(tiny, tmp_path):
    rows = training_rows()
    with pytest.raises(InputError, match=r"Row 2 .*4 steps but 1 scores"):
        PRMTrainer(tiny("internvl"), arguments(tmp_path), as_dataset([*rows[:2], rows[2] | {"mc_scores": [1.0]}]))
    missing = rows[4] | {"images": [{"bytes": None, "path": "gone.png"}]}
    with pytest.raises(InputError, match=r"Row 4 .*gone\.png"):
        PRMTrainer(tiny("internvl"), arguments(tmp_path), as_dataset([*rows[:4], missing]))
    broken = rows[4] | {"images": [{"bytes": rows[4]["images"][0]["bytes"][:200], "path": "cut.png"}]}
    trainer = PRMTrainer(tiny("internvl"), arguments(tmp_path, dataloader_num_workers=1), as_dataset([broken]))
    with pytest.raises(InputError, match=r"^Row 0 of the dataset \(id r1-1\): Image cut\.png is broken"):
        trainer.train()


def test_sixteen_bit_weights_train_in_float32(tiny, tmp_path):
    model = tiny("internvl", dtype=torch.bfloat16)
    PRMTrainer(model, arguments(tmp_path, bf16=True), as_dataset(training_rows(1))).train()
    assert {parameter.dtype for parameter in model.backbone.parameters() if parameter.requires_grad} == {torch.float32}
    assert len(set(flat(model.score("Q?", list(map(str, range(99))), images=training_rows(1)[0]["images"])))) == 99


def test_the_command_takes_a_recipe_and_flags_beat_it(cli, backbone_folder, tmp_path):
    rows = [{key: row[key] for key in ("question", "steps", "mc_scores")} for row in training_rows(8)]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    (tmp_path / "recipe.yaml").write_text(
        f"backbone: {backbone_folder('llama')}\ndataset: rows.jsonl\noutput_dir: out\nlearning_rate: 1e-3\n"
        "weight_decay: 0.2\neval_strategy: no\nfraction: 0.5\n"
    )
    result = cli("train", "recipe.yaml", "--learning-rate", "2e-3", "--validation_fraction=0.25", "--use-cpu")
    assert "overall_f1" in result.stdout and "loss'" not in result.stdout
    record = ProcessRewardModel.from_pretrained("out").settings.training
    assert record["arguments"] == {"learning_rate": 2e-3, "weight_decay": 0.2}
    assert record["data"]["rollouts"] == 9
    assert str(tmp_path) not in json.dumps(record)
    assert "--resume-from-checkpoint" in cli("train", "recipe.yaml", fails=True).stderr
    assert "Did you mean learning_rate" in cli("train", "recipe.yaml", "--lerning-rate", "1", fails=True).stderr
    refused = {
        "several processes": ["--fsdp"],
        "foo": ["--model-kwargs", "{foo: 1}"],
        "galore": ["--optim", "galore_adamw"],
    }
    for message, flags in (refused | {"lora_rank is 0": ["--lora-rank", "0"]}).items():
        assert message in cli("train", "recipe.yaml", "--output-dir", "other", *flags, fails=True).stderr
    assert "max_steps is 'many'" in cli("train", "recipe.yaml", "--max-steps", "many", fails=True).stderr
