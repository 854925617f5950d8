import json
from dataclasses import replace

import numpy as np
import pytest

from hf_bis import InputError, ProcessRewardModel, load_problems, run_study, solve_many
from hf_bis.study.demo import careless_solver, run_demo
from hf_bis.study.features import step_features
from hf_bis.study.material import prepare_material
from hf_bis.study.probe import Probe
from hf_bis.study.testbed import make_testbed
from tests.samples import flat, write_corpus


@pytest.fixture(scope="module")
def testbed():
    return make_testbed(questions=6)


def test_the_grid_resumes_and_refuses_another_study(testbed, backbone_folder, tmp_path, monkeypatch):
    options = {
        "backbone": backbone_folder("qwen2_5_vl"),
        "strategies": ["bis", "random"],
        "fractions": [0.25, 1],
        "seeds": [0, 1],
    }
    whole, learn, lessons = run_study(*testbed, output=tmp_path / "whole", **options), Probe.learn, []

    def stops_once(self, lesson):
        lessons.append(lesson)
        if len(lessons) == 3:
            raise KeyboardInterrupt
        return learn(self, lesson)

    monkeypatch.setattr(Probe, "learn", stops_once)
    with pytest.raises(KeyboardInterrupt):
        run_study(*testbed, output=tmp_path / "out", **options)
    monkeypatch.setattr(ProcessRewardModel, "from_backbone", lambda *_: pytest.fail("the hidden states are stored"))
    assert run_study(*testbed, output=tmp_path / "out", **options).runs == whole.runs
    assert len(lessons) == 7
    records = json.loads((tmp_path / "out" / "results.json").read_text())
    assert [(each["strategy"], each["rollouts"]) for each in records[::2]] == [
        ("bis", 48),
        ("random", 48),
        ("full", 192),
    ]
    assert records[0].keys() == {"strategy", "fraction", "seed", "overall_f1", "auc", "rollouts", "tokens", "subset"}
    assert (tmp_path / "out" / "figure.png").is_file()
    with pytest.raises(InputError, match="other labels"):
        run_study(*testbed, output=tmp_path / "out", labels="soft", **options)
    cache = tmp_path / "out" / "hidden-states"
    matched = run_study(*testbed, output=tmp_path / "matched", budget="matched-updates", cache=cache, **options)
    assert matched.runs[0].tokens == 4 * whole.runs[0].tokens


def test_the_probe_learns_what_the_text_shows(backbone_folder, testbed, tmp_path):
    rollouts, problems = testbed

    def marked(steps, right):
        return [step + (" good" if ok else " BAD!") for step, ok in zip(steps, right, strict=True)]

    rollouts = rollouts.map(lambda row: {"steps": marked(row["steps"], row["mc_scores"])})
    problems = [
        replace(
            each,
            candidates=[marked(s, [y > 0 for y in ys]) for s, ys in zip(each.steps, each.step_labels, strict=True)],
        )
        for each in problems
    ]
    options = {
        "backbone": backbone_folder("llama"),
        "text_only": True,
        "strategies": ["bis"],
        "fractions": [0.25],
        "seeds": [0],
    }
    assert run_study(rollouts, problems, output=tmp_path, budget="matched-updates", **options).runs[0].auc > 0.9


def test_hidden_states_resume_where_they_stopped(testbed, tiny, tmp_path, monkeypatch):
    model, problems = tiny("internvl"), testbed[1]
    monkeypatch.setattr("hf_bis.study.features._SAVE_EVERY", 3)
    whole = step_features(problems, lambda: model, tmp_path / "whole")
    with pytest.raises(InputError):
        step_features([*problems[:-1], replace(problems[-1], images=["gone.png"])], lambda: model, tmp_path / "parts")
    assert (tmp_path / "parts" / "done.json").read_text().strip() == "6"
    for resumed, expected in zip(step_features(problems, lambda: model, tmp_path / "parts"), whole, strict=True):
        np.testing.assert_array_equal(resumed, expected)


def test_no_question_is_in_both_training_and_evaluation(testbed, tmp_path):
    rollouts, problems = testbed
    (tmp_path / "renamed.png").write_bytes(rollouts[0]["images"][0]["bytes"])
    with pytest.warns(UserWarning, match="1 questions are in the evaluation set"):
        material = prepare_material(
            rollouts, [replace(problems[0], images=[tmp_path / "renamed.png"])], text_only=False
        )
    assert list(material.rollouts["id"]) == rollouts["id"][8:]


def test_the_command_with_the_real_trainer(cli, backbone_folder, tmp_path):
    write_corpus(tmp_path / "corpus")
    options = ["--student", "trainer", "--strategies", "bis", "--fractions", "0.5", "--seeds", 1, "--labels", "soft"]
    result = cli("study", "corpus", "--output", "out", "--backbone", backbone_folder("internvl"), *options)
    assert result.stdout.splitlines()[1].split()[:2] == ["bis", "50%"]
    assert json.loads((tmp_path / "out" / "results.json").read_text())[0]["tokens"] > 0


def test_the_demo_runs_end_to_end_on_a_tiny_backbone(backbone_folder, tmp_path):
    result = run_demo(tmp_path, print, backbone=backbone_folder("idefics3"), questions=4)
    figures = json.loads((tmp_path / "results.json").read_text())
    assert figures.keys() == {"step_auc", "best_of_n_accuracy", "random_accuracy", "oracle_accuracy"}
    (solved,) = tmp_path.glob("solutions-*")
    problems, model = load_problems(solved), ProcessRewardModel.from_pretrained(tmp_path / "model")
    for problem, scores in zip(problems, model.score_many(problems), strict=True):
        assert flat(problem.step_scores) == pytest.approx(flat(scores), abs=1e-4)
    untrained = ProcessRewardModel.from_backbone(backbone_folder("idefics3"))
    assert flat(next(untrained.score_many(problems[-1:]))) != pytest.approx(flat(scores), abs=1e-4)
    solver = careless_solver(1, 0)
    assert figures["best_of_n_accuracy"] == solve_many(solver.problems, solver, model, method="best-of-n").accuracy
    assert figures["random_accuracy"] < figures["oracle_accuracy"] and "The answer is" in str(result)
    assert [line.split()[0] for line in str(result).splitlines()[-3:]] == ["best-of-n", "adaptive", "beam"]


def test_an_edited_strategy_is_run_again(testbed, backbone_folder, tmp_path):
    def tokens(strategy):
        options = {"backbone": backbone_folder("qwen2_5_vl"), "fractions": [0.25], "seeds": [0], "output": tmp_path}
        return run_study(*testbed, strategies={"mine": strategy}, **options).runs[0].tokens

    assert tokens(lambda row: len(str(row["steps"]))) != tokens(lambda row: -len(str(row["steps"])))
