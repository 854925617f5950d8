"""A 7B LoRA without a GPU: the calls in a pass, device and dtype mismatches, and the peak memory on three cards.

python -m benchmarks.fake_cuda [--families qwen2_5_vl internvl] [--all-weights] [--json]

Forward passes run on fake CUDA tensors. Autograd cannot run backward for a device that is not there, so memory comes
from the same passes, with the same kernel, on fake CPU tensors. Nothing here says how fast a GPU would be.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.fake_tensors import Counting, autocast, on_fake_device, outside_the_simulation
from benchmarks.random_models import random_backbone
from benchmarks.workload import make_problems
from hf_bis import PRMTrainingArguments, Problem, ProcessRewardModel
from hf_bis.io.text_table import format_size, format_table
from hf_bis.modeling.engine.packing import Pack, make_packs
from hf_bis.modeling.engine.prefix_cache import PrefixCache
from hf_bis.modeling.memory import CUDA_BUDGET
from hf_bis.training.batches import Collator, label_targets
from hf_bis.training.dry_run import CARDS
from hf_bis.training.memory_plan import MemoryPlan, optimizer_bytes, trained_parameters
from hf_bis.training.preparation import (
    adapters_leave_casting_to_autocast,
    keep_trained_weights_in_float32,
    prepare_model,
)
from hf_bis.training.recomputation import Recomputation

# Two 80 GB cards' worth, since no single one holds a full fine-tune.
ROOMY_CARD = {"164 GB": 2 * CARDS["80 GB"]}


def prepared_model(family: str, args: PRMTrainingArguments) -> ProcessRewardModel:
    """A model as the trainer prepares it, on the meta device."""
    model = ProcessRewardModel(*random_backbone(family, full_size=True, device="meta", dtype=torch.bfloat16))
    prepare_model(model, args, None, has_images=True)
    keep_trained_weights_in_float32(model, args)
    if model.engine.family.image_grid:
        # Positions are worked out on the CPU, from real ids.
        inner = model.engine.backbone.base_model
        inner.get_rope_index = outside_the_simulation(inner.get_rope_index)
    return model


def packs_of(model: ProcessRewardModel, problems: list[Problem], budget: int) -> list[Pack]:
    """The trainer's packs."""
    collator = Collator(model.prompt_format, model.engine.family, budget, False, torch.bfloat16)
    return collator(problems, list(map(label_targets, problems))).packs


@contextmanager
def training(model: ProcessRewardModel, device: str) -> Iterator[Counting]:
    """The model in training, on a fake device."""
    with on_fake_device(model.backbone.train(), device) as counting, adapters_leave_casting_to_autocast(model.backbone):
        yield counting


def loss_of(model: ProcessRewardModel, pack: Pack) -> torch.Tensor:
    """A forward pass as the trainer makes it."""
    with autocast(model.device.type):
        outputs = model.engine(model.backbone, pack)
    assert (outputs.dtype, outputs.device) == (torch.float32, model.device)
    return model.head.summed_loss(outputs, torch.ones(len(outputs)))


def count_calls(family: str, args: PRMTrainingArguments, problems: list[Problem]) -> list[dict[str, Any]]:
    """Forward passes on fake CUDA tensors: training on more and more rollouts, then scoring from a cache."""
    model, rows = prepared_model(family, args), []
    packs = [packs_of(model, problems[:count], CUDA_BUDGET)[0] for count in (1, 4, len(problems))]
    group = model.prompt_format.encode(problems[0].question, problems[0].steps, problems[0].images)

    def note(kind: str, pack: Pack) -> None:
        fused = counting.calls["_varlen_attn"]
        # Without a device to choose a kernel for, SDPA falls apart into operations, one of which is this softmax.
        other = sum(count for name, count in counting.calls.items() if "scaled_dot" in name or name == "_safe_softmax")
        sizes = {"pass": kind, "rollouts": len(pack.branches), "tokens": pack.num_tokens}
        rows.append(sizes | {"fused attention": fused, "other attention": other, "operations": counting.calls.total()})
        counting.reset()

    with training(model, "cuda") as counting:
        counting.reset()
        for pack in packs:
            loss_of(model, pack)
            note("training", pack)
    cache = PrefixCache(max_tokens=10**5)
    with on_fake_device(model.backbone.eval(), "cuda") as counting, torch.no_grad():
        counting.reset()
        for kind, pack in zip(
            ("scoring", "continuing"), make_packs([group], model.engine.family, 1, carry=True), strict=True
        ):
            model.engine(model.backbone, pack, cache)
            note(kind, pack)
    return rows


def measure_memory(family: str, args: PRMTrainingArguments, problems: list[Problem]) -> Iterator[dict[str, Any]]:
    """For each card, forward and backward on the fullest pack and on one rollout of the greatest length."""
    longest = Problem("", [["x" * 99] * 99], problems[0].images, step_labels=[[1] * 99])
    for card, memory in (CARDS if args.lora_rank else ROOMY_CARD).items():
        model = prepared_model(family, args)
        plan = MemoryPlan.of(model, args, 1)
        with mock.patch("hf_bis.training.recomputation.free_memory", return_value=memory):
            recomputation = Recomputation(model, args, mock.Mock(gather=lambda tensor: tensor))
        budget = plan.token_budget(memory, CUDA_BUDGET)
        packs = [max(packs_of(model, each, budget), key=lambda pack: pack.num_tokens) for each in (problems, [longest])]
        recomputation.on_train_begin(args)
        with training(model, "cpu") as counting:
            for parameter in model.backbone.parameters():
                parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
            for pack in packs:
                counting.reset()
                recomputation.before_pass(pack)
                loss_of(model, pack).backward()
                recomputed = plan.layers_to_recompute(memory, pack.num_tokens, pack.attended_tokens)
                yield {
                    "card": card,
                    "budget": budget,
                    "tokens": pack.num_tokens,
                    "layers recomputed": recomputed,
                    "peak": counting.peak + trained_parameters(model) * optimizer_bytes(args),
                    "estimate": plan.peak(pack.num_tokens, recomputed, pack.attended_tokens),
                }


def table(rows: list[dict[str, Any]]) -> str:
    """The rows under their keys."""
    cells = [
        [format_size(value) if key in ("peak", "estimate") else str(value) for key, value in row.items()]
        for row in rows
    ]
    return format_table([list(rows[0]), *cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", default=["qwen2_5_vl", "internvl"])
    parser.add_argument("--all-weights", action="store_true", help="The memory of a full fine-tune instead.")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    args = PRMTrainingArguments("unused", lora_rank=None if options.all_weights else 16, bf16=True, use_cpu=True)
    with tempfile.TemporaryDirectory() as folder:
        problems = make_problems(Path(folder), 16, 2)
        for family in options.families:
            memory = list(measure_memory(family, args, problems))
            calls = [] if options.all_weights else count_calls(family, args, problems)
            tables = (table(rows) for rows in (calls, memory) if rows)
            print(
                json.dumps({"calls": calls, "memory": memory}) if options.json else "\n\n".join([family, *tables, ""])
            )


if __name__ == "__main__":
    main()
