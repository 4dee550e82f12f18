"""Reading the `url` setting, and keeping what is secret in a URL out of messages."""

import base64
import html
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from urllib.parse import quote

from yarl import URL

from rl_rewards.errors import UsageError

_PUBLIC_PARTS = {"get_reward", "rewards", "classify", "pooling", "openai", "chat", "completions", "models"}
_SHORTEST_SECRET = 4  # hiding shorter words, such as "v1", would garble the message
_ESCAPES: Sequence[Callable[[str], str]] = (
    lambda text: quote(text, safe="", errors="replace"),
    lambda text: repr(text)[1:-1],
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text)[1:-1].replace("/", r"\/"),
    html.escape,
)


def parse_urls(setting: str | Sequence[str]) -> list[URL]:
    """One URL, a list, or several joined by commas, as they come from an environment variable."""
    texts = re.split(r",\s*(?=https?://)", setting) if isinstance(setting, str) else setting
    if not texts:
        raise UsageError("url is an empty list; give at least one URL")
    return list(dict.fromkeys(_parse(text, position) for position, text in enumerate(texts, 1)))


def _parse(text: str, position: int) -> URL:
    try:
        url = URL(text.strip())
        if url.scheme in ("http", "https") and url.host and url.port:
            return url
    except ValueError:
        pass
    raise UsageError(f"url number {position} must look like http://HOST:PORT/PATH, with http:// or https://")


def without_route(url: URL, *routes: str) -> URL:
    """The URL without the first of `routes` that it ends in."""
    path = url.raw_path.rstrip("/")
    return _with_path(url, next((path.removesuffix(r) for r in routes if path.endswith(r)), path))


def with_route(url: URL, route: str) -> URL:
    """The URL with `route` added. One that starts with "/.." replaces the last part of the path."""
    if not route:
        return url
    path = url.raw_path.rstrip("/")
    if route.startswith("/.."):
        path, route = path.rpartition("/")[0], route.removeprefix("/..")
    return _with_path(url, path + route)


def _with_path(url: URL, path: str) -> URL:
    return URL.build(
        scheme=url.scheme,
        authority=url.raw_authority,
        path=path,
        query_string=url.raw_query_string,
        encoded=True,
    )


def public(url: URL) -> str:
    """A URL as messages show it: a token may be its password, in its query or a part of its path."""
    parts = [
        part if part in _PUBLIC_PARTS or re.fullmatch(r"v\d|", part) else "***" for part in url.parts[1:]
    ]
    return "/".join([str(url.origin()), *parts])


def secrets_in(url: URL) -> list[str]:
    raw_values = [pair.rpartition("=")[2] for pair in url.raw_query_string.split("&")]
    words = [url.user, url.password, url.raw_password, *url.parts, *url.raw_parts, *url.query.values()]
    if url.user or url.password:
        words.append(f"{url.user or ''}:{url.password or ''}")  # as the Authorization header has them
    return [word for word in words + raw_values if word and word not in _PUBLIC_PARTS]


def spellings(secrets: Iterable[str]) -> list[str]:
    """Each way in which a server may echo them, longest first."""
    forms = {form for s in secrets if len(s) >= _SHORTEST_SECRET for form in (s, *_in_base64(s))}
    escaped = {escape(form) for form in forms for escape in _ESCAPES}
    return sorted(forms | escaped, key=len, reverse=True)


def _in_base64(secret: str) -> Iterator[str]:
    """Alone, and within a longer text: there it has three forms, by where it starts."""
    for data in {secret.encode(encoding, errors="replace") for encoding in ("utf-8", "latin-1")}:
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield encode(data).decode()
            for shift in range(3):
                first, last = math.ceil(shift * 4 / 3), (shift + len(data)) * 4 // 3
                yield encode(bytes(shift) + data).decode()[first:last]


def redact(text: str, spelt: Iterable[str]) -> str:
    for secret in spelt:
        text = text.replace(secret, "***")
    return text
