"""The settings of every reward that calls a server."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, MISSING
from typing import Any

from pydantic import PositiveFloat, PositiveInt
from yarl import URL

from rl_rewards.core.reward import Reward
from rl_rewards.core.settings import settings
from rl_rewards.errors import UsageError
from rl_rewards.runtime.http.client import Client
from rl_rewards.runtime.http.transport import Transport


@settings
class HttpSettings(Reward):
    """`api_key_env` names the variable that holds the key, so that no key is in a config or a pickle."""

    _: KW_ONLY
    timeout: PositiveFloat = 180
    max_in_flight: PositiveInt = 64
    requests_per_second: PositiveFloat | None = None
    api_key_env: str | None = None

    def _connect(
        self, urls: Sequence[URL], retry_seconds: float | None, usual_key_env: str, in_flight: int = 0
    ) -> Client:
        key = self._api_key(usual_key_env)
        transport = Transport(urls, key, in_flight or self.max_in_flight, self.timeout)
        return Client(urls, transport, retry_seconds, self.requests_per_second)

    def _is_set(self, name: str) -> bool:
        """Whether a setting differs from its default."""
        field: Any = self.__dataclass_fields__[name]
        return getattr(self, name) != (field.default_factory() if field.default is MISSING else field.default)

    def _api_key(self, usual_variable: str) -> str:
        variable = usual_variable if self.api_key_env is None else self.api_key_env
        key = os.environ.get(variable, "").strip()
        if self.api_key_env and not key:  # the setting is not shown: it may be the key itself, by mistake
            raise UsageError("api_key_env must name an environment variable that is set and holds the key")
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"the key in {variable} has a line break or a character that is not ASCII")
        return key
