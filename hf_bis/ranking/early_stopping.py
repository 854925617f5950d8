"""Finds the best candidates without scoring every step of the others."""

import math
from collections.abc import Generator, Hashable, Sequence
from itertools import accumulate

from hf_bis.ranking.rules import Rule, candidate_score

# It yields how many leading steps of which candidates it wants, and gets their scores in the same order. Its last
# round wants nothing.
Rounds = Generator[dict[int, int], Sequence[Sequence[float]], None]


def contenders_rounds(
    steps: Sequence[Sequence[Hashable]],
    tokens: Sequence[Sequence[int]],
    *,
    rule: Rule,
    top_k: int,
    round_tokens: int,
    open_tokens: int,
) -> Rounds:
    """Asks for enough step scores that, with NaN for the rest, the first `top_k` places are those of all scores.

    Every rule rises with each step's score, so a candidate's best possible score is the one with 1 for each step that
    is not scored yet. Each round extends the candidates for which that is highest.

    Args:
        steps: Each candidate's steps. Candidates that begin alike share those scores.
        tokens: The length of each step. Steps without one cannot be scored, and stay NaN.
        rule: How step scores combine.
        top_k: How many places must be right.
        round_tokens: The new tokens that make a round worth its overhead.
        open_tokens: The most tokens of the candidates in progress, whose beginnings the scorer should still have.
    """
    paths = _shared_steps([own[: len(lengths)] for own, lengths in zip(steps, tokens, strict=True)])
    sizes = list(map(sum, tokens))
    known: dict[int, float] = {}

    def best_place(index: int) -> tuple[float, bool, int]:
        scores = [known.get(step, 1.0) for step in paths[index]] + [math.nan] * (len(steps[index]) - len(paths[index]))
        return -candidate_score(scores, rule), not steps[index], index

    contenders, asked = list(range(len(steps))), dict[int, int]()
    while True:
        places = {index: best_place(index) for index in contenders}
        finished = {index for index in contenders if not paths[index] or paths[index][-1] in known}
        if len(leaders := sorted(places[index] for index in finished)) >= top_k:
            contenders = [index for index in contenders if places[index] <= leaders[top_k - 1]]
        if unfinished := [index for index in contenders if index not in finished]:
            fitting = sum(total <= open_tokens for total in accumulate(sizes[index] for index in unfinished))
            order = sorted(unfinished[: max(fitting, 1)], key=places.__getitem__)
            wanted = _next_round(order, paths, tokens, set(known), round_tokens)
        else:
            # A winner may have had its last steps from another candidate.
            wanted = {index: len(paths[index]) for index in contenders if asked.get(index, 0) < len(paths[index])}
        asked |= wanted
        for index, scores in zip(wanted, (yield wanted), strict=True):
            for step, score in zip(paths[index], scores, strict=False):
                known.setdefault(step, score)


def _shared_steps(steps: Sequence[Sequence[Hashable]]) -> list[list[int]]:
    """A number for each step, which is equal where the step and all before it are."""
    numbers: dict[tuple[int, Hashable], int] = {}

    def number(before: int, step: Hashable) -> int:
        return numbers.setdefault((before, step), len(numbers))

    return [list(accumulate(own, number, initial=-1))[1:] for own in steps]


def _next_round(
    order: list[int], paths: list[list[int]], tokens: Sequence[Sequence[int]], taken: set[int], round_tokens: int
) -> dict[int, int]:
    """One more step of each candidate in `order`, again and again, until the round is full."""
    wanted: dict[int, int] = {}
    queue = list(order)
    for index in queue:
        position = next((position for position, step in enumerate(paths[index]) if step not in taken), None)
        if position is None:
            continue
        taken.add(paths[index][position])
        wanted[index] = position + 1
        round_tokens -= tokens[index][position]
        if round_tokens <= 0:
            break
        queue.append(index)
    return wanted
