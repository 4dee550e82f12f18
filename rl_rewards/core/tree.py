"""The tree of rewards: finding the children, checking their declarations, and starting and closing them."""

from __future__ import annotations

import atexit
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, reduce
from types import MappingProxyType, SimpleNamespace
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from rl_rewards.chat.markers import find_markers
from rl_rewards.chat.tags import NO_TAGS, Tags, read_tags
from rl_rewards.core.score import part_name
from rl_rewards.core.traits import SCOPES, Scope, Traits
from rl_rewards.errors import FatalError, UsageError, describe, excerpt, suggest
from rl_rewards.runtime.process import PerProcess

if TYPE_CHECKING:
    from rl_rewards.core.reward import Reward

MAX_NESTING = 3  # How many levels of containers are searched for children.
_SCALARS = {str, bytes, int, float, bool, type(None)}
_NO_TRAITS = Traits()


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One reward at one place in a tree, with what the rewards below it add up to."""

    reward: Reward
    name: str
    path: str  # It is the same in every process, so ranks can tell that they are at the same reward.
    scope: Scope
    traits: Traits
    declares_traits: bool
    children: tuple[Node, ...]
    # These are the reward's own settings, or else those of the nearest reward above it.
    reference_column: str | None
    prefill: str | None
    tags: Tags
    # These describe the reward together with all below it.
    widest_scope: Scope
    syncs_ranks: bool  # A reward needs whole groups or the GPU, so all ranks must reach it together.
    can_merge: bool  # Concurrent callers can share one `evaluate`.
    lacks_prefill: bool  # A reward reads replies, and has no `prefill` setting.
    all_tags: Tags  # These are the `tags` that are set anywhere.
    reads_columns: bool  # A reward names a column that the caller must have.
    descendants: Mapping[int, Node]  # The keys are the rewards' ids. Of two places, the nearer one wins.

    @property
    def kind(self) -> str:
        return str(type(self.reward).__name__)

    def walk(self) -> Iterator[Node]:
        """Yield this node and all below it, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()

    def walk_local(self) -> Iterator[Node]:
        """Yield the nodes whose rewards run in this process. A reward that has two places comes once."""
        nodes = {id(self.reward): self}
        for child in () if self.traits.remote_children else self.children:
            for node in child.walk_local():
                nodes.setdefault(id(node.reward), node)
        yield from nodes.values()

    def walk_declared(self) -> Iterator[Node]:
        """Yield the nodes that get the caller's columns.

        A combination that declares no traits may give its children any samples, so the walk ends there.
        """
        yield self
        if self.declares_traits:
            for child in self.children:
                yield from child.walk_declared()

    @property
    def columns(self) -> list[str]:
        """The columns that the tree reads from a sample's `info`."""
        return [name for node in self.walk() for name in (*node.traits.columns, *node.traits.row_columns)]

    @property
    def required_columns(self) -> list[str]:
        """The columns that the caller must bring."""
        return [name for node in self.walk_declared() for name in node.traits.columns]

    @property
    def reference_columns(self) -> list[str]:
        """The columns that the tree's `reference_column` settings name."""
        return list(dict.fromkeys(node.reference_column for node in self.walk() if node.reference_column))

    @property
    def needs_reference(self) -> bool:
        return any(node.traits.needs_reference for node in self.walk())

    @property
    def sets_prefill(self) -> bool:
        return any(node.prefill is not None for node in self.walk())

    @property
    def group_size(self) -> int | None:
        sizes = (node.traits.group_size for node in self.walk())
        return next((size for size in sizes if isinstance(size, int)), None)

    @property
    def group_reward_kind(self) -> str:
        """The class of the reward that needs whole groups, for an error message."""
        found = (node for node in self.walk() if node.scope == "group" or node.traits.whole_batch)
        return next(found, self).kind

    def counters(self) -> Counter[str]:
        """Add up the rewards' running totals. A `traits` property may give new ones at each read."""
        rewards = {id(node.reward): node.reward for node in self.walk() if node.traits.counters is not None}
        totals: Counter[str] = Counter()
        for reward in rewards.values():
            totals.update(reward.traits.counters)
        return totals

    def gauges(self) -> dict[str, float]:
        """Return the rewards' current figures. Those of a reward with another name begin with that name."""
        figures: dict[str, float] = {}
        for node in self.walk_local():
            prefix = "" if node.name == self.name else f"{node.name}/"
            for name, value in node.traits.gauges().items() if node.traits.gauges else ():
                figures[part_name(prefix + name, figures)] = value
        return figures


