"""One try of one request: pooled connections, a bounded reply, and no secret in any message."""

import asyncio
import concurrent.futures
import json
import urllib.request
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import aiohttp
import pydantic_core
from yarl import URL

from rl_rewards.errors import excerpt
from rl_rewards.runtime.http import faults
from rl_rewards.runtime.http.urls import redact, secrets_in, spellings
from rl_rewards.runtime.process import PerProcess

CONNECT_SECONDS = 20
KEEPALIVE_SECONDS = 4  # uvicorn, which vLLM and SGLang run on, drops an idle connection after 5
ERROR_BYTES = 16_384


class _Pool(NamedTuple):
    session: aiohttp.ClientSession
    slots: asyncio.Semaphore


_Pools = PerProcess[dict[asyncio.AbstractEventLoop, _Pool]]


class Transport:
    """Keeps a session for each event loop that uses it, since a session belongs to its loop."""

    def __init__(self, urls: Sequence[URL], api_key: str, max_in_flight: int, timeout: float) -> None:
        self.max_in_flight, self._timeout = max_in_flight, timeout
        self._plain_headers = {"Content-Type": "application/json"}
        self._headers = self._plain_headers | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
        self._proxies = {url.host: proxy for url in urls if (proxy := _proxy(url))}
        in_urls = (secret for url in (*urls, *self._proxies.values()) for secret in secrets_in(url))
        self._secrets = spellings([api_key, *in_urls])
        self._pools: _Pools = PerProcess(dict)
        self._finalizer = weakref.finalize(self, _close, self._pools)

    def close(self) -> None:
        self._finalizer()

    @property
    def slots(self) -> asyncio.Semaphore:
        """Hold one while sending."""
        return self._pool().slots

    async def send(self, url: URL, body: bytes | None, max_bytes: int) -> Any:
        """POST `body`, or GET without one. Returns the reply's JSON or raises a `Fault`."""
        try:
            async with self._pool().session.request(
                "GET" if body is None else "POST",
                url,
                data=body,
                headers=self._headers if url.password is None and url.user is None else self._plain_headers,
                proxy=self._proxies.get(url.host),
                allow_redirects=False,
            ) as response:
                data = await _read(response, max_bytes if response.status == 200 else ERROR_BYTES)
        except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
            raise self._network_fault(error) from None  # aiohttp's errors show the whole URL
        if response.status != 200:
            raise self._refusal(response.status, data.decode(errors="replace"), response)
        if len(data) > max_bytes:
            raise faults.BadReply(f"the reply is too large: over {max_bytes:,} bytes")
        try:
            reply = _parse_json(data)
        except (ValueError, RecursionError):
            text = data[:ERROR_BYTES].decode(errors="replace")
            raise faults.Broken(f"the reply is not JSON: {self.quote(text)}") from None
        if error_within := faults.error_within(reply):
            raise self._refusal(*error_within, response)
        return reply

    def quote(self, value: object, limit: int = 200) -> str:
        """What a server said, fit for a message: servers echo keys and URLs."""
        return excerpt(redact(str(value), self._secrets), limit)

    def _refusal(self, status: int, text: str, response: aiohttp.ClientResponse) -> faults.Fault:
        inside = " inside a 200" if response.status == 200 else ""
        message = f"HTTP {status}{inside}: {self.quote(faults.server_message(text), 600)}"
        return faults.kind_of(status, text)(message, faults.retry_after(response.headers))

    def _network_fault(self, error: Exception) -> faults.Fault:
        cause = f"{type(error).__name__} {self.quote(error)}"
        if isinstance(error, aiohttp.ClientHttpProxyError):
            kind = faults.Unreachable if faults.kind_of(error.status, "").transient else faults.Denied
            fix = ". Put its user and password in HTTPS_PROXY" if error.status == 407 else ""
            return kind(f"the proxy answered HTTP {error.status} {self.quote(error.message)}{fix}")
        if isinstance(error, aiohttp.ClientSSLError):
            return faults.Denied(f"no secure connection: {cause}")
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            return faults.Unreachable(f"the connection was refused or never made: {cause}")
        if isinstance(error, asyncio.TimeoutError):
            return faults.Stalled(f"no reply within the timeout of {self._timeout:g} s")
        return faults.Broken(f"the connection was reset or the reply cut short: {cause}")

    def _pool(self) -> _Pool:
        if not self._finalizer.alive:
            raise faults.Denied("the reward was closed during the call")
        loop, pools = asyncio.get_running_loop(), self._pools.value
        if loop not in pools:
            session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS),
                timeout=aiohttp.ClientTimeout(total=self._timeout, sock_connect=CONNECT_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
            pools[loop] = _Pool(session, asyncio.Semaphore(self.max_in_flight))
        return pools[loop]


async def _read(response: aiohttp.ClientResponse, limit: int) -> bytearray:
    """The body, or its start if that is already longer than `limit`."""
    data = bytearray()
    while len(data) <= limit and (chunk := await response.content.readany()):
        data += chunk
    return data


def _parse_json(data: bytearray) -> Any:
    try:
        return pydantic_core.from_json(data)  # This is about twice as fast as the standard library.
    except ValueError:
        return json.loads(data)  # This also takes a lone surrogate, a byte order mark and deep nesting.


def _proxy(url: URL) -> URL | None:
    """Plain HTTP stays within a cluster, so only HTTPS goes through the environment's proxy."""
    proxy = urllib.request.getproxies().get("https") if url.scheme == "https" else None
    if not proxy or urllib.request.proxy_bypass(url.host or ""):
        return None
    return URL(proxy if "://" in proxy else f"http://{proxy}")


def _close(pools: _Pools) -> None:
    closing = [
        asyncio.run_coroutine_threadsafe(pool.session.close(), loop)
        for loop, pool in list(pools.value.items())
    ]
    if asyncio._get_running_loop() is None:  # a loop must not wait for itself
        concurrent.futures.wait(closing, timeout=2)
