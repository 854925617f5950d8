"""A subset holds what was shown, opens its own pictures or none, and carries only records that hold."""

import os
import random
import shutil

import pytest
from datasets import Dataset, Image, List, concatenate_datasets, load_dataset, load_from_disk

from hf_bis import InputError, add_bis, load_image, load_rollouts, rebuild_selection, select
from hf_bis.images.pictures import read_image_bytes
from tests.samples import picture, png, raw_row, raw_rows, read_jsonl, write_corpus, write_jsonl
from tests.test_stored_formats import STORED


def corpus_of(folder, seed, count=12):
    """Every such corpus has the same file names. A row's answer is the seed of its picture."""
    rows = [row | {"answer": 100 * seed + number // 4} for number, row in enumerate(raw_rows(count, seed))]
    write_jsonl(folder / "rows.jsonl", rows)
    (folder / "images").mkdir()
    for number in range(count // 4):
        (folder / "images" / f"{number}.png").write_bytes(png(100 * seed + number))
    return folder


def has_own_pictures(dataset):
    """Raises if a picture is not its row's. False if they are refused."""
    try:
        for row in dataset:
            assert load_image(row["images"][0]).tobytes() == picture(int(row["answer"]), (40, 30)).tobytes()
    except InputError as error:
        assert "--images" in str(error)
        return False
    return True


@pytest.mark.parametrize("name", ["subset.parquet", "subset.jsonl"])
def test_touching_and_copying_give_the_subsets_own_pictures_or_none(tmp_path, name):
    mine, other = corpus_of(tmp_path / "mine", 1), corpus_of(tmp_path / "deep" / "other", 2)
    select(mine, 0.5).write(path := tmp_path / "out" / name)
    os.utime(path, (0, 0))
    assert has_own_pictures(load_rollouts(path))
    assert has_own_pictures(load_rollouts(shutil.copytree(path.parent, tmp_path / "copy")))
    assert not has_own_pictures(load_rollouts(shutil.copy(path, other)))
    shutil.copy(f"{path}.recipe.json", other)
    assert not has_own_pictures(load_rollouts(other / name))
    assert has_own_pictures(load_rollouts(other / name, images=mine))


def test_an_edited_recipe_or_subset_cannot_reach_other_files(tmp_path):
    select(corpus_of(tmp_path / "mine", 1), 0.5).write(path := tmp_path / "out" / "subset.jsonl")
    corpus_of(tmp_path / "private", 2)
    for file, old, new in [(path.with_suffix(".jsonl.recipe.json"), "../mine", "../private"), (path, "0.png", "1.png")]:
        file.write_text((text := file.read_text()).replace(old, new))
        assert not has_own_pictures(load_rollouts(path))
        file.write_text(text)


@pytest.mark.parametrize("name", ["one.parquet", "one.jsonl.gz"])
def test_embedding_writes_one_file_that_works_anywhere(cli, tmp_path, name):
    corpus = corpus_of(tmp_path / "corpus", 1)
    cli("select", corpus, "--fraction", 0.5, "--embed-images", "--output", name)
    shutil.rmtree(corpus)
    moved = shutil.copy(name, corpus_of(tmp_path / "other", 2))
    assert has_own_pictures(load_rollouts(moved))
    if name.endswith("parquet"):
        assert Dataset.from_parquet(str(moved))[0]["images"][0].size == (40, 30)


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl"])
def test_what_the_dataset_shows_is_written(tmp_path, name):
    rows = Dataset.from_list([row | {"question_orig": "As it was", "image": None} for row in raw_rows(8)])
    edited = rows.map(lambda row: {"question": "Edited", "grade": len(row["steps_with_score"])})
    hidden = load_rollouts(corpus_of(tmp_path / "corpus", 1)).with_transform(
        lambda batch: batch | {"question": ["[redacted]"] * len(batch["id"])}
    )
    in_place = select(tmp_path / "corpus", 0.5)
    in_place.dataset.set_transform(hidden.format["format_kwargs"]["transform"])
    for number, selection in enumerate(
        [select(edited, 0.5), select(edited.to_iterable_dataset(), 0.5), select(hidden, 0.5), in_place]
    ):
        selection.write(path := tmp_path / str(number) / name)
        written = read_jsonl(path) if name.endswith("jsonl") else Dataset.from_parquet(str(path)).to_list()
        for shown, row in zip(selection.dataset, written, strict=True):
            assert row["question"] == ("Edited" if number < 2 else "[redacted]")
            assert all(row[key] == value for key, value in shown.items() if "image" not in key)
        assert number < 2 or has_own_pictures(load_rollouts(path))


def test_other_tools_formats_get_the_question_that_training_reads(tmp_path):
    rows = Dataset.from_list([raw_row([0.5], "The whole prompt", None, question_orig="Why?")])
    select(rows, 1).write(tmp_path / "a.jsonl", format="stepwise")
    assert read_jsonl(tmp_path / "a.jsonl")[0]["prompt"] == "Why?"


def test_keeping_a_files_other_columns_whatever_their_types(cli, tmp_path):
    write_jsonl(tmp_path / "in" / "a.jsonl", [raw_row([0.5], level=1, tikz=None, tag=7)])
    write_jsonl(tmp_path / "in" / "b.jsonl", [raw_row([0.5], level=1.5, tikz="\\draw", tag=["x"], meta={"k": [1]})])
    expected = {"level": [1, 1.5], "tikz": [None, "\\draw"], "tag": ["7", '["x"]'], "meta": [None, {"k": [1]}]}
    assert load_rollouts("in", keep_columns=True).select_columns(list(expected)).to_dict() == expected
    for options in ([], ["--format", "mmprm"]):
        cli("select", "in", "--fraction", 1, "--keep-columns", "tikz,level", "--output", "out.jsonl", *options)
        assert [(row["tikz"], "tag" in row) for row in read_jsonl(tmp_path / "out.jsonl")] == [(None, 0), ("\\draw", 0)]
    assert list(rebuild_selection("out.jsonl.recipe.json").dataset["level"]) == [1, 1.5]
    with pytest.raises(InputError, match="no column 'tix'"):
        load_rollouts("in", keep_columns=["tix"])


def test_a_dataset_loads_as_its_file_does(tmp_path):
    corpus = corpus_of(tmp_path / "corpus", 1)
    stock = load_dataset("json", data_files=str(corpus / "rows.jsonl"), split="train").rename_column("question", "ask")
    loaded = load_rollouts(
        stock.add_column("n", range(12)), images=corpus, columns={"question": "ask"}, keep_columns=True
    )
    assert list(loaded["n"]) == list(range(12))
    assert has_own_pictures(loaded)
    assert all(loaded[name] == load_rollouts(corpus)[name] for name in ("question", "steps", "mc_scores", "mc_samples"))


@pytest.mark.parametrize("load", [load_rollouts, lambda path: Dataset.from_parquet(str(path))])
def test_a_subset_is_not_replaced_by_a_selection_from_it_and_another(tmp_path, load):
    for seed in (1, 2):
        select(corpus_of(tmp_path / str(seed), seed), 1).write(tmp_path / f"{seed}.parquet")
    both = concatenate_datasets([load(tmp_path / f"{seed}.parquet") for seed in (1, 2)])
    with pytest.raises(InputError, match="overwrite an input"):
        select(both, 0.2).write(tmp_path / "1.parquet")
    for _ in range(2):
        select(both, 0.2).write(tmp_path / "3.parquet")


CHANGES = [{"scores": [0, 0.5]}, {"image": "images/1.png"}, {"answer": "other"}]


@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_recipes_and_resumed_runs_notice_any_change(tiny, tmp_path, change):
    from hf_bis import PRMTrainer
    from tests.training.test_trainer import arguments

    def train(rollouts, resume=None):
        PRMTrainer(tiny("internvl"), arguments(tmp_path / "run", save_strategy="epoch"), rollouts).train(resume)

    corpus, row = corpus_of(tmp_path / "corpus", 1), {"scores": [0.5, 0], "answer": "A"}
    path = write_jsonl(corpus / "rows.jsonl", [raw_row(**row)])
    recipes = [select(each, 1).recipe for each in (path, Dataset.from_list([raw_row(**row)]))]
    train(load_rollouts(path))
    write_jsonl(path, [raw_row(**row | change)])
    for recipe in recipes:
        with pytest.raises(InputError, match="not those in the recipe"):
            rebuild_selection(recipe, path)
    with pytest.raises(InputError, match="other rollouts"):
        train(load_rollouts(path), True)


def test_a_version_1_recipe_notices_a_change_by_the_files_hash(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    rows = read_jsonl(path := tmp_path / "corpus" / "source0.jsonl")
    write_jsonl(path, [rows[0] | {"answer": "other"}, *rows[1:]])
    with pytest.raises(InputError, match=r"source0\.jsonl has changed"):
        rebuild_selection(tmp_path / "subset.jsonl.recipe.json")


def test_an_edited_version_1_subset_no_longer_carries_its_recipe(tmp_path):
    from hf_bis.curation.dataset_pools import DatasetPool

    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    rows = read_jsonl(path := tmp_path / "subset.jsonl")
    assert DatasetPool(load_rollouts(path)).provenance.selected_by.subset.rows == len(rows)
    write_jsonl(path, [rows[0] | {"question": "Another?"}, *rows[1:]])
    assert DatasetPool(load_rollouts(path)).provenance.selected_by is None


def test_a_recipe_says_whether_its_inputs_rebuild_it(tmp_path):
    a, b = (load_rollouts(corpus_of(tmp_path / str(seed), seed)) for seed in (1, 2))
    stream = load_rollouts(tmp_path / "1", streaming=True)
    for rollouts in (a.map(add_bis).shuffle(0), stream, concatenate_datasets([a, b])):
        selection = select(rollouts, 0.5)
        assert not selection.recipe["changed"]
        assert sorted(rebuild_selection(selection.recipe).dataset["steps"]) == sorted(selection.dataset["steps"])
    relabelled = a.map(lambda row: {"mc_scores": row["mc_scores"][::-1]})
    for rollouts in (a.select(range(9)), relabelled, stream.take(9), select(a, 0.5).dataset):
        assert select(rollouts, 0.5).recipe["changed"]
    assert select(a.shuffle(0), 0.5, ties="first").recipe["changed"]


def test_saving_a_dataset_writes_no_local_path(tmp_path):
    select(load_rollouts(write_corpus(tmp_path / "corpus")), 0.5).dataset.save_to_disk(tmp_path / "saved")
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in (tmp_path / "saved").iterdir())


@pytest.mark.parametrize("seed", range(12))
def test_any_chain_of_habits_keeps_the_rows_and_their_pictures(tmp_path, seed):
    rng, corpora = random.Random(seed), [corpus_of(tmp_path / "corpora" / str(number), number) for number in (1, 2, 3)]
    decoy = corpus_of(tmp_path / "decoy", 9)

    def facts(rows):
        return [
            (row["question"], row["steps"], row["mc_scores"], row["answer"]) for row in rows.remove_columns("images")
        ]

    dataset = load_rollouts(corpora[0])
    expected, findable = facts(dataset), True
    for number in range(8):
        habit, place = (
            rng.choice(["shuffle", "filter", "map", "join", "save", "parquet", "write", "copy"]),
            decoy / str(number),
        )
        if habit == "shuffle":
            dataset = dataset.add_column("at", range(len(dataset))).shuffle(number)
            expected, dataset = [expected[at] for at in dataset["at"]], dataset.remove_columns("at")
        elif habit == "filter":
            dataset = dataset.filter(lambda _, at: at != 1, with_indices=True, input_columns="id")
            expected = expected[:1] + expected[2:]
        elif habit == "map":
            dataset = dataset.map(add_bis, batched=rng.random() < 0.5)
        elif habit == "join" and findable:
            more = load_rollouts(rng.choice(corpora)).map(lambda row: {"source": f"source {int(row['answer']) // 100}"})
            dataset, expected = concatenate_datasets([dataset, more]), expected + facts(more)
        elif habit == "save":
            dataset.save_to_disk(place)
            dataset = load_from_disk(shutil.copytree(place, f"{place}-copy"))
        elif habit == "parquet":
            dataset.to_parquet(f"{place}.parquet")
            dataset = load_rollouts(f"{place}.parquet")
            findable = has_own_pictures(dataset)
        elif habit in ("write", "copy"):
            path, embed = (
                tmp_path / "out" / f"{number}{rng.choice(['.parquet', '.jsonl'])}",
                findable and rng.random() < 0.5,
            )
            select(dataset, 1.0).write(path, embed_images=embed)
            dataset = load_rollouts(shutil.copy(path, decoy) if habit == "copy" else path)
            findable = has_own_pictures(dataset) if habit == "copy" and not embed else findable
        assert facts(dataset) == expected, habit
        assert has_own_pictures(dataset) == findable, habit
        recipe = select(dataset, 0.5).recipe
        assert recipe["changed"] or rebuild_selection(recipe).recipe["subset"] == recipe["subset"]


def test_a_transform_is_run_afresh_and_keeps_the_bytes_of_pictures_that_it_leaves_alone(tmp_path):
    hidden = []

    def redact(batch):
        batch["images"][0][0].paste("black", (0, 0, 20, 30))
        return batch | {"question": ["" if each in hidden else each for each in batch["question"]]}

    picture().save(tmp_path / "a.jpg", quality=98)
    rollouts = load_rollouts(write_jsonl(tmp_path / "a.jsonl", [raw_row([0.5], name, "a.jpg") for name in "AB"]))
    selection = select(rollouts.cast_column("images", List(Image())), 1)
    selection.dataset.set_transform(redact)
    for questions in (["A", "B"], ["A", ""]):
        selection.write(tmp_path / "out.parquet", embed_images=True)
        written = load_rollouts(tmp_path / "out.parquet")
        assert list(written["question"]) == questions
        hidden.append("B")
    assert max(load_image(written[0]["images"][0]).getpixel((5, 5))) < 9
    assert read_image_bytes(written[1]["images"][0]) == (tmp_path / "a.jpg").read_bytes()


def test_a_subset_of_one_with_its_pictures_beside_it_finds_them(tmp_path):
    select(corpus_of(tmp_path / "corpus", 1), 1).write(tmp_path / "embedded.parquet", embed_images=True)
    select(tmp_path / "embedded.parquet", 1).write(tmp_path / "first" / "a.jsonl")
    select(tmp_path / "first" / "a.jsonl", 0.5).write(tmp_path / "second" / "b.parquet")
    assert has_own_pictures(load_rollouts(tmp_path / "second"))


def test_a_benchmark_and_rows_that_were_mixed_in_are_not_overwritten(tmp_path):
    corpus, other = corpus_of(tmp_path / "corpus", 1), tmp_path / "other.parquet"
    select(corpus_of(tmp_path / "other", 2), 1).write(other, embed_images=True)
    mixed = concatenate_datasets([load_rollouts(corpus), Dataset.from_parquet(str(other))]).select(range(8, 16))
    select(corpus, 0.5, exclude=other).write(tmp_path / "clean.jsonl")
    excluding = [select(corpus, 0.5, exclude=each) for each in (other, load_rollouts(other))]
    for selection in (*excluding, rebuild_selection(tmp_path / "clean.jsonl.recipe.json"), select(mixed, 0.5)):
        with pytest.raises(InputError, match="overwrite an input"):
            selection.write(other)
    for count in (9, 8):
        select(load_rollouts(corpus).select(range(count)), 0.5).write(tmp_path / "again.parquet")


def test_training_looks_for_the_same_path_under_each_root(tiny, tmp_path):
    from hf_bis import PRMTrainer, PRMTrainingArguments

    corpora = [corpus_of(tmp_path / name, 1) for name in "ab"]
    (corpora[1] / "images" / "1.png").unlink()
    with pytest.raises(InputError, match=r"Row 16 of the dataset: Image images/1\.png"):
        PRMTrainer(tiny("internvl"), PRMTrainingArguments(str(tmp_path / "out")), load_rollouts(corpora))
