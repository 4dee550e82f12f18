"""The server's life: listen, load the reward, serve, and finish what was accepted."""

import asyncio
import gc
import logging
import signal
from contextlib import closing, suppress

from aiohttp import web

from rl_rewards.core.reward import Reward
from rl_rewards.errors import UsageError
from rl_rewards.server.options import Options, check_access_settings
from rl_rewards.server.routes import Routes
from rl_rewards.server.service import Service

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 180  # By then OpenRLHF has given up on a request.
_LAST_REPLIES_SECONDS = 2
_MAX_OPEN_FILES = 1 << 17
_IDLE_SECONDS = 30  # This limits a connection that has sent no request, or half of its headers.
_BACKLOG = 16_384  # A whole rollout connects at once. The system may cap this number.

# aiohttp quotes a malformed request line, and the URL in it can hold the token.
_SILENT = logging.Logger("rl_rewards.server.http", logging.CRITICAL)


def run_server(reward: Reward, options: Options) -> None:
    """Serve until SIGTERM or Ctrl-C. A second signal stops without waiting."""
    check_access_settings(options)
    service = Service(reward, options)
    _allow_many_connections()
    with closing(reward):
        asyncio.run(_serve(service, options))


async def _serve(service: Service, options: Options) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    _catch_signals(signals)
    routes = Routes(service, options)
    runner = web.AppRunner(
        routes.application(),
        access_log=None,
        logger=_SILENT,
        handler_cancellation=True,
        keepalive_timeout=_IDLE_SECONDS,
        shutdown_timeout=_LAST_REPLIES_SECONDS,
    )
    await runner.setup()
    try:
        site = await _listen(runner, options)
        # The port is taken first: a clash shows before a slow load, and early requests can wait.
        loading = asyncio.create_task(_load(service, _url(runner), signals))
        stop = asyncio.create_task(signals.get())
        await asyncio.wait([loading, stop], return_when=asyncio.FIRST_COMPLETED)
        if loading.done():
            loading.result()
        await stop
        logger.info("Stopping once the accepted requests are answered.")
        await site.stop()
        drained = asyncio.create_task(routes.drain())
        endings = [drained, asyncio.create_task(signals.get())]
        await asyncio.wait(endings, timeout=DRAIN_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if not drained.done():
            _hang_up(runner)
    finally:
        await runner.cleanup()


def _hang_up(runner: web.AppRunner) -> None:
    for connection in runner.server.connections if runner.server else ():
        if connection.transport:
            connection.transport.abort()


async def _listen(runner: web.AppRunner, options: Options) -> web.TCPSite:
    site = web.TCPSite(runner, options.host, options.port, backlog=_BACKLOG)
    try:
        await site.start()
    except OSError as error:
        raise UsageError(
            f"cannot listen on {options.host} port {options.port}: {error.strerror}. Change --host or --port."
        ) from None
    return site


def _catch_signals(signals: asyncio.Queue[int]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)


async def _load(service: Service, url: str, signals: asyncio.Queue[int]) -> None:
    logger.info("Listening on %s and loading '%s'.", url, service.reward.__name__)
    await service.start()
    # A full collection stops every request while it walks the heap. What is loaded stays, so leave it out.
    gc.collect()
    gc.freeze()
    _catch_signals(signals)  # Ray may have installed its own handler, which aborts 3 s after a SIGTERM.
    logger.info("Ready: %s/get_reward", url)


def _url(runner: web.AppRunner) -> str:
    host, port, *_ = runner.addresses[0]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _allow_many_connections() -> None:
    """The usual limit of 1,024 open files is less than one rollout's connections."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
