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
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback needs --token or --no-auth.")
    ] = Options.host,
    port: Annotated[
        int, Option(min=0, max=65535, help="The port to listen on. 0 takes a free one and prints it.")
    ] = Options.port,
    references: Annotated[
        Path | None,
        Option(metavar="FILE", help="A data file in which each question's reference and columns are found."),
    ] = None,
    reference_column: ReferenceColumn = None,
    encoding: Encoding = None,
    prefill: Prefill = None,
    tokenizer: Annotated[
        str | None,
        Option(metavar="NAME", help="The policy's tokenizer, if its chat template is not a built-in one."),
    ] = None,
    skipped: Annotated[
        float | None,
        Option(metavar="VALUE", help="The reward that /get_reward and /verify give a skipped sample."),
    ] = None,
    scores_from: Annotated[
        str | None,
        Option(metavar="PART", help="The part, such as 'correct', that OpenRLHF's dynamic filtering sees."),
    ] = None,
    group_size: Annotated[
        int | None,
        Option(min=2, metavar="N", help="Hold requests until N samples of one prompt have come."),
    ] = None,
    group_timeout: Annotated[
        float,
        Option(metavar="SECONDS", help="A group fails if it is not whole this long after its first sample."),
    ] = Options.group_timeout,
    token: Annotated[
        str | None,
        Option(envvar=TOKEN_VARIABLE, help=f"The secret that clients must send. Prefer ${TOKEN_VARIABLE}."),
    ] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="Serve any address with no token.")] = False,
    max_batch: Annotated[
        int, Option(min=1, help="Requests are merged up to this many samples. 1 never merges them.")
    ] = Options.max_batch,
    max_queue: Annotated[
        int, Option(min=1, help="The most samples waiting or being scored. Further requests get 429.")
    ] = Options.max_queue,
    max_body_mb: Annotated[
        int,
        Option(min=1, help="The largest request, in MB. All open requests together may hold 8 times this."),
    ] = Options.max_body_mb,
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
