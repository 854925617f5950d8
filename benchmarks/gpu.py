"""Runs the CUDA tests, then trains and reranks on random weights in the shape of the paper's two models.

python -m benchmarks.gpu [--tiny] [--attention portable|varlen] [--peak-tflops T]

Without a GPU, or with --tiny, it runs the same code on tiny models, which shows only that the code runs.
"""

import argparse
import gc
import random
import resource
import string
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.plain_model import plain_scores
from benchmarks.random_models import random_backbone
from benchmarks.timing import timed
from benchmarks.train import make_trainer, train_plainly
from hf_bis import Problem, ProcessRewardModel

# Qwen makes 256 tokens of a 448 x 448 picture, and InternVL cuts a 3:2 one into six tiles and a thumbnail.
PICTURES = {"qwen2_5_vl": (448, 448), "internvl": (1344, 896)}


def make_problems(folder: Path, size: tuple[int, int], count: int, candidates: int) -> list[Problem]:
    """Problems with a question of 100 tokens and candidates of 250 that share nothing with each other."""
    rng, problems = random.Random(candidates), []

    def text(length: int) -> str:
        return "".join(rng.choices(string.ascii_lowercase, k=length))

    for number in range(count):
        path = folder / f"{candidates}-{number}.jpg"
        Image.effect_noise(size, 40).convert("RGB").save(path)
        problems.append(Problem(text(100), [[text(47) for _ in range(5)] for _ in range(candidates)], [str(path)]))
    return problems


def timed_on_device(work: Any) -> float:
    """Seconds until the device has finished."""
    return timed(lambda: (work(), torch.cuda.synchronize() if torch.cuda.is_available() else None))[0]


def time_reranking(model: ProcessRewardModel, problems: list[Problem]) -> None:
    """Best-of-16, after a warm-up of both ways."""
    list(model.score_many(problems[:1]))
    plain_scores(model, problems[0])
    ours = timed_on_device(lambda: list(model.score_many(problems)))
    plain = timed_on_device(lambda: [plain_scores(model, problem) for problem in problems])
    print(f"  Best-of-16: {len(problems) / ours:.2f} problems/s, {plain / ours:.2f}x the plain way", flush=True)


def time_training(model: ProcessRewardModel, problems: list[Problem], peak_tflops: float) -> None:
    """LoRA at 4 rollouts a question. Utilisation counts the matrix products of a pass without recomputation."""
    rows = [
        {"question": each.question, "steps": steps, "images": each.images, "mc_scores": [1.0, 0.5, 0.5, 0.0, 0.0]}
        for each in problems
        for steps in each.steps
    ]
    warm_up = make_trainer(model, rows[:4], lora_rank=16, activation_checkpointing=False, dataloader_num_workers=0)
    with FlopCounterMode(display=False) as counter:
        warm_up.train()
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    trainer = make_trainer(model, rows, rollouts_per_update=64)
    ours = timed_on_device(trainer.train)
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    some = rows[: max(len(rows) // 4, 4)]
    plain = timed_on_device(lambda: train_plainly(model, some, trainer.args)) * len(rows) / len(some)
    utilisation = counter.get_total_flops() / 4 * len(rows) / ours / (peak_tflops * 1e12)
    print(
        f"  LoRA training: {len(rows) / ours:.1f} rollouts/s, {plain / ours:.2f}x the plain way, model FLOP "
        f"utilisation {utilisation:.1%} of {peak_tflops:g} TFLOP/s, peak memory {peak / 2**30:.1f} GiB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--attention", choices=["portable", "varlen"], default="portable")
    parser.add_argument("--peak-tflops", type=float, default=989, help="Dense bfloat16 peak; an H100 SXM's by default.")
    parser.add_argument("--families", nargs="+", choices=list(PICTURES), default=list(PICTURES))
    parser.add_argument("--skip-tests", action="store_true")
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    full_size = on_gpu and not options.tiny
    tests = [sys.executable, "-m", "pytest", "-q", "tests/modeling/test_cuda.py"]
    failed = 0 if options.skip_tests else subprocess.run(tests, check=False).returncode
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    for family in options.families:
        where = torch.cuda.get_device_name() if on_gpu else "the CPU"
        print(f"{family}, {'full size' if full_size else 'tiny'}, random weights, on {where}", flush=True)
        parts = random_backbone(family, full_size=full_size, device=device, dtype=dtype)
        model = ProcessRewardModel(*parts, attention=options.attention)
        with tempfile.TemporaryDirectory() as folder:
            time_reranking(model, make_problems(Path(folder), PICTURES[family], 8 if full_size else 2, 16))
            problems = make_problems(Path(folder), PICTURES[family], 64 if full_size else 4, 4)
            time_training(model, problems, options.peak_tflops)
        del model, parts
        gc.collect()
    sys.exit(failed)


if __name__ == "__main__":
    main()