def build(reward: Reward) -> Node:
    """Make the tree of a reward without loading anything, and raise if the tree cannot work."""
    return _build(reward, "", _this_thread.setting_up, None, None, NO_TAGS)


def _build(
    reward: Reward,
    path: str,
    ancestors: tuple[int, ...],
    reference_column: str | None,
    prefill: str | None,
    tags: Tags,
) -> Node:
    _check_declarations(reward)
    check_prefill(reward, prefill)
    tags = _tags_with(reward, tags)
    scope, traits = reward.scope, _traits_of(reward)
    reference_column = reward.reference_column or reference_column
    if reward.prefill is not None:
        prefill = reward.prefill

    ancestors = (*ancestors, id(reward))
    children = tuple(
        _build(child, f"{path}/{place} {child.__name__}", ancestors, reference_column, prefill, tags)
        for place, child in _find_children(reward, ancestors).items()
    )
    descendants: dict[int, Node] = {}
    for child in reversed(children):
        descendants.update(child.descendants)
    descendants.update({id(child.reward): child for child in children})

    widest_scope = max([scope, *(child.widest_scope for child in children)], key=SCOPES.index)
    # Children in other processes get merged batches whatever they declare, because each trip costs time.
    children_can_merge = traits.remote_children or all(child.can_merge for child in children)
    is_per_caller = traits.per_caller or traits.records
    lacks_prefill = prefill is None and bool(traits.needs_prefill)
    reads_columns = bool(reward.reference_column or traits.columns)
    node = Node(
        reward=reward,
        name=reward.__name__,
        path=path,
        scope=scope,
        traits=traits,
        declares_traits=traits is not _NO_TRAITS,
        children=children,
        reference_column=reference_column,
        prefill=prefill,
        tags=tags,
        widest_scope=widest_scope,
        syncs_ranks=scope == "group" or traits.borrows_gpu or any(child.syncs_ranks for child in children),
        can_merge=widest_scope == "sample" and children_can_merge and not is_per_caller,
        lacks_prefill=lacks_prefill or any(child.lacks_prefill for child in children),
        all_tags=reduce(Tags.filled_from, (child.all_tags for child in children), tags),
        reads_columns=reads_columns or any(child.reads_columns for child in children),
        descendants=descendants,
    )
    _check_children_get_whole_groups(node)
    return node


def _traits_of(reward: Reward) -> Any:
    # `getattr` with a default would hide an AttributeError inside a `traits` property.
    return reward.traits if "traits" in vars(reward) or hasattr(type(reward), "traits") else _NO_TRAITS


def _check_declarations(reward: Reward) -> None:
    name = reward.__name__
    if not (isinstance(reward.scope, str) and reward.scope in SCOPES):
        raise UsageError(f"'{name}' has scope={excerpt(reward.scope, 40)}. {suggest(reward.scope, SCOPES)}")
    traits = _traits_of(reward)
    if not isinstance(traits, Traits):
        raise UsageError(
            f"'{name}' has traits={excerpt(traits, 60)}. Write traits = Traits(...), "
            "or rename the attribute if it means something else."
        )
    for setting in ("prefill", "reference_column"):
        value = getattr(reward, setting)
        if not isinstance(value, str | None):
            raise UsageError(
                f"'{name}' has {setting}={excerpt(value, 40)}, but that setting is text. "
                "Rename the attribute if it means something else."
            )


def check_prefill(reward: Reward, outer_prefill: str | None) -> None:
    """Raise if a reward's `prefill` contradicts that of a reward around it."""
    if None not in (reward.prefill, outer_prefill) and reward.prefill != outer_prefill:
        raise UsageError(
            f"'{reward.__name__}' has prefill={reward.prefill!r}, but a reward around it, or --prefill, "
            f"says {outer_prefill!r}. A reply has one opening, so keep one of the two."
        )


