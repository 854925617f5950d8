"""A policy behind OpenAI-compatible servers."""

import copy
import hashlib
import json
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from hf_bis.errors import InputError
from hf_bis.generation.connection import Connection, connected
from hf_bis.generation.dialects import Dialect, find_dialect
from hf_bis.generation.endpoint import Address, ServerError
from hf_bis.generation.policy import Completion, Prompt
from hf_bis.generation.sampling import Sampling


class ServerPolicy:
    """Asks the servers at once what they serve and how. See `load_policy`.

    Attributes:
        concurrency: How many requests are in flight to all servers together.
        max_n: How many samples one request may ask for.
    """

    def __init__(
        self,
        urls: Sequence[str],
        sampling: Sampling,
        concurrency: int,
        *,
        model: str | None = None,
        api_key: str | None = None,
        max_retries: int = 8,
        timeout: float = 3600,
        extra_body: dict[str, Any] | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise InputError(f"{min(unknown)} is not an option for a server.")
        self._sampling, self._each, self._extra = sampling, concurrency, extra_body or {}
        addresses = [Address(url, api_key and api_key.strip(), max_retries, timeout) for url in urls]
        self._addresses, models, self._dialects = zip(*(self._check(each, model) for each in addresses), strict=True)
        if len({*models}) > 1:
            raise InputError(f"The servers have different models: {', '.join(dict.fromkeys(models))}.")
        self.model, self.continues_text = models[0], sampling.continues_text
        self.concurrency, self.max_n = concurrency * len(urls), min(each.max_n for each in self._dialects)

    @property
    def max_new_tokens(self) -> int:
        """The length limit of one sample."""
        return self._sampling.max_new_tokens

    @property
    def fingerprint(self) -> str:
        """Changes with whatever decides the samples."""
        # It is stored, and further fields may hold a key.
        extra = self._extra and hashlib.sha256(json.dumps(self._extra, sort_keys=True).encode()).hexdigest()
        return json.dumps([self.model, self._sampling.identity, extra], sort_keys=True)

    @property
    def can_continue(self) -> bool:
        """Whether it takes prompts with steps."""
        return self._sampling.steps_in == "user" or not any(each.obstacle for each in self._dialects)

    def for_solving(self) -> Self:
        """A copy for one call of `solve`, with its sampling defaults."""
        own = copy.copy(self)
        own._sampling = self._sampling.for_solving()
        settings = {name: getattr(own._sampling, name) for name in ("temperature", "top_p", "top_k")}
        changed = {name: value for name, value in settings.items() if name not in {*own._sampling.chosen, *own._extra}}
        own._dialects = tuple(
            replace(each, fields={name: changed.get(name, value) for name, value in each.fields.items()})
            for each in self._dialects
        )
        return own

    def __repr__(self) -> str:
        return f"ServerPolicy({self.model} at {', '.join(map(str, self._addresses))})"

    def complete(self, prompts: Sequence[Prompt]) -> Iterator[list[Completion]]:
        """Each prompt's completions, in order, with many requests in flight."""
        with self.connect(continuing=any(prompt.steps for prompt in prompts)) as connection:
            ahead: deque[Future[list[Completion]]] = deque()
            for prompt in prompts:
                ahead.append(connection.submit(prompt))
                if len(ahead) > 4 * self.concurrency:
                    yield ahead.popleft().result()
            yield from (each.result() for each in ahead)

    @contextmanager
    def connect(self, *, continuing: bool) -> Iterator[Connection]:
        """For callers that take results in any order. Raises if they are `continuing` and a server cannot."""
        for address, dialect in zip(self._addresses, self._dialects, strict=True):
            if continuing and dialect.obstacle and self._sampling.steps_in != "user":
                raise InputError(
                    f"{address} {dialect.obstacle}. Its continuations would not follow from the steps. Use vLLM, "
                    'SGLang or llama-server, or give them in the user\'s turn with --steps-in user (steps_in="user").'
                )
        with connected(self._addresses, self._sampling, self._each) as connection:
            connection.dialects = self._dialects
            yield connection

    def _check(self, address: Address, model: str | None) -> tuple[Address, str, Dialect]:
        try:
            with connected([address], self._sampling, 1) as connection:
                return address, *connection.run(self._ask(connection, model)).result()
        except ServerError as error:
            # A key for OpenAI is not shown to a server that asks for none.
            if error.status in (401, 403) and not address.api_key and (key := os.environ.get("OPENAI_API_KEY")):
                return self._check(replace(address, api_key=key), model)
            advice = " Give its key with --api-key (api_key=), or in OPENAI_API_KEY." * (error.status in (401, 403))
            raise InputError(f"{error}{advice}") from None

    async def _ask(self, connection: Connection, model: str | None) -> tuple[str, Dialect]:
        (endpoint,), sampling = connection.endpoints, self._sampling
        try:
            listed = await endpoint.models(patient=False)
        except ServerError as error:
            if error.status in (None, 401, 403) or (error.status == 404 and not model):
                raise
            listed = [model] if model else await endpoint.models(patient=True)
        if not model and len(listed) != 1:
            found = f"lists {', '.join(listed[:8]) or 'no model'}"
            raise InputError(f"{endpoint.address} {found}. Name the model with --model (model=).")
        fields = {"model": model or listed[0], "temperature": sampling.temperature, "top_p": sampling.top_p}
        trusted = sampling.steps_in == "assistant"
        return model or listed[0], await find_dialect(endpoint, fields | self._extra, sampling.top_k, trusted=trusted)
