"""Stand-ins for what slime passes to a reward. slime has no package to test against."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any


class Status(Enum):
    COMPLETED = "completed"
    TRUNCATED = "truncated"


@dataclass
class SlimeSample:
    prompt: Any
    response: str
    label: Any = None
    status: Status = Status.COMPLETED
    group_index: int | None = None
    metadata: dict = field(default_factory=dict)
    tokens: list = field(default_factory=list)
    response_length: int = 0
    loss_mask: list | None = None
    multimodal_inputs: dict | None = None
    remove_sample: bool = False


@dataclass
class Arguments:
    group_rm: bool = False
    reward_key: str | None = None
    hf_checkpoint: str | None = None
