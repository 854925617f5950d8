"""Real problems and solutions for the scoring benchmarks, and a model that answers with their recorded scores."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

from hf_bis import Problem, ProcessRewardModel, load_image, load_problems
from hf_bis.modeling.engine.sessions import Outputs, PackedSession

BACKBONE = "HuggingFaceTB/SmolVLM-256M-Instruct"


def smolvlm(tiles: int, dtype: str = "float32", preset: str | None = None) -> ProcessRewardModel:
    """SmolVLM-256M with four tiles and a thumbnail, or with the thumbnail alone."""
    options = {"size": {"longest_edge": 1024}} if tiles == 5 else {"do_image_splitting": False}
    return ProcessRewardModel.from_backbone(BACKBONE, processor_kwargs=options, dtype=dtype, preset=preset)


def with_tiles(problems: list[Problem], tiles: int) -> list[Problem]:
    """The problems whose image gives that many tiles; with 0, all of them without images."""
    if tiles == 0:
        return [replace(problem, images=[]) for problem in problems]
    sizes = [load_image(problem.images[0]).size for problem in problems]
    return [
        problem for problem, size in zip(problems, sizes, strict=True) if tiles == 1 or min(size) > max(size) * 0.52
    ]


def distinct_solutions(
    model: ProcessRewardModel, path: str | list[str], shortest: int, longest: int
) -> list[tuple[str, ...]]:
    """The files' solutions with that many tokens and first steps of their own. Sharing more would flatter us."""
    tokenizer = model.processor.tokenizer
    every = (tuple(steps) for donor in load_problems(path) for steps in donor.steps if steps)
    fitting = [steps for steps in every if shortest <= len(tokenizer("\n\n".join(steps)).input_ids) <= longest]
    return list({steps[0]: steps for steps in fitting}.values())


def scored_sets(path: str, size: int) -> list[Problem]:
    """The file's problems in sets of `size` candidates, with the step scores that a real model gave them."""
    sets = []
    for problem in load_problems(path):
        pairs = [(steps, own) for steps, own in zip(problem.steps, problem.step_scores, strict=True) if steps]
        for start in range(0, len(pairs) - size + 1, size):
            steps, scores = zip(*pairs[start : start + size], strict=True)
            sets.append(Problem(problem.question, steps, step_scores=scores))
    return sets


@contextmanager
def recorded_scores(model: ProcessRewardModel, problem: Problem) -> Iterator[list[list[float]]]:
    """While ranking with `top_k`, the model does all its work but answers with the problem's recorded scores.

    An untrained model's own scores would say nothing about how early a real one can stop. Yields the scores that it
    answers with: where candidates begin alike, the first one's.
    """
    recorded: dict[bytes, float] = {}

    def beginnings(rollout: Any) -> list[bytes]:
        return [rollout.ids[: marker + 1].tobytes() for marker in rollout.markers]

    rollouts = model.prompt_format.encode(problem.question, problem.steps, problem.images).rollouts
    for each, own in zip(rollouts, problem.step_scores, strict=True):
        for key, score in zip(beginnings(each), own, strict=False):
            recorded.setdefault(key, score)

    def outputs(rollout: Any) -> np.ndarray:
        shares = np.array([recorded[key] for key in beginnings(rollout)])
        with np.errstate(divide="ignore"):
            return np.log(np.stack([shares, 1 - shares], axis=1)).astype(np.float32)

    compute = PackedSession.outputs

    def answer(session: PackedSession, asked: Any) -> Outputs:
        compute(session, asked)
        return {number: list(map(outputs, group.rollouts)) for number, (_, group) in asked.items()}

    with mock.patch.object(PackedSession, "outputs", answer):
        yield [model.head.scores(outputs(each)) for each in rollouts]
