import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict

from hf_bis import InputError, add_bis, bis_filter, load_problems, load_rollouts, select
from hf_bis.images.pictures import read_image_bytes
from tests.samples import png, raw_row, raw_rows, visualprm_archives, write_corpus, write_jsonl, zipped

ROWS = [*raw_rows(6), raw_row([1.0, 0.0], "Größe \u2028 2020-01-01?", answer="007"), raw_row([1 / 3, 1e-12])]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
SAVED_AS = {
    "byte-order mark": ("a.jsonl", ("\ufeff" + "\n".join(LINES)).encode()),
    "CRLF": ("a.jsonl", "\r\n".join([*LINES, ""]).encode()),
    "blank lines": ("a.jsonl", ("\n \n" + "\n\n".join(LINES) + "\n\n").encode()),
    "array": ("a.json", json.dumps(ROWS, indent=1).encode("utf-8-sig")),
    "array on one line": ("a.jsonl", json.dumps(ROWS).encode()),
    "indented objects": ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS).encode()),
    "gzip": ("a.jsonl.gz", gzip.compress("\n".join(LINES).encode())),
    "zip": ("b.zip", zipped({"x/a.jsonl": "\n".join(LINES), "__MACOSX/x/._a.jsonl": "\0"})),
    "integer scores": ("a.jsonl", "\n".join(LINES).replace('"score": 1.0', '"score": 1').encode()),
    "NaN outside the scores": ("a.jsonl", "\n".join(line[:-1] + ', "question_orig": NaN}' for line in LINES).encode()),
}


def content(dataset):
    return [(row["question"], row["steps"], row["mc_scores"]) for row in dataset]


@pytest.mark.parametrize("variant", SAVED_AS)
def test_how_a_file_was_saved_changes_nothing(tmp_path, variant):
    clean = load_rollouts(write_jsonl(tmp_path / "a.jsonl", ROWS)).to_list()
    assert clean[-1]["mc_scores"] == [1 / 3, 1e-12] and clean[-2]["answer"] == "007"
    name, data = SAVED_AS[variant]
    (tmp_path / name).write_bytes(data)
    assert load_rollouts(tmp_path / name).to_list() == clean


def test_batches_of_any_size_give_the_same_rows_and_line_numbers(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", raw_rows(50))
    expected = select(path, 0.4).dataset.to_list()
    monkeypatch.setattr("hf_bis.data.sources.records._BLOCK_BYTES", 300)
    monkeypatch.setattr("hf_bis.data.sources.records._BATCH_BYTES", 1000)
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:30], "", "{broken", *lines[30:]]))
    with pytest.raises(InputError, match="line 32"):
        select(path, 0.4)
    with pytest.warns(UserWarning, match="Skipped 1 malformed"):
        assert content(select(path, 0.4, on_invalid="skip").dataset) == content(expected)


@pytest.mark.parametrize("given", ["", "annotations.zip"])
def test_the_visualprm_zip_pair(tmp_path, given):
    for name, data in visualprm_archives().items():
        (tmp_path / name).write_bytes(data)
    rows = load_rollouts(tmp_path / given).to_list()
    assert list(dict.fromkeys(row["source"] for row in rows)) == ["ai2d_train", "geoqa+_extracted_en_version", "nlvr2"]
    assert [row["question"] for row in rows[:2]] == ["Which?", "<image>\nOnly this"]
    assert [(row["id"], row["answer"]) for row in rows[1:4]] == [("ai2d_train-2", "1.5"), ("7", "12"), ("g-2", "B")]
    images = [read_image_bytes(image) for row in (rows[0], rows[2], *rows[-2:]) for image in row["images"]]
    assert images == [png(number) for number in range(1, 7)]
    with pytest.warns(UserWarning, match="left out: 3"):
        assert select(tmp_path / given, 1).summary.total.all.unsampled_steps == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["annotations.zip", "images.zip"]


