"""A problem whose choices are in a column is the same problem at every stage."""

from dataclasses import replace

import pytest
from datasets import Dataset

from hf_bis import (
    PRMTrainer,
    PRMTrainingArguments,
    Problem,
    RemoteRewardModel,
    annotate,
    load_problems,
    rerank,
    select,
    solve_many,
)
from hf_bis.study.material import prepare_material
from tests.samples import Counting, Spotting, flat, served, write_jsonl

ROW = {"question": "Count.", "choices": ["4", "3"], "answer": "B", "candidates": [["Count up.", "Answer: B"]]}
WHOLE = "Count.\n(A) 4\n(B) 3"


def test_every_way_of_scoring_shows_the_choices_as_annotation_stores_them(tiny, tmp_path):
    model, path = tiny("llama"), write_jsonl(tmp_path / "a.jsonl", [ROW])
    assert {*annotate(path, Counting(), tmp_path / "run").dataset["question"]} == {WHOLE}
    expected, problems = flat(model.score(WHOLE, ROW["candidates"])), load_problems(path)
    assert expected != pytest.approx(flat(model.score("Count.", ROW["candidates"])), abs=1e-5)

    class OnlyScore:
        score = staticmethod(model.score)

    with served(model) as url:
        for scores in (
            next(model.score_many(problems)),
            next(RemoteRewardModel(url).score_many(problems)),
            rerank(OnlyScore(), path).choices[0].step_scores,
            rerank(model, path, tmp_path / "first").choices[0].step_scores,
            rerank(model, tmp_path / "first", tmp_path / "second").choices[0].step_scores,
            Dataset.from_list([ROW]).map(model.add_scores)[0]["step_scores"],
        ):
            assert flat(scores) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="another input"):
        rerank(model, [replace(problems[0], choices=["3", "4"])], tmp_path / "first")


@pytest.mark.parametrize("choices", [["4", "3"], ["only"], []])
def test_a_solved_problem_does_not_get_its_choices_twice(choices, tmp_path):
    problem = Problem("Count.", choices=choices)
    solve_many([problem], Counting(), Spotting(), tmp_path, n=1)
    assert load_problems(tmp_path)[0].whole_question == problem.whole_question


def test_its_rollouts_are_known_as_those_of_a_test_question(tiny, tmp_path):
    rows = [{name: ROW[name] for name in ("question", "choices", "answer")}, {"question": "Other.", "answer": 3}]
    rollouts = annotate(write_jsonl(tmp_path / "all.jsonl", rows), Counting(), tmp_path / "run").dataset
    test = write_jsonl(tmp_path / "held.jsonl", [ROW | {"step_labels": [[1, -1]]}])
    for benchmark in (test, load_problems(test), Dataset.from_list([ROW])):
        assert {*select(rollouts, 1.0, exclude=benchmark).dataset["question"]} == {"Other."}
    assert {*prepare_material(rollouts, load_problems(test), text_only=True).rollouts["question"]} == {"Other."}
    with pytest.warns(UserWarning, match="1 of the 1 evaluation questions"):
        PRMTrainer(tiny("llama"), PRMTrainingArguments(str(tmp_path / "out")), rollouts, load_problems(test))


@pytest.mark.parametrize(
    ("cell", "shown"),
    [
        ({"A": "4", "B": "3"}, WHOLE),
        ({"label": ["A", "B"], "text": ["4", "3"]}, WHOLE),
        ("['4', '3']", WHOLE),
        ({"temperature": 0.7, "seed": 1}, "Count."),
        ([{"index": 0, "message": {"content": "Answer: B"}}], "Count."),
        (4, "Count."),
    ],
)
def test_only_options_are_shown_of_what_such_a_column_holds(cell, shown, tmp_path):
    assert load_problems(write_jsonl(tmp_path / "a.jsonl", [ROW | {"choices": cell}]))[0].whole_question == shown


def test_a_report_lists_the_choices_once(tmp_path):
    row = ROW | {"choices": ["four", "three"], "candidates": ["Answer: A", "Answer: B"], "step_scores": [[0.9], [0.1]]}
    rerank(None, write_jsonl(tmp_path / "a.jsonl", [row]), report=tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("(B) three") == 1


def test_the_bare_question_is_scored_without_the_column(tmp_path):
    (problem,) = load_problems(write_jsonl(tmp_path / "a.jsonl", [ROW]), columns={"choices": ""})
    assert problem.whole_question == "Count."
