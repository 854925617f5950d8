"""The folder of a run that can be resumed: it records what its results depend on, and holds no other run's."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec
from filelock import FileLock

from hf_bis.errors import InputError
from hf_bis.io.atomic import check_version, write_json

FORMAT_VERSION = 1

_RESULTS = ("run.json", "study.json", "choices.jsonl", "metrics.json")


class RunFolder:
    """A folder with a record named `<kind>.json`, and a journal of finished work that several processes can write.

    Args:
        path: The folder.
        kind: What messages call the run.
        results: A file in which a finished run leaves its results.
    """

    def __init__(self, path: Path, kind: str, results: str) -> None:
        self.path, self.results, self._kind = path, path / results, kind
        self._record, self._journals = path / f"{kind}.json", path / ".progress"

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
        record, elsewhere = self.record(), "Choose another output (--output)"
        if not record and self.results.exists():
            raise InputError(f"{self.results} exists and is not from a {self._kind} of hf_bis. {elsewhere}.")
        if changed := [key for key, value in _as_stored(identity).items() if record and record.get(key) != value]:
            raise InputError(f"{self.path} holds a {self._kind} with another {changed[0]}. {elsewhere}, or delete it.")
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

    def journal(self) -> Iterator[Any]:
        """The entries that any process has written."""
        for path in sorted(self._journals.glob("*.jsonl")):
            for line in path.read_bytes().splitlines():
                # A kill can cut off the last line, and that work is done again.
                with suppress(msgspec.DecodeError):
                    yield msgspec.json.decode(line)

    def open_journal(self) -> IO[bytes]:
        """A file for this process's entries, one on a line. Open it while `claimed`, so that it goes with its run."""
        self._journals.mkdir(exist_ok=True)
        return (self._journals / f"{uuid.uuid4().hex}.jsonl").open("wb")

    def drop_journal(self) -> None:
        """Remove all entries."""
        shutil.rmtree(self._journals, ignore_errors=True)


def holds_a_run(path: Path) -> bool:
    """Whether a folder holds results of ours, which must not be read as part of the data that they lie beside."""
    return any((path / name).is_file() for name in _RESULTS) and (path / ".lock").is_file()


def mark_as_results(path: Path) -> None:
    """Make a folder count for `holds_a_run` once it has results, although nothing in it can be resumed."""
    path.mkdir(parents=True, exist_ok=True)
    (path / ".lock").touch()


def _as_stored(values: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values, default=str))
