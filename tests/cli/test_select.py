import os
import resource
import signal
import subprocess
import sys
import time

import pytest

from benchmarks.corpus import generate
from tests.samples import read_jsonl, write_corpus

COMMAND = [sys.executable, "-m", "hf_bis", "select"]


def test_select_prints_its_summary_and_its_recipe_rebuilds_the_file(cli, tmp_path):
    write_corpus(tmp_path / "corpus")
    result = cli(
        "select",
        "corpus",
        "--fraction",
        0.25,
        "--seed",
        3,
        "--format",
        "mmprm",
        "--output",
        "a.jsonl",
        "--report",
        "a.html",
    )
    assert "Kept 16 of 64" in result.stdout and (tmp_path / "a.html").is_file()
    cli("select", "--recipe", "a.jsonl.recipe.json", "--output", "b.jsonl")
    assert read_jsonl(tmp_path / "b.jsonl") == read_jsonl(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("corpus --fraction 25 --output out.jsonl", "pass 0.25"),
        ("corpus --output out.jsonl", "fraction"),
        ("corpus --fraction 0.5", "--output"),
        ("corpus/images --fraction 0.5 --output out.jsonl", "holds no JSON"),
        ("nowhere.jsonl --fraction 0.5 --output out.jsonl", "is not a file"),
        ("corpus --fraction 0.5 --output corpus/source0.jsonl", "overwrite an input"),
        ("corpus --fraction 0.5 --output out.jsonl --report corpus/source0.jsonl", "overwrite an input"),
        ("corpus --fraction 0.5 --output out.csv", ".parquet"),
        ("corpus --fraction 0.5 --output out.jsonl --column picture", "NAME=COLUMN"),
        ("corpus --fraction 0.5 --output out.jsonl --images nowhere", "does not exist"),
    ],
)
def test_a_mistake_is_one_message_and_no_output(cli, tmp_path, words, message):
    write_corpus(tmp_path / "corpus")
    assert message in cli("select", *words.split(), fails=True).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["corpus"]


@pytest.fixture(scope="module")
def large_corpus(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("large"), 20_000)


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_full_disk_leaves_the_old_output(large_corpus, tmp_path, name):
    (tmp_path / name).write_text("old")
    result = subprocess.run(
        [*COMMAND, large_corpus, "--fraction", "1", "--output", tmp_path / name],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, 3 << 20)),
    )
    assert result.returncode == 1 and "too large" in result.stderr and "Traceback" not in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_write_leaves_no_output_and_no_worker(large_corpus, tmp_path, stop):
    command = [*COMMAND, large_corpus, "--fraction", "1", "--output", tmp_path / "out.jsonl.gz"]
    process = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while process.poll() is None and not list(tmp_path.glob(".partial-*/*.3")):
        time.sleep(0.005)
    (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
    # The pipes close only when the workers have ended too.
    assert "Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode != 0
    assert not list(tmp_path.glob("out*" if stop == signal.SIGKILL else "*"))
