"""Files that a release wrote must open in every later one. Never regenerate a folder here; add one per version."""

import json
import shutil
from pathlib import Path

import pytest
import xxhash

from hf_bis import (
    PRMTrainer,
    PRMTrainingArguments,
    ProcessRewardModel,
    annotate,
    evaluate,
    load_problems,
    load_rollouts,
    rebuild_selection,
    solve_many,
)
from hf_bis.images.pictures import load_image
from tests.samples import Counting, Spotting, counting_problems, flat, write_jsonl

STORED = Path(__file__).parent / "stored" / "v1"


@pytest.mark.parametrize("name", ["subset.parquet", "subset.jsonl"])
@pytest.mark.parametrize(("version", "images"), [("v1", None), ("v1", STORED / "corpus"), ("v2", STORED / "corpus")])
def test_subsets_and_recipes(version, images, name):
    path = STORED.parent / version / name
    subset, rebuilt = load_rollouts(path, images=images), rebuild_selection(f"{path}.recipe.json").dataset
    assert len(subset) == 6
    for column in ("id", "source", "question", "steps", "mc_scores", "mc_samples", "answer"):
        assert subset[column] == rebuilt[column]
    assert load_image(subset[0]["images"][0]).size == (40, 30)


def test_a_version_1_subset_finds_its_pictures_by_the_note_that_was_written_with_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    stat = (path := Path(shutil.copy(STORED / "subset.jsonl", tmp_path))).stat()
    name = xxhash.xxh3_128_hexdigest(f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns}".encode())
    roots = dict.fromkeys(["source0", "source1"], {"location": str(STORED / "corpus"), "depth": 0})  # noqa: RUF024
    write_jsonl(tmp_path / "hf_bis" / "image_roots" / f"{name}.json", [roots])
    assert load_image(load_rollouts(path)[0]["images"][0]).size == (40, 30)


def test_a_version_1_recipe_reads_the_files_that_it_lists_whatever_their_split(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    (tmp_path / "corpus" / "test").mkdir()
    (tmp_path / "corpus" / "source1.jsonl").rename(tmp_path / "corpus" / "test" / "source1.jsonl")
    shutil.copy(STORED / "corpus" / "source1.jsonl", tmp_path / "corpus" / "test" / "source0.jsonl")
    rebuilt, then = (rebuild_selection(each / "subset.jsonl.recipe.json") for each in (tmp_path, STORED))
    assert rebuilt.indices == then.indices


def test_checkpoint_and_scores(tmp_path):
    problems, result = load_problems(STORED / "run" / "scores.jsonl"), evaluate(None, STORED / "run", tmp_path)
    model = ProcessRewardModel.from_pretrained(STORED / "model", dtype="float32")
    assert model.settings.threshold == result.threshold == 0.4
    for problem in problems:
        for scores, stored in zip(model.score(problem.question, problem.candidates), problem.step_scores, strict=True):
            assert scores == pytest.approx(stored, abs=1e-4)


def assert_stored_scores(model, folder):
    expected = json.loads((folder / "scores.json").read_bytes())
    assert flat(model.score("Q?", [["One.", "Two."], ["Three."]])) == pytest.approx(flat(expected), abs=1e-5)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_adapters(version, monkeypatch, tmp_path):
    # They name their base as v1/model.
    monkeypatch.chdir(STORED.parent)
    folder = Path(version, "adapter")
    model = ProcessRewardModel.from_pretrained(folder, dtype="float32")
    assert_stored_scores(model, folder)
    model.save_pretrained(tmp_path)
    stored, written = (json.loads((each / "prm_config.json").read_bytes()) for each in (folder, tmp_path))
    assert written | stored | {"format_version": 2} == written
    assert (written["prompt_format"], written["head"], written["threshold"]) == ("marker", "yes-no", 0.3)


def resumed(folder, **more):
    shutil.copytree(STORED / "training", folder, dirs_exist_ok=True)
    rows = load_rollouts(STORED / "subset.jsonl", images=STORED / "corpus").remove_columns("images")
    model = ProcessRewardModel.from_pretrained(STORED / "model", dtype="float32")
    options = {"lora_rank": 2, "learning_rate": 1e-2, "warmup_steps": 0, "rollouts_per_update": 2, "use_cpu": True}
    trainer = PRMTrainer(model, PRMTrainingArguments(str(folder), **options, **more), rows)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.progress.rollouts == 2
    return model


def test_an_interrupted_training_resumes(tmp_path):
    assert_stored_scores(resumed(tmp_path), STORED / "adapter")


def test_a_data_seed_that_was_not_recorded_is_taken_on_trust(tmp_path):
    with pytest.warns(UserWarning, match="whether its data_seed was 0"):
        resumed(tmp_path, data_seed=0)


def test_an_annotation_is_read_and_its_samples_are_reused(tmp_path):
    stored = STORED.parent / "annotation-v1"
    rows = load_rollouts(stored).to_list()
    problems = counting_problems(2, images=[stored / "rollouts.images" / Path(rows[0]["images"][0]["path"]).name])
    run = shutil.copytree(stored, tmp_path / "run")
    again = annotate(problems, Counting(fails_at=0), run, rollouts=2, continuations=4)
    assert list(again.dataset["mc_scores"]) == [row["mc_scores"] for row in rows] and again.cost.reused_tokens > 0


def test_a_search_is_read_and_its_results_are_reused(tmp_path):
    stored = load_problems(STORED.parent / "search-v1")
    problems, run = (
        counting_problems(2, images=stored[0].images),
        shutil.copytree(STORED.parent / "search-v1", tmp_path / "run"),
    )
    again = solve_many(problems, Counting(fails_at=0), Spotting(), run, n=4)
    assert [[each.steps for each in own.candidates] for own in again.solutions] == [each.steps for each in stored]
    assert "beam" in repr(again)


def test_an_adapter_with_a_head_and_a_format_of_its_own(monkeypatch):
    monkeypatch.chdir(STORED.parent)
    model = ProcessRewardModel.from_pretrained("v2/beta-binomial", dtype="float32")
    (scores,) = model.score("Q?", [["One.", "Two."]])
    assert [*scores, *scores.uncertainties] == pytest.approx(
        json.loads(Path("v2/beta-binomial/scores.json").read_bytes()), abs=1e-5
    )
