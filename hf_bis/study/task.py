"""A small visual task whose truth is known: read digits from a picture, then add them.

A programmed solver sometimes misreads a digit. A misread digit is as likely to be any other, so nothing in the text
shows whether a reading is right. MC scores come from really continuing the solver from each step.
"""

import io
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from hf_bis.data.problems import Problem

CONTINUATIONS = 16
PICTURE_SIZE = 256

_COLOURS = ("red", "blue", "green", "black")
_DIGITS = range(1, 10)
_READINGS = ("The {} digit is {}", "The {} number is {}", "In {} I read {}", "The {} one is {}")


@dataclass(frozen=True)
class Source:
    """One kind of problem, and how well the solver does on it.

    Attributes:
        name: The source's name.
        digits: How many digits the picture shows, at most 4.
        misread: The solver's chance of misreading each one.
        luck: Its chance of naming the right answer in spite of a misreading.
        font_size: The digits' height in pixels.
        clutter: How many stray lines cross the picture.
        wordings: How many ways of stating a reading the solver uses, at most 4.
    """

    name: str
    digits: int
    misread: float
    luck: float = 0.0
    font_size: int = 110
    clutter: int = 0
    wordings: int = 1


@dataclass(frozen=True)
class Solution:
    """One run of the solver: its readings and its final answer."""

    readings: list[int]
    answer: int


class Puzzle:
    """One picture and the question about it."""

    def __init__(self, source: Source, rng: random.Random) -> None:
        self.source, self._rng = source, rng
        self.values = [rng.choice(_DIGITS) for _ in range(source.digits)]
        self.question = "What is the sum of the digits?"
        self.image = {"bytes": self._draw(), "path": f"{rng.getrandbits(48):012x}.png"}

    def solve(self, readings: Sequence[int] = (), rng: random.Random | None = None) -> Solution:
        """Run the solver to its end, from the `readings` that it has made so far."""
        rng, made = rng or self._rng, list(readings)
        for value in self.values[len(made) :]:
            wrong = rng.random() < self.source.misread
            made.append(rng.choice([digit for digit in _DIGITS if digit != value]) if wrong else value)
        return Solution(made, sum(self.values) if rng.random() < self.source.luck else sum(made))

    def steps(self, solution: Solution, rng: random.Random | None = None) -> list[str]:
        """The solution as text: an opening, a step per reading, the sum, and the answer."""
        rng, wordings = rng or self._rng, _READINGS[: self.source.wordings]
        readings = [rng.choice(wordings).format(*pair) for pair in zip(_COLOURS, solution.readings, strict=False)]
        total = f"{' + '.join(map(str, solution.readings))} = {sum(solution.readings)}"
        return ["I read the digits first", *readings, total, f"The answer is {solution.answer}"]

    def truth(self, solution: Solution) -> list[int]:
        """1 for each step up to the first misreading, and -1 from there on."""
        pairs = enumerate(zip(solution.readings, self.values, strict=True), start=1)
        length = len(self.values) + 3
        first = next((index for index, (read, value) in pairs if read != value), length)
        return [1] * first + [-1] * (length - first)

    def mc_scores(self, solution: Solution) -> list[float]:
        """For each step, the share of continuations from it that end in the right answer."""
        right = sum(self.values)
        prefixes = [solution.readings[:count] for count in range(len(self.values) + 2)]
        shares = [
            sum(self.solve(made).answer == right for _ in range(CONTINUATIONS)) / CONTINUATIONS for made in prefixes
        ]
        return [*shares, float(solution.answer == right)]

    def _draw(self) -> bytes:
        rng, source, half = self._rng, self.source, PICTURE_SIZE // 2
        picture = Image.new("RGB", (PICTURE_SIZE, PICTURE_SIZE), "white")
        draw = ImageDraw.Draw(picture)
        for _ in range(source.clutter):
            draw.line([rng.randrange(PICTURE_SIZE) for _ in range(4)], fill="grey", width=2)
        font = ImageFont.load_default(source.font_size)
        for index, (colour, value) in enumerate(zip(_COLOURS, self.values, strict=False)):
            row, column = divmod(index, 2)
            x = half if source.digits == 1 else (column + 0.5) * half
            y = half if source.digits <= 2 else (row + 0.5) * half
            draw.text((x + rng.randint(-8, 8), y + rng.randint(-8, 8)), str(value), colour, font, anchor="mm")
        buffer = io.BytesIO()
        picture.save(buffer, "PNG")
        return buffer.getvalue()


def make_rollouts(sources: Sequence[Source], questions: int, per_question: int, seed: int) -> Any:
    """A `Dataset` of MC-annotated rollouts, with `questions` pictures for each source."""
    from datasets import Dataset

    from hf_bis.data.datasets_api import features_of
    from hf_bis.data.schema import SCHEMA

    rng, rows = random.Random(f"rollouts {seed}"), []
    for source in sources:
        for number in range(questions):
            puzzle = Puzzle(source, rng)
            for copy in range(per_question):
                solution = puzzle.solve()
                scores = puzzle.mc_scores(solution)
                rows.append(
                    {
                        "id": f"{source.name}-{number}-{copy}",
                        "source": source.name,
                        "question": puzzle.question,
                        "images": [puzzle.image],
                        "steps": puzzle.steps(solution),
                        "mc_scores": scores,
                        "mc_samples": [CONTINUATIONS] * len(scores),
                        "answer": str(sum(puzzle.values)),
                    }
                )
    return Dataset.from_list(rows, features=features_of(SCHEMA))


def make_problems(
    sources: Sequence[Source], questions: int, candidates: int, misread: float, seed: int
) -> list[Problem]:
    """Problems with true step labels, solved by a solver that misreads each digit with chance `misread`."""
    rng, problems = random.Random(f"problems {seed}"), []
    for source in sources:
        for number in range(questions):
            puzzle = Puzzle(replace(source, misread=misread), rng)
            solutions = [puzzle.solve() for _ in range(candidates)]
            problems.append(
                Problem(
                    puzzle.question,
                    [puzzle.steps(each) for each in solutions],
                    [puzzle.image],
                    id=f"{source.name}-test-{number}",
                    source=source.name,
                    answer=str(sum(puzzle.values)),
                    correct=[each.answer == sum(puzzle.values) for each in solutions],
                    step_labels=[puzzle.truth(each) for each in solutions],
                )
            )
    return problems