def test_types_that_vary_between_rows(tmp_path):
    rows = [
        raw_row([1], image=image, answer=answer)
        for image, answer in [(None, 3), ("a.png", "x"), (["a.png", "b.png"], None)]
    ]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    path.write_text(path.read_text().replace('"answer": 3', '"answer": 1.50'))
    loaded = load_rollouts(path)
    assert [len(images) for images in loaded["images"]] == [0, 1, 2]
    assert list(loaded["answer"]) == ["1.50", "x", None]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [
            {"from": "human", "value": "Question: Q?\nProcess: Step 1: a\nb<prm>\n\nStep 2: c<prm>"},
            {"from": "gpt", "value": [1, 0]},
        ]},
        {"conversations": [
            {"from": "system", "value": "Judge."},
            {"from": "human", "value": "### Question:\nQ?\n\n### Solution Process:\nStep 1: a\nb"},
            {"from": "gpt", "value": "+"}, {"from": "human", "value": "Step 2: c"}, {"from": "gpt", "value": "-"},
        ]},
        {"prompt": "Q?", "completions": ["Step 1: a\nb", "Step 2: c"], "labels": [True, False]},
        {"input": "Q? Step 1: a\nb ки\nStep 2: c ки", "label": "Q? Step 1: a\nb +\nStep 2: c -", "task": "GSM8K"},
        {"question": "Q?", "steps": ["Step 1: a\nb", "Step 2: c"], "mc_scores": [1, 0], "mc_samples": 16},
        {"question": "Q?", "steps_with_score": [
            {"step": "Step 1: a\nb", "score": 1.0}, {"step": "Step 2: c", "score": 0.0},
        ]},
        {"messages": [
            {"role": "user", "content": "Q? Step 1: a\nb"}, {"role": "assistant", "content": "+"},
            {"role": "user", "content": "Step 2: c"}, {"role": "assistant", "content": "-"},
        ]},
        {"question": {"problem": "Q?", "ground_truth_answer": "4"}, "label": {"steps": [
            {"completions": [{"text": "x", "rating": -1}, {"text": "Step 1: a\nb", "rating": 0}],
             "chosen_completion": 1},
            {"completions": [{"text": "Step 2: c", "rating": -1}, {"text": "y", "rating": 1}],
             "chosen_completion": None},
        ]}},
    ],
)  # fmt: skip
def test_every_layout_from_json_and_parquet(tmp_path, row):
    paths = [write_jsonl(tmp_path / "b.jsonl", [row])]
    if "Process: Step" not in str(row):
        Dataset.from_list([row]).to_parquet(tmp_path / "a.parquet")
        paths.append(tmp_path / "a.parquet")
    assert content(load_rollouts(paths)) == [("Q?", ["Step 1: a\nb", "Step 2: c"], [1.0, 0.0])] * len(paths)
    assert load_problems(paths[0])[0].step_labels == [[1, -1]]
    assert add_bis(row)["bis"] == 0.3
    if len(paths) > 1:
        rows = Dataset.from_list([row] * 2)
        for scored in (add_bis(rows), rows.map(add_bis), rows.map(add_bis, batched=True), select(rows, 1).dataset):
            assert list(scored["bis"]) == [0.3, 0.3]
        assert [len(rows.filter(bis_filter(rows, 0.5), batched=batched)) for batched in (False, True)] == [1, 1]


