"""Leaving out a benchmark and copies, the guide to fractions, and what the same question is."""

import shutil

import numpy as np
import pytest
from datasets import Dataset, Features, Image, List, Value

from hf_bis import (
    InputError,
    Problem,
    add_bis,
    bis_filter,
    load_problems,
    load_rollouts,
    rebuild_selection,
    select,
    split_by_question,
)
from tests.samples import png, raw_row, raw_rows, read_jsonl, write_corpus, write_jsonl


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "corpus")


@pytest.fixture
def benchmark(tmp_path):
    """Two of the corpus's questions under other names, one with another picture, and one more in the train split."""
    asked = {"<image1> Question 0-1?\n": 1, "Question 1-2?": 2, "Question 0-3?": 9}
    rows = [{"question": text, "image": f"{number}.jpg", "answer": "A"} for text, number in asked.items()]
    folder = write_jsonl(tmp_path / "benchmark" / "test.jsonl", rows[1:]).parent
    write_jsonl(folder / "testmini.jsonl", rows[:1])
    write_jsonl(folder / "train.jsonl", [{"question": "Question 0-0?", "image": "0.jpg"}])
    for number in (0, 1, 2, 9):
        (folder / f"{number}.jpg").write_bytes(png(number))
    return folder


@pytest.mark.parametrize("form", ["path", "problems", "dataset"])
def test_a_benchmarks_questions_are_left_out_counted_and_recorded(corpus, benchmark, form, tmp_path):
    rows = [
        row | {"image": str(benchmark / row["image"])} for path in benchmark.glob("test*") for row in read_jsonl(path)
    ]
    given = {
        "path": benchmark,
        "problems": [Problem(row["question"], [], [row["image"]]) for row in rows],
        "dataset": Dataset.from_list(rows).cast_column("image", Image()),
    }[form]
    for rollouts in (corpus, load_rollouts(corpus), load_rollouts(corpus, streaming=True)):
        selection = select(rollouts, 1.0, exclude=given)
        missing = set(load_rollouts(corpus)["question"]) - set(selection.dataset["question"])
        assert missing == {"Question 0-1?", "Question 1-2?"}
        assert selection.summary.total.left_out == selection.recipe["left_out"] == {"excluded": 8}
    selection.write(tmp_path / "subset.jsonl")
    shutil.rmtree(benchmark)
    assert rebuild_selection(tmp_path / "subset.jsonl.recipe.json").indices == selection.indices


def test_equal_paths_in_two_corpora_are_compared_by_their_own_pictures(tmp_path):
    for number, name in enumerate("ab"):
        write_jsonl(tmp_path / name / "rows.jsonl", [raw_row([0.5], image="1.png")])
        (tmp_path / name / "1.png").write_bytes(png(number))
    benchmark = Dataset.from_list([{"query": "What is shown?", "image_1": {"bytes": png(1), "path": None}}])
    for order in ("ab", "ba"):
        assert list(select([tmp_path / name for name in order], 1, exclude=benchmark).dataset["source"]) == ["a/rows"]


def test_questions_that_cannot_be_compared_are_pointed_out(corpus, benchmark):
    shutil.rmtree(corpus / "images")
    with pytest.warns(UserWarning, match="3 questions have the words of an excluded one"):
        assert len(select(corpus, 1.0, exclude=benchmark)) == 64


def test_exact_copies_are_left_out_whatever_the_order(corpus):
    rows = raw_rows(8, seed=0)
    (corpus / "copy.png").write_bytes(png(0))
    others = [rows[1] | {"image": "images/5.png"}, rows[2] | {"answer": "other"}]
    write_jsonl(corpus / "zopies.jsonl", [*rows[4:], rows[0] | {"image": "copy.png"}, *others])
    rollouts = load_rollouts(corpus)
    selections = [select(each, 1.0, deduplicate=True) for each in (corpus, rollouts.shuffle(0))]
    for selection in selections:
        assert selection.summary.per_source["zopies"].left_out == {"duplicate": 5} == selection.summary.total.left_out
    assert rebuild_selection(selections[0].recipe).indices == selections[0].indices
    assert len(rollouts.filter(bis_filter(rollouts, 1.0, deduplicate=True))) == 66


def test_the_command_excludes_deduplicates_and_shows_other_fractions(cli, corpus, benchmark, tmp_path):
    shutil.copy(corpus / "source1.jsonl", corpus / "source2.jsonl")
    words = [
        "--fraction",
        "0.3",
        "--exclude",
        benchmark,
        "--deduplicate",
        "--num-proc",
        "2",
        "--report",
        "a.html",
        "--output",
        "a.jsonl",
    ]
    output = cli("select", corpus, *words).stdout
    assert "excluded: 12, duplicate: 20" in output and "\n30% " in output and "Overlap with strategies" in output
    assert "Which fraction?" in (tmp_path / "a.html").read_text(encoding="utf-8")
    cli("select", "--recipe", "a.jsonl.recipe.json", "--output", "b.jsonl")
    assert read_jsonl(tmp_path / "a.jsonl") == read_jsonl(tmp_path / "b.jsonl")


