"""`hf-bis serve` on loopback, beside the same model in this process.

python -m benchmarks.serve MODEL [--problems 96] [--requests 10000]
"""

import argparse
import json
import re
import socket
import statistics
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import numpy as np

from benchmarks.timing import side_by_side, timed
from hf_bis import Problem, ProcessRewardModel, RemoteRewardModel
from hf_bis.images.pictures import data_uri
from hf_bis.study.demo import SOURCES
from hf_bis.study.task import make_problems

CLIENTS = 32


@contextmanager
def serving(model: str) -> Iterator[str]:
    """The URL of the command in a process of its own."""
    command = [sys.executable, "-m", "hf_bis", "serve", model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(1) as reader:
        try:
            url = next(line.split()[-1] for line in server.stderr if line.startswith("Serving"))
            log = reader.submit(server.stderr.read)
            yield url
        finally:
            server.terminate()
        print(f"The server logged {len(log.result().splitlines())} lines.")


def speed(model: ProcessRewardModel, url: str, problems: list[Problem], repeats: int) -> None:
    """Throughput with each client asking for one problem after another, and the delay of a lone request."""
    remote = RemoteRewardModel(url)

    def ask(scorer: ProcessRewardModel | RemoteRewardModel, problem: Problem) -> list[list[float]]:
        return scorer.score(problem.question, problem.candidates, images=problem.images)

    results = {}
    with ThreadPoolExecutor(CLIENTS) as clients:
        ways = {
            "local": lambda: results.update(local=list(model.score_many(problems))),
            "served": lambda: results.update(served=list(clients.map(lambda each: ask(remote, each), problems))),
        }
        ask(model, problems[0]), ask(remote, problems[0])
        seconds = side_by_side(ways, repeats)
    local, served = (np.concatenate([own for each in results[way] for own in each]) for way in ways)
    print(
        f"{len(problems)} problems: score_many {seconds['local']:.2f} s, {CLIENTS} clients {seconds['served']:.2f} s "
        f"({seconds['local'] / seconds['served']:.0%}); scores differ by at most {np.abs(local - served).max():.0e}"
    )
    lone = [Problem(each.question, each.candidates[:1], each.images) for each in problems[:60]]
    pairs = [[timed(lambda way=way, each=each: ask(way, each))[0] for way in (model, remote)] for each in lone]
    added = statistics.median(served - local for local, served in pairs)
    own = statistics.median(local for local, _ in pairs)
    print(f"A lone request: {1000 * own:.1f} ms, and {1000 * added:.1f} more served")


def soak(url: str, problems: list[Problem], requests: int) -> None:
    """Of five requests, one is bad and one loses its connection, halfway through its body or after it."""
    client = httpx2.Client(base_url=url, timeout=600, limits=httpx2.Limits(max_keepalive_connections=CLIENTS))
    faults = [{"images": ["a.png"]}, {"documents": 1}, {"documents": ["a"] * 300}, {"documents": ["a " * 20_000]}]

    def send(number: int) -> None:
        problem = problems[number % len(problems)]
        images = [data_uri(each["bytes"]) for each in problem.images]
        body = {"query": f"{problem.question} ({number})", "documents": problem.steps[:2], "images": images}
        if number % 5:
            is_bad = number % 5 == 1
            response = client.post("/v1/rerank", json=body | (faults[number // 5 % len(faults)] if is_bad else {}))
            assert response.status_code == (422 if is_bad else 200), response.text
            return
        text = json.dumps(body)
        head = f"POST /v1/rerank HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {len(text)}"
        with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
            connection.sendall(f"{head}\r\n\r\n{text[: len(text) // (1 + number % 2)]}".encode())

    with ThreadPoolExecutor(CLIENTS) as clients:
        for start in range(0, requests, step := max(requests // 5, 1)):
            list(clients.map(send, range(start, start + step)))
            metrics = dict(re.findall(r"^(\w+) (\S+)$", client.get("/metrics").text, re.MULTILINE))
            memory = float(metrics["process_resident_memory_bytes"]) / 2**20
            print(f"After {start + step:,} requests: {memory:,.0f} MiB, {metrics['process_open_fds']} open files")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--problems", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--requests", type=int, default=0)
    options = parser.parse_args()
    problems = make_problems(SOURCES, options.problems // len(SOURCES), 4, misread=0.5, seed=1)
    with serving(options.model) as url:
        speed(ProcessRewardModel.from_pretrained(options.model), url, problems, options.repeats)
        soak(url, problems, options.requests)


if __name__ == "__main__":
    main()
