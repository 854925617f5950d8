"""Every file is read or named as left out, under the right split and source."""

import bz2
import gzip
import json
import lzma
import random
import warnings
from pathlib import Path

import pyarrow as pa
import pytest
from datasets import Dataset
from datasets.data_files import DataFilesDict, get_data_patterns

from hf_bis import InputError, load_problems, load_rollouts, select
from hf_bis.data.sources.splits import declared_splits, split_of
from tests.samples import raw_row, raw_rows, write_jsonl, zipped

LINE = json.dumps(raw_row([0.5], image=None)).encode() + b"\n"


def folder_of(folder, names):
    for name in names:
        write_jsonl(folder / name, [raw_row([0.5], name, image=None)])
    return folder


def read(inputs, **options):
    """The files whose rows were loaded, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        questions = list(load_rollouts(inputs, **options)["question"])
    return questions, " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize("split", [None, "train"])
@pytest.mark.parametrize("given_as", ["folder", "zip", "zip in a folder", "glob", "names"])
@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        (["geo_train.jsonl"], ["geo_test.jsonl"]),
        (["train.jsonl"], ["testmini.jsonl", "valid.jsonl"]),
        (["more.jsonl", "train.jsonl"], ["Test.jsonl"]),
        (["train_geo.jsonl"], ["dev_math.jsonl"]),
    ],
)
def test_training_never_takes_a_held_out_file_and_names_it(tmp_path, train, held_out, given_as, split):
    folder = folder_of(tmp_path / "eval_data", train + held_out)
    (tmp_path / "packed").mkdir()
    archive = tmp_path / "packed" / "corpus.zip"
    archive.write_bytes(zipped({f"eval_data/{path.name}": path.read_bytes() for path in folder.iterdir()}))
    inputs = {"folder": folder, "zip": archive, "zip in a folder": archive.parent, "glob": f"{folder}/*.jsonl"}
    inputs = inputs.get(given_as, sorted(folder.iterdir()))
    questions, said = read(inputs, split=split)
    assert questions == train and all(name in said for name in held_out)
    assert sorted(read(inputs, split="all")[0]) == sorted(train + held_out)
    assert [each.question for each in load_problems(inputs)] == held_out[:1]


@pytest.mark.parametrize("pattern", ["*", "*/*.jsonl"])
def test_what_a_shell_makes_of_a_pattern_is_split_by_its_folders(tmp_path, pattern):
    inputs = sorted(folder_of(tmp_path, ["train/geo.jsonl", "test/geo.jsonl"]).glob(pattern))
    assert [read(inputs, split=split)[0] for split in (None, "test")] == [["train/geo.jsonl"], ["test/geo.jsonl"]]


@pytest.mark.parametrize(
    ("inputs", "split", "expected"),
    [
        (["geo", "test"], None, ["geo/a.jsonl"]),
        (["m_eval", "geo"], None, ["m_eval/train.jsonl", "geo/a.jsonl"]),
        (["m_eval", "test"], "test", ["m_eval/test.jsonl", "test/b.jsonl"]),
        (["dev/x/c.jsonl", "geo/a.jsonl"], None, ["dev/x/c.jsonl", "geo/a.jsonl"]),
        (["all"], None, ["all/train/geo_train.jsonl"]),
    ],
)
def test_inputs_of_several_kinds(tmp_path, inputs, split, expected):
    folder_of(tmp_path, ["geo/a.jsonl", "test/b.jsonl", "m_eval/train.jsonl", "m_eval/test.jsonl", "dev/x/c.jsonl"])
    folder_of(tmp_path, ["all/train/geo_train.jsonl", "all/train/geo_test.jsonl", "all/train.val.jsonl"])
    assert read([tmp_path / name for name in inputs], split=split)[0] == expected


def test_a_folders_or_an_archives_name_does_not_overrule_the_splits_in_it(tmp_path):
    folder = folder_of(tmp_path, ["mmlu_eval/train.jsonl", "mmlu_eval/test.jsonl", "test/ai2d_train.jsonl"])
    (folder / "train_data.zip").write_bytes(zipped({"train.jsonl": LINE, "test.jsonl": LINE, "more.csv": ""}))
    questions, said = read(folder)
    assert questions == ["mmlu_eval/train.jsonl", "What is shown?"] and "more.csv" in said


def test_all_of_visualprm400ks_files_are_for_training(tmp_path):
    dated = "CLEVR_math figureqa geometry3k geos mapqa_suv scienceqa_multi_choice docvqa_train_56k"
    names = [f"{name}_en_20240402_extracted" for name in (*dated.split(), "chartqa_trainval_30k_w_csv")]
    names += [
        f"{name}_en_20240402_extracted_open_ended_only" for name in ("geometry3k", "geoqa+", "geos", "unigeo_calc")
    ]
    names += [f"mavis_function_{name}" for name in ("abs", "cos", "log", "poly", "sin", "tan")]
    names += [f"mavis_geo_depth{depth}_text_dominant_vision_dominant_en" for depth in range(4)]
    others = """MathV360K_prompts SROIE_information_extraction_multi_turn_20240620_extracted geo170k_extracted_full
        ai2d_train_12k_en_20240410_extracted cocorem_exist_yorn_en_20241016 dvqa_en_20240402_extracted_int_only
        geomverse_extracted geoqa+_extracted_en_version iconqa_train_extracted koniq10k_en_20240403
        infographics_20240403_qa_20240407_v2_extracted m3cot_train_extracted nlvr2_en_20240910_ov
        super_clevr_en_20240402_int super_clevr_en_20240402_yorn vqav2_en_20240402_int"""
    names = sorted(f"{name}.jsonl" for name in (*names, *others.split()))
    assert len(names) == 38
    folder_of(tmp_path / "annotations", names)
    assert read(tmp_path, split="train") == read(tmp_path) == (names, "")


def test_split_words_are_those_of_datasets(tmp_path):
    rng, words = random.Random(0), ["train", "training", "val", "valid", "validation", "dev", "test", "testing", "eval"]
    words += ["evaluation", "latest", "trainval", "devil", "geo"]
    for number, word in enumerate(words * 3):
        name = rng.choice(["", "a_", "a-", "a2", "a/"]) + word + rng.choice(["", "_b", "1", ".b", "/b"]) + ".jsonl"
        folder = str(folder_of(tmp_path / str(number), [name]))
        (theirs,) = DataFilesDict.from_patterns(get_data_patterns(folder), base_path=folder)
        assert (split_of(name) or "train") == str(theirs), name


@pytest.mark.parametrize("patterns", ["*.jsonl", "a/*", "**/x.jsonl", "a/**", ["./x.jsonl", "a/b/*"], "**/b/*.jsonl"])
def test_declared_patterns_match_what_datasets_reads(tmp_path, patterns):
    names = ["a/b/x.jsonl", "a/x.jsonl", "a/y.jsonl", "x.jsonl"]
    theirs = DataFilesDict.from_patterns(
        {"train": [patterns] if isinstance(patterns, str) else patterns}, str(folder_of(tmp_path, names))
    )
    ours = declared_splits({"data_files": patterns}, names)
    assert ours["train"] == sorted(Path(each).relative_to(tmp_path).as_posix() for each in theirs["train"])


def test_evaluation_takes_every_split_of_a_benchmark_that_has_no_test_split(tmp_path):
    names = ["gsm8k", "math", "olympiadbench", "omnimath"]
    for name in names:
        (tmp_path / f"{name}.json").write_text(json.dumps([{"problem": name, "steps": ["a"], "label": -1}]))
    files = "".join(f"  - {{split: {name}, path: {name}.json}}\n" for name in names)
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files:\n{files}---\n")
    assert [each.source for each in load_problems(tmp_path)] == names
    assert [each.source for each in load_problems(tmp_path, split="math+gsm8k")] == ["math", "gsm8k"]


def test_the_train_command_takes_train_and_evaluates_on_test(cli, backbone_folder, tmp_path):
    folder_of(tmp_path / "both", ["train.jsonl", "test.jsonl"])
    folder_of(tmp_path / "benchmark", ["test.jsonl"])
    flags = ["train", "--backbone", backbone_folder("llama"), "--output-dir", "out", "--use-cpu", "--dataset"]
    assert "split 'train'" in cli(*flags, "benchmark", fails=True).stderr
    output = cli(*flags, "both", "--eval-dataset", "both").stdout
    assert "overall_f1" in output and "trained on" not in output


def test_linked_folders_and_every_compression_are_read(tmp_path):
    corpus = folder_of(tmp_path / "corpus", ["a.jsonl"])
    (corpus / "linked").symlink_to(folder_of(tmp_path / "elsewhere", ["b.jsonl"]))
    (corpus / "loop").symlink_to(corpus)
    packers = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": pa.Codec("zstd").compress}
    for ending, pack in packers.items():
        (corpus / f"{ending}.jsonl.{ending}").write_bytes(pack(LINE * 2))
    for name in ("table.csv", "c.jsonl.lz4"):
        (corpus / name).write_text("unread")
    with pytest.warns(UserWarning, match=r"Not read: c\.jsonl\.lz4, table\.csv"):
        assert sorted(load_rollouts(corpus).unique("source")) == ["a", "b", "bz2", "gz", "xz", "zst"]
    for ending, pack in packers.items():
        (path := tmp_path / f"cut.jsonl.{ending}").write_bytes(bytes(pack(LINE * 2))[:-9])
        with pytest.raises(InputError, match="cut off"):
            load_rollouts(path)


def test_equal_names_in_different_folders_are_different_sources(tmp_path):
    for name, scores in {"a": [1.0, 0.0], "b": [0.1, 0.1]}.items():
        for shard in range(2):
            rows = [raw_row(scores, text=f"{shard} {number}", image=None) for number in range(50)]
            Dataset.from_list(rows).to_parquet(tmp_path / name / f"train-0000{shard}-of-00002.parquet")
    for inputs in (tmp_path, [tmp_path / "a", tmp_path / "b"]):
        summary = select(inputs, 0.25).summary
        assert {name: each.kept.rollouts for name, each in summary.per_source.items()} == {"a/train": 25, "b/train": 25}


def test_a_source_for_each_row_does_not_keep_every_row(tmp_path):
    rows = [row | {"source": f"https://example.org/{number}"} for number, row in enumerate(raw_rows(100))]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    with pytest.raises(InputError, match=r"100 values.*--overall"):
        select(path, 0.1)
    assert len(select(path, 0.1, per_source=False)) == len(select(path, 0.1, columns={"source": None})) == 10
