"""One way to keep any policy busy: send prompts while there is room, and receive completions as they are ready."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from numbers import Integral
from queue import SimpleQueue
from typing import Any

from hf_bis.errors import InputError
from hf_bis.generation.policy import Completion, Policy, Prompt, RefusedPrompt
from hf_bis.images.pictures import load_image

# The sender's own tag, and what came of its prompt.
Outcome = tuple[Any, Sequence[Completion] | RefusedPrompt]

_BATCH = 256


class Batches:
    """Hands a policy all that was sent in one call of `complete`.

    Attributes:
        width: How many prompts may be outstanding.
        max_n: How many samples one prompt may ask for.
        has_idle_room: Whether a prompt that may turn out to be needless is better than none.
    """

    max_n, has_idle_room = 1 << 30, False

    def __init__(self, policy: Policy) -> None:
        self.width, self._policy = getattr(policy, "concurrency", _BATCH), policy
        self._waiting: deque[tuple[Any, Prompt]] = deque()
        self._decoded: Any = lru_cache(maxsize=16)(load_image)

    def send(self, tag: Any, prompt: Prompt) -> None:
        """Its images are the bytes of their files."""
        self._waiting.append(
            (tag, replace(prompt, images=list(map(self._decoded, prompt.images))) if prompt.images else prompt)
        )

    def receive(self) -> Iterator[Outcome]:
        """At least one outcome. What is sent meanwhile waits for the next call."""
        waiting, self._waiting = self._waiting, deque()
        prompts = [prompt for _, prompt in waiting]
        try:
            for completions in self._policy.complete(prompts):
                if not waiting:
                    raise InputError(f"The policy gave more results than the {len(prompts)} prompts that it got.")
                tag, prompt = waiting.popleft()
                yield tag, _checked(completions, prompt)
        except RefusedPrompt as refusal:
            tag, _ = waiting.popleft()
            self._waiting = waiting + self._waiting
            yield tag, refusal
        else:
            if waiting:
                raise InputError(f"The policy gave {len(prompts) - len(waiting)} results for {len(prompts)} prompts.")


class Requests:
    """The same for servers, where each prompt is on its way at once."""

    has_idle_room = True

    def __init__(self, policy: Any, connection: Any) -> None:
        # The backlog takes a slot as soon as it is free, while we store what came back.
        self.width, self.max_n = policy.concurrency + policy.concurrency // 2, policy.max_n
        self._connection = connection
        self._done: SimpleQueue[tuple[Any, Future[list[Completion]]]] = SimpleQueue()

    def send(self, tag: Any, prompt: Prompt) -> None:
        """As in `Batches`."""
        self._connection.submit(prompt).add_done_callback(lambda future: self._done.put((tag, future)))

    def receive(self) -> Iterator[Outcome]:
        """At least one outcome. A failure is raised after all that succeeded so far."""
        ready, failure = [self._done.get() for _ in range(self._done.qsize() or 1)], None
        for tag, future in ready:
            if (error := future.exception()) is None or isinstance(error, RefusedPrompt):
                yield tag, error or future.result()
            else:
                failure = error
        if failure:
            raise failure


Dispatcher = Batches | Requests


@contextmanager
def dispatching(policy: Policy, *, continuing: bool) -> Iterator[Dispatcher]:
    """Raises unless it is a policy that, if the caller is `continuing` solutions, can do that."""
    if not callable(getattr(policy, "complete", None)):
        raise InputError(f"A policy has a method complete; got {type(policy).__name__}. Make one with load_policy.")
    # A subclass that overrides `complete` must have it called.
    if "connect" in vars(type(policy)) and hasattr(policy, "max_n"):
        with policy.connect(continuing=continuing) as connection:  # type: ignore[attr-defined]
            yield Requests(policy, connection)
    else:
        yield Batches(policy)


def _checked(completions: Any, prompt: Prompt) -> list[Completion]:
    given: list[Any] = [completions] if isinstance(completions, str | Completion) else list(completions)
    for each in given:
        is_sound = isinstance(each, Completion) and isinstance(each.text, str) and isinstance(each.tokens, Integral)
        if not is_sound or each.finish not in ("end", "step", "length"):
            raise InputError(f"A policy gives a list of Completion(text, tokens) for each prompt; got {each!r:.80}.")
    if len(given) != prompt.n:
        raise InputError(f"The policy gave {len(given)} completions for a prompt with n={prompt.n}.")
    # A tokenizer may leave half of a surrogate pair, which JSON cannot hold.
    return [
        each if each.text.isascii() else replace(each, text=each.text.encode(errors="replace").decode())
        for each in given
    ]
