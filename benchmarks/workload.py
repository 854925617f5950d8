"""Random problems with the lengths and picture sizes of real ones, for models with a token per byte."""

import string
from pathlib import Path

import numpy as np
from PIL import Image

from hf_bis import Problem

_PERCENTILES = [0, 10, 25, 50, 75, 90, 99, 100]
# In SmolVLM's tokens: 1,107 DVQA and RAVEN rollouts from the VisualPRM pipeline, and 48 MATH-Vision problems.
_STEP_TOKENS = [6, 14, 19, 27, 43, 71, 129, 891]
_STEPS = [5, 8, 9, 10, 11, 12, 15, 18]
_QUESTION_TOKENS = [13, 16, 34, 50, 74, 91, 144, 153]
_WIDTH = [227, 323, 438, 852, 1581, 1714, 1988, 2001]
_HEIGHT_IN_PERCENT = [13, 24, 35, 66, 96, 117, 185, 216]


def make_problems(folder: Path, count: int, candidates: int) -> list[Problem]:
    """Labelled problems with one picture each, whose candidates share nothing. More problems begin with the same."""
    rng, problems = np.random.default_rng(candidates), []

    def draw(values: list[int]) -> int:
        return round(np.interp(rng.uniform(0, 100), _PERCENTILES, values))

    def text(values: list[int]) -> str:
        return "".join(rng.choice(list(string.ascii_lowercase), draw(values)))

    for number in range(count):
        width, path = draw(_WIDTH), folder / f"{candidates}-{number}.jpg"
        coarse = Image.fromarray(rng.integers(0, 256, (32, 32, 3), dtype=np.uint8))
        coarse.resize((width, width * draw(_HEIGHT_IN_PERCENT) // 100)).save(path)
        solutions = [[text(_STEP_TOKENS) for _ in range(draw(_STEPS))] for _ in range(candidates)]
        labels = [[1 if step < len(each) / 2 else -1 for step in range(len(each))] for each in solutions]
        problems.append(Problem(text(_QUESTION_TOKENS), solutions, [str(path)], step_labels=labels))
    return problems
