"""Through the commands, a folder never gives one model another's scores."""

import pytest

from hf_bis import ProcessRewardModel
from tests.samples import read_jsonl, write_jsonl


@pytest.fixture
def scores_of(cli, tiny, tmp_path):
    """The scores that the models a and b give when each has a folder of its own."""
    write_jsonl(tmp_path / "data.jsonl", [{"question": f"Q{n}?", "completions": ["x", "y"]} for n in range(6)])
    for name, family in {"a": "llama", "b": "idefics3"}.items():
        tiny(family).save_pretrained(tmp_path / name)
        cli("rerank", name, "data.jsonl", "--output", f"own-{name}")
    return lambda folder: [row["step_scores"] for row in read_jsonl(tmp_path / folder / "scores.jsonl")]


def test_emptying_a_killed_runs_folder_forgets_its_progress(cli, scores_of, monkeypatch, tmp_path):
    score_many = ProcessRewardModel.score_many

    def killed(self, problems, **options):
        yield from list(score_many(self, problems, **options))[:4]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ProcessRewardModel, "score_many", killed)
        cli("rerank", "a", "data.jsonl", "--output", "run", fails=True)
    for path in (tmp_path / "run").glob("[!.]*"):
        path.unlink()
    cli("rerank", "b", "data.jsonl", "--output", "run")
    assert scores_of("run") == scores_of("own-b") != scores_of("own-a")


def test_of_two_models_that_start_together_one_is_refused(cli, scores_of, monkeypatch):
    load = ProcessRewardModel.from_pretrained

    def overtaken(*arguments, **options):
        monkeypatch.setattr(ProcessRewardModel, "from_pretrained", load)
        cli("rerank", "b", "data.jsonl", "--output", "run")
        return load(*arguments, **options)

    monkeypatch.setattr(ProcessRewardModel, "from_pretrained", overtaken)
    assert "another model" in cli("rerank", "a", "data.jsonl", "--output", "run", fails=True).stderr
    assert scores_of("run") == scores_of("own-b")