def test_the_guide_says_what_selecting_would_keep(corpus):
    guide = select(corpus, 0.25, seed=3).fractions
    for point in guide.points:
        selection = select(corpus, point.fraction, seed=3)
        scores, total = list(selection.dataset["mc_scores"]), selection.summary.total
        assert (point.rollouts, point.questions, point.from_tie) == (
            len(scores),
            total.kept.questions,
            total.kept_from_tie,
        )
        assert point.mixed == sum(min(each) == 0 < max(each) for each in scores)
        assert point.all_wrong == sum(max(each) == 0 for each in scores)
        assert point.negative_steps == sum(each.count(0) for each in scores)
    mine, theirs = (set(select(corpus, 0.25, seed=3, strategy=name).indices) for name in ("bis", "low-mc"))
    assert guide.overlap["bis"]["low-mc"] == len(mine & theirs) / len(mine)
    assert guide.ties_from == np.mean(np.array(add_bis(load_rollouts(corpus))["bis"]) > 0.05)


def test_the_guide_on_real_rollouts(real_data):
    points = {each.fraction: each for each in select(real_data / "rollouts" / "raven.jsonl", 0.25).fractions.points}
    assert [(points[each].all_wrong, points[each].mixed) for each in (0.25, 1)] == [(40, 74), (40, 312)]


def test_a_question_stays_on_one_side_however_it_is_written(tmp_path):
    rows = []
    for number in range(30):
        for name in (f"{number}.png", f"copy-{number}.png"):
            (tmp_path / name).write_bytes(png(number))
        paths = [f"{number}.png", f"./{number}.png", str(tmp_path / f"{number}.png"), f"copy-{number}.png"]
        rows += [raw_row([0.5], "What is it?", path, answer=number) for path in paths]
        rows.append(raw_row([0.5], "What is it?\n", paths[0], answer=number))
    splits = split_by_question(load_rollouts(write_jsonl(tmp_path / "a.jsonl", rows)), 0.5)
    train, validation = (set(each["answer"]) for each in splits.values())
    assert (len(train), len(validation), len(train | validation)) == (15, 15, 30)


@pytest.mark.parametrize("batched", [False, True])
def test_a_filter_keeps_the_right_rows_or_says_that_they_are_others(corpus, batched, tmp_path):
    rollouts = load_rollouts(corpus / "source0.jsonl")
    keep, expected = bis_filter(rollouts, 0.25), select(rollouts, 0.25).dataset["steps"]
    renamed = load_rollouts(shutil.copy(corpus / "source0.jsonl", corpus / "renamed.jsonl"))
    assert renamed.filter(keep, batched=batched)["steps"] == expected
    with pytest.raises(InputError, match="made from other rows"):
        rollouts.map(lambda row: {"steps": [step.upper() for step in row["steps"]]}).filter(keep, batched=batched)


@pytest.mark.parametrize("batched", [False, True])
def test_a_filter_tells_rows_apart_by_their_images_in_any_order(batched, tmp_path):
    rows = [raw_row([0.5], image=f"{number}.png", id=-1) for number in range(40)]
    rollouts = load_rollouts(write_jsonl(tmp_path / "a.jsonl", rows))
    kept = rollouts.shuffle(0).filter(bis_filter(rollouts, 0.25), batched=batched, num_proc=2)
    assert sorted(map(str, kept["images"])) == sorted(map(str, select(rollouts, 0.25).dataset["images"]))


def test_processes_need_positions_to_tell_exact_copies_apart(tmp_path):
    rollouts = load_rollouts(write_jsonl(tmp_path / "a.jsonl", [raw_row([0.5], id=-1)] * 100))
    with pytest.raises(InputError, match="with_indices=True"):
        rollouts.filter(bis_filter(rollouts, 0.25), num_proc=2)
    assert len(rollouts.filter(bis_filter(rollouts, 0.25), num_proc=2, with_indices=True)) == 25


def test_float32_scores_do_not_flip_at_a_threshold(tmp_path):
    features = Features(question=Value("string"), steps=List(Value("string")), mc_scores=List(Value("float32")))
    rows = Dataset.from_list([{"question": "Q?", "steps": ["a", "b", "c"], "mc_scores": [0.1, 0.3, 0.5]}], features)
    rows.to_parquet(tmp_path / "a.parquet")
    for source in (rows, tmp_path / "a.parquet"):
        for threshold, labels in {0.1: [False, True, True], 0.3: [False, False, True]}.items():
            select(source, 1).write(tmp_path / "out.jsonl", format="stepwise", label_threshold=threshold)
            assert read_jsonl(tmp_path / "out.jsonl")[0]["labels"] == labels


def test_errors_name_the_row_and_pass_no_escape(tiny, tmp_path):
    from hf_bis import PRMTrainer, PRMTrainingArguments

    (tmp_path / "0.png").write_bytes(png())
    rows = [raw_row([0.5], image=name, id="-1\x1b[2J") for name in ("0.png", "gone\x1b[2J.png")]
    path, model = write_jsonl(tmp_path / "a.jsonl", rows), tiny("internvl")
    for place, call in {
        "Row 1 of the dataset": lambda: PRMTrainer(
            model, PRMTrainingArguments(str(tmp_path / "out")), load_rollouts(path)
        ),
        "a.jsonl, record 2": lambda: list(model.score_many(load_problems(path))),
    }.items():
        with pytest.raises(InputError, match=place) as caught:
            call()
        assert "\x1b" not in str(caught.value)


def test_labels_for_a_format_that_has_none_are_named(corpus, tmp_path):
    with pytest.warns(UserWarning, match="holds MC scores and no labels"):
        select(load_rollouts(corpus), 0.25).write(tmp_path / "subset.parquet", label_threshold=0.5)
