"""`Judge` beside the `openai` SDK under `asyncio.gather`, against a loopback server that answers at once.

python -m benchmarks.http_client [--samples 2048] [--repeats 3] [--top-logprobs 20]
"""

import argparse
import asyncio
import json
import math
import multiprocessing
import socket
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import aiohttp
import openai
from aiohttp import web

from rl_rewards import Judge, Sample

TEMPLATE = "Grade this. " * 50 + "\n{question}\n{reference}\n{response}\nYes or no?"
OPTIONS: dict[str, Any] = {
    "model": "m",
    "max_tokens": 1,
    "temperature": 0,
    "logprobs": True,
    "top_logprobs": 20,
}
YES, NO = 0.6, 0.2


def serve(listener: socket.socket, top_logprobs: int) -> None:
    """Answer every chat request at once with the same verdict."""
    tokens = {"yes": YES, "no": NO} | {f"other{i}": 0.01 for i in range(top_logprobs - 2)}
    top = [
        {"token": text, "logprob": math.log(p), "bytes": list(text.encode())} for text, p in tokens.items()
    ]
    choice = {
        "index": 0,
        "finish_reason": "length",
        "message": {"role": "assistant", "content": "yes"},
        "logprobs": {"content": [top[0] | {"top_logprobs": top}]},
    }
    reply = json.dumps({"choices": [choice]})

    async def answer(request: web.Request) -> web.Response:
        await request.read()
        return web.json_response(text=reply)

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    web.run_app(app, sock=listener, backlog=4096, access_log=None, print=None)


def messages(sample: Sample) -> Any:
    text = TEMPLATE.format(question=sample.prompt, reference=sample.reference, response=sample.completion)
    return [{"role": "user", "content": text}]


def chance_of_yes(logprobs: dict[str, float]) -> float:
    return 1 / (1 + math.exp(logprobs["no"] - logprobs["yes"]))


async def with_sdk(url: str, samples: Sequence[Sample]) -> list[float]:
    async def score(sample: Sample) -> float:
        reply = await client.chat.completions.create(messages=messages(sample), **OPTIONS)
        return chance_of_yes(
            {top.token: top.logprob for top in reply.choices[0].logprobs.content[0].top_logprobs}
        )

    async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
        return await asyncio.gather(*map(score, samples))


async def with_aiohttp(url: str, samples: Sequence[Sample]) -> list[float]:
    """Score with no retries, checks or limits."""

    async def score(sample: Sample) -> float:
        async with session.post(
            f"{url}/chat/completions", json=OPTIONS | {"messages": messages(sample)}
        ) as reply:
            token = (await reply.json())["choices"][0]["logprobs"]["content"][0]
        return chance_of_yes({top["token"]: top["logprob"] for top in token["top_logprobs"]})

    async with aiohttp.ClientSession() as session:
        return await asyncio.gather(*map(score, samples))


async def with_judge(url: str, samples: Sequence[Sample]) -> list[float]:
    with Judge("m", url, TEMPLATE, api_key_env="") as judge:
        return [score.value or 0 for score in await judge.ascore(samples)]


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float


def measure(client: Callable[..., Any], url: str, samples: Sequence[Sample]) -> Timing:
    """Time one batch, and check its scores. The CPU time leaves out the server, which is another process."""
    start, cpu_start = time.perf_counter(), time.process_time()
    values = asyncio.run(client(url, samples))
    timing = Timing(time.perf_counter() - start, time.process_time() - cpu_start)
    assert len(values) == len(samples)
    assert all(math.isclose(value, YES / (YES + NO)) for value in values)
    return timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--top-logprobs", type=int, default=20, help="how many the server returns")
    arguments = parser.parse_args()

    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    multiprocessing.Process(target=serve, args=(listener, arguments.top_logprobs), daemon=True).start()
    samples = [
        Sample(f"What is {i // 8} + 1?", "I think. " * 20 + str(i), i // 8 + 1)
        for i in range(arguments.samples)
    ]
    clients = {"openai SDK": with_sdk, "bare aiohttp": with_aiohttp, "Judge": with_judge}
    for client in clients.values():
        measure(client, url, samples[:16])  # This warms the client up.
    timings: dict[str, list[Timing]] = {name: [] for name in clients}
    for _ in range(arguments.repeats):  # The clients take turns, so that other load hits them alike.
        for name, client in clients.items():
            timings[name].append(measure(client, url, samples))

    medians = {
        name: Timing(*map(statistics.median, zip(*runs, strict=True))) for name, runs in timings.items()
    }
    sdk = medians["openai SDK"]
    for name, (seconds, cpu_seconds) in medians.items():
        speed = f"{len(samples) / seconds:>8,.0f} samples a second{sdk.seconds / seconds:>7.1f}x"
        cost = (
            f"{cpu_seconds / len(samples) * 1e6:>8,.0f} µs of CPU each{sdk.cpu_seconds / cpu_seconds:>7.1f}x"
        )
        print(f"{name:<14}{speed}{cost}")


if __name__ == "__main__":
    main()
