"""What a user sees during a run: its progress, its cost, and an early word on a useless policy."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from tqdm import tqdm

from hf_bis.annotation.results import full_tokens
from hf_bis.annotation.samples import Samples
from hf_bis.errors import printable

_ALMOST_NEVER, _OFTEN, _MOSTLY = 0.02, 0.1, 0.5
# Enough to span several problems, since one hard problem says nothing about the policy.
_SOLUTIONS_TO_JUDGE, _CONTINUATIONS_TO_JUDGE = 64, 2048


class Progress:
    """Follows a run's samples. `limit` is the number of continuations of `full`."""

    def __init__(self, samples: Samples, limit: int) -> None:
        self._samples, self._limit, self._has_warned = samples, limit, False
        self._full = self._estimate_at = 0.0

    @contextmanager
    def stage(
        self, title: str, total: int, done: Callable[[], int], *, is_writing: bool
    ) -> Iterator[Callable[[], None]]:
        """Show a bar, and give the function to call whenever samples were stored."""
        seen, next_look = self._samples.seen, 0.0

        def after_reply() -> None:
            nonlocal next_look
            self._judge("", seen, _SOLUTIONS_TO_JUDGE if is_writing else _CONTINUATIONS_TO_JUDGE)
            if (now := time.monotonic()) >= next_look:
                next_look, share = now + 0.5, "" if is_writing else f", {self._share_of_full():.1%} of full"
                bar.set_postfix_str(f"{self._samples.spent['tokens']:,} tokens{share}", refresh=False)
                bar.update(done() - bar.n)

        with tqdm(desc=title, total=total, delay=2, leave=False, smoothing=0) as bar:
            yield after_reply

    def judge_all(self) -> None:
        """At the end of a stage. One source with unusable gold answers would hide among the others."""
        self._judge("", self._samples.seen, 8)
        for name, seen in self._samples.by_source.items():
            self._judge(f"In {name}: ", seen, 32)

    def _judge(self, where: str, seen: Mapping[str, int], at_least: int) -> None:
        if not self._has_warned and seen["count"] >= at_least and (trouble := _trouble(seen)):
            self._has_warned = True
            warnings.warn(printable(where + trouble), stacklevel=2)

    def _share_of_full(self) -> float:
        # The estimate visits every prefix, so it is made again only when the tokens have grown by half.
        if (tokens := self._samples.seen["tokens"]) > self._estimate_at:
            self._full, self._estimate_at = full_tokens(self._samples.prefixes.values(), self._limit), 1.5 * tokens
        return tokens / max(self._full, 1)


def _trouble(seen: Mapping[str, int]) -> str | None:
    """What is wrong with a policy that gave these samples, if anything is."""
    count = seen["count"]
    if seen["cut_off"] > _OFTEN * count:
        return f"{seen['cut_off']:,} of the policy's {count:,} samples were cut off. Raise its limit of new tokens."
    if seen["unanswered"] > _MOSTLY * count:
        return (
            f"{seen['unanswered']:,} of the policy's {count:,} samples state no readable answer, and count as wrong. "
            "Change its instruction, or bring a grader."
        )
    if seen["right"] < _ALMOST_NEVER * count:
        return (
            f"The policy is almost never right: {seen['right']:,} of {count:,} samples. Nearly every step would be "
            "labelled wrong. Check the gold answers, or use a stronger policy."
        )
    return None