def _tags_with(reward: Reward, outer: Tags) -> Tags:
    """Return the reward's `tags` together with those of the rewards around it, which must agree."""
    if reward.tags is None:
        return outer
    try:
        own = read_tags(reward.tags)
    except UsageError as error:
        raise UsageError(
            f"'{reward.__name__}': {error} Rename the attribute if it means something else."
        ) from None
    if own.filled_from(outer) != outer.filled_from(own):
        raise UsageError(f"'{reward.__name__}' has other tags than a reward around it. Keep one of the two.")
    return own.filled_from(outer)


def check_prefill_is_understood(root: Node) -> None:
    """Raise if a `prefill` opens no known format, since what follows it could then be a draft."""
    for node in root.walk():
        prefill = (node.prefill or "").strip()
        if not prefill or not node.traits.needs_prefill or "```" in prefill:  # `Code` reads an open fence.
            continue
        if not find_markers(prefill, node.tags, None):
            raise UsageError(
                f"'{node.name}' has prefill={node.prefill!r}, which opens no known format. If it opens the "
                "thinking, name that in the setting tags: tags={'thinking': ['OPEN', 'CLOSE']}. "
                'If it does not, set prefill="".'
            )


def _check_children_get_whole_groups(parent: Node) -> None:
    divides = parent.traits.divides
    if not divides and parent.scope != "group":
        return
    has_whole_batch = parent.traits.group_size == "batch"
    for child in parent.children:
        refuses_division = any(node.traits.whole_batch for node in child.walk())
        compares_batch = any(node.traits.group_size == "batch" for node in child.walk())
        if (refuses_division and divides) or (compares_batch and not has_whole_batch):
            fix = "Put it at the root, or under Sum, Tolerate and Log only."
        elif child.widest_scope == "group" and divides == "groups":
            fix = "That passes on only some samples of a group. Put the two side by side in a Sum."
        else:
            continue
        raise UsageError(
            f"{child.group_reward_kind} needs whole groups, so it cannot sit inside {parent.kind}. {fix}"
        )


# Finding the children.


def _find_children(reward: Reward, ancestors: tuple[int, ...]) -> dict[str, Reward]:
    """Return each reward that `reward` holds, once, under its place, such as "parts[0]".

    `ancestors` has the ids of the reward and of those above it.
    """
    traits = _traits_of(reward)
    declared_parts, background = getattr(traits, "parts", None), getattr(traits, "background", None)
    found: dict[int, tuple[str, Reward]] = {}
    for name, value in [("", declared_parts), *attributes(reward).items()]:
        if value is background:
            continue
        held = rewards_in(value)
        if any(id(child) in ancestors for child in held.values()):
            continue  # This is a link to a parent, or a list of all instances.
        for place, child in held.items():
            found.setdefault(id(child), (name + place, child))
    return dict(found.values())


def attributes(reward: Reward) -> dict[str, Any]:
    """Return the attributes of the instance and of its classes."""
    found: dict[str, Any] = {}
    for cls in reversed(type(reward).__mro__):
        found.update({name: value for name, value in vars(cls).items() if not name.startswith("__")})
    return found | vars(reward)


def rewards_in(value: Any, depth: int = MAX_NESTING) -> dict[str, Reward]:
    """Return the rewards in a value and in the containers inside it, each under a place such as "[0]"."""
    if hasattr(type(value), "_reward_lifetime"):  # Only `Reward` has it, and that class imports this module.
        return {"": value}
    found = {}
    # The entries are listed first, because another thread may be adding to the container.
    for position, (key, entry) in enumerate(list(_entries(value)) if depth else ()):
        if type(entry) in _SCALARS:
            continue
        for place, child in rewards_in(entry, depth - 1).items():
            found[f"[{key if type(key) in _SCALARS else position}]{place}"] = child
    return found


