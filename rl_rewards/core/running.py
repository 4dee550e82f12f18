"""Running a tree: each reward gets what its scope promises, and its `evaluate` is guarded."""

import asyncio
import pickle
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from rl_rewards.core.base import BaseReward
from rl_rewards.core.columns import Lacking, column
from rl_rewards.core.groups import group_key
from rl_rewards.core.lifetime import is_set_up, set_up_once
from rl_rewards.core.notices import warn_of_prefill
from rl_rewards.core.outcomes import refuse_skipping_some
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.tree import Tree
from rl_rewards.errors import FatalError, RewardError, UsageError, excerpt
from rl_rewards.runtime.batcher import MAX_BATCH, Batcher, Deliver
from rl_rewards.runtime.groups import map_groups
from rl_rewards.runtime.loop import as_ordinary, cancels_this_task, in_thread
from rl_rewards.runtime.ranks import take_turn, with_ranks

T = TypeVar("T")
Work = Callable[[Sequence[T], Deliver[Score]], Awaitable[list[Score]]]


class Merger:
    """Merges the calls that concurrent callers make of one reward whose whole tree has the scope "sample"."""

    def __init__(
        self,
        no_groups: str | None = None,
        max_batch: int = MAX_BATCH,
        lingers: bool = True,
        on_batch: Callable[[int], None] = lambda size: None,
    ) -> None:
        self._caller, self._on_batch = Caller(None, no_groups), on_batch
        self._new_batcher: Callable[..., Batcher[Any, Score]] = partial(
            Batcher, max_batch=max_batch, lingers=lingers
        )
        self._batchers: dict[tuple[str, bool], tuple[BaseReward, Batcher[Any, Score]]] = {}

    def submit(self, tree: Tree, items: Sequence[T], work: Work[T] | None = None) -> Awaitable[list[Score]]:
        """The items are samples for the tree, unless there is other `work` to be done with them."""
        key = tree.place, work is None
        reward, batcher = self._batchers.get(key, (None, None))
        if batcher is None or reward is not tree.reward:
            if work:  # a failed score from it is final; it is run again only if it raises
                batcher = self._new_batcher(work, lambda scores: ())
            else:
                batcher = self._new_batcher(partial(self._run, tree), failure_causes)
            self._batchers[key] = tree.reward, batcher
        return batcher.submit(items)

    async def _run(self, tree: Tree, samples: Sequence[Sample], _: Deliver[Score]) -> list[Score]:
        self._on_batch(len(samples))
        return await run_alone(tree, samples, self._caller)

    def close(self) -> None:
        for _, batcher in self._batchers.values():
            batcher.cancel()


class Caller(NamedTuple):
    """What holds for every reward in a call."""

    merger: Merger | None = None
    no_groups: str | None = None  # the error if a reward needs whole groups; {0} stands for its class
    is_retry: bool = False  # its samples were scored before, in a call that gave the client no reward


class _Assumed(str):
    """A prefill that a setting gave. A setting further in replaces it, but not one that the caller showed."""


_evaluating: ContextVar[tuple[Tree, Caller] | None] = ContextVar("evaluating", default=None)


async def score_alone(reward: BaseReward, samples: Sequence[Sample]) -> list[Score]:
    """A call of its own, in this process."""
    tree = Tree(reward)
    scores = await run_alone(tree, samples)
    refuse_skipping_some(tree, samples, scores)
    return scores


async def score_within(reward: BaseReward, samples: Sequence[Sample]) -> list[Score]:
    """`ascore`: a part of the call in progress if a parent of `reward` awaits it, or else a new call."""
    if current := _evaluating.get():
        parent, caller = current
        # The second look finds a child that `setup` or `evaluate` has made since the call began.
        again = partial(Tree, parent.reward, parent.above, parent.place, parent.root)
        if tree := parent.find(reward) or again().find(reward):
            return await run(tree, samples, caller)
        # A child that `Tree` cannot find. One sample is no whole group, so `no_groups` still holds for it.
        if len(samples) == 1:
            return await run_alone(Tree(reward), samples, caller._replace(merger=None))
    return await score_alone(reward, samples)


