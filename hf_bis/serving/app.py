"""The server's routes."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from hf_bis.errors import InputError
from hf_bis.ranking.scorers import threshold_of
from hf_bis.serving.batching import Batcher
from hf_bis.serving.gate import Gate, Metrics, refusal
from hf_bis.serving.limits import Limits
from hf_bis.serving.schema import Asked, RerankRequest, RerankResponse
from hf_bis.version import __version__

_REFUSALS: dict[int | str, dict[str, Any]] = {
    401: {"description": "The API key is missing or wrong."},
    413: {"description": "The body is too large."},
    422: {"description": "The request is malformed, or past a limit. `message` says how."},
    503: {"description": "The queue is full."},
}


def make_app(scorer: Any, *, name: str, api_key: str | None = None, limits: Limits = Limits()) -> FastAPI:  # noqa: B008
    """An ASGI application that serves any `StepScorer` under that name."""
    metrics, fingerprint = Metrics(), str(getattr(scorer, "fingerprint", None) or uuid.uuid4().hex)
    batcher = Batcher(scorer, metrics.batches.observe)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with batcher.running():
            yield

    app = FastAPI(title="hf_bis", version=__version__, lifespan=lifespan, redoc_url=None)
    app.add_middleware(Gate, api_key, limits, metrics)
    for kind in (InputError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _explained)
    # The gate checks the key. This gives the docs' page a field for it.
    keyed = [Depends(HTTPBearer(auto_error=False))] if api_key else []

    @app.post("/rerank", include_in_schema=False, response_model_exclude_unset=True)
    @app.post("/v2/rerank", include_in_schema=False, response_model_exclude_unset=True)
    @app.post("/v1/rerank", dependencies=keyed, responses=_REFUSALS, response_model_exclude_unset=True)
    async def rerank(body: RerankRequest, request: Request) -> RerankResponse:
        """Score every step of every solution, and rank the solutions."""
        asked = await run_in_threadpool(Asked.of, body, limits)
        scoring = asyncio.wrap_future(batcher.submit(asked.problem))
        # With the body read, the next message says that the client has left.
        leaving = asyncio.ensure_future(request.receive())
        leaving.add_done_callback(lambda _: scoring.cancel())
        try:
            await asyncio.wait([scoring])
        finally:
            leaving.cancel()
        if scoring.cancelled():
            raise HTTPException(499, "The client left.")
        results = asked.results(scoring.result())
        metrics.steps.inc(sum(map(len, asked.problem.steps)))
        return RerankResponse(id=uuid.uuid4().hex, model=name, fingerprint=fingerprint, results=results)

    @app.get("/v1/models", dependencies=keyed)
    async def models() -> dict[str, Any]:
        """The model, its threshold for a right step, and the server's limits."""
        facts = {"fingerprint": fingerprint, "threshold": threshold_of(scorer), "limits": vars(limits)}
        facts["has_uncertainty"] = bool(getattr(scorer, "has_uncertainty", False))
        return {"object": "list", "data": [{"id": name, "object": "model", **facts}]}

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the model is loaded, however long the queue is."""
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        """For Prometheus."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")

    return app


async def _explained(request: Request, error: Exception) -> Response:
    """FastAPI's own reply would repeat the whole input, images and all."""
    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail)
    if not isinstance(error, RequestValidationError):
        return refusal(422, str(error))
    if "json" not in request.headers.get("content-type", ""):
        return refusal(422, "Send JSON, with the header Content-Type: application/json.")
    # Of the forms that a field may have, the one that fitted furthest says most.
    fault = max(error.errors(), key=lambda each: len(each["loc"]))
    return refusal(422, ascii(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}")[1:-1][:400])
