"""What annotation costs, in a replay of real success rates, beside 16 samples a step and two published rules.

python -m benchmarks.replay ROLLOUTS... [--seeds N]

ROLLOUTS are files of VisualPRM's pipeline, with each rollout's `response`. No model runs: a step's recorded success
rate drives its draws, and a continuation costs a token for every four characters that its rollout had left.
"""

import argparse
import json
import random
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

from hf_bis import Completion, Problem, Prompt, annotate, is_correct, select
from hf_bis.io.text_table import format_table

DRAWS = 16
# Says whether any of a step's 16 samples is right, and pays for them.
Probe = Callable[[int], bool]


class Replay:
    """A policy. Rollouts that begin alike have the mean of their rates and costs there."""

    def __init__(self, paths: Sequence[Path]) -> None:
        grouped, found = defaultdict(list), defaultdict(list)
        for path in paths:
            for row in map(json.loads, path.read_bytes().splitlines()):
                steps, rates = ([each[name] for each in row["steps_with_score"]] for name in ("step", "score"))
                if not (steps and all(map(str.strip, steps))):
                    continue
                question = f"{path.stem} {row.get('image') or row['combined_image_path']} {row['question'][-2000:]}"
                is_right = is_correct(row["response"], row.get("answer", row.get("correct_answer")))
                steps[-1], rates[-1] = f"{steps[-1]}\nAnswer: {int(is_right)}", float(is_right)
                grouped[path.stem, question].append(steps)
                for depth, rate in enumerate(rates, 1):
                    found[question, *steps[:depth]].append((rate, len("\n\n".join(steps[depth:])) / 4))
        self.problems = [Problem(text, own, source=name, answer=1) for (name, text), own in grouped.items()]
        self._steps = {key: [fmean(each) for each in zip(*own, strict=True)] for key, own in found.items()}

    def cost(self, question: str, steps: Sequence[str]) -> int:
        """The tokens of one continuation."""
        return max(round(self._steps[question, *steps][1]), 1)

    def complete(self, prompts: Sequence[Prompt]) -> Iterator[list[Completion]]:
        for prompt in prompts:
            rate, cost = self._steps[prompt.question, *prompt.steps][0], self.cost(prompt.question, prompt.steps)
            draws = (random.Random(prompt.seed + j).random() < rate for j in range(prompt.n))
            yield [Completion(f"Answer: {int(each)}", cost) for each in draws]


def scan(probe: Probe, steps: int) -> int:
    """SCAN's rule for a wrong rollout: all samples of each step, up to the first with no success."""
    return next((at for at in range(steps - 1) if not probe(at)), steps - 1)


def bisection(probe: Probe, steps: int) -> int:
    """EpicPRM's and OmegaPRM's: bisect for that step."""
    low, high = 0, steps - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if probe(middle) else (low, middle)
    return low


def by_rule(rule: Callable[[Probe, int], int], replay: Replay, rows: list[dict]) -> tuple[int, list[bool]]:
    """Tokens and labels, on the samples that `full` drew. Right rollouts cost nothing, and none share samples."""
    tokens, labels = 0, []
    for row in rows:

        def probe(at: int, row: dict = row) -> bool:
            nonlocal tokens
            tokens += DRAWS * replay.cost(row["question"], row["steps"][: at + 1])
            return row["mc_scores"][at] > 0

        length = len(row["steps"])
        first_wrong = length if row["mc_scores"][-1] else rule(probe, length)
        labels += [at < first_wrong for at in range(length)]
    return tokens, labels


def measure(replay: Replay, seed: int, fractions: Sequence[float] = (0.1, 0.25)) -> dict[str, tuple[float, float]]:
    """Each way's saving against 16 samples a step, and the share of its labels that equal those of `full`."""
    with tempfile.TemporaryDirectory() as folder:

        def run(name: str, **options: object):
            return annotate(replay.problems, replay, Path(folder, name), seed=seed, **options)

        full, fast = run("full"), run("fast", method="fast")
        rows = full.dataset.to_list()
        found = {"full": (full.cost.tokens, labels_of(rows)), "fast": (fast.cost.tokens, labels_of(fast.dataset))}
        found |= {"SCAN's rule": by_rule(scan, replay, rows), "bisection": by_rule(bisection, replay, rows)}
        for fraction in fractions:
            exact = run(f"exact{fraction}", fraction=fraction)
            assert exact.dataset.to_list() == select(full.dataset, fraction).dataset.to_list()
            found[f"exact, {fraction:.0%}"] = (exact.cost.tokens, labels_of(rows))
    plain = sum(
        DRAWS * replay.cost(row["question"], row["steps"][:at]) for row in rows for at in range(1, len(row["steps"]))
    )
    agreement = {name: fmean(map(bool.__eq__, labels, found["full"][1])) for name, (_, labels) in found.items()}
    return {name: (plain / tokens, agreement[name]) for name, (tokens, _) in found.items()}


def labels_of(rows: Sequence[dict]) -> list[bool]:
    """The hard label of every step."""
    return [score > 0 for row in rows for score in row["mc_scores"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rollouts", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    replay = Replay(options.rollouts)
    runs = [measure(replay, seed) for seed in range(options.seeds)]
    rows = [["", "saving", "least", "labels that agree"]]
    for name in runs[0]:
        savings, agreements = zip(*(each[name] for each in runs), strict=True)
        rows.append([name, f"{fmean(savings):.2f}x", f"{min(savings):.2f}x", f"{fmean(agreements):.1%}"])
    print(format_table(rows))


if __name__ == "__main__":
    main()