def test_a_conversation_that_does_not_mark_its_first_step_keeps_it_with_the_question(tmp_path):
    said = {"Add 2 and 3. The terms are 2 and 3.": "+", "The sum is 6.": "-"}
    turns = [
        {"role": role, "content": text}
        for pair in said.items()
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    assert content(load_rollouts(write_jsonl(tmp_path / "a.jsonl", [{"conversations": turns}]))) == [
        ("", [*said], [1, 0])
    ]


def test_real_training_files(real_data):
    counts = [len(load_rollouts(real_data / name)) for name in ("rollouts", "conversations", "stepwise")]
    assert counts == [1837, 40, 7]
    folder = real_data / "conversations"
    for row in load_rollouts(folder, images=folder / "images"):
        assert (
            read_image_bytes(row["images"][0])
            == (folder / "images" / row["images"][0]["path"].rpartition("/")[2]).read_bytes()
        )


def test_folder_glob_and_saved_dataset(tmp_path):
    corpus = write_corpus(tmp_path / "corpus")
    rollouts = load_rollouts(corpus)
    assert load_rollouts(f"{corpus}/source*").to_list() == rollouts.to_list()
    assert len(load_rollouts([corpus, corpus / "source0.jsonl"])) == 64
    DatasetDict(train=rollouts, test=rollouts.select([0])).save_to_disk(tmp_path / "saved")
    saved = load_rollouts(tmp_path / "saved", images=corpus)
    assert content(saved) == content(rollouts)
    assert read_image_bytes(saved[5]["images"][0]) == png(1)
    assert len(load_rollouts(tmp_path / "saved", split="test")) == len(load_rollouts(tmp_path / "saved" / "test")) == 1


def test_a_changed_file_is_read_again(tmp_path):
    assert load_rollouts(write_jsonl(tmp_path / "a.jsonl", [raw_row([0.25])]))[0]["mc_scores"] == [0.25]
    assert load_rollouts(write_jsonl(tmp_path / "a.jsonl", [raw_row([0.75])]))[0]["mc_scores"] == [0.75]


def test_images_in_an_unknown_column_are_named(tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl",
        [raw_row([1], image=None, ask="How?"), raw_row([1], image=None, figure="x/1.png", ask="Why?")],
    )
    with pytest.raises(InputError, match=r"line 2: the column 'figure'.*--column images=figure"):
        load_rollouts(path, on_invalid="skip")
    row = load_rollouts(path, columns={"images": "figure", "question": "ask"})[1]
    assert (len(row["images"]), row["question"]) == (1, "Why?")
    assert list(load_rollouts(path, columns={"images": None})["images"]) == [[], []]
    with pytest.raises(InputError, match="no column 'figrue'"):
        load_rollouts(path, columns={"images": "figrue"})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LINES[0][:-30], "cut off"),
        (json.dumps(raw_row([float("nan")])), "score is NaN"),
        (json.dumps(raw_row([87.5])), "percentages"),
        (json.dumps(raw_row([-0.1])), "between 0 and 1"),
        (json.dumps(raw_row(["high"])), r"steps_with_score\[0\].score"),
        (json.dumps(raw_row([1], image=5)), "an image is a path"),
        (json.dumps(raw_row([1], text="\ud83d")), "surrogate"),
        (json.dumps(raw_row([1] * 10_001)), "limit of 10,000"),
        (json.dumps(raw_row([1], question=None)), "no question"),
        ('{"question": "Q?", "steps": ["a"], "mc_scores": [1]}', "another layout"),
        ("[1, 2]", "JSON object"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_line_is_an_error_or_is_counted(tmp_path, line, message):
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join([*LINES[:2], line, *LINES[2:]]), encoding="utf-8")
    with pytest.raises(InputError, match=rf"a\.jsonl, line 3: .*{message}"):
        load_rollouts(path)
    with pytest.warns(UserWarning, match="Skipped 1 malformed"):
        summary = select(load_rollouts(path, on_invalid="skip"), 1).summary
    assert (summary.total.all.rollouts, summary.total.left_out) == (len(ROWS), {"malformed": 1})


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b"", "no rollouts"),
        ("a.jsonl", LINES[0].encode("utf-16"), "UTF-16"),
        ("a.jsonl", LINES[6].replace("\u2028", "").encode("latin-1"), "not UTF-8"),
        ("a.json", json.dumps(ROWS).encode()[:-1], "cut off"),
        ("a.jsonl.gz", gzip.compress("\n".join(LINES).encode())[:-20], "cut off"),
        ("a.parquet", b"PAR1 and no more", "cut off"),
        ("a.zip", zipped({"a.jsonl": LINES[0]})[:-30], "not a whole zip"),
        ("a.jsonl", b'{"text": "hello"}', "no known rollout format"),
        ("a.jsonl", b'{"query": "Q?", "steps": ["a"], "mc_scores": [1]}', "question=COLUMN"),
        ("a.jsonl", b'{"prompt": "Q?", "completions": ["a", "b"], "labels": [true]}', "line 1: 2 steps but 1 scores"),
        ("notes.txt", b"", "holds no JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_input_names_its_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=message):
        load_rollouts(tmp_path)


def test_a_line_past_the_limit_is_refused(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"question": "' + b"x" * (65 << 20))
    with pytest.raises(InputError, match="line 1: past the limit of 64 MiB"):
        load_rollouts(tmp_path)


def test_which_files_of_a_folder_are_read(tmp_path):
    for name in ("splits/train", "splits/test", "near/annotations_v2", "near/more/b", "twins/x/a", "twins/y/a"):
        write_jsonl(tmp_path / f"{name}.jsonl", ROWS)
    assert load_rollouts(tmp_path / "splits").unique("source") == ["train"]
    assert load_rollouts(tmp_path / "splits", split="test").unique("source") == ["test"]
    assert load_rollouts(tmp_path / "near").unique("source") == ["annotations_v2", "b"]
    assert load_rollouts(tmp_path / "twins").unique("source") == ["x/a", "y/a"]
    select(f"{tmp_path}/near/*.jsonl", 0.5).write(tmp_path / "near" / "subset.jsonl")
    with pytest.warns(UserWarning, match="because they are subsets"):
        assert len(load_rollouts(f"{tmp_path}/near/*.jsonl")) == len(ROWS)


def test_a_mapped_column_need_not_be_in_every_file(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"query": "A?", "steps": ["a"], "mc_scores": [1]}])
    write_jsonl(tmp_path / "b.jsonl", [raw_row([1], "B?")])
    assert list(load_rollouts(tmp_path, columns={"question": "query"})["question"]) == ["A?", "B?"]


def test_files_that_would_be_misread_are_named(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nQ?,1\n")
    with pytest.raises(InputError, match="spreadsheet"):
        load_problems(tmp_path / "a.csv")
    row = {"question": "Q?", "steps": ["a"], "mc_scores": [1.0], "picture": "data:image/png;base64,AAAA"}
    with pytest.raises(InputError, match="--column images=picture"):
        load_rollouts(write_jsonl(tmp_path / "b.jsonl", [row]))
    table = pa.Table.from_pylist([row | {"picture": None}]).replace_schema_metadata({"hf_bis_format_version": "99"})
    pq.write_table(table, tmp_path / "c.parquet")
    with pytest.raises(InputError, match="Upgrade hf_bis"):
        load_rollouts(tmp_path / "c.parquet")
