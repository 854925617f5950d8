"""An OpenAI-compatible server on loopback that behaves as real ones were seen to, for tests and benchmarks.

Its model counts to three, a step for each number, and slips at each with some chance. A word is a token.
"""

import json
import random
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

FLAGS = {"continue_final_message": True, "add_generation_prompt": False}


def continuation(steps: list[str], seed: int, slip: float = 0.25) -> str:
    """What follows some steps. The answer is 3 unless one slipped."""
    rng, written = random.Random(seed), list(steps)
    if steps and re.fullmatch(r"(Slip|Count)( \w+){0,2}", steps[-1]):
        rest = ["up", "to", f"{len(steps)}."][steps[-1].count(" ") :]
        return f" {' '.join(rest)}{continuation([*steps[:-1], f'{steps[-1]} so.'], seed, slip)}"
    while len(written) < 3:
        written.append(
            f"{'Slip' if rng.random() < slip else 'Count'} {rng.choice(['up', 'on', 'along'])} to {len(written) + 1}."
        )
    if len(written) == 3:
        written.append(f"Answer: \\boxed{{{3 + ('Slip' in ' '.join(written))}}}")
    return "".join(f"\n\n{step}" for step in written[len(steps) :])


@dataclass
class Behaviour:
    """By default vLLM's.

    Attributes:
        continues: `flags` if both are needed, `always`, `never`, or `ignored` if the message is dropped.
        repeats: Whether a reply starts with the assistant's message.
        refused: Fields that get `refusal`.
        max_n: More gets a 400, or with `ignores_n` one choice.
        counts_one: Whether the usage is that of one choice.
        same_seed: Whether all choices use the request's seed.
        greedy: Whether it samples only when `generation_config` says so.
        thinks: Whether the template puts an empty reasoning block before a turn that it continues.
        trims: Whether it trims the assistant's message.
        names_stop: Whether a choice says which stop text ended it.
        context: The most tokens of a prompt and its `max_tokens`.
        fault: From the number of a request and its body to a status, `drop`, `garbled`, `abort`, `crowded` or None.
    """

    continues: str = "flags"
    repeats: bool = False
    refused: tuple[str, ...] = ()
    refusal: int = 400
    max_n: int = 16384
    ignores_n: bool = False
    counts_one: bool = False
    same_seed: bool = False
    greedy: bool = False
    thinks: bool = False
    trims: bool = False
    names_stop: bool = True
    usage: bool = True
    context: int = 10**6
    key: str | None = None
    models: tuple[str, ...] = ("counter",)
    seconds: float = 0
    fault: Callable[[int, dict[str, Any]], Any] = field(default=lambda number, body: None)


class StandIn(ThreadingHTTPServer):
    """Serves during a `with` block, and records what it saw."""

    daemon_threads, request_queue_size = True, 1024

    def __init__(self, **behaviour: Any) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.behaviour, self.url = Behaviour(**behaviour), f"http://127.0.0.1:{self.server_port}/v1"
        self.lock, self.keys, self.last = threading.Lock(), set(), {}
        self.requests = self.tokens = self.in_flight = self.most_in_flight = 0
        self.busy_seconds = 0.0

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """Clients hang up when they are killed."""

    def answer(self, body: dict[str, Any]) -> tuple[int, Any]:
        """The status and the body of a reply."""
        own, (user, *rest) = self.behaviour, body["messages"]
        if refused := [name for name in own.refused if name in body]:
            return own.refusal, {"detail": f"Unsupported fields: {refused}"}
        if body.get("n", 1) > own.max_n and not own.ignores_n:
            return 400, {"error": {"message": "n is too large"}}
        text = user["content"] if isinstance(user["content"], str) else user["content"][-1]["text"]
        begun = rest[0]["content"] if rest and own.continues != "ignored" else ""
        begun = begun.strip() if own.trims else begun
        continued = own.continues == "always" or (own.continues == "flags" and FLAGS.items() <= body.items())
        prompt = 9 + len(text.split()) + len(begun.split()) + bool(begun) * (4 * own.thinks + 5 * (not continued))
        if prompt + body.get("max_tokens", 1) > own.context:
            return 400, {"error": {"message": f"This model's maximum context length is {own.context} tokens."}}
        given = begun if continued else text.partition("rest of it.")[2]
        steps, choices = [each for each in given.strip().split("\n\n") if each], []
        for j in range(1 if own.ignores_n else body.get("n", 1)):
            is_greedy = own.greedy and "generation_config" not in body
            whole = continuation(steps, 0 if is_greedy else body.get("seed", 0) + j * (not own.same_seed))
            whole = whole.lstrip() if not steps or begun.endswith("\n") else whole
            words = (whole.partition(body["stop"][0])[0] if "stop" in body else whole).split(" ")
            kept = words[: body.get("max_tokens", own.context - prompt)]
            message = {"role": "assistant", "content": begun * own.repeats + " ".join(kept)}
            choice = {"index": j, "message": message, "finish_reason": "stop" if kept == words else "length"}
            stop = next((each for each in body.get("stop", ()) if each in whole and kept == words), None)
            choices.append((choice | ({"stop_reason": stop} if own.names_stop else {}), len(kept)))
        with self.lock:
            self.tokens += sum(count for _, count in choices)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": sum(n for _, n in choices[: 1 if own.counts_one else None]),
        }
        return 200, {"choices": [each for each, _ in choices]} | ({"usage": usage} if own.usage else {})


class _Handler(BaseHTTPRequestHandler):
    protocol_version, wbufsize = "HTTP/1.1", -1
    server: StandIn

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        if self._is_allowed():
            self._send(200, {"data": [{"id": name} for name in self.server.behaviour.models]})

    def do_POST(self) -> None:
        server, start = self.server, time.perf_counter()
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._is_allowed():
            return
        with server.lock:
            server.requests, server.in_flight, server.last = server.requests + 1, server.in_flight + 1, body
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
            fault = server.behaviour.fault(server.requests, body)
        time.sleep(server.behaviour.seconds)
        aborted = {"choices": [{"message": {"content": "Slip"}, "finish_reason": "abort"}]}
        replies = {
            "garbled": (200, "<html>"),
            "abort": (200, aborted),
            "crowded": (500, "Context size has been exceeded."),
        }
        reply = replies.get(fault, (fault, "Internal Server Error")) if fault else server.answer(body)
        with server.lock:
            server.in_flight, server.busy_seconds = (
                server.in_flight - 1,
                server.busy_seconds + time.perf_counter() - start,
            )
        self.close_connection = fault == "drop"
        if not self.close_connection:
            self._send(*reply)

    def _is_allowed(self) -> bool:
        key, wanted = self.headers.get("Authorization", "").removeprefix("Bearer "), self.server.behaviour.key
        self.server.keys.add(key)
        if wanted not in (None, key):
            self._send(401, {"error": {"message": f"Incorrect API key: {key}"}})
        return wanted in (None, key)

    def _send(self, status: int, body: Any) -> None:
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), "retry-after-ms": 1}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)
