"""Growing solutions step by step with `model.incremental`, beside scoring them again each time.

python -m benchmarks.incremental CANDIDATES --solutions FILE [--tiles 5|1|0] [--width 4] [--steps 8]
"""

import argparse

from benchmarks.solutions import distinct_solutions, smolvlm, with_tiles
from benchmarks.timing import timed
from hf_bis import load_problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--solutions", required=True)
    parser.add_argument("--tiles", type=int, choices=[0, 1, 5], default=5)
    parser.add_argument("--width", type=int, default=4)
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    model = smolvlm(options.tiles)
    problem = with_tiles(load_problems(options.data), options.tiles)[1]
    solutions = [each for each in distinct_solutions(model, options.solutions, 200, 600) if len(each) >= options.steps]
    solutions = solutions[: options.width]
    rounds = [[each[:length] for each in solutions] for length in range(1, options.steps + 1)]
    model.score("Warm up.", [["One step."]], images=problem.images)
    ours, found = timed(lambda: list(map(model.incremental(problem.question, images=problem.images).score, rounds)))
    again, expected = timed(lambda: [model.score(problem.question, each, images=problem.images) for each in rounds])
    flat = ([score for each in result for own in each for score in own] for result in (found, expected))
    worst = max(abs(first - second) for first, second in zip(*flat, strict=True))
    print(
        f"{len(solutions)} solutions x {options.steps} steps, {options.tiles} tiles: incremental {ours:.1f} s, "
        f"scored again {again:.1f} s ({again / ours:.2f}x); scores differ by at most {worst:.0e}"
    )


if __name__ == "__main__":
    main()
