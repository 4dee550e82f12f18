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
    """A reward that calls a server.

    `api_key_env` names the variable that holds the API key, so that no key is in a config or a pickle.
    """

    _: KW_ONLY
    timeout: PositiveFloat = 180
    max_in_flight: PositiveInt = 64
    requests_per_second: PositiveFloat | None = None
    api_key_env: str | None = None

    def _connect(
        self, urls: Sequence[URL], retry_seconds: float | None, default_key_env: str, max_in_flight: int = 0
    ) -> Client:
        """Return a client for these replicas. A `max_in_flight` above 0 replaces the setting."""
        variable = default_key_env if self.api_key_env is None else self.api_key_env
        api_key = os.environ.get(variable, "").strip()
        if self.api_key_env and not api_key:
            # The message leaves out the setting, because a user may have put the key itself there.
            raise UsageError("api_key_env must name an environment variable that is set and holds the key")
        if not (api_key.isascii() and api_key.isprintable()):
            raise UsageError(f"the key in {variable} has a line break or a character that is not ASCII")
        transport = Transport(urls, api_key, max_in_flight or self.max_in_flight, self.timeout)
        return Client(urls, transport, retry_seconds, self.requests_per_second)

    def _is_set(self, name: str) -> bool:
        """Tell whether a setting differs from its default."""
        field: Any = self.__dataclass_fields__[name]
        default = field.default_factory() if field.default is MISSING else field.default
        return getattr(self, name) != default
