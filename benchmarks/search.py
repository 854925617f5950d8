"""What `adaptive` and `beam` save.

python -m benchmarks.search task demo-output/model [--problems 200]
python -m benchmarks.search replay math500_scored.jsonl
python -m benchmarks.search beam mathvision/candidates.json --solutions math500.jsonl [--tiles 5|1|0]
"""

import argparse
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.timing import timed
from hf_bis import Completion, Problem, Prompt, final_answer, is_correct, load_problems, solve, solve_many
from hf_bis.evaluation.intervals import bootstrap_weights, percentile_estimate
from hf_bis.io.text_table import format_table
from hf_bis.search.methods import SearchPlan
from hf_bis.search.solutions import Attempt


def task(options: argparse.Namespace) -> None:
    """The demo's comparison on more problems, and on others."""
    from hf_bis.study.demo import METHODS, careless_solver

    solver = careless_solver(options.problems, options.seed)
    print(solve_many(solver.problems, solver, options.model, options.output, method=METHODS))


def replayed(plan: SearchPlan, recorded: list[Attempt]) -> tuple[Attempt, int]:
    """The solution that a search picks, and its cost in characters, if its samples are these in this order.

    A sample from a beginning is the next unused solution that has it. If none has, it is the next one, at full cost.
    """
    search, unused, attempts, cost = plan.start(), list(recorded), None, 0
    try:
        while True:
            draws, attempts = search.send(attempts), []
            for steps in (list(draw.steps) for draw in draws for _ in range(draw.n)):
                continuing = next((each for each in unused if each.steps[: len(steps)] == steps), None)
                unused.remove(attempt := continuing or unused[0])
                cost += sum(map(len, attempt.steps[len(steps) if continuing else 0 :]))
                attempts.append(attempt)
    except StopIteration as end:
        return max(end.value, key=plan.merit), cost


def replay(options: argparse.Namespace) -> None:
    """Recorded solutions with a real reward model's scores, in random orders."""
    plans = {
        "Best-of-16": SearchPlan("best-of-n"),
        "Best-of-4": SearchPlan("best-of-n", 4),
        "one sample": SearchPlan("best-of-n", 1),
    }
    plans |= {f"adaptive, good_enough {bar}": SearchPlan(good_enough=bar) for bar in (0.9, 0.99)}
    rng, table = random.Random(0), []
    for problem in load_problems(options.data):
        rows = zip(problem.solutions, problem.steps, problem.step_scores, strict=True)
        recorded = [Attempt(text, steps, own, final_answer(text), "end", 0) for text, steps, own in rows]
        right = {each.text: is_correct(each.text, problem.answer) for each in recorded}
        orders = [rng.sample(recorded, 16) for _ in range(options.orders)]
        picks = [[replayed(plan, order) for plan in plans.values()] for order in orders]
        table.append(np.mean([[(right[pick.text], cost) for pick, cost in own] for own in picks], axis=0))
    means = np.mean(table, axis=0)
    resampled = np.array([np.average(table, 0, weights)[:, 0] for weights in bootstrap_weights(len(table))])
    rows = [
        [
            name,
            str(percentile_estimate(means[at, 0], resampled[:, at])),
            str(percentile_estimate(means[at, 0] - means[0, 0], resampled[:, at] - resampled[:, 0])),
            f"{means[at, 1] / means[0, 1]:.0%}",
        ]
        for at, name in enumerate(plans)
    ]
    print(format_table([["", "accuracy", "lead over Best-of-16", "of its text"], *rows]))


class Recital:
    """A policy whose next step is that of one of some real solutions."""

    def __init__(self, solutions: Sequence[Sequence[str]], steps: int) -> None:
        self._solutions, self._steps = solutions, steps

    def complete(self, prompts: Sequence[Prompt]) -> Iterator[list[Completion]]:
        for prompt in prompts:
            depth, seeds = len(prompt.steps), range(prompt.seed, prompt.seed + prompt.n)
            texts = [self._solutions[seed % len(self._solutions)][depth] for seed in seeds]
            is_last = depth + 1 == self._steps
            yield [Completion(text + " Answer: 1" * is_last, 1, "end" if is_last else "step") for text in texts]


class Watched:
    """A reward model that notes its incremental calls, and their time."""

    def __init__(self, model: Any) -> None:
        self._model, self.seconds, self.calls = model, 0.0, []

    def incremental(self, question: str, **options: Any) -> "Watched":
        self.seconds, self._scorer = timed(lambda: self._model.incremental(question, **options))
        return self

    def score(self, candidates: Sequence[Sequence[str]]) -> list[list[float]]:
        seconds, scores = timed(lambda: self._scorer.score(candidates))
        self.seconds += seconds
        self.calls.append((candidates, scores))
        return scores


def beam(options: argparse.Namespace) -> None:
    """Time in the reward model for one beam search, and for the same candidates scored in other ways."""
    from benchmarks.plain_model import lasting_cache_scores, plain_scores
    from benchmarks.solutions import distinct_solutions, smolvlm, with_tiles

    model = smolvlm(options.tiles)
    problem = with_tiles(load_problems(options.data), options.tiles)[options.skip]
    solutions = [each for each in distinct_solutions(model, options.solutions, 200, 600) if len(each) >= options.steps]
    model.score("Warm up.", [["One step."]])
    watched, policy = Watched(model), Recital(solutions, options.steps)
    solve(problem.question, policy, watched, images=problem.images, method="beam", n=4, width=4)
    rounds = [Problem(problem.question, candidates, problem.images) for candidates, _ in watched.calls]
    ours = np.concatenate([own for _, scores in watched.calls for own in scores])
    print(f"{len(rounds)} rounds of up to 4 candidates, {options.tiles} tiles: hf_bis {watched.seconds:.1f} s")
    for name, way in {
        "a cache that lasts": lambda: lasting_cache_scores(model, rounds),
        "search-and-learn's way": lambda: [own for each in rounds for own in plain_scores(model, each)],
    }.items():
        seconds, scores = timed(way)
        worst = np.abs(np.concatenate(scores) - ours).max()
        print(f"{name}: {seconds:.1f} s ({seconds / watched.seconds:.1f}x); scores differ by at most {worst:.0e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for work, positional, numbers in (
        (task, "model", {"problems": 200, "seed": 1000}),
        (replay, "data", {"orders": 50}),
        (beam, "data", {"tiles": 5, "steps": 8, "skip": 2}),
    ):
        command = commands.add_parser(work.__name__)
        command.add_argument(positional)
        for name, default in numbers.items():
            command.add_argument(f"--{name}", type=int, default=default)
        command.set_defaults(work=work)
    commands.choices["task"].add_argument("--output")
    commands.choices["beam"].add_argument("--solutions", required=True)
    options = parser.parse_args()
    options.work(options)


if __name__ == "__main__":
    main()
