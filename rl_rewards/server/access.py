"""Who may call the server."""

import hmac
import ipaddress
import re

from aiohttp import web

from rl_rewards.errors import UsageError
from rl_rewards.server.options import TOKEN_VARIABLE, Options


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


def has_token(request: web.Request, token: str) -> bool:
    """In the URL, for OpenRLHF, which sends no headers of ours; or as a bearer token."""
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    offered = [request.query.get("token", ""), bearer.strip() if scheme.lower() == "bearer" else ""]
    return any(text.isascii() and hmac.compare_digest(text, token) for text in offered)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
