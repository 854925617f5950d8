import io
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hf_bis.io.card_header import split_card
from tests.conftest import ROOT
from tests.samples import png, raw_row, visualprm_archives, write_corpus, write_jsonl

REPO = "datasets/me/subset"


def card_of(hub, name=REPO):
    return split_card(hub.files(name)["README.md"].decode())


def assert_nothing_private(hub, name, tmp_path):
    for path, content in hub.files(name).items():
        if path.endswith(".parquet"):
            content = repr(pq.read_table(io.BytesIO(content)).to_pylist()).encode()
        assert tmp_path.parent.name.encode() not in content and b"secretTestToken" not in content, path


def test_pushed_subsets_load_with_stock_datasets(hub, tmp_path):
    write_corpus(tmp_path / "corpus")
    hub.run("""
        from hf_bis import load_rollouts, select
        from hf_bis.cli.main import cli
        select(load_rollouts("corpus"), 0.5).push_to_hub("me/subset", max_shard_size=1)
        cli("select corpus --fraction 0.25 --strategy random --push-to-hub subset".split(), standalone_mode=False)
        select("corpus", 0.5).push_to_hub("me/subset", "light", embed_images=False)
        load_rollouts("corpus").push_to_hub("me/stock")
        load_rollouts("corpus", streaming=True).push_to_hub("me/stock", "streamed")
    """)
    assert hub.repos[REPO].private
    assert_nothing_private(hub, "datasets/me/stock", tmp_path)
    assert_nothing_private(hub, REPO, tmp_path)
    header, body = card_of(hub)
    assert "license" not in header and "| source0 | 40 → 20 |" in body and body.count("@misc") == 1
    shutil.move(tmp_path / "corpus" / "images", tmp_path / "pictures")
    shutil.rmtree(tmp_path / "corpus")
    snippet = body.split("```python\n")[1].split("```")[0]
    hub.run(
        snippet
        + """
from datasets import Image, List
from hf_bis import load_rollouts
from hf_bis.images.pictures import read_image_bytes
from tests.samples import png

assert len(dataset) == 32 and dataset[0]["images"][0].size == (40, 30)
stream = load_dataset("me/subset", "bis-50", split="train", streaming=True)
assert [row["bis"] for row in stream] == list(dataset["bis"])
assert len(load_dataset("me/subset", "random-25", split="train")) == 16
stock = dataset.cast_column("images", List(Image(decode=False)))
for rows in (stock, load_rollouts("me/subset"), load_rollouts("me/subset", "light", images="pictures", streaming=True)):
    assert [read_image_bytes(row["images"][0]) for row in rows] == [png(int(answer)) for answer in dataset["answer"]]
"""
    )


def test_a_hub_corpus_is_pinned_and_its_licence_and_images_carry_over(hub, tmp_path):
    hub.put("datasets/org/raw", visualprm_archives() | {"README.md": b"---\nlicense: mit\n---\n"})
    revision = hub.repos["datasets/org/raw"].head
    hub.run("""
        from hf_bis import load_rollouts, select
        assert len(load_rollouts("org/raw")) == len(list(load_rollouts("org/raw", streaming=True))) == 9
        select("org/raw", 0.5).write("subset.jsonl")
    """)
    assert not any(path.endswith("images.zip") for _, path in hub.requests)
    hub.put("datasets/org/raw", {"annotations.zip": b"replaced later"})
    hub.run("""
        from pathlib import Path
        from hf_bis import rebuild_selection
        selection = rebuild_selection("subset.jsonl.recipe.json")
        selection.write_report("report.html")
        assert "data:image" in Path("report.html").read_text() and not list(Path().rglob("images.zip"))
        selection.push_to_hub("me/subset", private=False)
    """)
    header, body = card_of(hub)
    assert header["license"] == "mit" and f"org/raw, revision {revision}" in body
    assert not hub.repos[REPO].private
    table = pq.read_table(io.BytesIO(hub.files(REPO)["bis-50/train-00000-of-00001.parquet"]))
    assert table["images"][0].as_py() == [{"bytes": png(1), "path": "1.png"}]


