"""A scoring run's folder: what is being scored, the progress so far, and the finished scores."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from hf_bis.data.problem_lines import problem_line
from hf_bis.data.problems import Problem
from hf_bis.data.step_scores import all_scores, all_uncertainties
from hf_bis.errors import InputError
from hf_bis.io.atomic import StrPath, write_bytes
from hf_bis.io.run_folder import RunFolder
from hf_bis.ranking.scorers import Scores

SCORES_FILE = "scores.jsonl"


def run_folder(path: Path) -> RunFolder:
    """The folder of a scoring run."""
    return RunFolder(path, "run", SCORES_FILE)


def finished_run(path: StrPath) -> RunFolder | None:
    """The run that a folder or its file of scores belongs to, if any. Raises unless it is whole."""
    path = Path(path).expanduser()
    folder = run_folder(path.parent if path.name == SCORES_FILE else path)
    if not folder.record():
        return None
    if not folder.results.is_file():
        raise InputError(f"The run in {path} did not finish; repeat its command to resume it.")
    saved_scores(folder)
    return folder


def saved_scores(folder: RunFolder) -> dict[int, Scores]:
    """The scores so far, by the problem's position."""
    if not folder.results.is_file():
        return {index: all_scores(*scores) for index, *scores in folder.journal()}
    try:
        rows = msgspec.json.Decoder(_Row).decode_lines(folder.results.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    except msgspec.DecodeError as error:
        raise InputError(f"{folder.results} is damaged: {error}. Delete its folder, and score again.") from error
    scores = [all_scores(row.step_scores, row.step_uncertainties) for row in rows]
    if folder.record().get("scores") not in (None, _digest(scores)):
        raise InputError(
            f"{folder.results} does not hold the scores that this run made. Delete the folder and score again, or move "
            "the file out of it to use it on its own."
        )
    return dict(enumerate(scores))


@dataclass(frozen=True)
class ScoringRun:
    """Keeps scores in a folder, so that a killed run resumes and several processes can share the work.

    Attributes:
        identity: Whatever decides the scores: the names of the model and the input, and the options.
        facts: What else is recorded of the model.
    """

    folder: RunFolder
    identity: dict[str, Any]
    facts: dict[str, Any]

    def done(self) -> dict[int, Scores]:
        """The scores so far. Raises if the folder holds another run."""
        return saved_scores(self.folder) if self.folder.holds(self.identity) else {}

    def recording(self, results: Iterable[tuple[int, Scores]]) -> Iterator[tuple[int, Scores]]:
        """Pass results on once they are stored. The first claims the folder, so a run that cannot start leaves none."""
        with ExitStack() as stack:
            journal = None
            for index, scores in results:
                if journal is None:
                    with self.folder.claimed(self.identity, **self.facts):
                        journal = stack.enter_context(closing(self.folder.open_journal()))
                journal.add((index, scores, all_uncertainties(scores)))
                yield index, scores

    def finish(self, problems: Sequence[Problem], beside: dict[str, bytes]) -> None:
        """Write the scored problems in a layout that `load_problems` reads, and drop the record of progress."""
        digest = _digest([each.step_scores for each in problems])
        with self.folder.claimed(self.identity, **self.facts, scores=digest):
            for name, content in {**beside, SCORES_FILE: b"".join(map(problem_line, problems))}.items():
                write_bytes(self.folder.path / name, content)
            self.folder.drop_journal()


class _Row(msgspec.Struct):
    step_scores: list[list[float | None]]
    step_uncertainties: list[list[float | None] | None] | None = None


def _digest(scores: Sequence[Any]) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(scores))
