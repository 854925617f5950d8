"""Curation beside the plain ways, on a generated corpus with the shape of VisualPRM400K.

python -m benchmarks.curation FOLDER [--rollouts N] [--authors-script PATH] [--only cli|python]

FOLDER keeps the corpus between runs. PATH is build_bis_subset.py from the paper's authors' repository.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import plain_select
from benchmarks.corpus import FULL_SIZE, generate
from benchmarks.timing import side_by_side, timed


def peak_memory(command: list[Any]) -> float:
    """The highest memory of a process and its children, in MiB, counting shared pages once. Linux only."""
    process, peak = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while process.poll() is None:
        try:
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            texts = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in (process.pid, *children)]
        except OSError:
            continue
        peak = max(peak, sum(int(size) for text in texts for size in re.findall(r"^Pss: +(\d+)", text, re.MULTILINE)))
        time.sleep(0.02)
    return peak / 1024


def time_commands(corpus: Path, authors_script: str | None, repeats: int) -> None:
    """Whole processes, each writing 25% as mmprm records."""
    with tempfile.TemporaryDirectory(dir=corpus.parent) as name:
        output, one_file, tenfold = Path(name, "subset.jsonl"), Path(name, "one.jsonl"), Path(name, "tenfold")
        tenfold.mkdir()
        with one_file.open("wb") as joined:
            for path in sorted(corpus.glob("*.jsonl")):
                joined.write(path.read_bytes())
                for copy in range(10):
                    (tenfold / f"{copy}-{path.name}").hardlink_to(path)
        options = ["--fraction", "0.25", "--format", "mmprm", "--output", output]
        inputs = {"hf-bis select": corpus, "the same rows in one file": one_file, "ten times the corpus": tenfold}
        ours = {name: [sys.executable, "-m", "hf_bis", "select", path, *options] for name, path in inputs.items()}
        commands = ours | {"plain json.loads": [sys.executable, plain_select.__file__, corpus, "0.25", output]}
        if authors_script:
            flags = ["--annotations-dir", corpus, "--output", output]
            commands["authors' script"] = [sys.executable, authors_script, *flags]

        def runner(command: list[Any]) -> Any:
            return lambda: (subprocess.run(command, check=True, capture_output=True), output.unlink())

        seconds = side_by_side({name: runner(command) for name, command in commands.items()}, repeats)
        for name, spent in seconds.items():
            memory = f", peak memory of all processes {peak_memory(ours[name]):.0f} MiB" if name in ours else ""
            print(f"{name}: {spent:.2f} s ({spent / seconds['hf-bis select']:.2f}x){memory}", flush=True)


def time_python(corpus: Path) -> None:
    """The Python interface, with no cached result."""
    import datasets

    from hf_bis import add_bis, bis_filter, load_rollouts, select, split_by_question

    def by_hand(row: dict[str, Any]) -> dict[str, float]:
        scores = row["mc_scores"]
        positive = [score for score in scores if score > 0]
        share, reliability = len(positive) / len(scores), sum(positive) / len(positive) if positive else 1.0
        mixture = share * (1 - share)
        return {"bis": (mixture + 0.05) * reliability, "p_pos": share, "mixture": mixture, "reliability": reliability}

    datasets.disable_progress_bars()
    datasets.disable_caching()
    with tempfile.TemporaryDirectory() as datasets.config.HF_DATASETS_CACHE:
        spent, rollouts = timed(lambda: load_rollouts(corpus))
        print(f"load_rollouts: {spent:.2f} s, then {timed(lambda: load_rollouts(corpus))[0]:.2f} s from its cache")
        row_wise = {"by hand": lambda: rollouts.map(by_hand), "map(add_bis)": lambda: rollouts.map(add_bis)}
        seconds = side_by_side(row_wise, 1 if len(rollouts) > 100_000 else 3)
        hand = seconds.pop("by hand")
        print(f"hand-written row-wise map: {hand:.1f} s")
        shuffled, half, scored = rollouts.shuffle(0), rollouts.select(range(0, len(rollouts), 2)), add_bis(rollouts)
        seconds |= side_by_side(
            {
                "map(add_bis, batched=True)": lambda: rollouts.map(add_bis, batched=True),
                "add_bis(dataset)": lambda: add_bis(rollouts),
                "add_bis(shuffled)": lambda: add_bis(shuffled),
                "add_bis(every other row)": lambda: add_bis(half),
            },
            3,
        )
        for name, spent in seconds.items():
            print(f"{name}: {spent:.3f} s ({hand / spent:.2f}x)")
        ways = {
            "select(scored).dataset": lambda: select(scored, 0.25).dataset,
            "select(scored).summary": lambda: select(scored, 0.25).summary,
            "select(shuffled).dataset": lambda: select(shuffled, 0.25).dataset,
        }
        ways |= {
            "filter(bis_filter)": lambda: rollouts.filter(bis_filter(rollouts, 0.25)),
            "filter that keeps all": lambda: rollouts.filter(lambda _: True),
            "filter(bis_filter, batched=True)": lambda: rollouts.filter(bis_filter(rollouts, 0.25), batched=True),
            "select(stream).dataset": lambda: select(load_rollouts(corpus, streaming=True), 0.25).dataset,
            "select(deduplicate=True)": lambda: select(rollouts, 0.25, deduplicate=True),
            "split_by_question": lambda: split_by_question(rollouts),
            "write Parquet": lambda: select(scored, 0.25).write(Path(datasets.config.HF_DATASETS_CACHE, "a.parquet")),
            "write_report": lambda: select(scored, 0.25).write_report(
                Path(datasets.config.HF_DATASETS_CACHE, "a.html")
            ),
        }
        for name, spent in side_by_side(ways, 3).items():
            print(f"{name}: {spent:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rollouts", type=int, default=FULL_SIZE)
    parser.add_argument("--authors-script")
    parser.add_argument("--only", choices=["cli", "python"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    corpus = generate(options.folder / f"corpus-{options.rollouts}", options.rollouts)
    print(f"{options.rollouts:,} rollouts, {sum(path.stat().st_size for path in corpus.iterdir()) / 1e9:.2f} GB")
    if options.only != "python":
        time_commands(corpus, options.authors_script, options.repeats)
    if options.only != "cli":
        time_python(corpus)


if __name__ == "__main__":
    main()