def test_a_second_push_keeps_the_owners_text_and_survives_conflicts(hub, tmp_path):
    pq.write_table(pa.table({"mine": [1]}), tmp_path / "own.parquet")
    write_corpus(tmp_path / "corpus")
    hub.put(
        REPO,
        {
            "data/train.parquet": (tmp_path / "own.parquet").read_bytes(),
            "README.md": b"---\nlicense: cc-by-4.0\nmine: 1\n---\nBefore.\n",
        },
    )
    push = 'from hf_bis import select; select("corpus", {}).push_to_hub("me/subset", "best", max_shard_size={})'
    hub.run(push.format(0.5, 1))
    hub.commit_faults[:] = [
        503,
        412,
        lambda: hub.put(REPO, {"README.md": hub.files(REPO)["README.md"] + b"\nAfter.\n"}),
    ]
    hub.run(push.format(0.25, 10**9))
    header, body = card_of(hub)
    assert not hub.commit_faults and (header["license"], header["mine"]) == ("cc-by-4.0", 1)
    assert body.startswith("Before.") and body.endswith("After.\n") and "40 → 10" in body and "40 → 20" not in body
    assert sum(name.startswith("best/train-") for name in hub.files(REPO)) == 1
    before = hub.files(REPO)
    hub.commit_faults[:] = [403]
    hub.run(push.format(0.75, 10**9), fails=True)
    assert hub.files(REPO) == before
    hub.run(
        push.format(0.75, 10**9)
        + """
from datasets import load_dataset
assert [len(load_dataset("me/subset", name, split="train")) for name in ("default", "best")] == [1, 48]
"""
    )


def test_refusals_come_before_anything_is_created_or_uploaded(hub, tmp_path):
    corpus = write_corpus(tmp_path / "corpus")
    (tmp_path / "secret.png").write_bytes(png())
    (corpus / "cut.png").write_bytes(png()[:-40])
    for name, image in {"outside": "../secret.png", "missing": "gone.png", "broken": "cut.png"}.items():
        write_jsonl(corpus / f"{name}.jsonl", [raw_row([0.5], image=image)])
    hub.put("datasets/me/public", {})
    hub.run("""
        import os, pytest
        from hf_bis import InputError, push_dataset, select
        for name, message in {"outside": "--images", "missing": "gone.png", "broken": "cut.png is broken"}.items():
            with pytest.raises(InputError, match=message):
                select(["corpus/source0.jsonl", f"corpus/{name}.jsonl"], 1).push_to_hub("me/subset")
        selection = select("corpus/source0.jsonl", 0.5)
        with pytest.raises(InputError, match="is public"):
            selection.push_to_hub("me/public", private=True)
        with pytest.raises(InputError, match="config name"):
            selection.push_to_hub("me/subset", "../x")
        own = datasets.Dataset.from_dict({"photo": [os.path.abspath("secret.png")]})
        for rows in (own, own.cast_column("photo", datasets.Image())):
            with pytest.raises(InputError, match="would upload local paths"):
                push_dataset(rows, "me/subset")
        del os.environ["HF_TOKEN"]
        with pytest.raises(InputError, match="hf auth login"):
            selection.push_to_hub("me/subset")
    """)
    assert {method for method, _ in hub.requests} == {"GET"}


def test_names_stay_text_in_the_card_and_absolute_paths_stay_home(hub, tmp_path):
    (tmp_path / "1.png").write_bytes(png())
    source = "<script>|[a](http://b) *c* _d_ `e`\n# f <!-- hf_bis:end bis-100/train -->"
    write_jsonl(tmp_path / "a.jsonl", [raw_row([0.5], image=str(tmp_path / "1.png"), source=source)])
    hub.run("""
        from hf_bis import select
        for embed in (True, False):
            select("a.jsonl", 1).push_to_hub("me/subset", f"embed-{embed}", embed_images=embed)
    """)
    (row,) = {line for line in card_of(hub)[1].splitlines() if "script" in line}
    assert row.count("|") == 11 and not {*"<>[]*`"} & {*row} and "://" not in row and " _d" not in row
    assert_nothing_private(hub, REPO, tmp_path)


