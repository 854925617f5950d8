"""Best-of-16 in VisualPRM's format on SmolVLM-256M, beside VisualPRM's own ways to run a model.

python -m benchmarks.visualprm mathvision/candidates.json --solutions math500.jsonl [--candidates 16]
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from benchmarks.solutions import distinct_solutions, smolvlm, with_tiles
from benchmarks.timing import timed
from hf_bis import Problem, ProcessRewardModel, load_image, load_problems


def prompt(model: ProcessRewardModel, problem: Problem, steps: Sequence[str]) -> str:
    """The chat up to where the reply to the last step begins."""

    def text(words: str) -> dict[str, str]:
        return {"type": "text", "text": words}

    first = [
        text("### Question:\n"),
        {"type": "image"},
        text(f"{problem.question}\n\n### Solution Process:\n{steps[0]}"),
    ]
    turns = [{"role": "user", "content": first}]
    for step in steps[1:]:
        turns += [{"role": "assistant", "content": [text("+")]}, {"role": "user", "content": [text(step)]}]
    return model.processor.apply_chat_template(turns, add_generation_prompt=True)


@torch.no_grad()
def plain_scores(model: ProcessRewardModel, problem: Problem, *, each_step: bool) -> list[list[float]]:
    """One whole pass for each step, or for each candidate. The picture is prepared once, as VisualPRM's is."""
    processor, rows = model.processor, [model.settings.yes_id, model.settings.no_id]
    opening = prompt(model, problem, [""]).partition("<image>")[0] + "<image>"
    inputs = processor(
        text=opening, images=[load_image(problem.images[0])], return_tensors="pt", add_special_tokens=False
    )

    def ids(steps: Sequence[str]) -> Any:
        rest = processor.tokenizer.encode(prompt(model, problem, steps).removeprefix(opening), add_special_tokens=False)
        return torch.cat([inputs["input_ids"], torch.tensor([rest])], dim=1)

    def scores(steps: Sequence[str], counts: Sequence[int]) -> list[float]:
        pixels = {name: each for name, each in inputs.items() if name.startswith("pixel")}
        logits = model.backbone(input_ids=ids(steps), **pixels, use_cache=False).logits[0]
        return logits[[ids(steps[:count]).shape[1] - 1 for count in counts]][:, rows].softmax(1)[:, 0].tolist()

    if each_step:
        return [[scores(own[:count], [count])[0] for count in range(1, len(own) + 1)] for own in problem.steps]
    return [scores(own, range(1, len(own) + 1)) for own in problem.steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--solutions", required=True)
    parser.add_argument("--candidates", type=int, default=16)
    options = parser.parse_args()
    model = smolvlm(5, preset="visualprm")
    solutions = distinct_solutions(model, options.solutions, 200, 300)[: options.candidates]
    problem = replace(with_tiles(load_problems(options.data), 5)[1], candidates=solutions, correct=None)
    model.score("Warm up.", [["One step."]], images=problem.images)
    ours, found = timed(lambda: model.score(problem.question, solutions, images=problem.images))
    print(f"{len(solutions)} candidates, {sum(map(len, solutions))} steps: hf_bis {ours:.1f} s", flush=True)
    for name, each_step in {"a pass for each candidate": False, "a pass for each step": True}.items():
        seconds, expected = timed(lambda each_step=each_step: plain_scores(model, problem, each_step=each_step))
        worst = np.abs(np.concatenate(found) - np.concatenate(expected)).max()
        print(f"{name}: {seconds:.1f} s ({seconds / ours:.1f}x); scores differ by at most {worst:.0e}", flush=True)


if __name__ == "__main__":
    main()
