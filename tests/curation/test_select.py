import json
import random
import shutil

import pytest
from datasets import Dataset, IterableDataset

from benchmarks.plain_select import plain_select
from hf_bis import InputError, add_bis, bis_filter, load_rollouts, rebuild_selection, select, split_by_question
from tests.samples import raw_row, raw_rows, read_jsonl, write_corpus, write_jsonl

STRATEGIES = ["bis", "mixed", "low-mc", "random", "reliable"]


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "corpus", (100, 60))


def texts(selection):
    return {tuple(steps) for steps in selection.dataset["steps"]}


@pytest.mark.parametrize(
    ("name", "rows", "total", "kept", "cutoff", "above", "tied", "lines"),
    [
        ("dvqa_a", 630, 31.897535, 157, 0.05, 26, 437, 18516),
        ("dvqa_b", 630, 32.898666, 157, 0.05, 37, 437, 20943),
        ("raven", 477, 17.841334, 119, 0.049653, 118, 1, 28778),
        ("raven_early_stop", 100, 5.341180, 25, 0.05, 24, 39, 1068),
    ],
)
def test_real_files_give_the_authors_answers(real_data, name, rows, total, kept, cutoff, above, tied, lines):
    rollouts = load_rollouts(real_data / "rollouts" / f"{name}.jsonl").map(add_bis)
    selection = select(rollouts, 0.25, ties="first")
    source = selection.summary.per_source[name]
    assert (len(rollouts), len(selection), source.above_cutoff, source.tied) == (rows, kept, above, tied)
    assert (sum(rollouts["bis"]), source.cutoff) == pytest.approx((total, cutoff), abs=1e-6)
    assert sum(selection.indices) + kept == lines
    assert rollouts.filter(bis_filter(rollouts, 0.25, ties="first")).to_list() == selection.dataset.to_list()


def test_mmprm_records_equal_the_plain_programs(corpus, real_data, tmp_path):
    for name in ("dvqa_a.jsonl", "dvqa_b.jsonl"):
        shutil.copy(real_data / "rollouts" / name, corpus)
    plain_select(corpus, 0.25, tmp_path / "plain.jsonl")
    select(corpus, 0.25, ties="first", num_proc=2).write(tmp_path / "ours.jsonl", format="mmprm")
    assert read_jsonl(tmp_path / "ours.jsonl") == read_jsonl(tmp_path / "plain.jsonl")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_files_datasets_and_streams_agree(corpus, strategy):
    sources = (corpus, load_rollouts(corpus), load_rollouts(corpus, streaming=True))
    first, *others = (select(source, 0.3, strategy=strategy) for source in sources)
    for other in others:
        assert other.indices == first.indices == sorted(first.indices)
        assert other.dataset.to_list() == first.dataset.to_list()
        assert str(other.summary) == str(first.summary)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_order_does_not_matter_and_subsets_nest(corpus, strategy):
    rollouts = load_rollouts(corpus)
    subsets = [texts(select(rollouts, fraction, strategy=strategy)) for fraction in (0.1, 0.25, 0.5, 1)]
    assert subsets[0] < subsets[1] < subsets[2] < subsets[3]
    assert texts(select(rollouts.shuffle(1), 0.5, strategy=strategy)) == subsets[2]
    assert texts(select(sorted(corpus.glob("*.jsonl"), reverse=True), 0.5, strategy=strategy)) == subsets[2]


def test_the_tie_break_is_pinned_because_recipes_depend_on_it(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [raw_row([1, 0.0], text=f"T{number}") for number in range(20)])
    with pytest.warns(UserWarning, match="mixture alone"):
        picks = [select(path, 0.2, seed=seed).indices for seed in (0, 1)]
    assert picks == [[5, 13, 18, 19], [0, 3, 8, 19]]


def test_strategies_prefer_what_they_say():
    scores = [[0.9, 0.9], [0.5, 0.0], [0.1, 0.1], [1.0, 1.0, 0.0], [0.95] * 3]
    rows = Dataset.from_list([raw_row(each, text=str(number)) for number, each in enumerate(scores)])
    picks = {name: select(rows, count=2, strategy=name).indices for name in STRATEGIES}
    assert [picks[name] for name in ("bis", "mixed", "low-mc", "reliable")] == [[1, 3], [1, 3], [1, 2], [3, 4]]
    assert (
        len({tuple(select(rows, count=2, strategy="random", ties="first", seed=seed).indices) for seed in range(9)}) > 3
    )
    assert select(rows, count=1, strategy=lambda row: len(row["steps"]) - row["bis"]).indices == [4]


