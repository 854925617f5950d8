"""What a run would take, from its data and the model's shape."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from tqdm import tqdm

from hf_bis.errors import InputError
from hf_bis.io.text_table import format_size, format_table
from hf_bis.io.workers import prefetched
from hf_bis.modeling.devices import free_memory
from hf_bis.modeling.memory import CUDA_BUDGET, largest_budget
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.training.arguments import PRMTrainingArguments
from hf_bis.training.batches import Collator
from hf_bis.training.loaders import BatchLoader, training_loader
from hf_bis.training.memory_plan import MemoryPlan, trained_parameters
from hf_bis.training.output_folder import disk_available, disk_needed
from hf_bis.training.rows import TrainingRows
from hf_bis.training.sharding import Sharding

# What a process can use of the common cards, after the driver and its own context.
CARDS = {"24 GB": 23_000_000_000, "48 GB": 47_000_000_000, "80 GB": 82_000_000_000}
# Preparing every image of a large corpus would take an hour.
_SAMPLED_ROLLOUTS = 2048


@dataclass
class _Counts:
    rollouts: int = 0
    cut: int = 0
    computed: int = 0
    unshared: int = 0
    longest: int = 0


def estimate_run(
    model: ProcessRewardModel, rows: TrainingRows, args: PRMTrainingArguments, device: torch.device
) -> str:
    """A report for a prepared model, which may be on the meta device. `device` is where the run would be."""
    memory, plan = free_memory(device), MemoryPlan.of(model, args, args.world_size)
    budget = plan.token_budget(memory, largest_budget(device) if memory else CUDA_BUDGET)
    loader = training_loader(
        rows, Collator(model.prompt_format, model.engine.family, budget, False, torch.bfloat16), args
    )
    loader = replace(loader, schedule=replace(loader.schedule, processes=1, process=0))
    counts, total = _count(loader), len(rows.rows)
    if not counts.computed:
        raise InputError(f"No rollout's first step fits max_length={model.settings.max_length}. Raise it.")
    updates = loader.schedule.updates(args.num_train_epochs, args.max_steps)
    epochs = updates / loader.schedule.updates(1, 0)
    scale, about = total / counts.rollouts, "about " * (counts.rollouts < total)
    checkpoint, disk = disk_needed(model, args, updates)
    free = disk_available(Path(args.output_dir))
    facts = [
        ("rollouts", f"{total:,}"),
        ("updates", f"{updates:,} of up to {args.rollouts_per_update:,} rollouts"),
        ("trained parameters", f"{trained_parameters(model):,}"),
        ("tokens computed", f"{about}{counts.computed * scale * epochs:,.0f}"),
        ("tokens without sharing", f"{about}{counts.unshared * scale * epochs:,.0f}"),
        ("saving from sharing", f"{counts.unshared / counts.computed:.2f}x"),
        (f"rollouts cut at {model.settings.max_length:,} tokens", f"{about}{counts.cut * scale:,.0f}"),
        ("longest rollout" + " in the sample" * bool(about), f"{counts.longest:,} tokens"),
        ("disk for a checkpoint", format_size(checkpoint)),
        ("disk at the peak", f"{format_size(disk)} of {format_size(free)} free{', too little' * (disk > free)}"),
    ]
    cards = {"this one": (memory, largest_budget(device))} if memory else {}
    cards |= {name: (size, CUDA_BUDGET) for name, size in CARDS.items()}
    header = ("GPU", "token budget", "layers recomputed", "memory at the peak")
    notes = [f"Token counts come from {counts.rollouts:,} sampled rollouts."] * bool(about)
    notes.append("Memory is an estimate for each GPU, from the model's shape.")
    table = format_table([header, *_memory_rows(model, args, cards, counts.longest)])
    return f"{format_table(facts)}\n\n{table}\n\n{' '.join(notes)}"


def _count(loader: BatchLoader) -> _Counts:
    """The schedule is shuffled, so its start is a random sample that keeps each question's rollouts together."""
    sample, counts, size = [], _Counts(), 0
    for positions in loader.schedule:
        if size < _SAMPLED_ROLLOUTS:
            sample.append(positions)
            size += len(positions)
    workers = min(os.cpu_count() or 1, 8)
    batches = prefetched(loader.dataset, sample, workers=workers, ahead=workers)
    for batch in tqdm(batches, "Counting tokens", len(sample), leave=False, unit="batch", delay=2):
        lengths = [len(branch.ids) for pack in batch.packs for branch in pack.branches]
        counts.rollouts, counts.cut = counts.rollouts + batch.rollouts, counts.cut + batch.cut
        counts.computed += sum(pack.num_tokens for pack in batch.packs)
        counts.unshared, counts.longest = counts.unshared + sum(lengths), max([counts.longest, *lengths])
    return counts


def _memory_rows(
    model: ProcessRewardModel, args: PRMTrainingArguments, cards: dict[str, tuple[int, int]], longest: int
) -> Iterator[tuple[str, ...]]:
    # A sharded run that is estimated in one process has not said how many it will have.
    unknown = Sharding.of(args).state and args.world_size == 1
    for processes in (4, 8) if unknown else (args.world_size,):
        plan = MemoryPlan.of(model, args, processes)
        for name, (memory, largest) in cards.items():
            budget = plan.token_budget(memory, largest)
            usual, most = (plan.layers_to_recompute(memory, tokens) for tokens in (budget, max(budget, longest)))
            peak = max(plan.peak(budget, usual), plan.peak(max(budget, longest), most))
            yield (
                f"{processes} x {name}" if processes > 1 else name,
                f"{budget:,}",
                f"{usual}{f' to {most}' * (most > usual)} of {plan.sizes.layers}",
                format_size(peak) + ", too much" * (peak > memory),
            )
