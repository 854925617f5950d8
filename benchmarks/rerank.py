"""Best-of-N beside the plain way and beside reuse of the prefix's cache.

python -m benchmarks.rerank CANDIDATES [--solutions FILE... --candidates N] [--tiles 5|1|0] [--problems K] [--cli]

With --solutions, each problem keeps its question and image and takes N solutions of 200 to 300 tokens from FILE.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import torch

from benchmarks.plain_model import cached_prefix_scores, plain_scores
from benchmarks.solutions import distinct_solutions, smolvlm, with_tiles
from benchmarks.timing import timed
from hf_bis import Problem, ProcessRewardModel, load_image, load_problems


def borrow_solutions(model: ProcessRewardModel, problems: list[Problem], path: list[str], count: int) -> list[Problem]:
    """Give each problem `count` real solutions of about 250 tokens."""
    pool = distinct_solutions(model, path, 200, 300)
    assert len(pool) >= count, f"{path} has only {len(pool)} such solutions"
    twice = pool * 2
    return [replace(each, candidates=twice[at * count % len(pool) :][:count]) for at, each in enumerate(problems)]


def time_cli(model: ProcessRewardModel, problems: list[Problem]) -> float:
    """`hf-bis rerank` as a whole process, loading included."""
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), []
        model.save_pretrained(folder / "model")
        for index, problem in enumerate(problems):
            for image in problem.images:
                load_image(image).save(folder / f"{index}.png")
            image = f"{index}.png" if problem.images else None
            rows.append({"question": problem.question, "image": image, "solutions_splits": problem.steps})
        (folder / "data.json").write_text(json.dumps(rows))
        command = [sys.executable, "-m", "hf_bis", "rerank", "model", "data.json", "--output", "out"]
        return timed(lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--solutions", nargs="+")
    parser.add_argument("--candidates", type=int, nargs="+", default=[16])
    parser.add_argument("--tiles", type=int, choices=[0, 1, 5], default=5)
    parser.add_argument("--problems", type=int, default=1)
    parser.add_argument("--skip", type=int, default=0, help="Problems to pass over first.")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument(
        "--without", nargs="+", default=[], choices=["plain", "cached prefix"], help="Ways to leave out."
    )
    parser.add_argument("--repeats", type=int, default=1, help="Give the median of so many runs.")
    parser.add_argument("--cli", action="store_true")
    options = parser.parse_args()
    model = smolvlm(options.tiles, options.dtype)
    every = with_tiles(load_problems(options.data), options.tiles)[: options.skip + options.problems]
    print(f"{torch.get_num_threads()} threads, {model.backbone.dtype}, {options.tiles} tiles")
    model.score("Warm up.", [["One step."]], images=every[0].images)
    for count in options.candidates:
        problems = borrow_solutions(model, every, options.solutions, count) if options.solutions else every
        compare(model, problems[options.skip :], cli=options.cli, without=options.without, repeats=options.repeats)


def compare(model: ProcessRewardModel, problems: list[Problem], *, cli: bool, without: list[str], repeats: int) -> None:
    """Print one line of timings. The ways take turns on each problem."""
    ways = {
        "hf_bis": lambda problem: model.score(problem.question, problem.candidates, images=problem.images),
        "plain": lambda problem: plain_scores(model, problem),
        "cached prefix": lambda problem: cached_prefix_scores(model, problem),
    }
    ways = {name: way for name, way in ways.items() if name not in without}
    runs, worst = np.zeros((repeats, len(ways))), 0.0
    for run, problem in product(runs, problems):
        flat = []
        for at, way in enumerate(ways.values()):
            spent, scores = timed(lambda way=way, problem=problem: way(problem))
            run[at] += spent
            flat.append(torch.tensor([score for each in scores for score in each]))
        worst = max(worst, *(float((flat[0] - other).abs().max()) for other in flat))
    seconds = dict(zip(ways, np.median(runs, axis=0), strict=True))
    ours = seconds.pop("hf_bis")
    others = ", ".join(f"{name} {spent:.1f} s ({spent / ours:.2f}x)" for name, spent in seconds.items())
    command = f", CLI {time_cli(model, problems):.1f} s" if cli else ""
    size = f"{len(problems)} problems x {len(problems[0].candidates)}"
    print(f"{size}: hf_bis {ours:.1f} s, {others}{command}; scores differ by at most {worst:.0e}", flush=True)


if __name__ == "__main__":
    main()
