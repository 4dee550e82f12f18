"""What can go wrong with a request, sorted by what can be done about it."""

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from rl_rewards.errors import RewardError

_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|maximum (\w+ ){0,2}(length|tokens)|too (long|large|many tokens)"
    r"|longer than|token limit|max_new_tokens. must be|max_model_len|model.s context"
    r"|(input|prompt) length|reduce the length",
    re.IGNORECASE,
)
_NO_IMAGES = re.compile(
    r"not a multi-?modal|image_url is only supported|at most 0 image|unknown variant .image_url"
    r"|(not|n't|that) support (image|vision|multi-?modal)|image inputs? (is|are) not",
    re.IGNORECASE,
)


class Fault(RewardError):
    """A request got no usable reply."""

    transient = False  # another try may succeed
    suspect = True  # the request may be the cause, so a part of it may succeed
    worth_rerunning = False  # the client has waited it out, and would wait as long again

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Denied(Fault):
    """A wrong key, route or model: no request will do better."""

    suspect = False


class Rejected(Fault):
    """The server will not take this request."""

    worth_rerunning = True


class TooLong(Rejected):
    """The server would take a shorter one."""


class NoImages(Rejected):
    """The model reads only text, which no retry will change."""


class Broken(Fault):
    """A server error, a reset, or a reply that is not JSON."""

    transient = True


class BadReply(Broken):
    """A reply of the wrong shape or size. Waiting rarely cures it, so it gets few tries."""


class Stalled(Broken):
    """No reply within the timeout."""


class Busy(Fault):
    """The server asks for fewer requests."""

    transient, suspect = True, False


class Unreachable(Busy):
    """No connection could be made."""


def kind_of(status: int, body: str) -> type[Fault]:
    """The fault behind an HTTP status other than 200."""
    if status in (400, 404, 422, 500) and _NO_IMAGES.search(body):
        return NoImages
    if status == 413 or (status in (400, 422) and _TOO_LONG.search(body)):
        return TooLong
    if status == 429:  # OpenAI also sends it for two things that no wait will cure
        return Denied if "insufficient_quota" in body else TooLong if "Request too large" in body else Busy
    if status in (400, 422):
        return Rejected
    return Broken if status == 408 or (status >= 500 and status != 501) else Denied


def error_within(reply: Any) -> tuple[int, str] | None:
    """The status and the text of an error that came inside a 200, as OpenRouter sends it."""
    if not isinstance(reply, dict):
        return None
    choice = choices[0] if isinstance(choices := reply.get("choices"), list) and choices else None
    broke_off = isinstance(choice, dict) and (choice.get("finish_reason") == "error" or choice.get("error"))
    error = (choice.get("error") if broke_off and choice else None) or reply.get("error")
    code = str(error.get("code")) if isinstance(error, dict) else ""
    if re.fullmatch(r"[45]\d\d", code):
        return int(code), json.dumps(error)
    return (502, json.dumps(error or "the reply ended in an error")) if broke_off else None


def server_message(body: str) -> str:
    """The sentence inside an error's JSON, or else the body."""
    try:
        message = json.loads(body)
    except (ValueError, RecursionError):
        return body.strip()
    for key in ("error", "detail", "message"):
        if isinstance(message, dict) and message.get(key):
            message = message[key]
    return str(message)


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a server asks us to wait, or 0."""
    for name, unit in (("retry-after-ms", 0.001), ("Retry-After", 1.0)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(seconds, 0.0)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("Retry-After", "")):
            return max(mktime_tz(date) - time.time(), 0.0)
    return 0.0
