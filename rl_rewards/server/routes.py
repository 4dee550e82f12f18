"""The HTTP side of the service: routes, limits and status codes."""

import asyncio
import hmac
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from rl_rewards.errors import RewardError, UsageError, describe
from rl_rewards.plain import json_line
from rl_rewards.server import nemo_gym
from rl_rewards.server.limits import STOPPING, HttpError, Upload, Uploads
from rl_rewards.server.options import Options
from rl_rewards.server.service import Service

logger = logging.getLogger(__name__)

_REPEAT_SECONDS = 10  # Requests that fail alike within this time get one line in the log.
_STARTS_PER_TURN = 8  # Starting a whole rollout in one turn of the loop would hold up every reply.
_NO_TOKEN = "the token is missing or wrong. Add ?token=... to the URL, or send Authorization: Bearer ..."

Answer = Callable[[bytearray], Awaitable[dict[str, Any]]]


class Routes:
    def __init__(self, service: Service, options: Options) -> None:
        self._service, self._options = service, options
        self._uploads = Uploads(options.max_body_mb)
        self._open_requests = 0
        self._starts = asyncio.Semaphore(_STARTS_PER_TURN)
        self._stopping = False
        self._logged: dict[str, float] = {}

    def application(self) -> web.Application:
        answers: dict[str, Answer] = {
            "/get_reward": self._service.get_reward,
            "/v1/rewards": self._service.rewards,
        }
        gym_answers: dict[str, Answer] = {
            "/verify": self._service.verify,
            "/seed_session": partial(nemo_gym.acknowledge_session, self._options),
            "/close_session": partial(nemo_gym.acknowledge_session, self._options),
            "/aggregate_metrics": partial(nemo_gym.aggregate_metrics, self._options),
        }
        answers |= gym_answers
        routes = [web.post(path, partial(self._post, path, answer)) for path, answer in answers.items()]
        routes += [web.get("/health", self._health), web.get("/metrics", self._metrics)]
        app = web.Application()
        for path, answer in gym_answers.items():  # With observability on, NeMo Gym names the rollout first.
            app.router.add_post("/ng-rollout/{rollout}" + path, partial(self._post, path, answer))
        app.add_routes([*routes, web.route("*", "/{path:.*}", partial(self._unknown, routes))])
        return app

    async def drain(self) -> None:
        """Refuse new requests, and wait until the accepted ones are answered."""
        self._stopping = True
        self._uploads.stop()
        self._service.stop()
        while self._open_requests:
            await asyncio.sleep(0.02)

    async def _health(self, request: web.Request) -> web.Response:
        if self._stopping:
            return _json(503, {"status": "stopping"})
        if not self._service.ready.is_set():
            return _json(503, {"status": "loading"})
        return _json(200, {"status": "ready"})

    async def _metrics(self, request: web.Request) -> web.Response:
        if not self._is_allowed(request):
            return self._error("/metrics", 401, _NO_TOKEN)
        return web.Response(body=self._service.metrics.text(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _unknown(self, routes: list[web.RouteDef], request: web.Request) -> web.Response:
        """The path is not logged, since it may hold a misplaced token."""
        code = 405 if any(route.path == request.path for route in routes) else 404
        known = ", ".join(f"{route.method} {route.path}" for route in routes)
        return self._error("The server", code, f"no such route. Use one of {known}")

    async def _post(self, route: str, answer: Answer, request: web.Request) -> web.Response:
        started = time.perf_counter()
        try:
            response = _json(200, await self._accept(request, answer))
        except HttpError as error:
            response = self._error(route, error.code, str(error))
        except RewardError as error:
            response = self._error(route, 400 if isinstance(error, UsageError) else 503, str(error), error)
        except Exception as error:
            response = self._error(route, 500, describe(error), error)
        self._service.metrics.count_request(route, response.status, time.perf_counter() - started)
        return response

    async def _accept(self, request: web.Request, answer: Answer) -> dict[str, Any]:
        if not self._is_allowed(request):
            raise HttpError(401, _NO_TOKEN)
        if self._stopping:
            raise HttpError(503, STOPPING)
        self._open_requests += 1
        upload = Upload(request.content)
        try:
            await self._uploads.receive(upload, request.content_length)
            async with self._starts:
                await asyncio.sleep(0)
            return await answer(upload.body)
        finally:
            self._uploads.release(upload)
            self._open_requests -= 1

    def _is_allowed(self, request: web.Request) -> bool:
        """The token may be a bearer token or in the URL, since OpenRLHF sends no headers of ours."""
        token = self._options.token
        if not token:
            return True
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        offered = [request.query.get("token", ""), bearer.strip() if scheme.lower() == "bearer" else ""]
        return any(text.isascii() and hmac.compare_digest(text, token) for text in offered)

    def _error(self, route: str, code: int, message: str, error: Exception | None = None) -> web.Response:
        """OpenRLHF does not show the reply, so the cause has to be in our log."""
        now, headline = time.monotonic(), message.partition("\n")[0][:200]
        if headline not in self._logged or now - self._logged[headline] > _REPEAT_SECONDS:
            if len(self._logged) > 1000:
                self._logged.clear()
            self._logged[headline] = now
            # A traceback is shown for a bug of ours and for an exception in a user's code.
            cause = error if code == 500 or error is None else error.__cause__
            traceback = None if isinstance(cause, RewardError) else cause
            logger.error("%s answered %d: %s", route, code, message, exc_info=traceback)
        response = _json(code, {"error": message})
        if code == 429:
            response.headers["Retry-After"] = "1"
        return response


def _json(code: int, data: dict[str, Any]) -> web.Response:
    return web.Response(status=code, body=json_line(data), content_type="application/json")
