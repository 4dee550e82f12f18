"""Reading the `url` setting, and keeping the secrets in a URL out of messages."""

import base64
import html
import json
import math
import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from yarl import URL

from rl_rewards.errors import UsageError

# Any other part of a path may be a token.
_PUBLIC_PARTS = {"get_reward", "rewards", "classify", "pooling", "openai", "chat", "completions", "models"}
_MIN_SECRET_CHARS = 4  # Hiding shorter words, such as "v1", would garble the message.


def parse_urls(setting: str | Sequence[str]) -> list[URL]:
    """Return the distinct URLs in a list, or in a string that joins them with commas."""
    texts = re.split(r",\s*(?=https?://)", setting) if isinstance(setting, str) else setting
    if not texts:
        raise UsageError("url is an empty list; give at least one URL")
    urls = []
    for position, text in enumerate(texts, 1):
        try:
            url = URL(text.strip())
            is_valid = url.scheme in ("http", "https") and url.host and url.port
        except ValueError:
            is_valid = False
        if not is_valid:  # The message leaves out the text, which may hold a secret.
            raise UsageError(
                f"url number {position} must look like http://HOST:PORT/PATH, with http:// or https://"
            )
        if url not in urls:
            urls.append(url)
    return urls


def with_route(url: URL, route: str) -> URL:
    """Return the URL with a route added. A route that starts with "/.." replaces the path's last part."""
    if not route:
        return url
    path = url.raw_path.rstrip("/")
    if route.startswith("/.."):
        path = path.rpartition("/")[0]
        route = route.removeprefix("/..")
    return _with_path(url, path + route)


def without_route(url: URL, *routes: str) -> URL:
    """Return the URL without the first of these routes that it ends in."""
    path = url.raw_path.rstrip("/")
    for route in routes:
        if path.endswith(route):
            return _with_path(url, path.removesuffix(route))
    return _with_path(url, path)


def _with_path(url: URL, path: str) -> URL:
    return URL.build(
        scheme=url.scheme,
        authority=url.raw_authority,
        path=path,
        query_string=url.raw_query_string,
        encoded=True,
    )


def public(url: URL) -> str:
    """Return a URL as messages show it: without its password, its query or unknown parts of its path."""
    shown = [str(url.origin())]
    for part in url.parts[1:]:
        is_public = not part or part in _PUBLIC_PARTS or re.fullmatch(r"v\d", part)
        shown.append(part if is_public else "***")
    return "/".join(shown)


class Redactor:
    """Hides an API key and the secrets in some URLs, in each form in which a server may echo them."""

    def __init__(self, api_key: str, urls: Iterable[URL]) -> None:
        secrets = [api_key]
        for url in urls:
            secrets += _secrets_in(url)
        forms = set()
        for secret in secrets:
            if len(secret) >= _MIN_SECRET_CHARS:
                for encoded in (secret, *_base64_forms(secret)):
                    forms.update(_escaped_forms(encoded))
        self._longest_first = sorted(forms, key=len, reverse=True)

    def redact(self, text: str) -> str:
        for form in self._longest_first:
            text = text.replace(form, "***")
        return text


def _secrets_in(url: URL) -> list[str]:
    """Return every part of a URL that may be a token, both decoded and as it is sent."""
    parts = [url.user, url.password, url.raw_password, *url.parts, *url.raw_parts, *url.query.values()]
    parts += [pair.rpartition("=")[2] for pair in url.raw_query_string.split("&")]
    if url.user or url.password:
        parts.append(f"{url.user or ''}:{url.password or ''}")  # The Authorization header has this form.
    return [part for part in parts if part and part not in _PUBLIC_PARTS]


def _base64_forms(secret: str) -> list[str]:
    """Return the secret in base64, alone and as it appears inside a longer text.

    Base64 encodes three bytes at a time, so inside a longer text there are three forms, one for each offset.
    """
    forms = []
    for encoding in ("utf-8", "latin-1"):
        data = secret.encode(encoding, errors="replace")
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            forms.append(encode(data).decode())
            for offset in range(3):
                # The characters outside this range also depend on the neighbouring bytes.
                start = math.ceil(offset * 4 / 3)
                end = (offset + len(data)) * 4 // 3
                forms.append(encode(bytes(offset) + data).decode()[start:end])
    return forms


def _escaped_forms(text: str) -> list[str]:
    """Return the text as it is, and as a URL, Python, JSON and HTML would escape it."""
    in_json = json.dumps(text)[1:-1]
    return [
        text,
        quote(text, safe="", errors="replace"),
        repr(text)[1:-1],
        in_json,
        in_json.replace("/", r"\/"),
        html.escape(text),
    ]
