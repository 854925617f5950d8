"""Finds out, with a few tiny requests, what a server does with ours. Several do something else and say nothing."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from hf_bis.generation.endpoint import Endpoint, Reply, ServerError, Usage

SAMPLES_AT_ONCE = 16

_CONTINUING = {"continue_final_message": True, "add_generation_prompt": False}
_QUESTION = "Invent a name for a boat, and describe it."
_WORD, _SENTENCE = "So", "So the seventh boat, painted ochre, is"
_TOKENS = 12


@dataclass(frozen=True)
class Dialect:
    """How to ask one server.

    Attributes:
        fields: What every request has.
        max_n: How many samples one request may ask for.
        continuing: The further fields of a request that begins the assistant's turn.
        repeats: Whether the reply to that repeats the beginning.
        obstacle: Why the server cannot continue a turn, if it cannot.
    """

    fields: dict[str, Any]
    max_n: int = 1
    continuing: dict[str, Any] = field(default_factory=dict)
    repeats: bool = False
    obstacle: str | None = None

    def request(self, user: Any, beginning: str = "", **more: Any) -> dict[str, Any]:
        """The body of a request."""
        messages = [{"role": "user", "content": user}]
        if beginning:
            return self.fields | self.continuing | more | {"messages": [*messages, _assistant(beginning)]}
        return self.fields | more | {"messages": messages}


async def find_dialect(endpoint: Endpoint, fields: dict[str, Any], top_k: int, *, trusted: bool) -> Dialect:
    """`fields` are those that any server takes. A `trusted` server's token counts are not checked."""
    probe = _Probe(endpoint)
    # llama-server's defaults cut the distribution short. Hosted APIs refuse these two.
    dialect = Dialect({"top_k": top_k or -1, "min_p": 0} | fields)
    try:
        plain = await probe.ask(dialect)
    except ServerError as error:
        if not error.blames_the_request:
            raise
        plain = await probe.ask(dialect := Dialect(fields))
    if fields["temperature"]:
        dialect = await probe.sampling(dialect, plain)
    return await probe.continuing(dialect, _usage(plain).prompt_tokens, trusted=trusted)


class _Probe:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    async def ask(self, dialect: Dialect, beginning: str = "", **more: Any) -> Reply:
        return await self._endpoint.chat(
            dialect.request(_QUESTION, beginning, **{"max_tokens": _TOKENS, "seed": 0} | more)
        )

    async def attempt(self, dialect: Dialect, beginning: str = "", **more: Any) -> Reply | None:
        """None if the server refuses such a request."""
        try:
            return await self.ask(dialect, beginning, **more)
        except ServerError as error:
            if not error.blames_the_request:
                raise
            return None

    async def sampling(self, dialect: Dialect, plain: Reply) -> Dialect:
        """Several samples share a request only if all come back, differ, and are counted."""
        many = await self.attempt(dialect, n=SAMPLES_AT_ONCE)
        is_whole = bool(many and len(many.choices) == SAMPLES_AT_ONCE)
        is_counted = bool(many and _usage(many).completion_tokens >= 4 * _usage(plain).completion_tokens)
        together = replace(dialect, max_n=SAMPLES_AT_ONCE if is_whole and is_counted else 1)
        if many and len({each.text for each in many.choices}) > 1:
            return together
        if await self._varies(dialect, plain):
            return dialect
        # `transformers serve` ignores the temperature without this.
        forced = replace(dialect, fields=dialect.fields | {"generation_config": '{"do_sample": true}'})
        with suppress(ServerError):
            if await self._varies(forced, plain):
                return forced
        warnings.warn(f"{self._endpoint.address} gave the same text for several seeds. Does it sample?", stacklevel=2)
        return together

    async def _varies(self, dialect: Dialect, plain: Reply) -> bool:
        for seed in range(1, 5):
            if (await self.ask(dialect, seed=seed)).choices[0].text != plain.choices[0].text:
                return True
        return False

    async def continuing(self, dialect: Dialect, bare: int, *, trusted: bool) -> Dialect:
        """A turn that is continued adds its own tokens to the prompt, and one that is closed the template's too."""
        flagged = replace(dialect, continuing=_CONTINUING)
        with_flags = await self.attempt(flagged, _WORD)
        chosen, short = (flagged, with_flags) if with_flags else (dialect, await self.attempt(dialect, _WORD))
        long = short and await self.attempt(chosen, _SENTENCE)
        if not (short and long):
            return replace(dialect, obstacle="refuses a request that ends in an assistant's message")
        chosen, tokens = (
            replace(chosen, repeats=long.choices[0].text.lstrip().startswith(_SENTENCE)),
            _usage(short).prompt_tokens,
        )
        if trusted:
            return chosen
        if not bare:
            return replace(
                dialect, obstacle="reports no token counts, so we cannot tell whether it continues a message"
            )
        if _usage(long).prompt_tokens <= tokens:
            return replace(dialect, obstacle="ignores an assistant's message")
        if tokens - bare <= len(_WORD):
            return chosen
        # Some templates put an empty reasoning block before a turn that they continue.
        closed = with_flags and await self.attempt(dialect, _WORD)
        if closed and _usage(closed).prompt_tokens > tokens + 1:
            return chosen
        return replace(dialect, obstacle="starts a new turn after an assistant's message, and does not continue it")


def _assistant(text: str) -> dict[str, str]:
    # SGLang continues only a plain string.
    return {"role": "assistant", "content": text}


def _usage(reply: Reply) -> Usage:
    return reply.usage or Usage()
