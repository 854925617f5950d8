"""The folder of a run that can be resumed: it records what its results depend on, and holds no other run's."""

import json
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock

from hf_bis.errors import InputError
from hf_bis.io.atomic import check_version, write_json

FORMAT_VERSION = 1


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

    def claim(self, identity: dict[str, Any], **facts: Any) -> None:
        """Begin or continue the run whose results `identity` decides. `facts` are recorded and not compared."""
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / ".lock"):
            if not self.holds(identity):
                self.drop_journal()
                write_json(self._record, _as_stored({"format_version": FORMAT_VERSION, **identity, **facts}))

    def journal(self) -> Iterator[Any]:
        """The entries that any process has written."""
        for path in sorted(self._journals.glob("*.jsonl")):
            for line in path.read_bytes().splitlines():
                # A kill can cut off the last line, and that work is done again.
                with suppress(msgspec.DecodeError):
                    yield msgspec.json.decode(line)

    def write_journal(self, entries: Iterable[Any]) -> None:
        """Record each entry as soon as it is made."""
        self._journals.mkdir(exist_ok=True)
        with (self._journals / f"{uuid.uuid4().hex}.jsonl").open("wb") as file:
            for entry in entries:
                file.write(msgspec.json.encode(entry) + b"\n")
                file.flush()

    def drop_journal(self) -> None:
        """Remove all entries."""
        shutil.rmtree(self._journals, ignore_errors=True)


def _as_stored(values: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values, default=str))
