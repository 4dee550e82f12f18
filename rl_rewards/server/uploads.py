"""Receiving bodies, within limits of size and time, so that a stalled client costs the others nothing."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import StreamReader, web

from rl_rewards.server.refusal import Refusal

SILENCE_SECONDS = 10.0
STOPPING = "the server is stopping"

_BODIES_HELD = 8  # all open requests together may hold this many bodies of the largest size
_SLOWEST = 100_000  # bytes a second, beyond the first SILENCE_SECONDS
_STOPPING_SECONDS = 2.0


@dataclass(eq=False)
class _Upload:
    content: StreamReader
    body: bytearray = field(default_factory=bytearray)
    started: float = field(default_factory=time.monotonic)


class Uploads:
    def __init__(self, max_body_mb: int) -> None:
        self._max_body, self._flag = max_body_mb << 20, f"--max-body-mb {max_body_mb}"
        self._held_bytes, self._is_closed = 0, False
        self._waiting: dict[_Upload, None] = {}  # for more of their body; the longest silent first

    @asynccontextmanager
    async def body(self, request: web.Request) -> AsyncIterator[bytearray]:
        """The whole body, which counts as held until the block ends."""
        self._refuse_beyond_size(request.content_length or 0)
        upload = _Upload(request.content)
        try:
            while chunk := await self._next_chunk(upload):
                upload.body += chunk
                self._held_bytes += len(chunk)
                self._refuse_beyond_size(len(upload.body))
                self._make_room()
            yield upload.body
        finally:
            self._held_bytes -= len(upload.body)
            upload.body.clear()  # a refusal's traceback outlives the request

    def stop(self) -> None:
        """Drop the bodies that do not arrive in a moment."""
        asyncio.get_running_loop().call_later(_STOPPING_SECONDS, self._close)

    def _close(self) -> None:
        self._is_closed = True
        for upload in self._waiting:
            self._drop(upload, 503, STOPPING)

    async def _next_chunk(self, upload: _Upload) -> bytes:
        timer = None
        if not upload.content.is_eof():
            if self._is_closed:
                raise Refusal(503, STOPPING)
            ahead = min(upload.started + len(upload.body) / _SLOWEST - time.monotonic(), 0)
            message = (
                f"the body stalled for {SILENCE_SECONDS:g} s, or came slower than {_SLOWEST:,} bytes a second"
            )
            timer = asyncio.get_running_loop().call_later(
                SILENCE_SECONDS + ahead, self._drop, upload, 408, message
            )
            self._waiting[upload] = None
        try:
            return await upload.content.readany()
        except web.RequestPayloadError:
            raise Refusal(400, "the body is cut short, or does not match its Content-Encoding") from None
        finally:
            if timer:
                timer.cancel()
                self._waiting.pop(upload, None)

    def _refuse_beyond_size(self, size: int) -> None:
        if size > self._max_body:
            raise Refusal(413, f"the body is over {self._flag}. Raise it, or send fewer samples a request.")

    def _make_room(self) -> None:
        """A body that is still awaited gives way to one that is arriving."""
        while self._held_bytes > _BODIES_HELD * self._max_body:
            message = f"the queue is full: its requests hold {_BODIES_HELD} times {self._flag}"
            silent = next((upload for upload in self._waiting if _is_incomplete(upload)), None)
            if silent is None:
                raise Refusal(429, message)
            self._drop(silent, 429, message)

    def _drop(self, upload: _Upload, code: int, message: str) -> None:
        if _is_incomplete(upload):
            self._held_bytes -= len(upload.body)
            upload.body.clear()
            upload.content.set_exception(Refusal(code, message))


def _is_incomplete(upload: _Upload) -> bool:
    return not upload.content.is_eof() and not upload.content.exception()
