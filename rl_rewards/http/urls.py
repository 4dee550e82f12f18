"""Reading the `url` setting, and keeping what is secret in a URL out of messages."""

import re
from collections.abc import Iterable, Sequence

from yarl import URL

from rl_rewards.errors import UsageError

_PUBLIC_PARTS = {"get_reward", "rewards", "classify", "pooling", "openai", "chat", "completions", "models"}
_SHORTEST_SECRET = 4  # hiding shorter words, such as "v1", would garble the message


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
    return [word for word in words + raw_values if word and word not in _PUBLIC_PARTS]


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text
