"""Sends prompts to checked servers, from an event loop on a thread that ends with the block."""

import asyncio
import re
import string
import threading
import warnings
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
import xxhash

from hf_bis.answers.marked import marked_answer
from hf_bis.answers.steps import BLANK_LINE
from hf_bis.generation.dialects import Dialect
from hf_bis.generation.endpoint import Address, Choice, Endpoint, Reply, ServerError, Usage
from hf_bis.generation.policy import CHARS_A_TOKEN, Completion, Prompt, RefusedPrompt
from hf_bis.generation.sampling import Sampling, first_step
from hf_bis.images.pictures import data_uri, read_image_bytes

Result = TypeVar("Result")

_TOO_LONG = re.compile(r"context|max_(?:completion_)?tokens", re.IGNORECASE)
# Tokens enough to get past a blank line, and past white space after one.
_GLANCE, _PAST_AN_INDENT = 3, 16
_PUNCTUATION = string.punctuation + "。"
_CROWDED = "Context size has been exceeded"


class Connection:
    """Any thread may `submit`. Once `dialects` has one for each endpoint, it completes prompts."""

    def __init__(self, loop: asyncio.AbstractEventLoop, endpoints: list[Endpoint], sampling: Sampling) -> None:
        self.endpoints, self._loop, self._sampling = endpoints, loop, sampling
        self.dialects: Sequence[Dialect] = ()
        self._down: set[int] = set()
        self._data_uri = lru_cache(maxsize=64)(data_uri)

    def run(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Start a coroutine on the loop."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def submit(self, prompt: Prompt) -> Future[list[Completion]]:
        """Start on a prompt. Its pictures are encoded on the caller's thread."""
        uris = [self._data_uri(read_image_bytes(each)) for each in prompt.images]
        return self.run(self._complete(prompt, uris))

    async def _complete(self, prompt: Prompt, uris: list[str]) -> list[Completion]:
        text, beginning = self._sampling.turns(prompt)
        pictures = [{"type": "image_url", "image_url": {"url": uri}} for uri in uris]
        user = [*pictures, {"type": "text", "text": text}] if uris else text
        # A question always goes to the same server, which has its prefix in the cache.
        home = xxhash.xxh3_64_intdigest("".join([prompt.question, *(uri[-4096:] for uri in uris)]).encode())
        size = 1 if prompt.one_step else min(each.max_n for each in self.dialects)
        if prompt.n <= size:
            return await self._anywhere(home, prompt, user, beginning)
        parts = [replace(prompt, n=min(size, prompt.n - at), seed=prompt.seed + at) for at in range(0, prompt.n, size)]
        results = await asyncio.gather(*(self._anywhere(home, part, user, beginning) for part in parts))
        return [each for result in results for each in result]

    async def _anywhere(self, home: int, prompt: Prompt, user: Any, beginning: str) -> list[Completion]:
        has_failed_while_well = False
        while True:
            alive = [at for at in range(len(self.endpoints)) if at not in self._down] or [0]
            at = own if (own := home % len(self.endpoints)) in alive else alive[home % len(alive)]
            concurrency = self.endpoints[at].concurrency
            try:
                return await self._from(at, prompt, user, beginning)
            except ServerError as error:
                # llama-server's requests share one context, and fail together where each would fit alone.
                if _CROWDED in str(error) and concurrency > 1:
                    warnings.warn(
                        f"{self.endpoints[at].address} has too little context for so many requests at once.",
                        stacklevel=1,
                    )
                    await self.endpoints[at].narrow(max(concurrency // 4, 1))
                    continue
                is_well = error.status in (None, 500, 502, 504) and await self._is_well(at)
                if error.blames_the_request or (is_well and has_failed_while_well):
                    raise RefusedPrompt(error) from None
                if has_failed_while_well := is_well:
                    continue
                self._down.add(at)
                if len(self._down) == len(self.endpoints):
                    raise

    async def _is_well(self, at: int) -> bool:
        try:
            return bool(await self.endpoints[at].chat(self.dialects[at].request("Hello.", max_tokens=1)))
        except ServerError:
            return False

    async def _from(self, at: int, prompt: Prompt, user: Any, beginning: str) -> list[Completion]:
        if prompt.one_step:
            return [await self._one_step(at, prompt, user, beginning)]
        reply = await self._ask(at, user, beginning, seed=prompt.seed, **{"n": prompt.n} if prompt.n > 1 else {})
        completions = self._completions(at, reply, beginning)[: prompt.n]
        if missing := prompt.n - len(completions):
            rest = replace(prompt, n=missing, seed=prompt.seed + len(completions))
            completions += await self._from(at, rest, user, beginning)
        return completions

    async def _one_step(self, at: int, prompt: Prompt, user: Any, beginning: str) -> Completion:
        tokens, head = 0, ""

        async def ask(begun: str, **more: Any) -> tuple[Completion, Choice]:
            nonlocal tokens
            reply = await self._ask(at, user, begun, seed=prompt.seed, **more)
            (found,) = self._completions(at, reply, begun)[:1]
            tokens += found.tokens
            return found, reply.choices[0]

        step, choice = await ask(beginning and beginning + BLANK_LINE, stop=[BLANK_LINE])
        if not step.text.strip():
            # A template that trims the turn makes the model begin with the blank line, at which it is stopped.
            start, _ = await ask(beginning, **{"max_tokens": _GLANCE} if beginning else {})
            if beginning and start.finish == "length" and not start.text.strip():
                start, _ = await ask(beginning, max_tokens=_PAST_AN_INDENT)
            if (text := first_step(start.text)) or start.finish == "end" or not (beginning and start.text.strip()):
                return Completion(text or start.text, tokens, "step" if text else start.finish)
            step, choice = await ask(beginning + (head := start.text.rstrip()), stop=[BLANK_LINE])
        text, is_stopped = head + step.text, _was_stopped(choice)
        if step.finish == "length":
            return Completion(text, tokens, "length")
        if is_stopped is None:
            is_stopped = not marked_answer(text, ())[1]
            # A solution may end without marking its answer, and a marked one may be only that of a part.
            if self._sampling.continues_text and not self.dialects[at].obstacle:
                # Many tokenizers have one token for a full stop with the blank line after it.
                stem = text.strip().rstrip(_PUNCTUATION).rstrip() or text.strip()
                more, _ = await ask(BLANK_LINE.join(filter(None, [beginning, stem])), max_tokens=_GLANCE + 1)
                if more.finish == "end":
                    is_stopped = BLANK_LINE in more.text.rstrip()
                else:
                    # This is a new draw. If it goes on in the same step, it says nothing about the first.
                    is_stopped = is_stopped or BLANK_LINE in more.text
        return Completion(text, tokens, "step" if is_stopped else "end")

    async def _ask(self, at: int, user: Any, beginning: str, **more: Any) -> Reply:
        body = self.dialects[at].request(user, beginning, **more)
        try:
            return await self.endpoints[at].chat({"max_tokens": self._sampling.max_new_tokens} | body)
        except ServerError as error:
            if not (error.blames_the_request and _TOO_LONG.search(str(error))):
                raise
        # Less than the limit is left of the context, and without one the server uses what is.
        return await self.endpoints[at].chat(body)

    def _completions(self, at: int, reply: Reply, beginning: str) -> list[Completion]:
        choices = sorted(reply.choices, key=lambda each: each.index)
        texts = [each.text for each in choices]
        if self.dialects[at].repeats and (beginning := beginning.strip()):
            if not all(text.lstrip().startswith(beginning) for text in texts):
                raise RefusedPrompt(f"{self.endpoints[at].address} changed the steps that it was to continue.")
            texts = [text.lstrip().removeprefix(beginning) for text in texts]
        # The count is of all samples together, so it is shared out by their lengths.
        ends = [sum(len(text) + 1 for text in texts[:count]) for count in range(len(texts) + 1)]
        total = (reply.usage or Usage()).completion_tokens or -(-ends[-1] // CHARS_A_TOKEN)
        shares = [end * total // ends[-1] for end in ends]
        return [
            Completion(text, after - before, "length" if each.finish_reason == "length" else "end")
            for each, text, before, after in zip(choices, texts, shares, shares[1:], strict=False)
        ]

    async def close(self) -> None:
        """Cancel what is in flight, and drop the connections."""
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for endpoint in self.endpoints:
            await endpoint.close()


@contextmanager
def connected(addresses: Sequence[Address], sampling: Sampling, concurrency: int) -> Iterator[Connection]:
    """A thread of its own lets this work where a loop runs already, as in a notebook."""
    loop = asyncio.new_event_loop()
    connection = Connection(loop, [Endpoint(each, concurrency) for each in addresses], sampling)
    thread = threading.Thread(target=loop.run_forever, name="hf_bis", daemon=True)
    thread.start()
    try:
        yield connection
    finally:
        connection.run(connection.close()).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _was_stopped(choice: Choice) -> bool | None:
    """Servers give the same reason for a stop text and for the end, and only some say which it was."""
    said = [each for each in (choice.stop_reason, choice.matched_stop) if each is not msgspec.UNSET]
    return BLANK_LINE in said if said else None