@pytest.mark.parametrize(
    ("options", "kept"), [({"fraction": 0.29}, [29, 17]), ({"fraction": 0.001}, [1, 1]), ({"count": 70}, [70, 60])]
)
def test_quota_per_source(corpus, options, kept):
    assert [each.kept.rollouts for each in select(corpus, **options).summary.per_source.values()] == kept


def test_over_everything(corpus):
    selection = select(corpus, count=10, per_source=False)
    assert sorted(selection.dataset["bis"]) == sorted(add_bis(load_rollouts(corpus))["bis"])[-10:]


def test_summary_and_unusable_rows(tmp_path):
    rows = [raw_row([1, 0]), raw_row([0.5, 0.5], text="b"), raw_row([1], "Other?"), raw_row([0], image="1.png")]
    rows += [raw_row([]), raw_row([None]), raw_row([1], text="")]
    rows[-1]["steps_with_score"][0]["step"] = "\n"
    with pytest.warns(UserWarning, match="left out: 3") as caught:
        total = select(write_jsonl(tmp_path / "a.jsonl", rows), 0.5).summary.total
    assert len(caught) == 1
    assert total.left_out == {"no steps": 1, "blank step": 1, "missing score": 1}
    assert vars(total.all) == {
        "rollouts": 4, "steps": 6, "questions": 3, "mixed_share": 0.25,
        "negative_share": pytest.approx(1 / 3), "mean_mc": 0.5, "unsampled_steps": 0,
    }  # fmt: skip
    assert (total.kept.rollouts, total.cutoff, total.above_cutoff, total.tied, total.kept_from_tie) == (
        2,
        0.05,
        1,
        2,
        1,
    )


@pytest.mark.parametrize("ties", ["hash", "first"])
@pytest.mark.parametrize("batched", [False, True])
def test_filter_keeps_exactly_the_selection_even_among_copies(tmp_path, ties, batched):
    rows = [row | {"id": -1} for row in raw_rows(12) * 4]
    random.Random(0).shuffle(rows)
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    for rollouts in (load_rollouts(path), load_rollouts(path, streaming=True), Dataset.from_list(rows)):
        expected = [row["question"] for row in select(rollouts, 0.39, ties=ties).dataset]
        keep = bis_filter(rollouts, 0.39, ties=ties)
        for _ in range(2):
            assert [row["question"] for row in rollouts.filter(keep, batched=batched)] == expected


def test_filter_on_several_processes(corpus):
    rollouts = load_rollouts(corpus)
    assert rollouts.filter(bis_filter(rollouts, 0.25), num_proc=2)["id"] == select(rollouts, 0.25).dataset["id"]


def test_a_stream_that_does_not_repeat_itself_is_refused():
    rng = random.Random(0)
    stream = IterableDataset.from_generator(lambda: iter(raw_rows(20, rng.randrange(10**6))))
    with pytest.raises(InputError, match="second pass"):
        _ = select(stream, 0.5).dataset


def test_scores_from_another_alpha_are_pointed_out(corpus):
    with pytest.warns(UserWarning, match="not computed with alpha=0.05"):
        select(add_bis(load_rollouts(corpus), alpha=0.2), 0.25)


def test_a_recipe_rebuilds_the_subset_and_notices_changes(corpus, tmp_path):
    selection = select(load_rollouts(corpus), 0.3, alpha=0.1, seed=4)
    selection.write(tmp_path / "subset.parquet")
    recipe = tmp_path / "subset.parquet.recipe.json"
    assert str(tmp_path) not in recipe.read_text()
    assert rebuild_selection(recipe).indices == selection.indices
    moved = corpus.rename(tmp_path / "moved")
    assert rebuild_selection(recipe, moved).indices == selection.indices
    write_jsonl(moved / "source1.jsonl", raw_rows(60, seed=9))
    with pytest.raises(InputError, match="not those in the recipe"):
        rebuild_selection(recipe, moved)
    recipe.write_text(json.dumps(json.loads(recipe.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade hf_bis"):
        load_rollouts(tmp_path / "subset.parquet")


def test_a_split_keeps_questions_whole(corpus):
    rollouts = load_rollouts(corpus)
    splits = split_by_question(rollouts, 0.2)
    train, validation = (set(splits[name]["question"]) for name in ("train", "validation"))
    assert (len(train), len(validation), len(train | validation)) == (32, 8, 40)
    assert set(split_by_question(rollouts.shuffle(0), 0.2)["validation"]["question"]) == validation


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fraction": 25}, "pass 0.25"),
        ({"fraction": 0}, "above 0"),
        ({}, "either"),
        ({"count": 1, "alpha": -1}, "alpha"),
    ],
)
def test_bad_parameters(corpus, options, message):
    with pytest.raises(InputError, match=message):
        select(corpus, **options)
