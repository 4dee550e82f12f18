"""A reward server on a free loopback port, in this process or in its own."""

import asyncio
import json
import re
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import asynccontextmanager, contextmanager

import aiohttp
from aiohttp import web

from rl_rewards import Reward
from rl_rewards.server.options import Options
from rl_rewards.server.routes import Routes
from rl_rewards.server.service import Service


def asynchronous(test):
    """Run an async test, with pytest's fixtures."""

    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    run.__wrapped__ = test
    return run


def chatml(question, completion=None, system=None):
    """A prompt in ChatML or, with a completion, a whole query."""
    opening = f"<|im_start|>system\n{system}<|im_end|>\n" if system else ""
    prompt = f"{opening}<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return prompt if completion is None else f"{prompt}{completion}<|im_end|>"


def rollouts(*rows):
    """OpenRLHF's request for rows of (question, completion) or (question, completion, label)."""
    return {
        "query": [chatml(row[0], row[1]) for row in rows],
        "prompts": [chatml(row[0]) for row in rows],
        "labels": [row[2] if len(row) > 2 else "" for row in rows],
    }


def output_message(text):
    """An item of the Responses API."""
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": content}


def verify_request(question, output, **row):
    """NeMo Gym's request for a rollout."""
    response = {"id": "r", "created_at": 0, "model": "m", "object": "response", "output": output}
    response |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    asked = {"input": [{"role": "user", "content": question}]}
    return {"responses_create_params": asked, "response": response, **row}


class Echo(Reward):
    """Scores a completion as the number it spells, keeps its batches, and waits while `gate` is closed."""

    scope = "sample"

    def __init__(self, name=None):
        super().__init__(name=name)
        self.batches = []
        self.gate = threading.Event()
        self.gate.set()

    @property
    def seen(self):
        return [sample for batch in self.batches for sample in batch]

    async def evaluate(self, samples):
        self.batches.append(list(samples))
        while not self.gate.is_set():
            await asyncio.sleep(0.002)
        return [None if sample.completion == "skip" else float(sample.completion) for sample in samples]


class Client:
    def __init__(self, session, url, service, routes=None):
        self.session, self.url, self.service, self.routes = session, url, service, routes

    async def post(self, body, path="/get_reward", **options):
        data = body if isinstance(body, bytes) else json.dumps(body)
        async with self.session.post(self.url + path, data=data, **options) as response:
            return response.status, await response.json()

    async def rewards(self, body):
        status, reply = await self.post(body)
        assert status == 200, reply
        return reply["rewards"]

    async def get(self, path):
        async with self.session.get(self.url + path) as response:
            return response.status, await response.text()


@asynccontextmanager
async def serving(reward, start=True, **settings):
    options = Options(**settings)
    service = Service(reward, options)
    routes = Routes(service, options)
    runner = web.AppRunner(routes.application(), handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    try:
        if start:
            await service.start()
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True)
        ) as session:
            yield Client(session, f"http://127.0.0.1:{runner.addresses[0][1]}", service, routes)
    finally:
        await runner.cleanup()
        reward.close()


def unfinished_request(length, sent):
    return b"POST /get_reward HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % length + b" " * sent


async def half_sent(url, length, sent):
    """The reader and writer of a connection that has promised `length` bytes and sent fewer."""
    reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
    writer.write(unfinished_request(length, sent))
    await writer.drain()
    return reader, writer


async def until(condition):
    for _ in range(10_000):
        if condition():
            return
        await asyncio.sleep(0.003)
    raise AssertionError("the condition never came true")


class ServerProcess:
    def __init__(self, process, log):
        self.process, self._log = process, log
        self.url = self.wait_for(r"Listening on (\S+)")[1]

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, pattern):
        deadline = time.monotonic() + 120
        while True:
            ended = self.process.poll() is not None
            if match := re.search(pattern, self.log):
                return match
            assert not ended and time.monotonic() < deadline, self.log
            time.sleep(0.02)

    def request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        try:
            with urllib.request.urlopen(self.url + path, data, timeout=120) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                return error.code, json.load(error)


@contextmanager
def serve_command(folder, *arguments, ready=True, env=None):
    """`rl-rewards serve` with these arguments, run in `folder`."""
    log = folder / f"serve-{time.monotonic_ns()}.log"
    command = [sys.executable, "-m", "rl_rewards", "serve", *map(str, arguments), "--port", "0"]
    with log.open("w") as file, subprocess.Popen(command, cwd=folder, stderr=file, env=env) as process:
        try:
            server = ServerProcess(process, log)
            if ready:
                server.wait_for("Ready")
            yield server
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
