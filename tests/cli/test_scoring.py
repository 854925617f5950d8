import json
import subprocess
import sys

import pytest

from hf_bis import ProcessRewardModel, load_problems
from hf_bis.images.pictures import image_name
from tests.samples import flat, png, read_jsonl, write_corpus, write_jsonl


@pytest.fixture
def candidates(tmp_path):
    (tmp_path / "1.png").write_bytes(png())
    solutions = [["So \\boxed{1}"], ["Hm.", "So \\boxed{2}"], []]
    rows = [
        {"question": f"Q{n}?", "image_path": "1.png", "solutions_splits": solutions, "labels": [1, 0, 0]}
        for n in range(7)
    ]
    (tmp_path / "candidates.json").write_text(json.dumps(rows))
    return tmp_path / "candidates.json"


@pytest.fixture
def benchmark(tmp_path):
    for number in range(2):
        (tmp_path / f"{number}.png").write_bytes(png(number))
    response = {"steps": ["a", "b <image7", "c"], "process_correctness": [1, 0, -1]}
    row = {"image": ["0.png", "1.png"], "answer": 3, "response": response}
    return write_jsonl(
        tmp_path / "test.jsonl", [row | {"question": f"<image1> {n}?", "data_source": "AB"[n % 2]} for n in range(10)]
    )


def scores_in(folder):
    return flat(flat(row["step_scores"] for row in read_jsonl(folder / "scores.jsonl")))


def test_rerank_writes_choices_and_needs_no_model_the_second_time(cli, saved_model, candidates, tmp_path):
    first = cli("rerank", saved_model, candidates, "--output", "out")
    assert all(name in first.stdout for name in ("best-of-N", "majority vote", "random", "pass@N"))
    rankings = ProcessRewardModel.from_pretrained(saved_model).rank_many(load_problems(candidates))
    assert [row["choice"] for row in read_jsonl(tmp_path / "out" / "choices.jsonl")] == [
        each[0].index for each in rankings
    ]
    assert (tmp_path / "out" / "accuracy.png").read_bytes().startswith(b"\x89PNG")
    assert cli("rerank", "out").stdout == first.stdout


def test_a_stopped_run_resumes_without_losing_or_repeating_work(
    cli, saved_model, tiny, candidates, tmp_path, monkeypatch
):
    cli("rerank", saved_model, candidates, "--output", "whole")
    original, asked = ProcessRewardModel.score_many, []

    def stops_after_three(self, problems, **options):
        for problem in problems:
            if len(asked) == 3 and not (tmp_path / "again").exists():
                raise KeyboardInterrupt
            asked.append(problem.question)
            yield from original(self, [problem], **options)

    monkeypatch.setattr(ProcessRewardModel, "score_many", stops_after_three)
    cli("rerank", saved_model, candidates, "--output", "out", fails=True)
    assert not (tmp_path / "out" / "scores.jsonl").exists()
    with next((tmp_path / "out").glob(".progress/*")).open("a") as journal:
        journal.write("[3, [[0.12")
    assert "did not finish" in cli("rerank", "out", fails=True).stderr
    tiny("internvl").save_pretrained(tmp_path / "again")
    assert "another model" in cli("rerank", "again", candidates, "--output", "out", fails=True).stderr
    (tmp_path / "1.png").write_bytes(png(5))
    assert "another input" in cli("rerank", saved_model, candidates, "--output", "out", fails=True).stderr
    (tmp_path / "1.png").write_bytes(png())
    cli("rerank", saved_model, candidates, "--output", "out")
    assert asked == [f"Q{number}?" for number in range(7)]
    assert scores_in(tmp_path / "out") == pytest.approx(scores_in(tmp_path / "whole"), abs=1e-5)


def test_two_processes_give_the_results_of_one(cli, saved_model, benchmark, tmp_path):
    one = cli("eval", saved_model, benchmark, "--output", "one")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    launch += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "-m", "hf_bis"]
    two = subprocess.run(
        [*launch, "eval", saved_model, benchmark, "--output", "two"], capture_output=True, text=True, timeout=200
    )
    assert two.stdout == one.stdout, two.stderr
    assert scores_in(tmp_path / "two") == pytest.approx(scores_in(tmp_path / "one"), abs=1e-5)


def test_eval_names_each_figure_and_where_its_threshold_comes_from(cli, saved_model, benchmark, tmp_path):
    standard = cli("eval", saved_model, benchmark, "--output", "standard").stdout
    for words in (
        "overall F1",
        "pooled macro-F1",
        "AUC",
        "macro-F1 on A",
        "0.5: the model's saved threshold",
        "20 labelled steps",
    ):
        assert words in standard
    assert cli("eval", "standard").stdout == standard
    assert "0.25: given" in cli("eval", "standard", "--threshold", 0.25).stdout
    assert "of 7 questions" in cli("eval", "standard", "--tune-on", 0.3).stdout
    authors = cli(
        "eval", saved_model, benchmark, "--output", "authors", "--protocol", "authors", "--compare", "standard"
    ).stdout
    assert "tuned on the test set" in authors and "pasted into one grid" in authors and "paired interval" in authors
    assert scores_in(tmp_path / "authors") != pytest.approx(scores_in(tmp_path / "standard"), abs=1e-3)
    cli("eval", saved_model, write_corpus(tmp_path / "corpus"), "--output", "rollouts")
    assert "cannot be paired" in cli("eval", "rollouts", "--compare", "standard", fails=True).stderr


def test_errors_name_the_row(cli, saved_model, backbone_folder, candidates, benchmark, tmp_path):
    assert (
        "line 1 (id test-1): candidate 0 is past"
        in cli("eval", saved_model, benchmark, "--max-length", 5, fails=True).stderr
    )
    assert "no step labels" in cli("eval", saved_model, candidates, fails=True).stderr
    assert "from_backbone" in cli("rerank", backbone_folder("llama"), candidates, fails=True).stderr
    (tmp_path / "1.png").unlink()
    assert "(id candidates-1): Image 1.png is not in" in cli("rerank", saved_model, candidates, fails=True).stderr


@pytest.mark.parametrize(
    ("command", "name", "problems"),
    [
        ("eval", "benchmarks/processbench_gsm8k.json", 400),
        ("eval", "benchmarks/visualprocessbench_first15.jsonl", 15),
        ("rerank", "candidates/mathvision/candidates.json", 48),
        ("rerank", "candidates/math500_scored.jsonl", 100),
    ],
)
def test_real_files(cli, saved_model, real_data, tmp_path, command, name, problems):
    options = ["--max-length", 500, "--on-overflow", "nan", "--output", "out"]
    if "visualprocessbench" in name:
        for path in (tmp_path / image_name(image) for each in load_problems(real_data / name) for image in each.images):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(png())
        options += ["--images", tmp_path]
    result = cli(command, saved_model, real_data / name, *options)
    assert len(read_jsonl(tmp_path / "out" / "scores.jsonl")) == problems and "95% interval" in result.stdout
    if "mathvision" in name:
        accuracy = json.loads((tmp_path / "out" / "accuracy.json").read_text())["accuracy"]
        assert (accuracy["random"][-1]["value"], accuracy["pass@N"][-1]["value"]) == pytest.approx((16 / 192, 15 / 48))
