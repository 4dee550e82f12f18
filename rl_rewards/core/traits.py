"""What a reward tells trainers, the server and the commands about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rl_rewards.core.audit_plan import AuditPlan
from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Traits:
    """A reward's own needs and habits. Those of the rewards inside it are added without its help."""

    needs_reference: bool | None = False  # None if it may read one, but can do without
    needs_prompt: bool = False
    needs_token_ids: bool = False
    columns: Sequence[str] = ()  # those of `info` that decide how a sample is scored
    row_columns: Sequence[str] = ()  # those that it reads as a row's own material, and can do without
    makes_samples: bool = False  # for the rewards inside it, so what they need is not asked of the caller
    keeps_columns: bool = False  # the reference's and the group's columns are to stay in `info` too

    # The names in its scores' parts, or None if they show only in the scores. In a mapping each has the
    # reward that fills it, and the name "" stands for a reward whose parts are passed on as they are.
    parts: Mapping[str, Any] | Sequence[str] | None = None

    group_size: int | Literal["batch"] | None = None  # splits a group further; "batch" joins them all
    whole_batch: bool = False  # it cannot sit inside a reward that divides
    divides: Literal["batch", "groups"] | None = None  # what a reward inside it gets only a share of

    borrows_gpu: bool = False  # while the trainer waits for the call
    per_caller: bool = False  # callers are not merged for it, nor for the rewards around it
    records: bool = False  # it must be shown each of two equal requests
    remote_children: bool = False  # the rewards inside it start in other processes
    counters: Mapping[str, float] | None = None  # running totals, such as the tokens that it has used
    audited_as: Any = None  # the reward that an audit scores in its place
    audit: Callable[[Sample], AuditPlan | None] | None = None  # how to audit a prompt that it applies to
    route: Callable[[Sample], str | None] | None = None  # the one of its `parts` that gets a prompt, if any

    def __post_init__(self) -> None:
        if any(isinstance(names, str) for names in (self.columns, self.row_columns, self.parts)):
            raise UsageError("Traits: columns and parts are lists of names, even of one")
        size = self.group_size
        if size not in (None, "batch") and not (isinstance(size, int) and size > 0):
            raise UsageError(f"Traits: group_size is a number above 0 or 'batch', not {size!r}")
        if self.divides not in (None, "batch", "groups"):
            raise UsageError(f"Traits: divides is 'batch' or 'groups', not {self.divides!r}")
