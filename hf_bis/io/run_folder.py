"""The folder of a run that can be resumed: it records what its results depend on, and holds no other run's."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from hf_bis.errors import InputError
from hf_bis.io.atomic import check_version, write_json

FORMAT_VERSION = 1

_RESULTS = ("run.json", "study.json", "annotation.json", "search.json", "choices.jsonl", "metrics.json")


class Journal:
    """One process's entries, one on a line."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")

    def add(self, entry: Any) -> None:
        """Record it at once, so that a kill loses nothing that is finished."""
        self._file.write(msgspec.json.encode(entry) + b"\n")
        self._file.flush()

    def close(self) -> None:
        """Close the file."""
        self._file.close()


class RunFolder:
    """A folder with a record named `<kind>.json`, and a journal of finished work that several processes can write.

    Args:
        path: The folder.
        kind: What messages call the run.
        results: A file in which a finished run leaves its results.
        kept_journal: The name of a folder for a journal that is worth keeping. By default it is hidden.
        option: That by which users name the folder.
    """

    def __init__(
        self, path: Path, kind: str, results: str, kept_journal: str | None = None, *, option: str = "output"
    ) -> None:
        self.path, self.results, self._kind, self._option = path, path / results, kind, option
        self._record, self._journals = path / f"{kind}.json", path / (kept_journal or ".progress")
        self._precious = [self.results, *[self._journals] * bool(kept_journal)]

    @property
    def has_journal(self) -> bool:
        """Whether any work was recorded."""
        return self._journals.is_dir()

    def record(self) -> dict[str, Any]:
        """What was claimed; nothing if the folder holds no run."""
        if not self._record.is_file():
            return {}
        try:
            record = msgspec.json.decode(self._record.read_bytes(), type=dict[str, Any])
        except msgspec.DecodeError as error:
            raise InputError(f"{self._record} is damaged: {error}.") from error
        check_version(self._record, record.get("format_version"), FORMAT_VERSION)
        return record

    def holds(self, identity: dict[str, Any]) -> bool:
        """Whether this run has begun here. Raises if another has."""
        record, elsewhere = self.record(), f"Choose another {self._option} (--{self._option})"
        kind = f"{'an' if self._kind[0] == 'a' else 'a'} {self._kind}"
        if not record and (found := next(filter(Path.exists, self._precious), None)):
            raise InputError(f"{found} exists and is not from {kind} of hf_bis. {elsewhere}.")
        if changed := [key for key, value in _as_stored(identity).items() if record and record.get(key) != value]:
            raise InputError(f"{self.path} holds {kind} with another {changed[0]}. {elsewhere}, or delete it.")
        return bool(record)

    @contextmanager
    def claimed(self, identity: dict[str, Any], **facts: Any) -> Iterator[None]:
        """Begin or continue the run whose results `identity` decides. No other can take the folder during the block.

        `facts` are recorded and not compared.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / ".lock"):
            if not self.holds(identity):
                self.drop_journal()
            record = self.record()
            if (stored := record | _as_stored({"format_version": FORMAT_VERSION, **identity, **facts})) != record:
                write_json(self._record, stored)
            yield

    def claim(self, identity: dict[str, Any], **facts: Any) -> None:
        """`claimed`, with nothing to do in the block."""
        with self.claimed(identity, **facts):
            pass

    @contextmanager
    def alone(self, identity: dict[str, Any]) -> Iterator[None]:
        """`claim`, and refuse any other process or thread that does this during the block."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".running").acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another {self._kind} is running in {self.path}.") from None
        with held:
            if not any(map(Path.exists, self._precious)):
                self._record.unlink(missing_ok=True)
            self.claim(identity)
            yield

    def journal(self, kind: Any = Any) -> Iterator[Any]:
        """The entries that any process has written."""
        for path in sorted(self._journals.glob("*.jsonl")):
            with path.open("rb") as lines:
                for line in lines:
                    # A kill can cut off the last line, and that work is done again.
                    with suppress(msgspec.DecodeError):
                        yield msgspec.json.decode(line, type=kind)

    def open_journal(self) -> Journal:
        """A file for this process's entries. Open it while `claimed`, so that it goes with its run."""
        self._journals.mkdir(exist_ok=True)
        return Journal(self._journals / f"{uuid.uuid4().hex}.jsonl")

    def drop_journal(self) -> None:
        """Remove all entries."""
        shutil.rmtree(self._journals, ignore_errors=True)


def annotation_folder(path: Path) -> RunFolder:
    """The folder of an annotation, which stands for its file of rollouts."""
    return RunFolder(path, "annotation", "rollouts.jsonl", "annotation.samples")


def search_folder(path: Path) -> RunFolder:
    """The folder of `solve_many`, which stands for its file of solutions."""
    return RunFolder(path, "search", "solutions.jsonl", "search.results")


def results_in(path: Path) -> Path | None:
    """The file that the folder of an annotation or a search stands for. Raises if it is not written yet."""
    for run in (annotation_folder(path), search_folder(path)):
        if run.has_journal and run.record():
            if not run.results.is_file():
                raise InputError(f"The run in {path} has no {run.results.stem} yet; repeat its command to go on.")
            return run.results
    return None


def holds_a_run(path: Path) -> bool:
    """Whether a folder holds results of ours, which must not be read as part of the data that they lie beside."""
    return any((path / name).is_file() for name in _RESULTS) and (path / ".lock").is_file()


def mark_as_results(path: Path) -> None:
    """Make a folder count for `holds_a_run` once it has results, although nothing in it can be resumed."""
    path.mkdir(parents=True, exist_ok=True)
    (path / ".lock").touch()


def _as_stored(values: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values, default=str))
