import math
import random

import numpy as np
import pytest
from datasets import Dataset, DatasetDict, Image, List, concatenate_datasets

from benchmarks.plain_select import plain_bis
from hf_bis import InputError, add_bis, load_rollouts
from tests.samples import raw_row, raw_rows, write_jsonl

COLUMNS = ["bis", "bis_p_pos", "bis_mixture", "bis_reliability"]
WAYS = {
    "direct": lambda dataset, **options: add_bis(dataset, **options),
    "rows": lambda dataset, **options: dataset.map(add_bis, fn_kwargs=options),
    "batches": lambda dataset, **options: dataset.map(add_bis, batched=True, batch_size=7, fn_kwargs=options),
    "batches of one": lambda dataset, **options: dataset.map(add_bis, batched=True, batch_size=1, fn_kwargs=options),
}
ROWS = [raw_row([]), raw_row([None, 1.0]), *raw_rows(40), raw_row([0.0, 0.0]), raw_row([None])]
EXPECTED = [
    math.nan,
    math.nan,
    *(plain_bis([s["score"] for s in row["steps_with_score"]]) for row in ROWS[2:-1]),
    math.nan,
]


@pytest.fixture(params=["loaded", "raw"])
def dataset(request, tmp_path):
    return (
        load_rollouts(write_jsonl(tmp_path / "a.jsonl", ROWS)) if request.param == "loaded" else Dataset.from_list(ROWS)
    )


def values(dataset, column="bis"):
    return [row[column] for row in dataset]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.875, 0.875, 0.9375, 0.875, 0, 0, 0, 0, 0, 0], 0.25828125),
        ([0.5625, 0.6875, 0.6875, 0.0625, 0, 0, 0, 0], 0.15),
        ([0.0625, 0.0625, 0.0625, 0.0625, 0, 0.0625, 0.0625, 0, 0], 0.0170138889),
        ([1, 1], 0.05),
        ([0, 0], 0.05),
    ],
)
def test_the_papers_examples(scores, expected):
    for row in ({"mc_scores": scores}, raw_row(scores), {"steps": ["a"] * len(scores), "mc_scores": np.array(scores)}):
        assert add_bis(row)["bis"] == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("streamed", [False, True])
def test_row_batch_and_dataset_agree_to_the_bit(dataset, way, streamed):
    scored = WAYS[way](dataset.to_iterable_dataset() if streamed else dataset)
    np.testing.assert_array_equal(values(scored), EXPECTED)
    assert values(scored, "question") == values(dataset, "question")
    if not streamed:
        assert [scored.features[name].dtype for name in COLUMNS] == ["float64"] * 4


@pytest.mark.parametrize("way", WAYS)
def test_dataset_dict(dataset, way):
    np.testing.assert_array_equal(values(WAYS[way](DatasetDict(train=dataset, test=dataset))["test"]), EXPECTED)


@pytest.mark.parametrize("layout", ["numpy", "torch", "pandas", "arrow"])
def test_formatted_datasets(dataset, layout):
    formatted = dataset.select(range(2, 42)).with_format(layout)
    assert add_bis(formatted).format["type"] == layout
    for scored in (add_bis(formatted), formatted.map(add_bis, batched=True)):
        assert values(scored.with_format(None)) == pytest.approx(EXPECTED[2:42])
        assert "question" in scored.column_names


def test_shuffled_and_filtered_datasets_are_right_and_not_rewritten(dataset):
    rng = random.Random(0)
    for _ in range(10):
        picked = rng.choices(range(2 * len(ROWS)), k=rng.randint(1, 60))
        view = concatenate_datasets([dataset, dataset]).select(picked, keep_in_memory=True)
        scored = add_bis(view)
        np.testing.assert_array_equal(values(scored), np.array(EXPECTED * 2)[picked])
        assert scored.cache_files == view.cache_files
    assert add_bis(dataset.select([])).column_names[-4:] == COLUMNS


@pytest.mark.parametrize("way", WAYS)
def test_another_alpha_is_never_served_from_the_cache(dataset, way):
    first = WAYS[way](dataset)
    for again in (WAYS[way](dataset, alpha=0.2), WAYS[way](first, alpha=0.2)):
        assert (first[-2]["bis"], again[-2]["bis"]) == (0.05, 0.2)


def test_another_release_is_never_served_from_the_cache(tmp_path):
    rollouts = load_rollouts(write_jsonl(tmp_path / "a.jsonl", ROWS))
    files = [rollouts.map(each).cache_files for each in (add_bis, type(add_bis)(), type(add_bis)("0.0.1"))]
    assert files[0] == files[1] != files[2]


@pytest.mark.parametrize("way", WAYS)
def test_images_are_never_decoded(way):
    row = {"steps": ["a"], "mc_scores": [1.0], "images": [{"bytes": b"not an image", "path": None}]}
    scored = WAYS[way](Dataset.from_list([row]).cast_column("images", List(Image())))
    assert scored.data["images"].to_pylist() == [row["images"]]
    assert scored.features["images"] == List(Image())


def test_a_value_that_the_caller_just_set_is_used(dataset):
    def edit(row):
        row["mc_scores"], row["steps"] = [0.5, 0.0], ["a", "b"]
        return add_bis(row)

    assert values(dataset.select([5]).map(edit)) == [0.15]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("scores", "message"), [([50.0], "percentages"), ([math.nan], "NaN"), ([1.0, 1.0], "1 steps but 2")]
)
def test_malformed_scores_raise(way, scores, message):
    with pytest.raises(InputError, match=message):
        WAYS[way](Dataset.from_list([{"steps": ["a"], "mc_scores": scores}]))
