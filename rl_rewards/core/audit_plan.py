"""How a reward tells `rl-rewards audit` to test it, when the reference is not simply the right answer."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError


@dataclass(frozen=True)
class Finding:
    """A reason not to train with a reward, as `rl-rewards audit` reports it.

    Return these from an `AuditPlan`'s `measure`. Any finding gives the audit exit status 1.

    Args:
        check: A short name for what was tested, for the JSON file.
        message: What is wrong.
        remedy: What the user can do about it.
        route: Under a `Route`, the route that the finding concerns. The audit fills this in.

    Example:
        >>> from rl_rewards import AuditPlan, Finding
        >>> async def measure(prompts):
        ...     if any(len(samples[0].reference) < 2 for samples in prompts):
        ...         return [Finding("endings", "Some endings are one letter.", "Drop those rows.")]
        ...     return []
        >>> plan = AuditPlan(measure=measure)
    """

    check: str
    message: str
    remedy: str
    route: str | None = None


@dataclass(frozen=True)
class Cheat:
    """A way to get paid without doing the task, for `rl-rewards audit` to try. List it in an `AuditPlan`.

    Args:
        name: A short name, the same for every prompt.
        title: What the audit's table calls it.
        replies: The cheat's wordings for this prompt, none of which deserves a reward. Give them in the same
            order for every prompt, because the audit compares wordings across prompts.
        remedy: What the user can do if the cheat works.
        tolerated: The share of prompts on which the cheat may work without being a finding. At 1, the cheat
            only ever gives a note. By default the audit uses its own limit.
        every_prompt: True tries the cheat on all prompts, not only on `--cheat-prompts` of them. This suits a
            cheat that reveals faulty rows.

    Example:
        >>> from rl_rewards import AuditPlan, Cheat
        >>> cheat = Cheat("bare_ending", "The ending alone", ["ight ight"], "Demand two different words.")
        >>> plan = AuditPlan(pass_mark=1, cheats=[cheat])
    """

    name: str
    title: str
    replies: Sequence[str]
    remedy: str
    _: KW_ONLY
    tolerated: float | None = None
    every_prompt: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.replies, str):
            raise UsageError(f"Cheat '{self.name}': replies is a list, even of one")


Measure = Callable[[Sequence[Sequence[Sample]]], Awaitable[Iterable[Finding | str]]]


@dataclass(frozen=True, kw_only=True)
class AuditPlan:
    """How `rl-rewards audit` is to test your reward on one prompt.

    Without a plan, the audit takes the reference for the right answer and builds its cheats from that. If
    your references are tests, constraints or the like, give `Traits(audit=...)` a function that makes one.

    Args:
        reference_is_answer: True lets the audit build a right and a wrong reply from the reference.
        right: A reply that deserves full marks. By default it is a completion that you labelled right.
        wrong: A reply that deserves no marks. By default it is a completion that you labelled wrong.
        pass_mark: The score that your reward gives a right reply. A cheat works only if it earns that much.
            With neither this nor `right`, a cheat works if it beats the wrong reply.
        relative: True says that your scores only rank a group, so each reply is scored beside the same rival.
        cheats: Your own `Cheat`s for this prompt.
        stock_cheats: The names of the audit's own cheats that apply. By default all do.
        measure: An async function for any other test, awaited once while the reward runs (under a `Route`,
            once for each route). It gets a list of samples for each prompt: the user's completions, then
            the right and the wrong reply. It returns `Finding`s, and strings for notes.

    Example:
        >>> from rl_rewards import AuditPlan, Cheat, Traits
        >>> def plan(sample):
        ...     echo = Cheat("echo", "The keyword alone", [sample.reference], "Demand a whole sentence.")
        ...     return AuditPlan(wrong="No idea.", pass_mark=1, cheats=[echo])
        >>> traits = Traits(needs_reference=True, audit=plan)
    """

    reference_is_answer: bool = False
    right: str | None = None
    wrong: str | None = None
    pass_mark: float | None = None
    relative: bool = False
    cheats: Sequence[Cheat] = ()
    stock_cheats: Collection[str] | None = None
    measure: Measure | None = None
