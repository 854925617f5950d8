"""`evaluate` and `rerank` do what the commands do, for any scorer, and report where it was wrong."""

import json
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest

from hf_bis import (
    InputError,
    Problem,
    ProcessRewardModel,
    evaluate,
    load_problems,
    load_rollouts,
    rank_scores,
    rerank,
    step_metrics,
    vote,
)
from tests.samples import Scorer, picture, png, read_jsonl, write_corpus, write_jsonl

SCRIPT = "<script>alert(1)</script>"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "0.png").write_bytes(png())
    row = {
        "image": "0.png",
        "answer": "5",
        "completions": [f"1. {SCRIPT}\n2. So \\boxed{{5}}", "It is 6."],
        "step_labels": [[1, 1], [-1]],
    }
    return write_jsonl(
        tmp_path / "a.jsonl", [row | {"question": f"Q{n}{SCRIPT}", "source": f"{SCRIPT}{n % 2}"} for n in range(12)]
    )


def test_the_functions_give_what_the_commands_print_and_write(cli, saved_model, data, tmp_path):
    model = ProcessRewardModel.from_pretrained(saved_model)
    for command, function, name in (("eval", evaluate, "metrics.json"), ("rerank", rerank, "choices.jsonl")):
        result = function(model, data, tmp_path / "python")
        assert cli(command, saved_model, data, "--output", "shell").stdout == f"{result}\n"
        assert (tmp_path / "python" / name).read_bytes() == (tmp_path / "shell" / name).read_bytes()
        assert (
            result.to_json()
            == function(None, tmp_path / "shell").to_json()
            == function(model, load_problems(data)).to_json()
        )


def test_any_scorer_gets_steps_and_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(corpus := write_corpus(tmp_path / "corpus"))
    before, problems, scorer = set(corpus.iterdir()), load_problems(corpus), Scorer()
    result = evaluate(scorer, load_rollouts(corpus), threshold=0.4)
    scores = [own for each in problems for own in Scorer().score(each.question, each.steps)]
    labels, sources = zip(*((own, each.source) for each in problems for own in each.step_labels), strict=True)
    expected = step_metrics(scores, labels, sources, 0.4)
    assert (result.overall_f1, result.auc, result.per_source) == (
        expected.overall_f1,
        expected.auc,
        expected.per_source,
    )
    assert scorer.images[0].size == (40, 30) and set(corpus.iterdir()) == before


@pytest.mark.parametrize(
    ("scores", "cause"), [([[0.5]], r"\[2, 1\] steps"), ([[2, 2], [2]], "between 0 and 1"), ([0.5, 0.5], "a list")]
)
def test_a_scorers_mistakes_are_named(data, scores, cause):
    with pytest.raises(InputError, match=f"line 1.*{cause}"):
        rerank(SimpleNamespace(score=lambda *_, **__: scores), data)


def test_results_are_strict_json(data):
    scores = np.array([[0.5, math.nan], [0.5, 0.2]], np.float32)
    results = [
        rank_scores(scores),
        vote(["1"]),
        step_metrics([[0.5]], [[1]]),
        evaluate(Scorer(), data),
        rerank(Scorer(), data),
    ]
    for each in results:
        plain = each.to_list() if isinstance(each, list) else each.to_dict()
        assert json.loads(json.dumps(plain, allow_nan=False)) == json.loads(each.to_json())
    assert results[0].to_list()[1] == {
        "index": 0,
        "score": None,
        "step_scores": [0.5, None],
        "steps": [],
        "first_doubtful": None,
        "uncertainties": None,
    }


def test_the_users_own_grader_key_and_splitter(cli, saved_model, data, tmp_path):
    (tmp_path / "mine.py").write_text("def grade(text, answer): return '6' in text\ndef split(text): return [text]\n")
    own = ["--grader", "mine.py:grade", "--key", "builtins:len"]
    for number, (words, steps) in enumerate(
        [([], 2), (["--splitter", "mine.py:split"], 1), (["--separator", r"\n\n"], 1)]
    ):
        plain = write_jsonl(
            tmp_path / "b.jsonl", [row | {"step_labels": None, "labels": [1, 0]} for row in read_jsonl(data)]
        )
        cli("rerank", saved_model, plain, "--output", number, *own, *words)
        row = read_jsonl(tmp_path / str(number) / "choices.jsonl")[0]
        assert (row["correct"], len(row["step_scores"][0]), row["answer"].isdigit()) == ([False, True], steps, True)
    assert "mine.py:lost" in cli("rerank", "0", "--grader", "mine.py:lost", fails=True).stderr
    problem = Problem("Q?", ["x", "y"], answer=1, choices=["x", "y"])
    assert rerank(Scorer(), [problem], grader=lambda text, at, choices: text == choices[at]).choices[0].correct == [
        False,
        True,
    ]


def test_answers_that_were_given_up_on_are_counted():
    result = rerank(Scorer(), [Problem("Q?", ["\\boxed{9^{9^{9^9}}}", "No idea, sorry.", "3"], answer=3)])
    assert (result.gave_up, result.without_answer) == (1, 1) and "Gave up on 1 answer" in str(result)


