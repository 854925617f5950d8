"""Picking the best of 16 with `top_k=1`, driven by a real model's scores, beside the full ranking and a prefix cache.

python -m benchmarks.top_k SCORED_CANDIDATES [--sets K] [--skip N]
"""

import argparse
from collections import Counter

from benchmarks.plain_model import cached_prefix_scores
from benchmarks.solutions import recorded_scores, scored_sets, smolvlm
from benchmarks.timing import timed
from hf_bis import rank_scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--sets", type=int, default=4, help="How many sets of 16 to time, evenly spaced in the file.")
    parser.add_argument("--skip", type=int, default=0, help="Sets to pass over first.")
    options = parser.parse_args()
    model, every = smolvlm(0), scored_sets(options.data, 16)[options.skip :]
    problems = every[:: max(len(every) // options.sets, 1)][: options.sets]
    seconds, tokens, passes = Counter(), Counter(), []
    model.backbone.get_input_embeddings().register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel()))
    model.score("Warm up.", [["One step."]])

    def measure(name, work, *arguments, **options):
        passes.clear()
        spent, result = timed(lambda: work(*arguments, **options))
        seconds[name] += spent
        tokens[name] += sum(passes)
        return result

    for problem in problems:
        measure("cached prefix", cached_prefix_scores, model, problem)
        measure("full ranking", model.rank, problem.question, problem.steps)
        with recorded_scores(model, problem) as scores:
            for rule in ("mean", "min"):
                (best,) = measure(f"top_k=1, {rule}", model.rank, problem.question, problem.steps, rule=rule, top_k=1)
                assert abs(best.score - rank_scores(scores, rule=rule)[0].score) < 1e-9
    for name, spent in seconds.items():
        ratios = (each["cached prefix"] / each[name] for each in (seconds, tokens))
        print(
            "{}: {:.1f} s a problem, {:.2f}x as fast on {:.2f}x fewer tokens".format(
                name, spent / len(problems), *ratios
            )
        )


if __name__ == "__main__":
    main()
