"""Runs tasks on several processes."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from tqdm import tqdm

Result = TypeVar("Result")

_WORTH_PROCESSES = 16 << 20


def default_num_proc(total_bytes: int) -> int:
    """All cores, up to 16, where processes start by forking. Elsewhere they would run the user's script again."""
    if sys.platform != "linux" or total_bytes < _WORTH_PROCESSES or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), 16)


@contextmanager
def running(tasks: Iterable[Callable[[], Result]], num_proc: int, description: str) -> Iterator[Iterator[Result]]:
    """Give the tasks' results in order, with a progress bar after two seconds. No task outlives the block."""
    with ExitStack() as stack:
        results, total = (task() for task in tasks), None
        if num_proc > 1:
            context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
            pool = ProcessPoolExecutor(num_proc, mp_context=context, initializer=_start_worker)
            stack.callback(pool.shutdown, cancel_futures=True)
            futures = [pool.submit(task) for task in tasks]
            results, total = (future.result() for future in futures), len(futures)
        yield iter(stack.enter_context(tqdm(results, description, total, leave=False, unit="part", delay=2)))


def _start_worker() -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    # Parsing makes millions of objects and no cycles, and the worker ends with the pass.
    gc.disable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=end_with_parent, daemon=True).start()
