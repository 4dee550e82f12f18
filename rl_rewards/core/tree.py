"""A reward with all that is inside it, and what their declarations add up to."""

import difflib
import warnings
from collections.abc import Iterator, Mapping
from typing import Literal, get_args

from rl_rewards.core.base import BaseReward
from rl_rewards.core.children import children, is_declared, traits_of
from rl_rewards.core.columns import ColumnReader, Need
from rl_rewards.errors import UsageError, excerpt, suggest

Scope = Literal["sample", "call", "group"]
SCOPES: tuple[Scope, ...] = get_args(Scope)  # each asks more of a caller than those before it


class Tree:
    """A view for the moment: attributes can change, so each call builds its own."""

    def __init__(self, reward: BaseReward, above: tuple[BaseReward, ...] = (), place: str = "") -> None:
        self.reward, self.above = reward, above
        self.name: str = reward.__name__
        self.kind = str(type(reward).__name__)
        self.place = place  # the same in every process
        self.traits = traits_of(reward)
        self.own_scope = _scope_of(reward)
        # A child may keep a link to its parent.
        below = [c for c in children(reward, self.traits) if not any(c is node for node in above)]
        self.children = [Tree(child, (*above, reward), f"{place}/{n}") for n, child in enumerate(below)]
        self.scope: Scope = max([self.own_scope, *(c.scope for c in self.children)], key=SCOPES.index)
        # Such a tree is run even with no samples, since the other ranks wait for it.
        self.takes_turns: bool = (
            self.scope == "group" or self.traits.borrows_gpu or any(c.takes_turns for c in self.children)
        )
        if self.traits.divides:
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

    def comparing(self) -> str:
        """For a message: what it is in this tree that needs whole groups."""
        node = next(node for node in self if node.own_scope == "group" or node.traits.whole_batch)
        return node.kind

    @property
    def group_size(self) -> int | None:
        return next((size for node in self if isinstance(size := node.traits.group_size, int)), None)

    @property
    def columns(self) -> list[str]:
        return [column for node in self for column in node.traits.columns]

    @property
    def reference_columns(self) -> list[str]:
        return list(dict.fromkeys(name for node in self if (name := node.reward.reference_column)))

    def need(self, trait: str, unless_named: bool = False) -> Need:
        """Whether a caller must bring the reference or the prompt. `unless_named` leaves out named columns.

        A combination that declares nothing may hand its children references or prompts of its own making.
        """
        if unless_named and self.reward.reference_column:
            return Need.NO
        if getattr(self.traits, trait):
            return Need.YES
        below = max((child.need(trait, unless_named) for child in self.children), default=Need.NO)
        return below if is_declared(self.traits) else min(below, Need.MAYBE)

    def column_reader(self) -> ColumnReader:
        need = self.need("needs_reference", unless_named=True)
        return ColumnReader(self.reference_columns, need, self.columns)

    def part_paths(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """The declared paths of `walk_parts`, with True; and with False, the start of undeclared ones."""
        parts = self.traits.parts
        if parts is None:
            yield prefix, False
        for name in parts or ():
            if name:
                yield prefix + name, True
            if isinstance(parts, Mapping) and (child := self.find(parts[name])):
                yield from child.part_paths(f"{prefix}{name}/" if name else prefix)

    def _refuse_what_needs_more(self) -> None:
        for child in self.children:
            if any(node.traits.whole_batch for node in child):
                fix = "Put it at the root, or under Sum, Tolerate and Log only."
            elif child.scope == "group" and self.traits.divides == "groups":
                fix = "That passes on only some samples of a group. Put the two side by side in a Sum."
            else:
                continue
            raise UsageError(
                f"{child.comparing()} needs whole groups, so it cannot sit inside {self.kind}. {fix}"
            )


def _scope_of(reward: BaseReward) -> Scope:
    if isinstance(scope := reward.scope, str) and scope in SCOPES:
        return scope
    problem = f"'{reward.__name__}' has scope={excerpt(scope, 40)}. {suggest(scope, SCOPES)}"
    if difflib.get_close_matches(str(scope).lower(), SCOPES, cutoff=0.8):
        raise UsageError(problem)
    warnings.warn(f"{problem} It is taken as 'call'.", stacklevel=1)  # the attribute may mean something else
    return "call"
