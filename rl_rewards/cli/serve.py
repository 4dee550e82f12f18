"""`rl-rewards serve`: serve a reward over HTTP."""

import logging
import math
from pathlib import Path
from typing import Annotated

from typer import Option

from rl_rewards.cli.common import Config, Encoding, Prefill, ReferenceColumn, with_prefill
from rl_rewards.config.build import load
from rl_rewards.errors import UsageError
from rl_rewards.server.options import TOKEN_VARIABLE, Options


def serve(
    config: Config,
    host: Annotated[str, Option(help="Any address but loopback needs --token or --no-auth.")] = Options.host,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free port.")] = Options.port,
    references: Annotated[
        Path | None, Option(metavar="FILE", help="Finds the reference and other columns by the question.")
    ] = None,
    reference_column: ReferenceColumn = None,
    encoding: Encoding = None,
    prefill: Prefill = None,
    tokenizer: Annotated[
        str | None, Option(metavar="NAME", help="The policy's, if its chat template is not a built-in one.")
    ] = None,
    skipped: Annotated[
        float | None, Option(metavar="VALUE", help="What /get_reward gives a skipped sample.")
    ] = None,
    scores_from: Annotated[
        str | None, Option(metavar="PART", help="The part that OpenRLHF's dynamic filtering sees.")
    ] = None,
    group_size: Annotated[
        int | None, Option(min=2, metavar="N", help="Holds requests until N samples of one prompt have come.")
    ] = None,
    group_timeout: Annotated[
        float, Option(metavar="SECONDS", help="A group that is not whole by then fails.")
    ] = Options.group_timeout,
    token: Annotated[
        str | None, Option(envvar=TOKEN_VARIABLE, help="Clients send it as ?token=... or as a bearer token.")
    ] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="Serve any address with no token.")] = False,
    max_batch: Annotated[
        int, Option(min=1, help="Requests are merged up to this many samples.")
    ] = Options.max_batch,
    max_queue: Annotated[
        int, Option(min=1, help="Samples waiting or being scored; more get 429.")
    ] = Options.max_queue,
    max_body_mb: Annotated[int, Option(min=1, help="A larger request gets 413.")] = Options.max_body_mb,
) -> None:
    """Serve a reward: POST /get_reward (OpenRLHF), POST /v1/rewards, GET /health, GET /metrics."""
    from rl_rewards.server.run import run_server  # The other commands need no web server.

    if reference_column and not references:
        raise UsageError("--reference-column names a column of --references, so it needs that file")
    if encoding and not references:
        raise UsageError("--encoding names the encoding of --references, so it needs that file")
    if not 0 < group_timeout < math.inf:
        raise UsageError(f"--group-timeout must be a positive number of seconds, not {group_timeout}")
    if group_timeout != Options.group_timeout and not group_size:
        raise UsageError("--group-timeout is the wait for a whole group, so it needs --group-size")
    if group_size and group_size > max_queue:
        raise UsageError(f"a group of --group-size {group_size} does not fit in --max-queue {max_queue}")
    logging.getLogger("rl_rewards.server").setLevel(logging.INFO)
    options = Options(
        host=host,
        port=port,
        references=references,
        reference_column=reference_column,
        encoding=encoding,
        tokenizer=tokenizer,
        skipped=skipped,
        scores_from=scores_from,
        group_size=group_size,
        group_timeout=group_timeout,
        token=token,
        no_auth=no_auth,
        max_batch=max_batch,
        max_queue=max_queue,
        max_body_mb=max_body_mb,
    )
    run_server(with_prefill(load(config), prefill), options)
