"""The testbed's programmed solver as a policy."""

import random
from collections.abc import Iterator, Sequence

import xxhash

from hf_bis.answers.steps import BLANK_LINE
from hf_bis.data.problems import Problem
from hf_bis.errors import InputError
from hf_bis.generation.policy import Completion, Prompt
from hf_bis.images.inputs import ImageInput
from hf_bis.images.pictures import load_image
from hf_bis.study.task import Puzzle, Source


class Solver:
    """Draws `questions` pictures for each source, and knows each by its pixels. A word counts as a token.

    Attributes:
        problems: The questions with their pictures and gold answers.
    """

    def __init__(self, sources: Sequence[Source], questions: int, seed: int) -> None:
        rng = random.Random(f"questions {seed}")
        puzzles = {f"{each.name}-{number}": Puzzle(each, rng) for each in sources for number in range(questions)}
        self.fingerprint = repr(tuple(sources))
        self.problems = [
            Problem(each.question, images=[each.image], id=name, source=each.source.name, answer=sum(each.values))
            for name, each in puzzles.items()
        ]
        self._puzzles = {_pixels(each.image): each for each in puzzles.values()}

    def complete(self, prompts: Sequence[Prompt]) -> Iterator[list[Completion]]:
        """It keeps the readings that a prompt's steps state, right or wrong."""
        for prompt in prompts:
            puzzle = self._puzzle(prompt.images)
            yield [_completion(puzzle, prompt, random.Random(prompt.seed + j)) for j in range(prompt.n)]

    def labels(self, problem: Problem) -> list[list[int]]:
        """The true step labels of whole solutions that it wrote."""
        puzzle = self._puzzle(problem.images)
        return [puzzle.truth(puzzle.solve(_readings(puzzle, steps))) for steps in problem.steps]

    def _puzzle(self, images: Sequence[ImageInput]) -> Puzzle:
        if not (puzzle := self._puzzles.get(_pixels(images[0]))):
            raise InputError("The solver knows only its own problems.")
        return puzzle


def _readings(puzzle: Puzzle, steps: Sequence[str]) -> list[int]:
    return [int(step[-1]) for step in steps[1 : 1 + len(puzzle.values)]]


def _completion(puzzle: Puzzle, prompt: Prompt, rng: random.Random) -> Completion:
    rest = puzzle.steps(puzzle.solve(_readings(puzzle, prompt.steps), rng), rng)[len(prompt.steps) :]
    text = BLANK_LINE.join(rest[:1] if prompt.one_step else rest)
    return Completion(text, len(text.split()) + 1, "step" if prompt.one_step and len(rest) > 1 else "end")


def _pixels(image: ImageInput) -> int:
    return xxhash.xxh3_64_intdigest(load_image(image).tobytes())
