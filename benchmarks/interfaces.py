"""Every command and public function at two sizes, with a tiny model and policy, so that the time is hf_bis's own.

python -m benchmarks.interfaces [--problems 50] [--repeats 3] [--only NAME...]
"""

import argparse
import io
import json
import statistics
import subprocess
import sys
import tempfile
import uuid
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets

import hf_bis
from benchmarks.random_models import random_backbone
from benchmarks.serve import serving
from benchmarks.stand_in import StandIn
from benchmarks.timing import timed
from hf_bis.study.solver import Solver
from hf_bis.study.task import Source, make_problems, make_rollouts

SOURCES = (Source("plain", 3, misread=0.2, wordings=4), Source("cluttered", 4, misread=0.2, clutter=5, wordings=4))


def ways(count: int, folder: Path, model_path: Path, url: str, policy_url: str) -> dict[str, Callable[[], Any]]:
    """Each does its work once on `count` problems with a picture and four solutions, and finds nothing to resume."""
    model, each_source = hf_bis.ProcessRewardModel.from_pretrained(model_path), count // len(SOURCES)
    problems, solver = make_problems(SOURCES, each_source, 4, misread=0.2, seed=7), Solver(SOURCES, each_source, 7)
    rollouts, corpus, asked = (
        make_rollouts(SOURCES, each_source, 4, 7),
        folder / "rollouts.jsonl",
        folder / "asked.jsonl",
    )
    hf_bis.select(rollouts, 1.0).write(corpus)
    rows = list(map(json.loads, corpus.read_text().splitlines()))[::4]
    asked.write_text(
        "".join(json.dumps({"question": "Count.", "images": row["images"], "answer": 3}) + "\n" for row in rows)
    )
    scored = [replace(each, step_scores=own) for each, own in zip(problems, model.score_many(problems), strict=True)]
    steps, scores, labels = (
        [own for each in scored for own in getattr(each, name)] for name in ("steps", "step_scores", "step_labels")
    )
    texts, selection = ["\n\n".join(each) for each in steps], hf_bis.select(rollouts, 0.25)
    selection.write(subset := folder / "subset.parquet")
    batch = {name: [getattr(each, name) for each in problems for _ in range(4)] for name in ("question", "images")}
    study = {"strategies": ["bis", "random"], "fractions": [0.25], "seeds": [0, 1], "backbone": str(model_path)}

    def new() -> Path:
        return folder / uuid.uuid4().hex

    def command(*words: Any, output: str = "--output", suffix: str = "") -> Callable[[], Any]:
        start = [sys.executable, "-m", "hf_bis", *map(str, words), output]
        return lambda: subprocess.run([*start, f"{new()}{suffix}"], check=True, capture_output=True)

    def train() -> None:
        arguments = hf_bis.PRMTrainingArguments(str(new()), rollouts_per_update=64, save_strategy="no")
        hf_bis.PRMTrainer(hf_bis.ProcessRewardModel.from_backbone(model_path), arguments, selection.dataset).train()

    grid = ["--backbone", model_path, "--strategies", "bis,random", "--fractions", 0.25, "--seeds", 2]
    return {
        "hf-bis annotate": command("annotate", asked, "--policy", policy_url),
        "hf-bis select": command("select", corpus, "--fraction", 0.25, suffix=".parquet"),
        "hf-bis train": command(
            "train", "--backbone", model_path, "--dataset", subset, "--rollouts-per-update", 64, output="--output-dir"
        ),
        "hf-bis eval": command("eval", model_path, corpus),
        "hf-bis eval URL": command("eval", url, corpus),
        "hf-bis rerank": command("rerank", model_path, corpus),
        "hf-bis solve": command("solve", model_path, asked, "--policy", policy_url, "--n", 4),
        "hf-bis study": command("study", corpus, *grid),
        "annotate": lambda: hf_bis.annotate(solver.problems, solver, new()),
        "PRMTrainer": train,
        "run_study": lambda: hf_bis.run_study(rollouts, problems, output=new(), **study),
        "score_many": lambda: list(model.score_many(problems)),
        "rank_many, top_k=1": lambda: model.rank_many(problems, top_k=1),
        "add_scores": lambda: rollouts.map(model.add_scores, batched=True),
        "RemoteRewardModel": lambda: list(hf_bis.RemoteRewardModel(url).score_many(problems)),
        "prm_reward": lambda: hf_bis.prm_reward(model)(batch["question"], texts, images=batch["images"]),
        "evaluate": lambda: hf_bis.evaluate(model, problems, new()),
        "rerank": lambda: hf_bis.rerank(model, problems, new()),
        "solve_many, best-of-n": lambda: hf_bis.solve_many(
            solver.problems, solver, model, new(), n=4, method="best-of-n"
        ),
        "solve_many, adaptive": lambda: hf_bis.solve_many(solver.problems, solver, model, new(), n=4),
        "solve_many, beam": lambda: hf_bis.solve_many(solver.problems, solver, model, new(), n=4, method="beam"),
        "evaluate, saved scores, report": lambda: hf_bis.evaluate(None, scored, report=f"{new()}.html"),
        "rerank, saved scores, report": lambda: hf_bis.rerank(None, scored, report=f"{new()}.html"),
        "load_problems": lambda: hf_bis.load_problems(corpus),
        "rebuild_selection": lambda: hf_bis.rebuild_selection(f"{subset}.recipe.json", rollouts),
        "load_image": lambda: [hf_bis.load_image(each.images[0]) for each in problems],
        "split_steps, final_answer, is_correct": lambda: [
            (hf_bis.split_steps(each), hf_bis.final_answer(each), hf_bis.is_correct(each, 17)) for each in texts
        ],
        "rank_scores, vote": lambda: [
            (hf_bis.rank_scores(each.step_scores), hf_bis.vote(each.steps)) for each in scored
        ],
        "step_metrics, best_threshold": lambda: (
            hf_bis.step_metrics(scores, labels),
            hf_bis.best_threshold(scores, labels),
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+")
    options = parser.parse_args()
    datasets.disable_caching()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name, StandIn() as policy:
        folder, datasets.config.HF_DATASETS_CACHE = Path(name), name
        hf_bis.ProcessRewardModel(*random_backbone("qwen2_5_vl")).save_pretrained(folder / "model")
        with serving(str(folder / "model")) as url:
            counts = (options.problems, 10 * options.problems)
            sizes = [ways(count, folder / str(count), folder / "model", url, policy.url) for count in counts]
            for way in options.only or sizes[0]:
                with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                    small, large = (
                        statistics.median(timed(own[way])[0] for _ in range(options.repeats)) for own in sizes
                    )
                print(f"| `{way}` | {small:.3g} | {large:.3g} |", flush=True)


if __name__ == "__main__":
    main()
