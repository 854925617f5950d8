"""Training beside the paper's way: padded batches of 2, each rollout with its own image, full logits.

python -m benchmarks.train ROLLOUTS --pictures FOLDER [--per-question 4 1] [--rollouts N] [--subset]

The text comes from ROLLOUTS, and each question gets one picture from FOLDER. Both sides use the same precision,
activation checkpointing, frozen vision tower and fused AdamW, and make one update per 16 rollouts.
"""

import argparse
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback

from benchmarks.plain_model import batch_inputs, plain_log_odds
from benchmarks.solutions import smolvlm, with_tiles
from benchmarks.timing import timed
from hf_bis import PRMTrainer, PRMTrainingArguments, Problem, ProcessRewardModel, load_rollouts, select
from hf_bis.data.rollout_problems import group_by_prompt

PER_UPDATE = 16


def make_trainer(model: ProcessRewardModel, rows: list[dict[str, Any]], **options: Any) -> PRMTrainer:
    """Our trainer on these rows, with no output."""
    defaults = {"rollouts_per_update": PER_UPDATE, "activation_checkpointing": True, "save_strategy": "no"}
    arguments = PRMTrainingArguments(tempfile.mkdtemp(), disable_tqdm=True, **defaults | options)
    trainer = PRMTrainer(model, arguments, Dataset.from_list(rows))
    trainer.remove_callback(PrinterCallback)
    return trainer


def train_plainly(model: ProcessRewardModel, rows: list[dict[str, Any]], args: PRMTrainingArguments) -> None:
    """One pass in the paper's way, on a model that our trainer has prepared, so that the same weights train."""
    backbone = model.backbone.train()
    backbone.activation_checkpointing_enable()
    backbone.disable_input_require_grads()
    trained = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=args.learning_rate, fused=True)
    # The authors' sampler puts rollouts of like length together, which saves padding.
    rows = sorted(rows, key=lambda row: len(row["question"]) + sum(map(len, row["steps"])))
    pairs = [rows[start : start + 2] for start in range(0, len(rows), 2)]
    for number, pair in enumerate(pairs, start=1):
        inputs = batch_inputs(model, [(row["question"], row["steps"], row["images"]) for row in pair])
        with torch.autocast(args.device.type, torch.bfloat16, enabled=args.bf16):
            log_odds = torch.cat(plain_log_odds(model, inputs))
        labels = torch.tensor([float(score > 0) for row in pair for score in row["mc_scores"]], device=log_odds.device)
        torch.nn.functional.binary_cross_entropy_with_logits(log_odds, labels).backward()
        if 2 * number % args.rollouts_per_update == 0 or number == len(pairs):
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()


def compare(model: ProcessRewardModel, title: str, groups: list[list[dict[str, Any]]], pictures: list[Any]) -> None:
    """Print one line of timings."""
    rows = [
        {"question": row["question"], "steps": row["steps"], "mc_scores": row["mc_scores"], "images": picture}
        for group, picture in zip(groups, pictures, strict=False)
        for row in group
    ]
    trainer = make_trainer(model, rows)
    ours, _ = timed(trainer.train)
    plain, _ = timed(lambda: train_plainly(model, rows, trainer.args))
    tokens = f"{trainer.progress.tokens:,} tokens computed"
    print(
        f"{title}: {len(rows)} rollouts, {tokens}, hf_bis {ours:.1f} s, plain {plain:.1f} s ({plain / ours:.2f}x)",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--pictures", type=Path, required=True)
    parser.add_argument("--per-question", type=int, nargs="*", default=[4, 1])
    parser.add_argument("--rollouts", type=int, default=16)
    parser.add_argument("--subset", action="store_true", help="Also time the grouping of the BIS-25%% subset.")
    options = parser.parse_args()
    model, corpus = smolvlm(5), load_rollouts(options.data)
    candidates = [Problem("", [], [str(path)]) for path in sorted(options.pictures.iterdir())]
    pictures = [problem.images for problem in with_tiles(candidates, 5)]

    model.score("Warm up.", [["One step."]], images=pictures[0])
    for size in options.per_question:
        groups = (group[:size] for group in group_by_prompt(corpus) if len(group) >= size)
        compare(model, f"{size} a question", list(islice(groups, options.rollouts // size)), pictures)
    if options.subset:
        groups = sorted(group_by_prompt(select(corpus, 0.25).dataset), key=len)
        mean = sum(map(len, groups)) / len(groups)
        # Evenly spaced quantiles of the group sizes.
        stride = max(int(len(groups) * mean / options.rollouts), 1)
        sample = groups[stride // 2 :: stride]
        title = f"BIS-25% ({mean:.2f} a question; {sum(map(len, sample)) / len(sample):.2f} in this sample)"
        compare(model, title, sample, pictures)


if __name__ == "__main__":
    main()
