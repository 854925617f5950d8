"""A full disk and a kill in the commands that need a model. `select` has its own tests."""

import re
import resource
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from hf_bis import InputError, ProcessRewardModel, solve_many
from hf_bis.training.resuming import last_whole_checkpoint
from tests.samples import Counting, Spotting, counting_problems, flat, read_jsonl, write_corpus, write_jsonl


@contextmanager
def files_up_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("share_of_weights", [0.5, 1.2], ids=["in the weights", "in the optimizer state"])
def test_train(cli, backbone_folder, tmp_path, share_of_weights):
    backbone = backbone_folder("internvl")
    command = ["train", "--backbone", backbone, "--dataset", write_corpus(tmp_path / "corpus"), "--output-dir", "out"]
    with files_up_to(int(share_of_weights * (backbone / "model.safetensors").stat().st_size)):
        assert re.search("Error: .*(too large|disk full)", cli(*command, fails=True).stderr)
    assert last_whole_checkpoint(tmp_path / "out") is None
    with pytest.raises(InputError, match="not a whole process reward model"):
        ProcessRewardModel.from_pretrained("out")
    cli(*command)
    assert ProcessRewardModel.from_pretrained("out").score("Q?", ["a"])


@pytest.mark.parametrize(
    ("command", "result"), [("eval", "metrics.json"), ("rerank", "choices.jsonl"), ("study", "results.json")]
)
def test_other_commands_finish_when_run_again(cli, saved_model, tmp_path, command, result):
    corpus = write_corpus(tmp_path / "corpus", (200,))
    words = [corpus, "--backbone", saved_model, "--seeds", 1] if command == "study" else [saved_model, corpus]
    expected = cli(command, *words, "--output", "roomy").stdout
    with files_up_to(12_000):
        assert "too large" in cli(command, *words, "--output", "out", fails=True).stderr
    assert not (tmp_path / "out" / result).exists()
    assert cli(command, *words, "--output", "out").stdout == expected


def test_rerank_resumes_after_a_kill(cli, saved_model, tmp_path):
    rows = [{"question": f"Q{n}?", "completions": ["a " * 300, "b " * 300]} for n in range(150)]
    words = ["rerank", saved_model, write_jsonl(tmp_path / "rows.jsonl", rows), "--output"]
    process = subprocess.Popen([sys.executable, "-m", "hf_bis", *words, "out"], stderr=subprocess.DEVNULL)
    while process.poll() is None and not any(path.stat().st_size for path in tmp_path.glob("out/.progress/*")):
        time.sleep(0.002)
    process.kill()
    process.wait()
    assert not (tmp_path / "out" / "scores.jsonl").exists()
    assert "Resuming" in cli(*words, "out").stderr
    cli(*words, "whole")
    resumed, whole = (
        flat(row["candidate_scores"] for row in read_jsonl(tmp_path / name / "choices.jsonl"))
        for name in ("out", "whole")
    )
    assert resumed == pytest.approx(whole, abs=1e-5)


def test_solve_on_a_full_disk_and_beside_another_run(tmp_path):
    def run(name, policy=None):
        return solve_many(counting_problems(40), policy or Counting(), Spotting(), tmp_path / name)

    class Intruding(Counting):
        def complete(self, prompts):
            with pytest.raises(InputError, match="Another search is running"):
                run("out")
            return super().complete(prompts)

    with files_up_to(5000), pytest.raises(OSError, match="too large"):
        run("out")
    assert not (tmp_path / "out" / "solutions.jsonl").exists()
    resumed, whole = run("out", Intruding()), run("whole")
    assert resumed.solutions == whole.solutions and 0 < resumed.generated_tokens < whole.generated_tokens
