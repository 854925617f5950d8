"""Agreement with benchmarks' own verdicts and time a response, beside plain math-verify; and the time of a vote.

python -m benchmarks.grading RESPONSES... [--votes SOLUTIONS]

A row of RESPONSES has `solution`, `answer`, `choices` and `correct`. SOLUTIONS is in search-and-learn's layout.
"""

import argparse
import json
import logging
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from hf_bis import is_correct, vote


def with_math_verify(solution: str, answer: str, choices: list[str] | None) -> bool:
    """Its own extraction, told the letters where there are choices. The gold answer counts as a letter or a value."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, StringExtractionConfig, parse, verify

    letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"[: len(choices or ())]
    if choices:
        letter, finding = (
            letters[choices.index(answer)] if answer in choices else answer,
            [StringExtractionConfig(tuple(letters))],
        )
        if verify(parse(letter, finding), parse(solution, finding)):
            return True
        answer = dict(zip(letters, choices, strict=True)).get(letter, answer)
    return verify(
        parse(answer if "$" in answer else f"${answer}$"),
        parse(solution, [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]),
    )


def agreement(path: Path, grade: Callable[..., bool]) -> str:
    """One line of figures. The time includes starting whatever the grader needs."""
    logging.disable()
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    start = time.perf_counter()
    pairs = [(row["correct"], grade(row["solution"], row["answer"], row["choices"])) for row in rows]
    spent, right = time.perf_counter() - start, sum(row["correct"] for row in rows)
    missed, invented = pairs.count((True, False)), pairs.count((False, True))
    return (
        f"{path.stem}, {grade.__name__}: agreement {1 - (missed + invented) / len(rows):.1%}, "
        f"missed {missed / right:.1%}, called right {invented / (len(rows) - right):.1%}, "
        f"accuracy {(right - missed + invented) / len(rows):.1%} against {right / len(rows):.1%}, "
        f"{1000 * spent / len(rows):.2f} ms a response"
    )


def time_vote(row: dict[str, Any]) -> str:
    """The process that reads formulas and this one take turns, so the time that passes is their CPU time."""
    start = time.perf_counter()
    result = vote(row["completions"])
    spent = time.perf_counter() - start
    return f"vote among {len(row['completions'])}: {spent:.2f} s, {len(result.supporters)} for {result.answer}"


def afresh(function: Callable[..., str], *arguments: Any) -> None:
    """Print a result from a new process, in which nothing is cached."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(function, *arguments).result(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("responses", nargs="*", type=Path)
    parser.add_argument("--votes", type=Path)
    parser.add_argument("--only-ours", action="store_true")
    options = parser.parse_args()
    for path in options.responses:
        for grade in (is_correct, with_math_verify)[: 2 - options.only_ours]:
            afresh(agreement, path, grade)
    for line in options.votes.read_bytes().splitlines() if options.votes else ():
        afresh(time_vote, json.loads(line))


if __name__ == "__main__":
    main()
