"""Wall-clock timing."""

import statistics
import time
from collections.abc import Callable
from typing import Any


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def side_by_side(ways: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """Each way's median time. The ways take turns, so that a slow spell of the machine hits all of them."""
    rounds = [{name: timed(work)[0] for name, work in ways.items()} for _ in range(repeats)]
    return {name: statistics.median(each[name] for each in rounds) for name in ways}
