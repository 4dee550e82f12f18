"""One attempt at one request, with pooled connections, a bounded reply, and no secret in any message."""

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
from rl_rewards.runtime.http.urls import Redactor
from rl_rewards.runtime.process import PerProcess

CONNECT_SECONDS = 20
KEEPALIVE_SECONDS = 4  # vLLM and SGLang run on uvicorn, which drops an idle connection after 5 seconds.
MAX_ERROR_BYTES = 16_384


class _Pool(NamedTuple):
    session: aiohttp.ClientSession
    slots: asyncio.Semaphore


_Pools = PerProcess[dict[asyncio.AbstractEventLoop, _Pool]]


class Transport:
    """Sends requests. It keeps a session for each event loop that uses it, since a session has one loop."""

    def __init__(self, urls: Sequence[URL], api_key: str, max_in_flight: int, timeout: float) -> None:
        self.max_in_flight = max_in_flight
        self._timeout = timeout
        self._headers = {"Content-Type": "application/json"}
        self._headers_with_key = dict(self._headers)
        if api_key:
            self._headers_with_key["Authorization"] = f"Bearer {api_key}"
        self._proxies = {url.host: proxy for url in urls if (proxy := _proxy_for(url))}
        self._redactor = Redactor(api_key, [*urls, *self._proxies.values()])
        self._pools: _Pools = PerProcess(dict)
        self._finalizer = weakref.finalize(self, _close_pools, self._pools)

    @property
    def slots(self) -> asyncio.Semaphore:
        """The semaphore that enforces `max_in_flight`. Hold it while sending."""
        return self._pool().slots

    async def send(self, url: URL, body: bytes | None, max_bytes: int) -> Any:
        """POST the body, or GET if there is none. Return the reply's JSON, or raise a `Fault`."""
        has_credentials = url.user is not None or url.password is not None
        try:
            async with self._pool().session.request(
                "GET" if body is None else "POST",
                url,
                data=body,
                headers=self._headers if has_credentials else self._headers_with_key,
                proxy=self._proxies.get(url.host),
                allow_redirects=False,
            ) as response:
                limit = max_bytes if response.status == 200 else MAX_ERROR_BYTES
                data = bytearray()
                while len(data) <= limit and (chunk := await response.content.readany()):
                    data += chunk
        except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
            raise self._network_fault(error) from None  # aiohttp's own errors show the whole URL.

        if response.status != 200:
            raise self._status_fault(response.status, data.decode(errors="replace"), response)
        if len(data) > max_bytes:
            raise faults.BadReply(f"the reply is too large: over {max_bytes:,} bytes")
        try:
            reply = _parse_json(data)
        except (ValueError, RecursionError):
            text = data[:MAX_ERROR_BYTES].decode(errors="replace")
            raise faults.ServerError(f"the reply is not JSON: {self.quote(text)}") from None
        embedded = faults.embedded_error(reply)
        if embedded:
            status, text = embedded
            raise self._status_fault(status, text, response)
        return reply

    def quote(self, value: object, limit: int = 200) -> str:
        """Return what a server said, cut short and redacted, because servers echo keys and URLs."""
        return excerpt(self._redactor.redact(str(value)), limit)

    def close(self) -> None:
        self._finalizer()

    def _pool(self) -> _Pool:
        """Return the running loop's pool, which is made on first use."""
        if not self._finalizer.alive:
            raise faults.Denied("the reward was closed during the call")
        loop = asyncio.get_running_loop()
        pools = self._pools.value
        if loop not in pools:
            session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS),
                timeout=aiohttp.ClientTimeout(total=self._timeout, sock_connect=CONNECT_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
            pools[loop] = _Pool(session, asyncio.Semaphore(self.max_in_flight))
        return pools[loop]

    def _status_fault(self, status: int, text: str, response: aiohttp.ClientResponse) -> faults.Fault:
        inside = " inside a 200" if response.status == 200 else ""
        message = f"HTTP {status}{inside}: {self.quote(faults.server_message(text), 600)}"
        fault_class = faults.fault_class(status, text)
        return fault_class(message, faults.retry_after(response.headers))

    def _network_fault(self, error: Exception) -> faults.Fault:
        if isinstance(error, aiohttp.ClientHttpProxyError):
            message = f"the proxy answered HTTP {error.status} {self.quote(error.message)}"
            if error.status == 407:
                message += ". Put its user and password in HTTPS_PROXY"
            if faults.fault_class(error.status, "").transient:
                return faults.Unreachable(message)
            return faults.Denied(message)
        cause = f"{type(error).__name__} {self.quote(error)}"
        if isinstance(error, aiohttp.ClientSSLError):
            return faults.Denied(f"no secure connection: {cause}")
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            return faults.Unreachable(f"the connection was refused or never made: {cause}")
        if isinstance(error, asyncio.TimeoutError):
            return faults.TimedOut(f"no reply within the timeout of {self._timeout:g} s")
        return faults.ServerError(f"the connection was reset or the reply cut short: {cause}")


def _parse_json(data: bytearray) -> Any:
    try:
        return pydantic_core.from_json(data)  # This is faster than the standard library.
    except ValueError:
        return json.loads(data)  # This also takes a lone surrogate, a byte order mark and deep nesting.


def _proxy_for(url: URL) -> URL | None:
    """Return the environment's proxy for a URL. Plain HTTP stays within a cluster, so it gets none."""
    if url.scheme != "https":
        return None
    proxy = urllib.request.getproxies().get("https")
    if not proxy or urllib.request.proxy_bypass(url.host or ""):
        return None
    return URL(proxy if "://" in proxy else f"http://{proxy}")


def _close_pools(pools: _Pools) -> None:
    closing = [
        asyncio.run_coroutine_threadsafe(pool.session.close(), loop)
        for loop, pool in list(pools.value.items())
    ]
    if asyncio._get_running_loop() is None:  # A loop must not wait for itself.
        concurrent.futures.wait(closing, timeout=2)