@pytest.mark.parametrize(("function", "command"), [(evaluate, "eval"), (rerank, "rerank")])
def test_a_report_shows_the_worst_mistakes_with_the_pictures_that_were_scored(cli, function, command, data, tmp_path):
    def score(question, *_, **__):
        number = int(re.search(r"\d+", question)[0])
        return [[0.6, 0.6], [{3: 0.8, 7: 0.9}.get(number, 0.1)]]

    function(SimpleNamespace(score=score), data, tmp_path / "run", report=tmp_path / "a.html")
    cli(command, "run", "--report", "b.html")
    (tmp_path / "0.png").write_bytes(png(1))
    cli(command, "run", "--report", "c.html")
    first, again, changed = ((tmp_path / f"{name}.html").read_text(encoding="utf-8") for name in "abc")
    assert re.findall(r">Q(\d+)&lt;script", first) == ["7", "3"] and "threshold 0.5" in first
    assert first == again and first.count("data:image/jpeg") == changed.count("is not available") == 2
    assert not any(words in first for words in ("<script", "http:", "https:", tmp_path.name))
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in (tmp_path / "run").iterdir())
    assert "overwrite an input" in cli(command, "run", "--report", "run/scores.jsonl", fails=True).stderr


def test_a_report_without_labels_and_with_unscored_steps(tmp_path):
    problems = [Problem("Q?", [["a"] * 99, []], step_scores=[[0.5] * 98 + [math.nan], []])]
    assert rerank(None, problems, rule="log-odds", report=tmp_path / "a.html").accuracy is None
    assert "59 more steps" in (tmp_path / "a.html").read_text(encoding="utf-8")


def test_a_grader_gets_the_same_arguments_from_saved_scores(tmp_path):
    problem, seen = Problem("Q?", ["<think>x</think>\nfoo;ANS=7"], answer=7), []
    for scorer, data in ((Scorer(), [problem]), (None, tmp_path)):
        rerank(scorer, data, tmp_path, separator=scorer and ";", grader=lambda *given: not seen.append(given))
    assert seen == [(problem.candidates[0], 7)] * 2


def test_a_folder_knows_other_options_and_a_scorer_that_agrees_on_one_problem(tmp_path):
    problems = [Problem(str(number), ["a"]) for number in range(9)]

    def scorer(others, **known):
        return SimpleNamespace(score=lambda question, *_, **__: [[0.5 if question == "8" else others]], **known)

    rerank(scorer(0.1), problems, tmp_path / "a")
    with pytest.raises(InputError, match="another model"):
        rerank(scorer(0.2), problems, tmp_path / "a")
    rerank(scorer(0.1, fingerprint="f"), problems, tmp_path / "b", style="short")
    with pytest.raises(InputError, match="another scoring_option"):
        rerank(scorer(0.1, fingerprint="f"), problems, tmp_path / "b", style="long")


def test_rows_as_users_hold_them(tmp_path):
    asked = [{"role": "user", "content": "Q?"}]
    replies = [[{"role": "assistant", "content": text}] for text in ("It is 7.", "8")]
    chats = [{"messages": asked + reply, "answer": "7", "options": 4, "label": ["x"]} for reply in replies]
    pairs = [{"prompt": asked, "completion": reply, "answer": "7"} for reply in replies]
    for rows in (chats, pairs):
        assert rerank(Scorer(), write_jsonl(tmp_path / "a.jsonl", rows)).choices[0].correct == [True, False]
    rows = [{"question": "Q?", "image": picture(), "response": text, "correct": text and True} for text in ("a", None)]
    scorer = Scorer()
    assert rerank(scorer, rows).choices[0].correct == [True, False] and scorer.images == [picture()]
    (tmp_path / "c.png").write_bytes(png())
    twice = {"messages": [{"role": "user", "content": [{"image": "c.png"}]}], "image": "c.png", "response": "a"}
    rerank(scorer, write_jsonl(tmp_path / "a.jsonl", [twice]))
    assert len(scorer.images) == 1


def test_results_beside_their_data_are_not_read_as_data(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"question": "Q?", "candidates": ["7"], "scores": [[0.5]], "answer": "7"}])
    assert [rerank(None, tmp_path, tmp_path / "out").accuracy for _ in range(2)] == [1, 1]


def test_a_placeholder_is_no_gold_answer():
    assert rerank(Scorer(), [Problem("Q?", ["1", "2"], answer="?")]).accuracy is None


def test_a_scorers_threshold_counts_beside_settings_of_its_own():
    (scorer := Scorer()).threshold, scorer.settings = 0.2, SimpleNamespace()
    assert evaluate(scorer, [Problem("Q?", [["a", "b"]], step_labels=[[1, -1]])]).threshold == 0.2


def test_a_broken_picture_or_a_run_that_cannot_be_compared_costs_no_score(tmp_path):
    first, second = (Problem(question, [["a", "b"]], step_labels=[[1, -1]]) for question in "AB")
    evaluate(Scorer(), [first], tmp_path / "first")
    never = Scorer(before=pytest.fail)
    with pytest.raises(InputError, match="cannot be paired"):
        evaluate(never, [second], compare=tmp_path / "first")
    with pytest.raises(InputError, match="broken"):
        rerank(never, [first, Problem("Q?", ["a"], [png()[:-40]])], tmp_path / "second")