def _entries(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return a container's keys and values. Other kinds of mapping may read a disk, and are left alone."""
    if isinstance(value, dict | MappingProxyType):
        return value.items()
    if isinstance(value, list | tuple | set | frozenset):
        return enumerate(value)
    if isinstance(value, SimpleNamespace) or hasattr(type(value), "__dataclass_fields__"):
        return getattr(value, "__dict__", {}).items()
    return ()


# Starting and closing.


class Lifetime:
    """The state of one reward in this process. A copy of the reward gets a new one."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.is_set_up = False
        self.root: Node | None = None  # This is its tree, if it was started by itself and not as a child.
        self.saw_unopened_thinking = False
        self.trl_calls: Any = None  # `trl_call` keeps here what it remembers from one step to the next.

    def __reduce__(self) -> tuple[Any, ...]:
        return Lifetime, ()


class _ThisThread(threading.local):
    # A `setup` may start a child that links back to its parent. These ids mark that parent as an ancestor.
    setting_up: tuple[int, ...] = ()


def loaded_attributes(reward: Reward) -> list[str]:
    """Return the names of the cached properties that have a value."""
    return [name for name in vars(reward) if isinstance(getattr(type(reward), name, None), cached_property)]


def _forget_what_is_loaded(rewards: WeakValueDictionary[int, Reward]) -> list[Any]:
    """Leave a forked child with the settings only, as in a pickle, so that it loads for itself."""
    return [vars(reward).pop(name) for reward in list(rewards.values()) for name in loaded_attributes(reward)]


_this_thread = _ThisThread()
# The keys are ids, because a user's subclass need not be hashable.
_open_rewards: PerProcess[WeakValueDictionary[int, Reward]] = PerProcess(
    WeakValueDictionary, _forget_what_is_loaded
)


def started_tree(reward: Reward) -> Node | None:
    return reward._reward_lifetime.root


def current_tree(reward: Reward) -> Node:
    """Return the tree that the reward runs with or, if it has not started, the tree as it stands."""
    return started_tree(reward) or build(reward)


def start(reward: Reward) -> Node:
    """Set up every reward in the tree, and keep the tree for the calls to come."""
    try:
        # A tree that cannot work is refused before a model loads.
        check_prefill_is_understood(build(reward))
        _set_up_tree(reward, _this_thread.setting_up)
        root = build(reward)  # A `setup` may have made more children.
        check_prefill_is_understood(root)
    except BaseException:
        close(reward)
        raise
    reward._reward_lifetime.root = root
    return root


def _set_up_tree(reward: Reward, ancestors: tuple[int, ...]) -> None:
    ensure_setup(reward)  # The parent goes first, because it may make its children.
    ancestors = (*ancestors, id(reward))
    for child in _local_children(reward, ancestors):
        _set_up_tree(child, ancestors)


def ensure_setup(reward: Reward) -> None:
    """Call the reward's `setup`, unless it is set up already."""
    if id(reward) in _this_thread.setting_up:
        raise UsageError(
            f"'{reward.__name__}' cannot start or score itself in `setup`. Do that in `self_check`."
        )
    _open_rewards.value[id(reward)] = reward  # This comes first, so that a fork never inherits a held lock.
    lifetime = reward._reward_lifetime
    with lifetime.lock:
        if lifetime.is_set_up:
            return
        outer = _this_thread.setting_up
        _this_thread.setting_up = (*outer, id(reward))
        try:
            reward.setup()
        except FatalError:
            raise
        except Exception as error:
            raise FatalError(f"'{reward.__name__}' could not start: {describe(error)}") from error
        finally:
            _this_thread.setting_up = outer
        lifetime.is_set_up = True


def close(reward: Reward, ancestors: tuple[int, ...] = ()) -> None:
    """Tear down every reward in the tree. One that raises does not leave the others open."""
    ancestors = (*(ancestors or _this_thread.setting_up), id(reward))
    lifetime = reward._reward_lifetime
    was_set_up, lifetime.is_set_up, lifetime.root = lifetime.is_set_up, False, None
    with ExitStack() as closing:
        for child in _local_children(reward, ancestors):
            closing.callback(close, child, ancestors)
        if was_set_up:
            reward.teardown()


@atexit.register
def close_all() -> None:
    with ExitStack() as closing:
        for reward in list(_open_rewards.value.values()):
            if reward._reward_lifetime.is_set_up:
                closing.callback(reward.close)


def _local_children(reward: Reward, ancestors: tuple[int, ...]) -> Iterable[Reward]:
    if getattr(_traits_of(reward), "remote_children", False):
        return ()
    return _find_children(reward, ancestors).values()