async def run_alone(tree: Tree, samples: Sequence[Sample], caller: Caller | None = None) -> list[Score]:
    """`run`, without the trainer's other ranks."""
    async with with_ranks(join=False):
        return await run(tree, samples, caller or Caller())


async def run(tree: Tree, samples: Sequence[Sample], caller: Caller) -> list[Score]:
    if not samples and not tree.takes_turns:
        return []
    if caller.merger and tree.merges:
        return await caller.merger.submit(tree, samples)
    if caller.no_groups and tree.scope == "group":
        raise UsageError(caller.no_groups.format(tree.group_reward_kind()))
    with take_turn(tree.place) if tree.takes_turns else nullcontext():
        if not is_set_up(tree.reward):
            await in_thread(set_up_once, tree.reward)
        samples = _prepared(tree, samples)
        evaluate = _evaluate_groups if tree.own_scope == "group" else _evaluate
        scores = await evaluate(tree, samples, caller)
    warn_of_prefill(tree.root, samples)
    return scores


async def with_other_callers(work: Work[T], items: Sequence[T]) -> list[Score]:
    """Do a step of `evaluate` in one batch for all concurrent callers, as `Log` does its writing."""
    tree, caller = _evaluating.get() or (None, Caller())
    if tree and caller.merger:
        return await caller.merger.submit(tree, items, work)
    return await work(items, lambda position, score: None)


def is_retry() -> bool:
    """Whether the call in progress brings samples that were scored before."""
    current = _evaluating.get()
    return current is not None and current[1].is_retry


def failure_causes(scores: Iterable[Score]) -> Iterator[int]:
    """An id for each failure that a run with fewer batch mates might avoid."""
    for score in scores:
        if score.status == "failed" and getattr(score.error, "worth_rerunning", True):
            yield id(score.error or score)  # from another process, only the shared score is left of it
        yield from failure_causes(score.parts.values())


def _prepared(tree: Tree, samples: Sequence[Sample]) -> Sequence[Sample]:
    """The samples with the reward's own settings applied."""
    if name := tree.reward.reference_column:
        samples = [replace(s, reference=column(s.info, name, s.reference)) for s in samples]
    if isinstance(prefill := tree.reward.prefill, str):
        assumed = _Assumed(prefill)
        samples = [
            replace(s, prefill=assumed) if s.prefill is None or isinstance(s.prefill, _Assumed) else s
            for s in samples
        ]
    for sample in samples:
        if isinstance(sample.info, Lacking):
            sample.info.refuse(sample, tree.traits, name)
    return samples


async def _evaluate_groups(tree: Tree, samples: Sequence[Sample], caller: Caller) -> list[Score]:
    size = tree.traits.group_size
    keys = [""] * len(samples) if size == "batch" else list(map(group_key, samples))
    # The groups run side by side, and a model inside should get them at once.
    with closing(Merger(lingers=False)) as own:

        async def evaluate(group: list[Sample]) -> list[Score]:
            async with with_ranks(join=False):  # the other ranks are busy with other groups
                return await _evaluate(tree, group, Caller(caller.merger or own, None, caller.is_retry))

        return await map_groups(evaluate, samples, keys, None if size == "batch" else size, _portable)


def _portable(sample: Sample) -> Sample:
    """Without the columns that cannot go to another rank, such as a live environment."""
    return replace(sample, info={key: value for key, value in sample.info.items() if _pickles(value)})


def _pickles(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True


async def _evaluate(tree: Tree, samples: Sequence[Sample], caller: Caller) -> list[Score]:
    outer = _evaluating.set((tree, caller))
    try:
        return _as_scores(tree.name, await tree.reward.evaluate(samples), len(samples))
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if isinstance(error, FatalError) or cancels_this_task(error):
            raise
        return [Score.failed(as_ordinary(error))] * len(samples)
    finally:
        _evaluating.reset(outer)


def _as_scores(name: str, results: Any, count: int) -> list[Score]:
    if isinstance(results, Mapping | set) or not isinstance(results, Iterable):
        raise RewardError(f"'{name}' returned {excerpt(results, 80)}, not a list of scores")
    if len(scores := [Score.of(result) for result in results]) != count:
        raise RewardError(f"'{name}' returned {len(scores)} scores for {count} samples")
    return scores
