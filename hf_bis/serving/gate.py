"""What happens to a request before its body is read: the key, the queue, and the metrics."""

import asyncio
import hmac
import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hf_bis.serving.limits import Limits

_OPEN_PATHS = ("/", "/health", "/metrics", "/docs", "/openapi.json")
_BODY_SECONDS = 120


class Metrics:
    """One server's, in a registry of its own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        seconds = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
        self.requests = Counter("hf_bis_requests", "Requests, by their status.", ["status"], registry=registry)
        self.seconds = Histogram("hf_bis_request_seconds", "Time to answer.", buckets=seconds, registry=registry)
        self.queue = Gauge("hf_bis_queue", "Requests that are not answered yet.", registry=registry)
        self.steps = Counter("hf_bis_steps", "Steps that were scored.", registry=registry)
        sizes = (1, 2, 4, 8, 16, 32, 64)
        self.batches = Histogram(
            "hf_bis_batch_size", "Requests that were scored together.", buckets=sizes, registry=registry
        )


def refusal(status: int, message: str, **headers: str) -> JSONResponse:
    """An error in the fields that Cohere's and OpenAI's clients show."""
    return JSONResponse({"message": message, "error": {"message": message, "code": status}}, status, headers)


class Gate:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, api_key: str | None, limits: Limits, metrics: Metrics) -> None:
        self._app, self._key, self._limits, self._metrics = app, api_key, limits, metrics
        self._admitted = 0
        metrics.queue.set_function(lambda: self._admitted)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["method"] != "POST" and scope["path"] in _OPEN_PATHS):
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), 500

        async def noting_the_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        app = self._refusal(scope) or self._app
        is_admitted = app is self._app and scope["method"] == "POST"
        self._admitted += is_admitted
        try:
            await app(scope, self._bounded(receive), noting_the_status)
        finally:
            self._admitted -= is_admitted
            self._metrics.requests.labels(status).inc()
            if is_admitted and status == 200:
                self._metrics.seconds.observe(time.perf_counter() - start)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        given = headers.get("authorization", "").partition(" ")[2].strip()
        if self._key and not hmac.compare_digest(given.encode("latin-1"), self._key.encode()):
            message = "This server needs its API key, in the header Authorization: Bearer KEY."
            return refusal(401, message, **{"WWW-Authenticate": "Bearer"})
        if int(headers.get("content-length", 0)) > self._limits.body_mib << 20:
            return refusal(413, self._too_large())
        if scope["method"] == "POST" and self._admitted >= self._limits.queue:
            return refusal(503, f"The queue is full at {self._limits.queue:,} requests.", **{"Retry-After": "1"})
        return None

    def _bounded(self, receive: Receive) -> Receive:
        """A body that states no length is counted, and one that stalls gives up its place in the queue."""
        size, deadline = 0, asyncio.get_running_loop().time() + _BODY_SECONDS
        is_whole = False

        async def bounded() -> Message:
            nonlocal size, is_whole
            try:
                async with asyncio.timeout_at(None if is_whole else deadline):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"The body took more than {_BODY_SECONDS} s to arrive.") from None
            size, is_whole = size + len(message.get("body", b"")), not message.get("more_body")
            if size > self._limits.body_mib << 20:
                raise HTTPException(413, self._too_large())
            return message

        return bounded

    def _too_large(self) -> str:
        return f"The request is past the limit of {self._limits.body_mib:,} MiB. Scale the images down."
