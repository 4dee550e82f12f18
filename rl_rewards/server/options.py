"""The server's settings. The command line's help describes them."""

import ipaddress
import re
from dataclasses import dataclass, field
from pathlib import Path

from rl_rewards.errors import UsageError
from rl_rewards.runtime.batcher import MAX_BATCH

TOKEN_VARIABLE = "RL_REWARDS_TOKEN"


@dataclass(frozen=True)
class Options:
    host: str = "127.0.0.1"
    port: int = 5000
    references: Path | None = None
    reference_column: str | None = None
    encoding: str | None = None
    tokenizer: str | None = None
    skipped: float | None = None
    scores_from: str | None = None
    group_size: int | None = None
    group_timeout: float = 600
    token: str | None = field(default=None, repr=False)
    no_auth: bool = False
    max_batch: int = MAX_BATCH
    max_queue: int = 65_536
    max_body_mb: int = 128


def check_access_settings(options: Options) -> None:
    if options.token and options.no_auth:
        raise UsageError(f"--no-auth contradicts the token in --token or {TOKEN_VARIABLE}. Remove one.")
    # OpenRLHF splits its URL at commas, and takes one that ends in .py for a file.
    if options.token and not re.fullmatch(r"[A-Za-z0-9._~-]+(?<!\.py)", options.token):
        raise UsageError(
            "the token has to fit in a URL, so it may hold only letters, digits and . _ ~ -. "
            "Make one with: openssl rand -hex 16"
        )
    if not (options.token or options.no_auth or _is_loopback(options.host)):
        raise UsageError(
            f"on --host '{options.host}' other machines can reach the server, so it needs a token: set "
            f"{TOKEN_VARIABLE} or --token, and add ?token=... to the URL. To let anyone in, pass --no-auth."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
