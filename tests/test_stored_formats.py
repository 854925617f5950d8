"""Files that a release wrote must open in every later one. Never regenerate a folder here; add one per version."""

from pathlib import Path

import pytest

from hf_bis import ProcessRewardModel, load_rollouts, rebuild_selection
from hf_bis.data.images import load_image
from hf_bis.evaluation.runs import load_scored

STORED = Path(__file__).parent / "stored" / "v1"


@pytest.mark.parametrize("name", ["subset.parquet", "subset.jsonl"])
def test_subsets_and_recipes(name):
    subset, rebuilt = (
        load_rollouts(STORED / name, images=STORED / "corpus"),
        rebuild_selection(STORED / f"{name}.recipe.json").dataset,
    )
    assert len(subset) == 6
    for column in ("id", "source", "question", "steps", "mc_scores", "mc_samples", "answer"):
        assert subset[column] == rebuilt[column]
    assert load_image(subset[0]["images"][0]).size == (40, 30)


def test_checkpoint_and_scores():
    problems, run = load_scored(str(STORED / "run"))
    model = ProcessRewardModel.from_pretrained(STORED / "model", dtype="float32")
    assert model.settings.threshold == run["threshold"] == 0.4
    for problem in problems:
        for scores, stored in zip(model.score(problem.question, problem.candidates), problem.step_scores, strict=True):
            assert scores == pytest.approx(stored, abs=1e-4)
