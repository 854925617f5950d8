"""Runs one task per file on several processes."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

from tqdm import tqdm

Result = TypeVar("Result")

_WORTH_PROCESSES = 16 << 20


def default_num_proc(total_bytes: int) -> int:
    """All cores, up to 16, where processes start by forking. Elsewhere they would run the user's script again."""
    if sys.platform != "linux" or total_bytes < _WORTH_PROCESSES or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), 16)


def run_tasks(tasks: Sequence[Callable[[], Result]], num_proc: int, description: str) -> Iterator[Result]:
    """Yield each task's result in order, with a progress bar once they take more than two seconds."""
    with tqdm(total=len(tasks), desc=description, unit="file", delay=2, leave=False) as bar:
        for result in _results(tasks, min(num_proc, len(tasks))):
            yield result
            bar.update()


def _results(tasks: Sequence[Callable[[], Result]], num_proc: int) -> Iterator[Result]:
    if num_proc <= 1:
        yield from (task() for task in tasks)
        return
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    pool = ProcessPoolExecutor(num_proc, mp_context=context, initializer=_start_worker)
    try:
        futures = [pool.submit(task) for task in tasks]
        yield from (future.result() for future in futures)
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    # Parsing makes millions of objects and no cycles, and the worker ends with the pass.
    gc.disable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=end_with_parent, daemon=True).start()
