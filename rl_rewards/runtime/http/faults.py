"""The ways in which a request can fail, sorted by what can be done about them."""

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from rl_rewards.errors import RewardError

# Example: "This model's maximum context length is 512 tokens".
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|maximum (\w+ ){0,2}(length|tokens)|too (long|large|many tokens)"
    r"|longer than|token limit|max_new_tokens. must be|max_model_len|model.s context"
    r"|(input|prompt) length|reduce the length",
    re.IGNORECASE,
)
# Example: "Qwen/Qwen2.5-7B-Instruct is not a multimodal model".
_NO_IMAGES = re.compile(
    r"not a multi-?modal|image_url is only supported|at most 0 image|unknown variant .image_url"
    r"|(not|n't|that) support (image|vision|multi-?modal)|image inputs? (is|are) not",
    re.IGNORECASE,
)


class Fault(RewardError):
    """A request got no usable reply."""

    transient = False  # Another attempt may succeed.
    suspect = True  # The request itself may be the cause, so a part of its batch may succeed.
    worth_rerunning = False  # The client has already waited, and would wait as long again.

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Denied(Fault):
    """The key, the route or the model is wrong, so no other request would do better."""

    suspect = False


class Rejected(Fault):
    """The server will not take this request."""

    worth_rerunning = True


class TooLong(Rejected):
    """The server would take a shorter request."""


class NoImages(Rejected):
    """The request has images, and the model reads only text."""


class ServerError(Fault):
    """The server failed, reset the connection, or replied with something that is not JSON."""

    transient = True


class BadReply(ServerError):
    """The reply has the wrong shape or size. Waiting rarely cures that, so it gets few retries."""


class TimedOut(ServerError):
    """No reply came within the timeout."""


class Busy(Fault):
    """The server asks for fewer requests."""

    transient = True
    suspect = False


class Unreachable(Busy):
    """No connection could be made."""


def fault_class(status: int, body: str) -> type[Fault]:
    """Return the class of fault for an HTTP status other than 200."""
    if status in (400, 404, 422, 500) and _NO_IMAGES.search(body):
        return NoImages
    if status == 413:
        return TooLong
    if status in (400, 422):
        return TooLong if _TOO_LONG.search(body) else Rejected
    if status == 429:
        # OpenAI also sends 429 for two problems that no wait will cure.
        if "insufficient_quota" in body:
            return Denied
        if "Request too large" in body:
            return TooLong
        return Busy
    if status == 408 or (status >= 500 and status != 501):
        return ServerError
    return Denied


def embedded_error(reply: Any) -> tuple[int, str] | None:
    """Return the status and the text of an error that came inside a 200, as OpenRouter sends them."""
    if not isinstance(reply, dict):
        return None
    error = reply.get("error")
    has_failed_choice = False
    choices = reply.get("choices")
    if isinstance(choices, list) and choices and isinstance(choices[0], dict):
        choice_error = choices[0].get("error")
        has_failed_choice = bool(choice_error) or choices[0].get("finish_reason") == "error"
        error = choice_error or error
    if isinstance(error, dict):
        code = str(error.get("code"))
        if re.fullmatch(r"[45]\d\d", code):
            return int(code), json.dumps(error)
    if has_failed_choice:
        return 502, json.dumps(error or "the reply ended in an error")
    return None


def server_message(body: str) -> str:
    """Return the sentence inside an error's JSON, or the whole body if that is not JSON."""
    try:
        message = json.loads(body)
    except (ValueError, RecursionError):
        return body.strip()
    for key in ("error", "detail", "message"):
        if isinstance(message, dict) and message.get(key):
            message = message[key]
    return str(message)


def retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that a server asks its client to wait, or 0."""
    for name, unit in (("retry-after-ms", 0.001), ("Retry-After", 1.0)):
        with suppress(KeyError, ValueError):
            seconds = float(headers[name]) * unit
            if math.isfinite(seconds):
                return max(seconds, 0.0)
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(headers.get("Retry-After", ""))
        if date:
            return max(mktime_tz(date) - time.time(), 0.0)
    return 0.0
