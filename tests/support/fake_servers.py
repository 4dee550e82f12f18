"""Loopback servers that misbehave on request, for the HTTP client's tests."""

import asyncio
import inspect
import math
import threading
import time
import zlib
from contextlib import contextmanager
from typing import Any, NamedTuple

import pytest
from aiohttp import web

from rl_rewards.rewards.judge.reasoning import TRIAL_CHAT


class Seen(NamedTuple):
    path: str
    body: Any
    headers: Any
    at: float
    request: web.BaseRequest


class FakeServer:
    """`answer(seen)` gives JSON data or a response to a POST. `pages` are the replies to GETs, by path."""

    def __init__(self, answer, pages=None):
        self.answer, self.pages = answer, pages or {}
        self.seen, self.port, self.in_flight, self.most_in_flight = [], 0, 0, 0
        self._runner = None
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.start()
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()

    def stop(self):
        """As a crash does: open connections are reset, and new ones refused."""
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _start(self):
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=1024).start()
        self.port = self._runner.addresses[0][1]

    async def _stop(self):
        runner, self._runner = self._runner, None
        if runner:
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    async def _handle(self, request):
        if request.method == "GET":
            page = self.pages.get(request.path)
            return error(404) if page is None else web.json_response(page)
        body = await request.clone(client_max_size=1 << 26).json() if request.method == "POST" else None
        self.seen.append(seen := Seen(request.path, body, request.headers, time.monotonic(), request))
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            reply = self.answer(seen)
            reply = await reply if inspect.isawaitable(reply) else reply
        finally:
            self.in_flight -= 1
        return reply if isinstance(reply, web.StreamResponse) else web.json_response(reply)


@contextmanager
def serving(answer, pages=None):
    server = FakeServer(answer, pages)
    try:
        yield server
    finally:
        server.close()


@pytest.fixture
def serve():
    """Starts a `FakeServer` that lasts for the test."""
    servers = []

    def start(answer, pages=None):
        servers.append(FakeServer(answer, pages))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


def error(status, message="it went wrong", headers=None):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


def reset(seen):
    seen.request.transport.abort()
    return web.Response()


async def stall(seen):
    await asyncio.Event().wait()


def in_turn(*answers):
    """Each request gets the next of `answers`; the last one repeats."""
    waiting = list(answers)
    return lambda seen: (waiting.pop(0) if len(waiting) > 1 else waiting[0])(seen)


def worth(text):
    """A number in (0, 1) that depends on all of a text, so that a score in the wrong place shows."""
    return (zlib.crc32(text.encode()) + 1) / (2**32 + 1)


def rewards(seen):
    """A `/get_reward` server."""
    return {"rewards": [worth(query) for query in seen.body["query"]]}


def token(text, alternatives=None):
    """One position of a chat completion, from tokens with their probabilities."""
    certain = [(text, 1.0), ("~", 1e-12)]  # A real model leaves a little for other tokens.
    pairs = list(alternatives.items()) if isinstance(alternatives, dict) else alternatives or certain
    top = [{"token": other, "logprob": math.log(p) if p else -9999.0} for other, p in pairs]
    own = next((entry["logprob"] for entry in top if entry["token"] == text), -9999.0)
    return {"token": text, "logprob": own, "top_logprobs": top}


def chat(*tokens, finish_reason="stop"):
    message = {"role": "assistant", "content": "".join(entry["token"] for entry in tokens)}
    choice = {"index": 0, "message": message, "logprobs": {"content": tokens}, "finish_reason": finish_reason}
    return {"choices": [choice]}


def user_text(seen):
    return next(message["content"] for message in seen.body["messages"] if message["role"] == "user")


def is_trial(seen):
    """Whether a judge is asked the question that shows how it behaves."""
    return seen.body["messages"] == TRIAL_CHAT


def verdict(seen):
    """A judge whose yes / (yes + no) is the `worth` of its prompt."""
    yes = worth(user_text(seen))
    return chat(token("yes", {"yes": 0.9 * yes, "no": 0.9 * (1 - yes), "maybe": 0.1}))
