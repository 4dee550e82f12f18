"""The server with `Verifier`, beside an empty aiohttp handler. One sample and one new connection a request.

    python -m benchmarks.server

It also sends 4,096 requests at once, and watches the server's memory over 100,000. Every reward is checked.
"""

import argparse
import asyncio
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from aiohttp import web

from tests.support.openrlhf import free_port, listens, running, wait_until
from tests.support.server import rollouts, serve_command

Body = dict[str, Any]

CONCURRENCY = 256


def make_requests(count: int, seed: int) -> tuple[list[Body], list[float]]:
    """Distinct worked answers of about 600 characters, half of them right, with their rewards."""
    choices = random.Random(seed)
    bodies, rewards = [], []
    for _ in range(count):
        a, b, right = choices.randrange(2, 10**6), choices.randrange(2, 1000), choices.random() < 0.5
        working = (
            f"Each of the {b} boxes holds {a} pens, so we multiply $ {a} \\times {b} $ step by step.\n" * 6
        )
        answer = choices.choice(["So the total is $\\boxed{%d}$.", "The answer is %d."]) % (
            a * b + (not right)
        )
        bodies.append(
            rollouts((f"A box holds {a} pens. How many are in {b} boxes?", working + answer, str(a * b)))
        )
        rewards.append(float(right))
    return bodies, rewards


def post_all(url: str, bodies: Sequence[Body], concurrency: int) -> tuple[list[float], float]:
    """Each body's reward, and the seconds that they took together."""
    rewards, waiting = [0.0] * len(bodies), enumerate(bodies)

    async def work(session: aiohttp.ClientSession) -> None:
        for position, body in waiting:
            async with session.post(url, json=body, raise_for_status=True) as response:
                (rewards[position],) = (await response.json())["rewards"]

    async def run() -> None:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(600)) as session:
            await asyncio.gather(*(work(session) for _ in range(concurrency)))

    start = time.perf_counter()
    asyncio.run(run())
    return rewards, time.perf_counter() - start


def checked_rate(url: str, count: int, seed: int, concurrency: int = CONCURRENCY) -> float:
    bodies, expected = make_requests(count, seed)
    rewards, seconds = post_all(url, bodies, concurrency)
    if rewards != expected:
        raise SystemExit("The server gave a wrong reward.")
    return count / seconds


def serve_nothing(port: int) -> None:
    async def answer(request: web.Request) -> web.Response:
        await request.read()
        return web.json_response({"rewards": [0.0]})

    app = web.Application()
    app.router.add_post("/get_reward", answer)
    web.run_app(app, host="127.0.0.1", port=port, backlog=4096, access_log=None, print=None)


def compare(url: str, count: int, repeats: int) -> None:
    port = free_port()
    with running([sys.executable, "-m", "benchmarks.server", "--empty-on", str(port)]) as process:
        wait_until(lambda: listens(port), process)
        rates = []
        for seed in range(repeats):
            _, seconds = post_all(
                f"http://127.0.0.1:{port}/get_reward", make_requests(count, seed)[0], CONCURRENCY
            )
            rates.append((count / seconds, checked_rate(url, count, seed)))
    empty, ours = map(statistics.median, zip(*rates, strict=True))
    print(f"Requests a second: empty handler {empty:.0f}, Verifier {ours:.0f}, {ours / empty:.0%}")


def watch_memory(url: str, pid: int, count: int) -> None:
    server, megabytes = psutil.Process(pid), []
    for tenth in range(10):
        checked_rate(url, count // 10, seed=100 + tenth)
        megabytes.append(sum(p.memory_info().rss for p in [server, *server.children(recursive=True)]) / 2**20)
    print(f"MB after each tenth of {count} requests: {' '.join(f'{size:.0f}' for size in megabytes)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--requests", type=int, default=4000, help="for each timing")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--long-run", type=int, default=100_000, help="requests for the memory check")
    parser.add_argument("--empty-on", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.empty_on:
        return serve_nothing(arguments.empty_on)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 10_000), most_files))
    with tempfile.TemporaryDirectory() as folder, serve_command(Path(folder), "verifier") as server:
        url = f"{server.url}/get_reward"
        compare(url, arguments.requests, arguments.repeats)
        if arguments.long_run:
            watch_memory(url, server.process.pid, arguments.long_run)
        print(f"4096 at once: all right, in {4096 / checked_rate(url, 4096, -1, concurrency=4096):.1f} s")


if __name__ == "__main__":
    main()
