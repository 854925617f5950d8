"""How busy annotation keeps a server, and how its own time and memory grow.

python -m benchmarks.annotation server [--problems N] [--seconds S]
python -m benchmarks.annotation planning ROLLOUTS...

The server is a stand-in in another process, which answers in 200 ms. Planning uses a policy that takes no time.
"""

import argparse
import io
import multiprocessing
import random
import resource
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection

import numpy as np
from PIL import Image

from benchmarks.stand_in import StandIn
from hf_bis import Completion, Problem, Prompt, annotate, load_policy

METHODS = ({"method": "full"}, {"method": "exact", "fraction": 0.1}, {"method": "fast"})


def serve(pipe: Connection, seconds: float) -> None:
    """Send the URL, then, until told to stop, the number of requests in flight every 50 ms."""
    with StandIn(seconds=seconds) as server:
        pipe.send(server.url)
        counts = []
        while not pipe.poll(0.05):
            counts.append(server.in_flight)
        pipe.send((np.trim_zeros(counts), server.requests, server.most_in_flight))


def picture(seed: int) -> bytes:
    """A JPEG of about 50 kB."""
    noise = np.random.default_rng(seed).integers(0, 256, (112, 112, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((448, 448)).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def time_server(count: int, seconds: float) -> None:
    """Each method, from a new folder."""
    problems = [Problem(f"Count to three, number {n}.", images=[picture(n)], answer=3) for n in range(count)]
    for options in METHODS:
        ours, theirs = multiprocessing.Pipe()
        (process := multiprocessing.Process(target=serve, args=(theirs, seconds))).start()
        policy = load_policy(ours.recv())
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            annotate(problems, policy, folder, **options)
            spent = time.perf_counter() - start
        ours.send("stop")
        counts, requests, most = ours.recv()
        process.join()
        print(
            f"{options['method']}: {requests:,} requests in {spent:.1f} s; in flight at most {most}, "
            f"median {np.median(counts):.0f}, mean {np.mean(counts):.0f}",
            flush=True,
        )


class Instant:
    """A step that slipped always fails, and others nearly always succeed."""

    def complete(self, prompts: Sequence[Prompt]) -> Iterator[list[Completion]]:
        for prompt in prompts:
            slipped = prompt.steps[-1].endswith("!")
            yield [Completion("no" if slipped or (prompt.seed + j) % 61 == 0 else "ok", 100) for j in range(prompt.n)]


def plan(rollouts: int) -> str:
    """`exact` at 10% on rollouts with the shape of VisualPRM400K: 38 sources, 5.6 steps of 250 characters, 8% mixed."""
    rng, problems = random.Random(0), []
    for number in range(rollouts // 4):
        candidates = []
        for _ in range(4):
            length = rng.choice([2, 4, 5, 6, 11])
            slip = rng.randrange(1, length) if rng.random() < 0.08 else length
            candidates.append([rng.randbytes(125).hex() + "!" * (at >= slip) for at in range(length)])
        problems.append(Problem(f"Question {number}?", candidates, source=str(number % 38), answer="ok"))
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        result = annotate(problems, Instant(), folder, fraction=0.1, grader=lambda text, gold: text.endswith(gold))
        spent, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return (
        f"{rollouts:,} rollouts, {result.cost.continuations:,} samples: {spent:.1f} s, {peak:.2f} GiB with the problems"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["server", "planning"])
    parser.add_argument("rollouts", nargs="*", type=int, default=[56_500, 565_000])
    parser.add_argument("--problems", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=0.2)
    options = parser.parse_args()
    if options.what == "server":
        return time_server(options.problems, options.seconds)
    for rollouts in options.rollouts:
        with ProcessPoolExecutor(1) as pool:
            print(pool.submit(plan, rollouts).result(), flush=True)


if __name__ == "__main__":
    main()
