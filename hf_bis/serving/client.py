"""`RemoteRewardModel`."""

import os
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self
from urllib.parse import urlsplit

import httpx2
import msgspec

from hf_bis.answers.steps import Candidate
from hf_bis.data.messages import Messages
from hf_bis.data.problems import Problem, check_unicode
from hf_bis.data.step_scores import as_scores
from hf_bis.errors import InputError, check_choice
from hf_bis.images.inputs import ImageInput, public_url
from hf_bis.images.pictures import data_uri, read_image_bytes
from hf_bis.io.workers import prefetched
from hf_bis.ranking.scorers import OnOverflow
from hf_bis.serving.limits import API_KEY_VARIABLE, Limits

_BUSY = (429, 502, 503, 504)
_LONGEST_WAIT = 8


class _Model(msgspec.Struct):
    fingerprint: str
    threshold: float | None
    has_uncertainty: bool
    limits: Limits


class _Models(msgspec.Struct):
    data: tuple[_Model]


class _Result(msgspec.Struct):
    index: int
    step_scores: list[float | None]
    step_uncertainties: list[float | None] | None = None


class _Reply(msgspec.Struct):
    fingerprint: str
    results: list[_Result]


class RemoteRewardModel:
    """A `StepScorer` that asks `hf-bis serve`. It needs no torch. Threads and processes may share it.

    Args:
        url: Where the server listens, such as `http://localhost:8000`.
        api_key: The server's key. By default that in `HF_BIS_API_KEY`, if any.
        concurrency: How many requests `score_many` keeps in flight.
        timeout: Seconds to wait for one reply.
        patience: Seconds to go on trying while the server is full, or gone after it had answered.
    """

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        concurrency: int = 32,
        timeout: float = 3600,
        patience: float = 120,
    ) -> None:
        if not (shown := public_url(url)):
            raise InputError("A server's URL starts with http:// or https://, as in http://localhost:8000.")
        if urlsplit(url).username or urlsplit(url).query:
            raise InputError(f"The URL of {shown} holds more than an address. Give a key in {API_KEY_VARIABLE}.")
        if concurrency < 1:
            raise InputError(f"concurrency is {concurrency}; it must be at least 1.")
        self.url = shown.rstrip("/").removesuffix("/rerank").removesuffix("/v1")
        self._key, self._concurrency, self._timeout, self._patience = api_key, concurrency, timeout, patience
        self._model: _Model | None = None
        # By process id: a forked child that used its parent's connections would read its replies.
        self._clients: dict[int, httpx2.Client] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_clients": {}}

    def __repr__(self) -> str:
        return f"RemoteRewardModel({self.url})"

    @property
    def fingerprint(self) -> str:
        """That of the model which the server has now."""
        return self._describe().fingerprint

    @property
    def threshold(self) -> float | None:
        """The score from which that model calls a step right."""
        return self._describe().threshold

    @property
    def has_uncertainty(self) -> bool:
        """Whether its scores come with uncertainties."""
        return self._describe().has_uncertainty

    def open_scorer(self) -> Self:
        """Itself, once the server has answered."""
        _ = self._model or self._describe()
        return self

    def score(
        self,
        question: str | Messages,
        candidates: Sequence[Candidate],
        *,
        images: Sequence[ImageInput] | None = None,
        on_overflow: OnOverflow = "error",
    ) -> list[list[float]]:
        """One probability for each step of each candidate, as `ProcessRewardModel.score` gives."""
        return self._scores(Problem.of(question, candidates, images), on_overflow)

    def score_many(
        self, problems: Iterable[Problem], *, on_overflow: OnOverflow = "error"
    ) -> Iterator[list[list[float]]]:
        """Yield `score`'s result for each problem, in order. The server scores those in flight together."""
        workers = min(self._concurrency, (self._model or self._describe()).limits.queue)
        return prefetched(lambda each: self._scores(each, on_overflow), problems, workers=workers, ahead=2 * workers)

    def _scores(self, problem: Problem, on_overflow: OnOverflow) -> list[list[float]]:
        check_choice("on_overflow", on_overflow, ("error", "nan"))
        model, scores = self._model or self._describe(), []
        with problem.named_errors():
            if (count := len(problem.images)) > model.limits.images:
                raise InputError(f"it has {count} images, and the server's --max-images is {model.limits.images}.")
            check_unicode(query := problem.whole_question, problem.steps)
            images = [data_uri(read_image_bytes(each)) for each in problem.images]
            body = {"query": query, "images": images, "on_overflow": on_overflow, "return_documents": False}
            for start in range(0, len(problem.steps), model.limits.candidates):
                documents = problem.steps[start : start + model.limits.candidates]
                reply = self._request("/v1/rerank", _Reply, msgspec.json.encode(body | {"documents": documents}))
                if reply.fingerprint != model.fingerprint:
                    self._model = None
                    raise InputError(f"{self.url} now has another model, whose scores would be mixed with the first's.")
                results = sorted(reply.results, key=lambda each: each.index)
                scores += [as_scores(each.step_scores, each.step_uncertainties) for each in results]
        return scores

    def _describe(self) -> _Model:
        (model,) = self._request("/v1/models", _Models).data
        self._model = model
        return model

    def _request(self, path: str, kind: Any, body: bytes | None = None) -> Any:
        key = (self._key or os.environ.get(API_KEY_VARIABLE, "")).strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError("An API key is printable ASCII.")
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        wait, deadline = 0.1, None
        while True:
            try:
                response = self._client().request(
                    "POST" if body else "GET", self.url + path, content=body, headers=headers
                )
                if response.status_code not in _BUSY:
                    return self._read(response, kind)
                failure = f"answered {response.status_code}: {response.text:.200}"
            except httpx2.TransportError as error:
                failure = f"does not answer: {str(error) or type(error).__name__}"
                # A server that never answered more likely has another address than a restart.
                if not self._model or isinstance(error, httpx2.ReadTimeout):
                    deadline = 0.0
            deadline = time.monotonic() + self._patience if deadline is None else deadline
            if time.monotonic() + wait > deadline:
                raise ConnectionError(str(InputError(f"{self.url} {failure}")))
            time.sleep(wait * random.SystemRandom().uniform(0.5, 1))
            wait = min(2 * wait, _LONGEST_WAIT)

    def _read(self, response: httpx2.Response, kind: Any) -> Any:
        if response.status_code in (401, 403):
            raise InputError(f"{self.url} needs its API key. Give it in {API_KEY_VARIABLE}, or as api_key=.")
        if response.is_server_error:
            raise ConnectionError(f"{self.url} failed with status {response.status_code}; its log has the cause.")
        try:
            if response.status_code in (408, 413, 422):
                raise InputError(msgspec.json.decode(response.content)["message"].removeprefix("Request: "))
            return msgspec.json.decode(response.content, type=kind)
        except (msgspec.DecodeError, KeyError, TypeError):
            raise InputError(
                f"{self.url} did not answer as hf-bis serve does; the status was {response.status_code}."
            ) from None

    def _client(self) -> httpx2.Client:
        if (process := os.getpid()) not in self._clients:
            limits = httpx2.Limits(max_connections=None, max_keepalive_connections=self._concurrency)
            timeout = httpx2.Timeout(self._timeout, connect=10)
            self._clients.setdefault(process, httpx2.Client(limits=limits, timeout=timeout))
        return self._clients[process]
