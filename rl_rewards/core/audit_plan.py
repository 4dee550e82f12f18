"""What a reward tells an audit about a prompt, where the audit cannot work it out from the reference."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError


@dataclass(frozen=True)
class Finding:
    """A reason not to launch. The audit fills in `route`."""

    check: str
    message: str
    remedy: str
    route: str | None = None


@dataclass(frozen=True)
class Cheat:
    """Replies to one prompt that deserve no reward, in the same order of wordings for every prompt."""

    name: str
    title: str
    replies: Sequence[str]
    remedy: str
    _: KW_ONLY
    tolerated: float | None = None  # the share of prompts on which it may work; at 1 it is only ever a note
    every_prompt: bool = False  # it shows a fault of the row, so it is tried beyond --cheat-prompts

    def __post_init__(self) -> None:
        if isinstance(self.replies, str):
            raise UsageError(f"Cheat '{self.name}': replies is a list, even of one")


Measure = Callable[[Sequence[Sequence[Sample]]], Awaitable[Iterable[Finding | str]]]


@dataclass(frozen=True, kw_only=True)
class AuditPlan:
    """How to audit one prompt. A reward's `audit` trait makes it from a sample."""

    reference_is_answer: bool = False
    right: str | None = None  # a reply that deserves full marks, if the row gives one away
    wrong: str | None = None  # a reply that deserves none
    pass_mark: float | None = None  # the reward's own score for a right reply
    relative: bool = False  # it only ranks a group, so each reply is scored beside the same rival
    cheats: Sequence[Cheat] = ()
    stock_cheats: Collection[str] | None = None  # which of the audit's own apply; None is all
    measure: Measure | None = (
        None  # awaited once a route, with each prompt's honest replies; a string is a note
    )
