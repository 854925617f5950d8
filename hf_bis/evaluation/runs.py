"""A scoring run's folder: what is being scored, the progress so far, and the finished scores."""

import json
import math
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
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
from hf_bis.io.atomic import whole_file, write_json

FORMAT_VERSION = 1
RUN_FILE, SCORES_FILE = "run.json", "scores.jsonl"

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


def read_run(folder: Path) -> dict[str, Any]:
    """What the run in `folder` scored, and with what; nothing if the folder holds no run."""
    if not (folder / RUN_FILE).is_file():
        return {}
    try:
        run = msgspec.json.decode((folder / RUN_FILE).read_bytes(), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise InputError(f"{folder / RUN_FILE} is damaged: {error}.") from error
    if run.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{folder / RUN_FILE} is not a run of format version {FORMAT_VERSION}. Upgrade hf_bis.")
    return run


def load_scored(path: str, **reading: Any) -> tuple[list[Problem], dict[str, Any]]:
    """Problems with saved step scores, from a run's folder or from a file, and the run that made them."""
    folder = Path(path).parent if Path(path).name == SCORES_FILE else Path(path)
    run = read_run(folder)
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
        self.folder, self._identity = folder, identity
        self._progress = folder / ".progress"
        stored = read_run(folder)
        if changed := [key for key, value in identity.items() if stored and stored.get(key) != value]:
            raise InputError(f"{folder} holds a run with another {changed[0]}. Choose another --output, or delete it.")
        if not stored and (folder / SCORES_FILE).exists():
            raise InputError(f"{folder / SCORES_FILE} exists and is not from a run of hf-bis; choose another --output.")

    def begin(self, **facts: Any) -> None:
        """Record what is being scored, and `facts` about the model."""
        write_json(self.folder / RUN_FILE, {"format_version": FORMAT_VERSION, **self._identity, **facts})

    def done(self) -> dict[int, Scores]:
        """The scores so far, by the problem's position."""
        if (self.folder / SCORES_FILE).is_file():
            lines = (self.folder / SCORES_FILE).read_bytes().splitlines()
            return {index: _with_nan(json.loads(line)["step_scores"]) for index, line in enumerate(lines)}
        done = {}
        for path in sorted(self._progress.glob("*.jsonl")):
            for line in path.read_bytes().splitlines():
                # A kill can cut off the last line, and that problem is scored again.
                with suppress(msgspec.DecodeError):
                    index, scores = msgspec.json.decode(line)
                    done[index] = _with_nan(scores)
        return done

    def score(self, score_many: ScoreMany, problems: Sequence[Problem], todo: list[int], *, quiet: bool) -> None:
        """Score the problems at the positions `todo`, recording each as soon as it is finished."""
        self._progress.mkdir(exist_ok=True)
        results = zip(todo, score_many(problems[index] for index in todo), strict=True)
        with (self._progress / f"{uuid.uuid4().hex}.jsonl").open("wb") as journal:
            for result in tqdm(results, "Scoring", len(todo), unit="problem", disable=quiet):
                journal.write(msgspec.json.encode(result) + b"\n")
                journal.flush()

    def scored(self, problems: Sequence[Problem]) -> list[Problem]:
        """The problems with their scores."""
        done = self.done()
        if len(done) != len(problems):
            raise InputError(f"{self.folder} has scores for {len(done)} of {len(problems)} problems; run again.")
        return [replace(problem, step_scores=done[index]) for index, problem in enumerate(problems)]

    def finish(self, problems: Sequence[Problem]) -> None:
        """Write the scored problems in a layout that `load_problems` reads, and drop the record of progress."""
        with whole_file(self.folder / SCORES_FILE) as path, path.open("wb") as file:
            for each in problems:
                row = {"id": each.id, "source": each.source, "question": each.question}
                row |= {"images": list(map(image_key, each.images)), "candidates": each.steps}  # type: ignore[dict-item]
                known = {name: getattr(each, name) for name in ("answer", "correct", "step_labels", "step_scores")}
                file.write(msgspec.json.encode(row | known) + b"\n")
        shutil.rmtree(self._progress, ignore_errors=True)


def _with_nan(scores: list[list[float | None]]) -> Scores:
    return [[math.nan if score is None else score for score in each] for each in scores]
