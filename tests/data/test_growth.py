"""Large files take all cores and little memory, and the cache holds the same rows once."""

import gzip
import json
import tracemalloc

import pytest

from hf_bis import InputError, load_rollouts, select
from hf_bis.data.cache import cache_folder
from tests.samples import raw_rows, read_jsonl, write_jsonl


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("hf_bis.data.sources.records._BLOCK_BYTES", 300)
    monkeypatch.setattr("hf_bis.data.sources.records._BATCH_BYTES", 700)
    monkeypatch.setattr("hf_bis.data.sources.corpus._WORTH_SPANS", 0)


def test_one_file_divided_among_processes_gives_what_one_process_does(tmp_path, small_batches):
    lines = [json.dumps(row) + "\r\n" * (1 + number % 3) for number, row in enumerate(raw_rows(200))]
    (path := tmp_path / "a.jsonl").write_bytes("".join([*lines[:150], "{broken\n", *lines[150:]]).encode("utf-8-sig"))
    with pytest.raises(InputError, match="line 301"):
        select(path, 0.3, num_proc=2)
    with pytest.warns(UserWarning, match="Skipped 1 malformed.*line 301"):
        one, two = (select(path, 0.3, on_invalid="skip", num_proc=count) for count in (1, 2))
        loaded = load_rollouts(path, on_invalid="skip", num_proc=2)
    assert len(two.pool.parts(two.rows, opened=False)) > 4
    assert one.recipe == two.recipe == select(loaded, 0.3).recipe
    one.write(tmp_path / "one.jsonl")
    two.write(tmp_path / "two.jsonl")
    assert read_jsonl(tmp_path / "one.jsonl") == read_jsonl(tmp_path / "two.jsonl")
    assert loaded.select(two.indices)["id"] == two.dataset["id"]


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_is_read_piece_by_piece(tmp_path, small_batches, indent):
    rows = [row | {"note": 'é\\"🙂' * number, "flag": None} for number, row in enumerate(raw_rows(120))]
    (path := tmp_path / "a.json").write_text(json.dumps(rows, indent=indent, ensure_ascii=not indent), "utf-8")
    assert list(load_rollouts(path, keep_columns=["note"])["note"]) == [row["note"] for row in rows]


@pytest.mark.parametrize(("filling", "message"), [(b"0,", "JSON object"), (b"  ", "no end"), (b'"a', "limit of 64")])
def test_a_small_file_that_expands_to_a_huge_array_is_refused_in_little_memory(tmp_path, filling, message):
    start, filling = (b'["', b"aa") if message.startswith("limit") else (b"[", filling)
    (path := tmp_path / "a.json.gz").write_bytes(gzip.compress(start) + gzip.compress(filling * 2**22) * 80)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            select(path, 0.5)
        assert tracemalloc.get_traced_memory()[1] < 500e6
    finally:
        tracemalloc.stop()


def test_the_same_rows_are_cached_once(tmp_path):
    path, counts = write_jsonl(tmp_path / "a.jsonl", raw_rows(30, seed=77)), []
    for mode in (0o600, 0o644, 0o640):
        path.chmod(mode)
        assert len(load_rollouts(path)) == 30
        assert len(select(load_rollouts(path, streaming=True), 0.5).dataset) == len(select(path, 0.5).dataset) == 15
        counts.append(len(list(cache_folder().iterdir())))
    assert counts[0] == counts[1] == counts[2]
