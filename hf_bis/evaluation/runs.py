"""A scoring run's folder: what is being scored, the progress so far, and the finished scores."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import xxhash
from tqdm import tqdm

from hf_bis.data.problem_files import load_problems
from hf_bis.data.problems import Problem
from hf_bis.errors import InputError
from hf_bis.images.pictures import image_key, read_image_bytes
from hf_bis.io.atomic import whole_file
from hf_bis.io.run_folder import RunFolder

SCORES_FILE = "scores.jsonl"

Scores = list[list[float]]
ScoreMany = Callable[[Iterable[Problem]], Iterator[Scores]]


def input_digest(problems: Sequence[Problem]) -> str:
    """A hash of all that is scored, images included. A missing image is found here, before any model loads."""
    digest = xxhash.xxh3_128()
    for problem in tqdm(problems, "Checking the input", unit="problem", delay=2, leave=False):
        with problem.named_errors():
            images = [xxhash.xxh3_64_hexdigest(read_image_bytes(image)) for image in problem.images]
            digest.update(json.dumps([problem.question, problem.steps, images]).encode())
    return digest.hexdigest()


def run_folder(path: Path) -> RunFolder:
    """The folder of a scoring run."""
    return RunFolder(path, "run", SCORES_FILE)


def load_scored(path: str, **reading: Any) -> tuple[list[Problem], dict[str, Any]]:
    """Problems with saved step scores, from a run's folder or from a file, and the run that made them."""
    folder = Path(path).parent if Path(path).name == SCORES_FILE else Path(path)
    run = run_folder(folder).record()
    if run and not (folder / SCORES_FILE).is_file():
        raise InputError(f"The run in {path} did not finish; repeat its command to resume it.")
    problems = load_problems(folder / SCORES_FILE if run else path, **reading)
    if unscored := next((each for each in problems if each.step_scores is None), None):
        raise InputError(f"{unscored.name} has no saved step scores. Give a MODEL before the data.")
    return problems, run


class Run:
    """Scores problems into a folder, so that a killed run resumes and several processes can share the work.

    Args:
        folder: Where the run lives.
        identity: Whatever decides the scores: digests of the model and the input, and the options.
    """

    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        self.folder, self._identity = run_folder(folder), identity

    def begin(self, **facts: Any) -> None:
        """Record what is being scored, and `facts` about the model."""
        self.folder.claim(self._identity, **facts)

    def done(self) -> dict[int, Scores]:
        """The scores so far, by the problem's position."""
        if not self.folder.holds(self._identity):
            return {}
        if self.folder.results.is_file():
            lines = self.folder.results.read_bytes().splitlines()
            return {index: _with_nan(json.loads(line)["step_scores"]) for index, line in enumerate(lines)}
        return {index: _with_nan(scores) for index, scores in self.folder.journal()}

    def score(self, score_many: ScoreMany, problems: Sequence[Problem], todo: list[int], *, quiet: bool) -> None:
        """Score the problems at the positions `todo`, recording each as soon as it is finished."""
        results = zip(todo, score_many(problems[index] for index in todo), strict=True)
        self.folder.write_journal(tqdm(results, "Scoring", len(todo), unit="problem", disable=quiet))

    def scored(self, problems: Sequence[Problem]) -> list[Problem]:
        """The problems with their scores."""
        done = self.done()
        if len(done) != len(problems):
            raise InputError(f"{self.folder.path} has scores for {len(done)} of {len(problems)} problems; run again.")
        return [replace(problem, step_scores=done[index]) for index, problem in enumerate(problems)]

    def finish(self, problems: Sequence[Problem]) -> None:
        """Write the scored problems in a layout that `load_problems` reads, and drop the record of progress."""
        with whole_file(self.folder.results) as path, path.open("wb") as file:
            for each in problems:
                row = {"id": each.id, "source": each.source, "question": each.question}
                row |= {"images": list(map(image_key, each.images)), "candidates": each.steps}  # type: ignore[dict-item]
                known = {name: getattr(each, name) for name in ("answer", "correct", "step_labels", "step_scores")}
                file.write(msgspec.json.encode(row | known) + b"\n")
        self.folder.drop_journal()


def _with_nan(scores: list[list[float | None]]) -> Scores:
    return [[math.nan if score is None else score for score in each] for each in scores]
