"""What a reward tells trainers, the server and the commands about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from rl_rewards.core.audit_plan import AuditPlan
from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError

Scope = Literal["sample", "call", "group"]
SCOPES: tuple[Scope, ...] = get_args(Scope)  # Each asks more of a caller than the one before it.


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a reward tells trainers, the server and the commands about itself.

    Set it as the attribute or property `traits` of a `Reward` subclass. Declare only what your class itself
    does: the traits of the rewards inside it, its children, are added for you. Most rewards need no more
    than the first three.

    Args:
        needs_reference: True makes a missing reference column an error, and False says that the reward reads
            none. With None it may read one, so only a choice between several columns is an error.
        needs_prompt: True makes a missing prompt an error, as under `verl_compute_score`, which has none.
        parts: The names in its scores' `parts`, so that trainers log them from the first step. A combination
            gives a mapping from each name to the child that fills it; the name "" stands for a child whose
            parts are passed on as they are. With None, the names are learnt from the scores.
        needs_token_ids: The reward reads `info["completion_ids"]`, so the audit makes some up.
        needs_prefill: False says that the reward never tells thinking from the answer, so an unknown
            `prefill` does no harm. None says that only a server that it calls can know.
        needs_tool_calls: The reward reads `tool_calls`, so a model whose calls cannot be read is refused.
        instead_of_reference: With `needs_reference`, columns of which any one will do in its place, as
            `Code` reads `tests`.
        columns: The columns that every row must have, as `Route` needs the one that names the task.
        row_columns: The columns that the reward reads if a row has them, as `Rubric` reads its criteria.
        keeps_columns: The reference's and the group's columns also stay in `info`, under their own names.
        makes_samples: The reward builds new samples for its children, so the caller need not bring what the
            children need. Set `needs_reference` to say what the reward itself needs.
        group_size: With the scope "group": a number splits each group further, in order, and "batch" makes
            the whole batch one group.
        divides: Its children get only some of the samples: some groups of the "batch", as under `Route`, or
            some members of "groups", as under `Gate`. A child that needs more is refused.
        whole_batch: The reward must see all samples, as `Normalize` must, so it is refused inside a
            combination that `divides`.
        adds_parts: Its score adds up those of its children, as for `Sum`, so TRL cannot normalise them apart.
        borrows_gpu: The reward takes the trainer's GPU during a call, so trainers that score while they
            generate refuse it.
        per_caller: Set it if one sample can be slow. The server then calls the reward for each request
            apart, so that none waits for another. Requests still share calls of its children.
        records: The reward must see both of two equal requests, as `Log` must. This implies `per_caller`.
        log_path: The file in which it records samples. A `Watch` inside or around it appends to that file.
        remote_children: Its children run in other processes, so starting it does not start them here.
        counters: Running totals by name, such as tokens used, for TRL's and the server's metrics. The
            names must not change.
        gauges: A function that gives its current figures by name, for the trainer's and the server's metrics.
            The names must not change. NaN stands for a figure that is not known yet.
        background: A reward that it keeps but runs by itself, as `Watch` does its monitor. That one is no
            child: it is not started or closed for you, and makes no demands on the caller.
        to_ranks: A function that gives a message for the other ranks, at the end of each call by a trainer
            that has several. The message must pickle.
        from_ranks: A function that then gets every rank's message, in the order of the ranks.
        audited_as: The child that an audit scores in its place, as for `Tolerate`, which hides failures.
        audit: A function from a sample to its `AuditPlan`, or to None where the reward does not apply.
        route: A function from a sample to the name in `parts` of the child that will score it, or to None.
            The audit then reports on each route apart.

    Example:
        >>> from rl_rewards import Reward, Traits
        >>> class Exact(Reward):
        ...     scope = "sample"
        ...     traits = Traits(needs_reference=True)
        ...
        ...     async def evaluate(self, samples):
        ...         return [sample.final_text == sample.reference for sample in samples]
        >>> Exact()(prompts=["Capital of France?"], completions=["Paris"], answer=["Paris"])
        [1.0]
    """

    needs_reference: bool | None = None
    needs_prompt: bool = False
    parts: Mapping[str, Any] | Sequence[str] | None = None

    needs_token_ids: bool = False
    needs_prefill: bool | None = True
    needs_tool_calls: bool = False
    instead_of_reference: Sequence[str] = ()
    columns: Sequence[str] = ()
    row_columns: Sequence[str] = ()
    keeps_columns: bool = False
    makes_samples: bool = False

    group_size: int | Literal["batch"] | None = None
    divides: Literal["batch", "groups"] | None = None
    whole_batch: bool = False
    adds_parts: bool = False

    borrows_gpu: bool = False
    per_caller: bool = False
    records: bool = False
    log_path: Path | None = None
    remote_children: bool = False
    counters: Mapping[str, float] | None = None
    gauges: Callable[[], Mapping[str, float]] | None = None
    background: Any = None
    to_ranks: Callable[[], Any] | None = None
    from_ranks: Callable[[Sequence[Any]], None] | None = None

    audited_as: Any = None
    audit: Callable[[Sample], AuditPlan | None] | None = None
    route: Callable[[Sample], str | None] | None = None

    def __post_init__(self) -> None:
        for name in ("parts", "instead_of_reference", "columns", "row_columns"):
            if isinstance(getattr(self, name), str):
                raise UsageError(f"Traits: {name} is a list of names, even if there is only one")
        if (self.to_ranks is None) != (self.from_ranks is None):
            raise UsageError("Traits: to_ranks and from_ranks go together, so give both or neither")
        size = self.group_size
        if size not in (None, "batch") and not (isinstance(size, int) and size > 0):
            raise UsageError(f"Traits: group_size is a number above 0 or 'batch', not {size!r}")
        if self.divides not in (None, "batch", "groups"):
            raise UsageError(f"Traits: divides is 'batch' or 'groups', not {self.divides!r}")
