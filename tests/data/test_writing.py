import pytest
from datasets import Dataset

from hf_bis import InputError, load_rollouts, select
from hf_bis.images.pictures import read_image_bytes
from tests.samples import as_dataset, raw_row, read_jsonl, training_rows, write_corpus, write_jsonl


def image_bytes(dataset):
    return [[read_image_bytes(image) for image in images] for images in dataset["images"]]


@pytest.mark.parametrize("embedded", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.parquet", {}),
        ("a.jsonl", {}),
        ("a.jsonl.gz", {}),
        ("a.jsonl", {"format": "mmprm", "labels": "soft"}),
        ("a.jsonl", {"format": "mmprm", "label_threshold": 0.5}),
        ("a.parquet", {"format": "stepwise"}),
        ("a.jsonl", {"format": "stepwise"}),
    ],
)
def test_every_output_loads_again_with_its_images(tmp_path, name, options, embedded):
    source = (
        as_dataset(training_rows(images=lambda question: question % 3))
        if embedded
        else write_corpus(tmp_path / "corpus")
    )
    selection = select(source, 0.5)
    selection.write(tmp_path / "out" / name, **options)
    loaded, kept = load_rollouts(tmp_path / "out" / name), selection.dataset
    assert (loaded["question"], loaded["steps"]) == (kept["question"], kept["steps"])
    assert image_bytes(loaded) == image_bytes(kept)
    hard = [[float(score > options.get("label_threshold", 0)) for score in scores] for scores in kept["mc_scores"]]
    assert list(loaded["mc_scores"]) == (list(kept["mc_scores"]) if not options or "labels" in options else hard)
    if name == "a.jsonl":
        assert str(tmp_path) not in (tmp_path / "out" / name).read_text()


def test_a_marker_in_a_step_does_not_shift_mmprm_labels(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [raw_row([0.5, 0], "Is <prm> a tag?", text="<prm>")])
    with pytest.warns(UserWarning, match="3 texts held <prm>"):
        select(path, 1).write(tmp_path / "out.jsonl", format="mmprm")
    assert read_jsonl(tmp_path / "out.jsonl")[0]["conversations"][0]["value"].count("<prm>") == 2


def test_an_input_is_never_overwritten_and_a_subset_is_not_read_as_a_source(tmp_path):
    corpus = write_corpus(tmp_path / "corpus")
    (tmp_path / "link.jsonl").symlink_to(corpus / "source0.jsonl")
    for source in (corpus, load_rollouts(corpus)):
        with pytest.raises(InputError, match="overwrite an input"):
            select(source, 0.5).write(tmp_path / "link.jsonl")
    for _ in range(2):
        select(corpus, 0.5).write(corpus / "subset.jsonl")
    assert len(read_jsonl(corpus / "subset.jsonl")) == 32


def test_a_file_that_changes_between_the_passes_is_noticed(tmp_path):
    corpus = write_corpus(tmp_path / "corpus")
    selection = select(corpus, 0.5)
    write_jsonl(corpus / "source0.jsonl", [raw_row([1])])
    with pytest.raises(InputError, match="changed while"):
        selection.write(tmp_path / "out.jsonl")
    assert not (tmp_path / "out.jsonl").exists()


def test_inputs_are_safe_under_a_tilde_and_when_loaded_by_other_means(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = write_jsonl(tmp_path / "a.jsonl", [raw_row([0.5])])
    with pytest.raises(InputError, match="overwrite an input"):
        select(path, 1).write_report("~/a.jsonl")
    with pytest.raises(InputError, match="overwrite an input"):
        select(Dataset.from_json(str(path)), 1).write(path)


def test_embedded_images_of_a_file_are_found_beside_its_json_subset(tmp_path):
    rows = as_dataset(training_rows())
    rows.to_parquet(tmp_path / "in" / "a.parquet")
    select(tmp_path / "in", 1).write(tmp_path / "out" / "a.jsonl")
    assert image_bytes(load_rollouts(tmp_path / "out")) == image_bytes(rows)
