"""Runs the CUDA tests, then trains and reranks on random weights in the shape of the paper's two models.

python -m benchmarks.gpu [--tiny] [--attention auto|portable|varlen] [--families ...] [--peak-tflops T]

Without a GPU, or with --tiny, it runs the same code on tiny models, which shows only that the code runs.
"""

import argparse
import gc
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.plain_model import cached_prefix_scores, plain_scores
from benchmarks.random_models import random_backbone
from benchmarks.timing import timed
from benchmarks.train import make_trainer, train_plainly
from benchmarks.workload import make_problems
from hf_bis import Problem, ProcessRewardModel
from hf_bis.modeling.devices import without_planned_attention

FAMILIES = ["qwen2_5_vl", "internvl"]


def timed_on_device(work: Callable[[], Any]) -> float:
    """Seconds until the device has finished. The baselines, too, are spared cuDNN's plan for each new length."""
    with without_planned_attention():
        return timed(lambda: (work(), torch.cuda.synchronize() if torch.cuda.is_available() else None))[0]


def time_reranking(model: ProcessRewardModel, problems: list[Problem]) -> None:
    """Best-of-16. Each way warms up on the last problem, whose lengths the timed ones do not repeat."""
    ways = {
        "hf_bis": lambda some: list(model.score_many(some)),
        "the plain way": lambda some: [plain_scores(model, each) for each in some],
        "a cached prefix, one by one": lambda some: [cached_prefix_scores(model, each) for each in some],
        "a cached prefix, in one batch": lambda some: [cached_prefix_scores(model, each, 16) for each in some],
    }
    seconds = {}
    for name, way in ways.items():
        timed_on_device(lambda way=way: way(problems[-1:]))
        seconds[name] = timed_on_device(lambda way=way: way(problems[:-1]))
    ours = seconds.pop("hf_bis")
    ratios = "; ".join(f"{spent / ours:.2f}x {name}" for name, spent in seconds.items())
    print(f"  Best-of-16: {(len(problems) - 1) / ours:.2f} problems/s; {ratios}", flush=True)


def time_training(model: ProcessRewardModel, problems: list[Problem], peak_tflops: float) -> None:
    """LoRA with the trainer's defaults. Utilisation counts the language model's matrix products, once each."""
    rows = [
        {"question": each.question, "steps": steps, "images": each.images, "mc_scores": [float(n > 0) for n in labels]}
        for each in problems
        for steps, labels in zip(each.steps, each.step_labels, strict=True)
    ]
    options = {"lora_rank": 16, "activation_checkpointing": None, "rollouts_per_update": 64}
    make_trainer(model, rows[-4:], **options).train()
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    trainer = make_trainer(model, rows, **options)
    ours = timed_on_device(trainer.train)
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    some = rows[: max(len(rows) // 2, 4)]
    train_plainly(model, rows[-2:], trainer.args)
    plain = timed_on_device(lambda: train_plainly(model, some, trainer.args)) * len(rows) / len(some)
    model.backbone.activation_checkpointing_disable()
    weights = sum(each.numel() for each in model.engine.backbone.get_decoder().layers.parameters())
    utilisation = 4 * weights * trainer.progress.tokens / ours / (peak_tflops * 1e12)
    print(
        f"  LoRA training, {len(problems[0].steps)} a question: {len(rows) / ours:.1f} rollouts/s; {plain / ours:.2f}x "
        f"the paper's way; {utilisation:.1%} of {peak_tflops:g} TFLOP/s; budget {trainer.token_budget}; peak memory "
        f"{peak / 1e9:.1f} GB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--attention", choices=["auto", "portable", "varlen"], default="auto")
    parser.add_argument("--peak-tflops", type=float, default=989, help="Dense bfloat16 peak; an H100 SXM's by default.")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--skip-tests", action="store_true")
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    full_size = on_gpu and not options.tiny
    tests = [sys.executable, "-m", "pytest", "-q", "tests/modeling/test_cuda.py"]
    failed = 0 if options.skip_tests else subprocess.run(tests, check=False).returncode
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    with_vllm, reranked, rollouts = full_size and find_spec("vllm"), 8 if full_size else 1, 192 if full_size else 8
    for family in options.families:
        where = torch.cuda.get_device_name() if on_gpu else "the CPU"
        print(f"{family}, {'full size' if full_size else 'tiny'}, random weights, on {where}", flush=True)
        parts = random_backbone(family, full_size=full_size, device=device, dtype=dtype)
        model = ProcessRewardModel(*parts, attention=options.attention)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            if with_vllm:
                model.save_pretrained(folder / "model")
            time_reranking(model, make_problems(folder, reranked + 1, 16))
            for size in (2, 4):
                time_training(model, make_problems(folder, rollouts // size, size), options.peak_tflops)
            del model, parts
            gc.collect()
            torch.cuda.empty_cache()
            if with_vllm:
                command = [sys.executable, "-m", "benchmarks.vllm_scores", folder / "model", str(reranked)]
                failed |= subprocess.run(command, check=False).returncode
            else:
                print("  vLLM: not run. It needs a GPU, the full size, and `pip install vllm`.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
