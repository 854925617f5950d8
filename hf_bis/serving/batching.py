"""One thread scores whatever requests are waiting, together."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

from hf_bis.data.problems import Problem
from hf_bis.ranking.scorers import Scores, lenient_scores

_Job = tuple[Problem, Future[Scores]]

# A request whose client has left is dropped until its batch begins.
_LARGEST_BATCH = 64


class Batcher:
    """Nothing waits for company: a batch is what came in during the one before."""

    def __init__(self, scorer: Any, on_batch: Callable[[int], None]) -> None:
        self._scorer, self._on_batch = scorer, on_batch
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()

    @contextmanager
    def running(self) -> Iterator[None]:
        """The thread lives as long as the block."""
        thread = threading.Thread(target=self._work, name="hf_bis", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._jobs.put(None)
            thread.join()

    def submit(self, problem: Problem) -> Future[Scores]:
        """Cancelling the future takes the problem out of the queue."""
        future: Future[Scores] = Future()
        self._jobs.put((problem, future))
        return future

    def _work(self) -> None:
        while self._next_batch():
            pass

    def _next_batch(self) -> bool:
        taken = [self._jobs.get()]
        taken += [self._jobs.get() for _ in range(min(self._jobs.qsize(), _LARGEST_BATCH - 1))]
        if jobs := [job for job in taken if job and job[1].set_running_or_notify_cancel()]:
            self._on_batch(len(jobs))
            self._score(jobs)
        return None not in taken

    def _score(self, jobs: list[_Job]) -> None:
        """If a batch fails, what is left of it is halved until the request to blame is alone."""
        try:
            for (_, future), scores in zip(jobs, lenient_scores(self._scorer, [each for each, _ in jobs]), strict=True):
                future.set_result(scores)
            return
        except Exception as error:
            rest = [job for job in jobs if not job[1].done()]
            if len(jobs) == 1 and rest:
                rest.pop()[1].set_exception(error)
        for half in filter(None, (rest[: len(rest) // 2], rest[len(rest) // 2 :])):
            self._score(half)
