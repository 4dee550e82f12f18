"""The server's settings. The command line's help describes them."""

from dataclasses import dataclass, field
from pathlib import Path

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
