"""A reward with all that is inside it, and what their declarations add up to."""

import difflib
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal, get_args

from rl_rewards.core.base import BaseReward
from rl_rewards.core.children import children, is_declared, traits_of
from rl_rewards.core.columns import ColumnReader, Need
from rl_rewards.core.lifetime import is_set_up
from rl_rewards.errors import UsageError, excerpt, suggest

Scope = Literal["sample", "call", "group"]
SCOPES: tuple[Scope, ...] = get_args(Scope)  # each asks more of a caller than those before it


class Tree:
    """A reward and its children, with what their scopes and traits add up to.

    It is a snapshot: attributes can change, so each call builds its own.
    """

    def __init__(
        self, reward: BaseReward, above: tuple[int, ...] = (), place: str = "", root: BaseReward | None = None
    ) -> None:
        self.reward, self.above = reward, above  # the ids of the rewards that it is inside
        self.root = reward if root is None else root
        self.name: str = reward.__name__
        self.kind = str(type(reward).__name__)
        self.place = place  # its path from the root, which is the same in every process
        self.traits = traits_of(reward)
        self.own_scope = _scope_of(reward)
        lineage = (*above, id(reward))
        held = children(reward, self.traits, lineage).items()
        self.children = [
            Tree(child, lineage, f"{place}/{way} {child.__name__}", self.root) for way, child in held
        ]
        self.scope: Scope = max([self.own_scope, *(c.scope for c in self.children)], key=SCOPES.index)
        # Whether it meets the other ranks during a call. They wait for it, so it runs even with no samples.
        self.takes_turns: bool = (
            self.scope == "group" or self.traits.borrows_gpu or any(c.takes_turns for c in self.children)
        )
        # Until it is set up, a reward that declares nothing may yet make a child of any scope.
        is_known = is_declared(self.traits) or type(reward).setup is BaseReward.setup or is_set_up(reward)
        self.can_merge: bool = self.scope == "sample" and is_known and all(c.can_merge for c in self.children)
        self.records: bool = self.traits.records or any(child.records for child in self.children)
        # What runs in another process is still sent merged batches, since each trip there costs time.
        nearby = [] if self.traits.remote_children else self.children
        self.per_caller: bool = (
            self.traits.per_caller or self.traits.records or any(child.per_caller for child in nearby)
        )
        if self.traits.divides or self.own_scope == "group":
            self._refuse_what_needs_more()

    def __iter__(self) -> Iterator["Tree"]:
        yield self
        for child in self.children:
            yield from child

    def find(self, reward: BaseReward) -> "Tree | None":
        """A reward's place below this one, the nearest first."""
        direct = (child for child in self.children if child.reward is reward)
        deeper = (found for child in self.children if (found := child.find(reward)))
        return next(direct, None) or next(deeper, None)

    @property
    def merges(self) -> bool:
        """Whether concurrent callers share one `evaluate` of it. If not, they may further down."""
        return self.can_merge and not self.per_caller

    def group_reward_kind(self) -> str:
        """For a message: the class of the reward in this tree that needs whole groups."""
        found = (node for node in self if node.own_scope == "group" or node.traits.whole_batch)
        return next(found, self).kind

    @property
    def group_size(self) -> int | None:
        return next((size for node in self if isinstance(size := node.traits.group_size, int)), None)

    @property
    def columns(self) -> list[str]:
        """The columns that its rewards read from a sample's `info`."""
        return [column for node in self for column in (*node.traits.columns, *node.traits.row_columns)]

    def counters(self) -> Counter[str]:
        """The running totals of its rewards, added up."""
        totals: Counter[str] = Counter()
        for traits in {id(node.reward): node.traits for node in self}.values():
            totals.update(traits.counters or {})
        return totals

    @property
    def required_columns(self) -> list[str]:
        """Those of `columns` that only the caller can bring."""
        return [column for node in self._certain() for column in node.traits.columns]

    @property
    def reference_columns(self) -> list[str]:
        return list(dict.fromkeys(name for node in self if (name := node.reward.reference_column)))

    def need(self, trait: str, unless_named: bool = False) -> Need:
        """Whether a caller must bring what `trait` names: "needs_reference" or "needs_prompt".

        `unless_named` leaves out the rewards that have a `reference_column`. Below a combination that
        declares no traits it is only MAYBE, since that may hand its children samples of its own making.
        """
        if unless_named and self.reward.reference_column:
            return Need.NO
        if getattr(self.traits, trait):
            return Need.YES
        below = max((child.need(trait, unless_named) for child in self.children), default=Need.NO)
        return below if is_declared(self.traits) and not self.traits.makes_samples else min(below, Need.MAYBE)

    def column_reader(self) -> ColumnReader:
        need = self.need("needs_reference", unless_named=True)
        certain = [name for node in self._certain() if (name := node.reward.reference_column)]
        named = {name: Need.YES if name in certain else Need.MAYBE for name in self.reference_columns}
        return ColumnReader(named, need, self.columns, any(node.traits.keeps_columns for node in self))

    def part_paths(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """(path, True) for each declared part, and (prefix, False) where a reward declares none."""
        parts = self.traits.parts
        if parts is None:
            yield prefix, False
        for name in parts or ():
            if name:
                yield prefix + name, True
            if isinstance(parts, Mapping) and (child := self.find(parts[name])):
                yield from child.part_paths(f"{prefix}{name}/" if name else prefix)

    def _certain(self) -> Iterator["Tree"]:
        """The rewards that are known to get the caller's own samples."""
        yield self
        for child in self.children if is_declared(self.traits) else ():
            yield from child._certain()

    def _refuse_what_needs_more(self) -> None:
        """Raise if a reward inside needs a whole group or batch, and would get only some of it."""
        divides, has_batch = self.traits.divides, self.traits.group_size == "batch"
        for child in self.children:
            if any(
                (node.traits.whole_batch and divides) or (node.traits.group_size == "batch" and not has_batch)
                for node in child
            ):
                fix = "Put it at the root, or under Sum, Tolerate and Log only."
            elif child.scope == "group" and divides == "groups":
                fix = "That passes on only some samples of a group. Put the two side by side in a Sum."
            else:
                continue
            problem = f"{child.group_reward_kind()} needs whole groups, so it cannot sit inside {self.kind}"
            raise UsageError(f"{problem}. {fix}")


def _scope_of(reward: BaseReward) -> Scope:
    if isinstance(scope := reward.scope, str) and scope in SCOPES:
        return scope
    problem = f"'{reward.__name__}' has scope={excerpt(scope, 40)}. {suggest(scope, SCOPES)}"
    if difflib.get_close_matches(str(scope).lower(), SCOPES, cutoff=0.8):
        raise UsageError(problem)
    warnings.warn(f"{problem} It is taken as 'call'.", stacklevel=1)  # the attribute may mean something else
    return "call"
