"""A run's folder holds one model's scores on one input."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from hf_bis import InputError, Problem, ProcessRewardModel, evaluate, rerank
from tests.samples import Scorer, read_jsonl, write_jsonl

PROBLEMS = [
    Problem(f"Q{n}?", [["a", f"b{n}"], [f"c{n}"]], step_labels=[[1, -1], [1]], correct=[0, 1]) for n in range(24)
]
ROWS = [{"question": each.question, "candidates": each.candidates, "correct": each.correct} for each in PROBLEMS]


def named(seed, **options):
    scorer = Scorer(seed, **options)
    scorer.fingerprint = f"scorer {seed}"
    return scorer


def stopped(make, seed, folder):
    def stop(calls):
        if calls == 16:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaluate(make(seed, before=stop), PROBLEMS, folder)


def remove_visible(folder):
    for path in folder.glob("[!.]*"):
        path.unlink()


def is_of(seed, folder):
    expected = [Scorer(seed).score(each.question, each.steps) for each in PROBLEMS]
    return [row["step_scores"] for row in read_jsonl(folder / "scores.jsonl")] == expected


@pytest.mark.parametrize(("make", "checks"), [(named, 0), (Scorer, 8)])
def test_a_stopped_run_is_resumed_by_its_own_scorer_only(make, checks, tmp_path):
    stopped(make, 1, tmp_path)
    with pytest.raises(InputError, match="another model"):
        evaluate(make(2), PROBLEMS, tmp_path)
    with pytest.raises(InputError, match="another input"):
        evaluate(make(1), PROBLEMS[1:], tmp_path)
    evaluate(scorer := make(1), PROBLEMS, tmp_path)
    assert is_of(1, tmp_path) and scorer.calls == 8 + checks
    with pytest.raises(InputError, match="another model"):
        rerank(make(2), PROBLEMS, tmp_path)


@pytest.mark.parametrize("make", [named, Scorer])
def test_hidden_progress_does_not_outlive_its_run(make, tmp_path):
    stopped(make, 1, tmp_path)
    remove_visible(tmp_path)
    evaluate(make(2), PROBLEMS, tmp_path)
    assert is_of(2, tmp_path)


@pytest.mark.parametrize("make", [named, Scorer])
def test_of_two_scorers_that_start_together_one_is_refused(make, tmp_path):
    together = threading.Barrier(2, timeout=30)
    with ThreadPoolExecutor(2) as pool:
        scorers = [make(seed, before=lambda calls: calls or together.wait()) for seed in (0, 1)]
        errors = [each.exception() for each in [pool.submit(evaluate, each, PROBLEMS, tmp_path) for each in scorers]]
    winner = errors.index(None)
    assert is_of(winner, tmp_path) and "another model" in str(errors[1 - winner])


@pytest.mark.parametrize("remove", [remove_visible, shutil.rmtree])
def test_a_folder_that_is_emptied_during_a_run(remove, tmp_path):
    def take_over(calls):
        if calls == 5:
            remove(tmp_path / "a")
            stopped(named, 2, tmp_path / "a")

    with pytest.raises(InputError, match="another model"):
        evaluate(named(1, before=take_over), PROBLEMS, tmp_path / "a")
    evaluate(named(2), PROBLEMS, tmp_path / "a")
    evaluate(named(1, before=lambda calls: calls == 5 and remove(tmp_path / "b")), PROBLEMS, tmp_path / "b")
    assert is_of(2, tmp_path / "a") and is_of(1, tmp_path / "b")


def test_another_runs_scores_and_results_are_kept_out(tmp_path):
    for seed in (1, 2):
        evaluate(named(seed), PROBLEMS, tmp_path / str(seed))
    with pytest.raises(InputError, match="holds a run with other scores"):
        evaluate(None, tmp_path / "1", tmp_path / "2")
    shutil.copy(tmp_path / "1" / "scores.jsonl", tmp_path / "2")
    for arguments in ((named(2), PROBLEMS, tmp_path / "2"), (None, tmp_path / "2")):
        with pytest.raises(InputError, match="does not hold the scores that this run made"):
            evaluate(*arguments)


def test_a_run_beside_its_data_is_not_read_as_data(tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", ROWS)
    first, second = (rerank(Scorer(), tmp_path, tmp_path / "run") for _ in range(2))
    assert first == second


def test_changed_weights_in_any_file_or_under_an_adapter_are_another_model(cli, tiny, tmp_path):
    import torch

    def store(change):
        weights = load_file(tmp_path / "plain" / "model.safetensors")
        torch.save({name: weight + change for name, weight in weights.items()}, tmp_path / "base" / "pytorch_model.bin")

    tiny("llama").save_pretrained(tmp_path / "plain")
    shutil.copytree(tmp_path / "plain", tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    store(0)
    ProcessRewardModel.from_pretrained(tmp_path / "base").add_lora(2).save_pretrained(tmp_path / "adapter")
    runs = [
        ["rerank", name, write_jsonl(tmp_path / "a.jsonl", ROWS), "--output", f"{name}-run"]
        for name in ("base", "adapter")
    ]
    for words in runs:
        cli(*words)
    store(0.01)
    assert all("another model" in cli(*words, fails=True).stderr for words in runs)


def test_a_model_in_memory_is_known_by_its_weights(tiny, tmp_path):
    model = tiny("qwen2_5_vl")
    evaluate(model, PROBLEMS, tmp_path)
    model.settings.threshold = 0.25
    assert evaluate(model, PROBLEMS, tmp_path).threshold == evaluate(None, tmp_path).threshold == 0.25
    next(model.backbone.parameters()).data += 0.01
    with pytest.raises(InputError, match="another model"):
        evaluate(model, PROBLEMS, tmp_path)


def test_a_runs_results_follow_the_last_rule_and_threshold(cli, saved_model, tmp_path):
    rows = [row | {"step_labels": [[1, -1], [1]]} for row in ROWS]
    cli("rerank", saved_model, write_jsonl(tmp_path / "a.jsonl", rows), "--output", "run")
    cli("rerank", "run", "--rule", "min")
    cli("eval", "run", "--threshold", 0.25)
    assert all(
        row["candidate_scores"] == list(map(min, row["step_scores"]))
        for row in read_jsonl(tmp_path / "run" / "choices.jsonl")
    )
    accuracy, metrics = (
        json.loads((tmp_path / "run" / f"{name}.json").read_bytes()) for name in ("accuracy", "metrics")
    )
    assert (accuracy["rule"], metrics["threshold"]) == ("min", 0.25)
