"""Stock pushes, cards that stay true, and the Hub when it is private, busy or out of reach."""

import io

import pyarrow as pa
import pyarrow.parquet as pq

from tests.hub.test_datasets import REPO, assert_nothing_private, card_of
from tests.samples import png, raw_rows, visualprm_archives, write_corpus, write_jsonl

FOREIGN = 'datasets.Dataset.from_list([{"question": "Q?", "steps": ["a"], "mc_scores": [0.5]}])'


def parquet(**columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


def licensed(folder, licence):
    (write_corpus(folder) / "README.md").write_text(f"---\nlicense: {licence}\n---\n")


def test_stock_pushes_hold_the_pictures_in_any_process(hub, tmp_path):
    write_corpus(tmp_path / "corpus")
    write_jsonl(tmp_path / "bare" / "a.jsonl", raw_rows(4))
    hub.run("""
        from datasets.features.features import require_decoding
        from hf_bis import add_bis, load_rollouts, select
        rollouts = load_rollouts("corpus")
        rollouts.save_to_disk("saved")
        rollouts.select_columns(["question", "images"]).push_to_hub("me/stock", "few")
        for _ in range(2):
            scored = rollouts.map(add_bis)
        scored.push_to_hub("me/stock", "cached")
        load_rollouts("bare").push_to_hub("me/bare")
        add_bis(load_rollouts("corpus", streaming=True)).push_to_hub("me/stock", "stream")
        load_rollouts("corpus", streaming=True).map(add_bis).push_to_hub("me/bare", "untyped")
        assert datasets.arrow_dataset.require_decoding is require_decoding
        select(rollouts, 0.5).push_to_hub("me/subset")
        pushed = datasets.load_dataset("me/subset", split="train")
        for parts in ([pushed, rollouts], [rollouts, pushed]):
            assert len(select(datasets.concatenate_datasets(parts), 1, deduplicate=True)) == 64
    """)
    hub.run('datasets.load_from_disk("saved").push_to_hub("me/stock", "saved")')
    shards = [content for name, content in hub.files("datasets/me/stock").items() if name.endswith(".parquet")]
    assert [pq.read_table(io.BytesIO(each))["images"][0][0]["bytes"].as_py() for each in shards] == [png(0)] * 5
    for name in ("stock", "bare"):
        assert_nothing_private(hub, f"datasets/me/{name}", tmp_path)


def test_a_push_holds_what_is_shown_and_no_local_path(hub, tmp_path):
    write_corpus(tmp_path / "corpus")
    hub.run("""
        import os, pytest
        from hf_bis import InputError, load_rollouts, push_dataset, select
        rollouts, path = load_rollouts("corpus").select(range(4)), os.path.abspath("corpus/source0.jsonl")
        for value in ({"file": {"path": path}}, f"<img>{path}</img>", [[path]], rollouts[0]["images"][0]["path"]):
            rows = rollouts.add_column("note", [value] * 4)
            for push in (lambda: push_dataset(rows, "me/subset"), lambda: select(rows, 1).push_to_hub("me/subset")):
                with pytest.raises(InputError, match="'note' would upload local paths"):
                    push()
        rows = rollouts.add_column("note", ["I open /mnt/data/image.png and /var/log to get 3/4/5."] * 4)
        rows = rows.with_transform(lambda batch: batch | {"question": ["[redacted]"] * len(batch["id"])})
        push_dataset(rows, "me/subset", "plain")
        select(rows, 1).push_to_hub("me/subset")
    """)
    for config in ("plain", "bis-100"):
        row = pq.read_table(io.BytesIO(hub.files(REPO)[f"{config}/train-00000-of-00001.parquet"])).to_pylist()[0]
        assert (row["question"], row["note"][:6], row["images"][0]["bytes"]) == ("[redacted]", "I open", png(0))


def test_the_card_follows_the_rows_that_the_repo_holds(hub, tmp_path):
    licensed(tmp_path / "free", "mit")
    licensed(tmp_path / "strict", "cc-by-nc-4.0")
    write_corpus(tmp_path / "unknown")
    start = "from hf_bis import load_rollouts, select\n"
    for rows, config, licence, rebuilds in [
        ('"free"', "a", "mit", True),
        ('load_rollouts("strict").filter(lambda row: row["answer"] != "1")', "a", "cc-by-nc-4.0", False),
        (
            'datasets.concatenate_datasets([load_rollouts("free"), load_rollouts("strict")])',
            "a",
            ["cc-by-nc-4.0", "mit"],
            True,
        ),
        (f'datasets.concatenate_datasets([load_rollouts("free"), {FOREIGN}]).select(range(60, 65))', "a", None, False),
        ('"strict"', "a", "cc-by-nc-4.0", True),
        ('"unknown"', "b", None, True),
    ]:
        hub.run(f'{start}select({rows}, 0.5).push_to_hub("me/subset", "{config}")')
        header, body = card_of(hub)
        assert header.get("license") == licence
        assert ("--recipe` rebuilds" in body) == rebuilds != ("were changed after" in body)


def test_a_push_keeps_the_owners_splits_however_they_are_listed(hub, tmp_path):
    write_corpus(tmp_path / "corpus")
    listings = ["data_files: own/train.parquet", "data_dir: own", "data_dir: own\n  data_files: [train.parquet]"]
    for number, listing in enumerate(listings):
        card = f"---\nconfigs:\n- config_name: default\n  {listing}\n---\n"
        hub.put(f"datasets/me/r{number}", {"README.md": card.encode(), "own/train.parquet": parquet(n=[1, 2, 3])})
    hub.run("""
        from hf_bis import push_dataset
        for number in range(3):
            push_dataset(datasets.Dataset.from_dict({"n": [4]}), f"me/r{number}", split="test")
            assert datasets.load_dataset(f"me/r{number}").num_rows == {"train": 3, "test": 1}
    """)


def test_what_is_cached_works_offline(hub):
    hub.put("datasets/org/raw", visualprm_archives())
    use = """
        from hf_bis import load_image, load_rollouts, rebuild_selection, select
        select("org/raw", 0.5).write("subset.jsonl")
        rebuilt = rebuild_selection("subset.jsonl.recipe.json").dataset
        for rollouts in (load_rollouts("org/raw"), load_rollouts("subset.jsonl"), rebuilt):
            assert load_image(rollouts[0]["images"][0]).size == (40, 30)
    """
    hub.run(use)
    hub.requests.clear()
    hub.run(use, HF_HUB_OFFLINE="1")
    refusal = hub.run('import hf_bis; hf_bis.load_rollouts("org/other")', fails=True, HF_HUB_OFFLINE="1")
    assert not hub.requests and "the Hub cannot be reached" in refusal.stderr


def test_pictures_that_only_a_given_token_reaches_open_in_another_process(hub):
    hub.put("datasets/org/raw", visualprm_archives(), private=True)
    hub.repos["datasets/org/raw"].token = "hf_other"
    hub.run('import hf_bis; hf_bis.load_rollouts("org/raw", token="hf_other").select([0]).save_to_disk("saved")')
    hub.run('assert datasets.load_from_disk("saved")[0]["images"][0].size == (40, 30)')


def test_training_checks_write_access_first(hub, backbone_folder):
    hub.put("models/org/theirs", {})
    hub.repos["models/org/theirs"].read_only = True
    code = f"""
        from hf_bis import PRMTrainer, PRMTrainingArguments, ProcessRewardModel
        args = PRMTrainingArguments("out", push_to_hub=True, hub_model_id="org/theirs")
        PRMTrainer(ProcessRewardModel.from_backbone({str(backbone_folder("llama"))!r}), args)
    """
    assert "cannot write to org/theirs" in hub.run(code, fails=True).stderr


def test_a_push_outlasts_a_rate_limit_a_gateway_page_and_a_dropped_connection(hub, tmp_path):
    write_corpus(tmp_path / "corpus")
    limited = ("/commit/", 429, {"RateLimit": '"api";r=0;t=120'})
    hub.faults[:] = [
        ("/repos/create",),
        ("/validate-yaml", 502, {}),
        limited,
        ("/commit/",),
        ("/api/datasets/", 503, {}),
    ]
    hub.run("""
        from unittest import mock
        from hf_bis import select
        with mock.patch("hf_bis.io.repo.time") as clock:
            select("corpus", 0.5).push_to_hub("me/subset")
        assert mock.call(121) in clock.sleep.call_args_list
    """)
    assert not hub.faults and "bis-50/train-00000-of-00001.parquet" in hub.files(REPO)


def test_problems_from_the_hub_are_annotated_and_pushed_with_their_pictures(hub, tmp_path):
    rows = {
        "question": ["Count.", "Count on."],
        "answer": ["3", "3"],
        "image": [{"bytes": png(n), "path": None} for n in (0, 1)],
    }
    hub.put("datasets/me/problems", {"train.parquet": parquet(**rows), "test.parquet": parquet(question=["Held out."])})
    hub.run("""
        from hf_bis import annotate, push_dataset
        from tests.samples import Counting
        rows = annotate("me/problems", Counting(), "run", fraction=0.5).dataset
        push_dataset(rows, "me/ours")
        rows.push_to_hub("me/stock")
    """)
    for repo in ("ours", "stock"):
        files = hub.files(f"datasets/me/{repo}")
        (shard,) = (content for name, content in files.items() if name.endswith(".parquet") and "light" not in name)
        images = pq.read_table(io.BytesIO(shard))["images"].to_pylist()
        assert len(images) == 4 and {each["bytes"] for (each,) in images} <= {png(0), png(1)}
        assert not any(tmp_path.name.encode() in content for content in files.values())
