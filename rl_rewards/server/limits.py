"""The limits on request bodies: their size, the time that they take to arrive, and their size once parsed."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from aiohttp import StreamReader, web

SILENCE_SECONDS = 10.0
STOPPING = "the server is stopping"

_BODIES_HELD = 8  # All open requests together may hold this many bodies of the largest size.
_MIN_BYTES_PER_SECOND = 100_000  # This applies after the first SILENCE_SECONDS.
_STOPPING_SECONDS = 2.0

_CHUNK = 1 << 18
# A parsed value takes about this many bytes beside its text. A container counts double, because the
# garbage collector is slow over them.
_VALUE_BYTES, _STRING_BYTES, _CONTAINER_BYTES = 32, 60, 200


class HttpError(Exception):
    """A request is turned away with this status code."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(eq=False)
class Upload:
    content: StreamReader
    body: bytearray = field(default_factory=bytearray)
    started: float = field(default_factory=time.monotonic)

    @property
    def is_incomplete(self) -> bool:
        return not self.content.is_eof() and not self.content.exception()


class Uploads:
    """Receives bodies within the limits, so that a stalled client costs the others nothing."""

    def __init__(self, max_body_mb: int) -> None:
        self._max_body, self._flag = max_body_mb << 20, f"--max-body-mb {max_body_mb}"
        self._held_bytes, self._is_closed = 0, False
        # These wait for more of their body. The one that has been silent for longest comes first.
        self._waiting: dict[Upload, None] = {}

    async def receive(self, upload: Upload, announced_bytes: int | None) -> None:
        """Fill `upload.body`. It counts as held until the caller calls `release`, even if this raises."""
        self._check_size(announced_bytes or 0)
        while chunk := await self._next_chunk(upload):
            upload.body += chunk
            self._held_bytes += len(chunk)
            self._check_size(len(upload.body))
            self._make_room()
            if upload.content.at_eof():
                break

    def release(self, upload: Upload) -> None:
        self._held_bytes -= len(upload.body)
        upload.body.clear()  # An error's traceback outlives the request, and would keep the body.

    def stop(self) -> None:
        """Drop the bodies that do not arrive in a moment."""
        asyncio.get_running_loop().call_later(_STOPPING_SECONDS, self._close)

    def _close(self) -> None:
        self._is_closed = True
        for upload in self._waiting:
            self._drop(upload, 503, STOPPING)

    async def _next_chunk(self, upload: Upload) -> bytes:
        timer = None
        if not upload.content.is_eof():
            if self._is_closed:
                raise HttpError(503, STOPPING)
            due = upload.started + len(upload.body) / _MIN_BYTES_PER_SECOND
            seconds_behind = max(time.monotonic() - due, 0)
            message = (
                f"the body stalled for {SILENCE_SECONDS:g} s, "
                f"or came slower than {_MIN_BYTES_PER_SECOND:,} bytes a second"
            )
            timer = asyncio.get_running_loop().call_later(
                SILENCE_SECONDS - seconds_behind, self._drop, upload, 408, message
            )
            self._waiting[upload] = None
        try:
            return await upload.content.readany()
        except web.RequestPayloadError:
            raise HttpError(400, "the body is cut short, or does not match its Content-Encoding") from None
        finally:
            if timer:
                timer.cancel()
                self._waiting.pop(upload, None)

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            raise HttpError(413, f"the body is over {self._flag}. Raise it, or send fewer samples a request.")

    def _make_room(self) -> None:
        """Drop silent uploads until the bodies fit. An upload that is arriving goes before a silent one."""
        while self._held_bytes > _BODIES_HELD * self._max_body:
            message = f"the queue is full: its requests hold {_BODIES_HELD} times {self._flag}"
            silent = next((upload for upload in self._waiting if upload.is_incomplete), None)
            if silent is None:
                raise HttpError(429, message)
            self._drop(silent, 429, message)

    def _drop(self, upload: Upload, code: int, message: str) -> None:
        if upload.is_incomplete:
            self.release(upload)
            upload.content.set_exception(HttpError(code, message))


def parsed_size_exceeds(body: bytes | bytearray, limit: int) -> bool:
    """Tell, without parsing it, whether some JSON would take over `limit` bytes. `[],` grows 25 times.

    The body is read in chunks, so that other threads can run meanwhile.
    """
    if len(body) * _CONTAINER_BYTES <= limit:
        return False
    size, quotes = 0, 0
    for chunk in _without_escapes(body):
        pieces = chunk.split(b'"')
        between_strings = b"".join(pieces[quotes % 2 :: 2])
        quotes += len(pieces) - 1
        size += _VALUE_BYTES * between_strings.count(b",")
        size += _CONTAINER_BYTES * (between_strings.count(b"[") + between_strings.count(b"{"))
        if size + _STRING_BYTES * (quotes // 2) > limit:
            return True
    return False


def _without_escapes(body: bytes | bytearray) -> Iterator[bytes]:
    """Yield the body in chunks in which every quote starts or ends a string."""
    cut_escape = b""
    for start in range(0, len(body), _CHUNK):
        chunk = (cut_escape + body[start : start + _CHUNK]).replace(b"\\\\", b"")
        cut_escape = b"\\" if chunk.endswith(b"\\") else b""
        yield chunk.replace(b'\\"', b"")
