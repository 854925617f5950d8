"""Asks `mathematics` for keys, in a process that can be ended whatever it is doing."""

import json
import os
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from functools import cache, lru_cache

SECONDS = 3


class Calculator:
    """Starts its process when it is first asked, and again after giving up. Threads take turns."""

    def __init__(self, seconds: float = SECONDS) -> None:
        self._seconds, self._lock = seconds, threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, latex: str) -> tuple[str | None, bool]:
        """The formula's key if it has one, and whether the limits of time and memory were passed."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._process = self._start()
            assert self._process.stdin and self._process.stdout
            line = b""
            try:
                self._process.stdin.write(json.dumps(latex).encode() + b"\n")
                self._process.stdin.flush()
                line = self._process.stdout.readline()
            finally:
                # After an interruption, its late reply would be taken for that to the next formula.
                if not line:
                    self._stop()
        reply = json.loads(line or "{}")
        return reply.get("key"), not reply

    def _start(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", "-m", "hf_bis.answers.mathematics", str(self._seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,
        )
        self._stop = weakref.finalize(self, _end, process, os.getpid())
        if not (process.stdout and process.stdout.readline()):
            raise ChildProcessError("The process that reads formulas did not start. Is math-verify installed?")
        return process


def _end(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        with suppress(BrokenPipeError), process:
            process.kill()


@cache
def _calculator(_process: int) -> Calculator:
    # Starting takes a second, so calls share one. A forked process must not share its pipes.
    return Calculator()


@lru_cache(maxsize=16384)
def calculate(latex: str) -> tuple[str | None, bool]:
    """`Calculator.ask`, for callers that have none of their own."""
    return _calculator(os.getpid()).ask(latex)