def test_the_light_form_keeps_images_apart_and_splits_alike(hub, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [raw_row([0.5], image=f"/their/disk/p{n}/image.png") for n in range(2)])
    hub.run("""
        import pytest
        from hf_bis import InputError, select
        from tests.samples import as_dataset, training_rows
        select("a.jsonl", 1).push_to_hub("me/subset", embed_images=False)
        assert datasets.load_dataset("me/subset")["train"][:]["images"] == [["p0/image.png"], ["p1/image.png"]]
        with pytest.raises(InputError, match="must all embed"):
            select(as_dataset(training_rows()), 1).push_to_hub("me/subset", split="validation")
    """)


def test_memory_stays_flat_as_the_pushed_subset_grows(tmp_path):
    from hf_bis import select
    from hf_bis.hub.shards import write_shards

    for number in range(10):
        (tmp_path / f"{number}.png").write_bytes(png(number, (600, 600)))

    def peak(count):
        rows = [raw_row([0.5], image=f"{number % 10}.png", text=str(number)) for number in range(count)]
        selection, before = select(write_jsonl(tmp_path / "a.jsonl", rows), 1), pa.default_memory_pool()
        tables = list(selection.pool.tables(selection.rows))
        pools.append(pa.proxy_memory_pool(before))
        pa.set_memory_pool(pools[-1])
        try:
            write_shards(lambda: tables, {}, tmp_path, embed_images=True, max_bytes=10**9)
        finally:
            pa.set_memory_pool(before)
        return pools[-1].max_memory()

    assert peak(400) < 1.2 * peak(100)


# Buffers may outlive a test, and their pool must outlive them.
pools = []


@pytest.mark.parametrize(
    ("script", "configs"),
    [
        ("visualprm400k", {f"bis-{percent}": "train" for percent in (5, 10, 15, 25, 35, 50)}),
        ("visualprocessbench", {"default": "test"}),
        ("math_shepherd", {"default": "train"}),
    ],
)
def test_dataset_scripts_push_only_when_asked(hub, tmp_path, script, configs):
    response = {"steps": ["a", "b"], "process_correctness": [1, -1]}
    bench = {
        "image": ["images/M/1.png"],
        "question": "<image1>?",
        "answer": 1,
        "data_source": "M",
        "response": response,
    }
    sources = {
        "visualprm400k": visualprm_archives(),
        "visualprocessbench": {"test.jsonl": json.dumps(bench).encode(), "images/M/1.png": png()},
        "math_shepherd": {
            "rows.jsonl": json.dumps({"input": "Q Step 1: a ки", "label": "Q Step 1: a +", "task": "x"}).encode()
        },
    }
    hub.put("datasets/org/source", sources[script])
    run = "import runpy, sys; sys.argv[1:] = {0!r}; sys.path.append({1!r}.rpartition('/')[0])\n"
    run += "runpy.run_path({1!r}, run_name='__main__')\n"
    path, words = (
        str(ROOT / "dataset_scripts" / f"{script}.py"),
        ["--source", "org/source", "--revision", "main", "--output", "out"],
    )
    hub.run(run.format(words, path))
    assert (
        len(list((tmp_path / "out").glob("*.parquet")) + list((tmp_path / "out").glob("*/*.arrow"))) == len(configs)
        and REPO not in hub.repos
    )
    hub.run(
        run.format([*words, "--push-to-hub", "me/subset"], path)
        + f"""
import hf_bis
for config, split in {configs!r}.items():
    assert len(datasets.load_dataset("me/subset", config, split=split))
    assert hf_bis.load_problems("me/subset", config_name=config)[0].step_labels
"""
    )
    assert hub.repos[REPO].private


def test_a_config_named_default_leaves_the_repo_one_default(hub, tmp_path):
    write_corpus(tmp_path / "corpus")
    hub.run("""
        from datasets import load_dataset
        from hf_bis import load_rollouts, push_dataset, select
        select("corpus", 0.5).push_to_hub("me/subset")
        push_dataset(load_rollouts("corpus"), "me/subset")
        assert [len(load_dataset("me/subset", name, split="train")) for name in (None, "bis-50")] == [64, 32]
    """)
