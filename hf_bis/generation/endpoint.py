"""Requests to one OpenAI-compatible server, and their failures as errors that hold no key."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx2
import msgspec
import openai

from hf_bis.errors import InputError
from hf_bis.images.inputs import public_url

_GARBLED_RETRIES = 3
_FAILED = ("abort", "error", "content_filter")


class ServerError(ConnectionError):
    """A server failed or refused, after any retries. `status` is None if it did not answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(str(InputError(message)))
        self.status = status

    @property
    def blames_the_request(self) -> bool:
        """Whether another request might succeed."""
        return self.status in (400, 413, 422)


class _Message(msgspec.Struct):
    content: str | None = None


class Choice(msgspec.Struct):
    """One sample of a reply. vLLM and SGLang name the text that stopped it."""

    message: _Message
    index: int = 0
    finish_reason: str | None = None
    stop_reason: str | int | msgspec.UnsetType | None = msgspec.UNSET
    matched_stop: str | int | msgspec.UnsetType | None = msgspec.UNSET

    @property
    def text(self) -> str:
        """Empty if the length limit came before any reply."""
        return self.message.content or ""


class Usage(msgspec.Struct):
    """0 where the server does not say."""

    prompt_tokens: int = 0
    completion_tokens: int = 0


class Reply(msgspec.Struct):
    """What we read of a chat completion."""

    choices: list[Choice]
    usage: Usage | None = None


@dataclass(frozen=True)
class Address:
    """Where a server is, and how to talk to it."""

    url: str = field(repr=False)
    api_key: str | None = field(repr=False)
    max_retries: int
    timeout: float

    def __post_init__(self) -> None:
        # The HTTP client logs each request's URL.
        parts = urlsplit(self.url)
        if parts.username or re.search("key|token|secret", parts.query, re.IGNORECASE):
            raise InputError(f"The URL of {self} holds a secret. Give a key with --api-key (api_key=).")

    def __str__(self) -> str:
        return str(public_url(self.url))

    def scrubbed(self, text: str) -> str:
        """A server's words without our key, which some repeat, whole or in part."""
        text = text.replace(self.api_key, "***") if self.api_key else text
        return re.sub(r"\bsk-[\w*-]+", "***", text)[:400]


class Endpoint:
    """Lives on one event loop."""

    def __init__(self, address: Address, concurrency: int) -> None:
        self.address, self.concurrency, self._slots = address, concurrency, asyncio.Semaphore(concurrency)
        self._narrowing = asyncio.Lock()
        url, _, query = address.url.partition("?")
        limits = httpx2.Limits(max_connections=concurrency, max_keepalive_connections=concurrency, keepalive_expiry=4)
        self._openai = openai.AsyncOpenAI(
            base_url=url if urlsplit(url).path.strip("/") else f"{url.rstrip('/')}/v1",
            api_key=address.api_key or "none",
            default_query=dict(parse_qsl(query)),
            max_retries=address.max_retries,
            timeout=httpx2.Timeout(address.timeout, connect=30),
            # The default transport's time for a request grows with the number of connections.
            http_client=openai.DefaultAioHttpClient(limits=limits),
        )
        self._chat_url = str(self._openai.base_url.join("chat/completions"))

    async def models(self, *, patient: bool) -> list[str]:
        """The names that the server lists."""
        async with self._client() as client:
            options: Any = {} if patient else {"max_retries": 0}
            response = await client.get("/models", cast_to=httpx2.Response, options=options)
        try:
            return [each["id"] for each in msgspec.json.decode(response.content)["data"]]
        except (msgspec.DecodeError, KeyError, TypeError):
            raise ServerError(f"{self.address} is not an OpenAI-compatible API, which ends in /v1.", 404) from None

    async def chat(self, body: dict[str, Any]) -> Reply:
        """Post a chat completion. The client retries rate limits, server errors and lost connections."""
        content = msgspec.json.encode(body)
        for attempt in range(_GARBLED_RETRIES + 1):
            if attempt:
                await asyncio.sleep(0.25 * attempt**2)
            async with self._client() as client:
                response = await client.post(self._chat_url, cast_to=httpx2.Response, content=content)
            try:
                reply = msgspec.json.decode(response.content, type=Reply)
            except msgspec.DecodeError:
                continue
            if reply.choices and not any(each.finish_reason in _FAILED for each in reply.choices):
                return reply
        raise ServerError(f"{self.address} gave no whole reply: {self.address.scrubbed(response.text)}", 502)

    async def narrow(self, concurrency: int) -> None:
        """Lower the number of requests in flight for good, and wait until no more are."""
        async with self._narrowing:
            while self.concurrency > concurrency:
                await self._slots.acquire()
                self.concurrency -= 1

    async def close(self) -> None:
        """Drop the connections."""
        await self._openai.close()

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[openai.AsyncOpenAI]:
        address = self.address
        async with self._slots:
            try:
                yield self._openai
            except openai.APIStatusError as error:
                words = address.scrubbed(error.response.text)
                raise ServerError(f"{address} answered {error.status_code}: {words}", error.status_code) from None
            except openai.APIConnectionError as error:
                cause = address.scrubbed(str(error.__cause__ or "") or str(error))
                raise ServerError(f"{address} does not answer: {cause}") from None
