"""Running a tree. Every trainer, route and command calls `score_batch`, and `run` runs each node."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from rl_rewards.chat.simple import find_cues
from rl_rewards.chat.thinking import THINK
from rl_rewards.core.columns import (
    ABSENT,
    NOTHING_MISSING,
    Missing,
    apply_settings,
    check_inputs,
    check_tree_inputs,
    column,
    split_by_picklable,
)
from rl_rewards.core.groups import digest, map_groups
from rl_rewards.core.metrics import TrainerLogs
from rl_rewards.core.outcomes import check_skips, outcomes
from rl_rewards.core.sample import Sample, cache_cues, prompt_images, read, with_markup
from rl_rewards.core.score import Score
from rl_rewards.core.tree import Node, build, check_prefill, ensure_setup, start
from rl_rewards.errors import FatalError, RewardError, UsageError, describe, excerpt
from rl_rewards.runtime.batcher import Batchers, Deliver
from rl_rewards.runtime.loop import CallersThread, as_ordinary, cancels_this_task, in_thread
from rl_rewards.runtime.ranks import Ranks

if TYPE_CHECKING:
    from rl_rewards.core.reward import Reward

T = TypeVar("T")

SET_PREFILL = (
    'If the chat template opens the thinking, set prefill (--prefill) to that text, as in prefill="<think>". '
    'If the template opens nothing, set prefill="".'
)


class Call(NamedTuple):
    """What is true of one call, at one place in the tree."""

    missing: Missing = NOTHING_MISSING
    is_trl_call: bool = False  # The completions have the shape that functions written for TRL expect.
    is_retry: bool = False  # The samples were scored before, in a call that gave the client no reward.
    split_by: str = ""  # This names a reward above, such as Gate, that passes on only a share of a group.
    trainer_logs: TrainerLogs | None = None
    batchers: Batchers[Score] | None = None  # They merge this call's work with that of concurrent callers.
    ranks: Ranks | None = None  # A node that syncs ranks gets them with its own turn. None means alone.
    node: Node | None = None  # This is the reward whose `evaluate` is running.
    samples: Sequence[Sample] = ()  # These are the samples that it was given.
    callers_thread: CallersThread | None = None  # This is the trainer's thread, which waits for the call.
    has_other_ranks: bool = False  # The call will end with an exchange between the trainer's ranks.
    logs: tuple[Path, ...] = ()  # These are the files of the `Log`s above this place.

    def portable(self) -> Call:
        """Return the facts that hold in another process too."""
        return Call(self.missing, self.is_trl_call, self.is_retry, self.split_by)


PLAIN_CALL = Call()
current_call: ContextVar[Call] = ContextVar("current_call", default=PLAIN_CALL)


async def score_batch(
    reward: Reward, samples: Sequence[Sample], call: Call = PLAIN_CALL, *, allow_partial_skips: bool = False
) -> list[Score]:
    """Score samples in a call of their own. Await it on the shared loop."""
    root = reward._reward_lifetime.root or await in_thread(start_for, reward, samples, call.missing)
    if call.missing.reference or call.missing.prompt or root.reads_columns:
        check_tree_inputs(root, samples, call.missing)
    if root.lacks_prefill:
        _check_prefill_is_known(root, samples)
    scores = await run(root, samples, call)
    if not allow_partial_skips and any(map(_has_skips, scores)):
        check_skips(root.name, outcomes(root, samples, scores))
    return scores


def start_for(reward: Reward, samples: Sequence[Sample], missing: Missing = NOTHING_MISSING) -> Node:
    """Start a reward for its first call. Bad input is refused first, because a model takes long to load."""
    check_tree_inputs(build(reward), samples, missing)
    return start(reward)


async def score_in_call(reward: Reward, samples: Sequence[Sample]) -> list[Score]:
    """Continue the call in progress if a reward's `evaluate` awaits this, and otherwise begin a new call."""
    call = current_call.get()
    if call.node is None:
        return await score_batch(reward, samples) if samples else []
    node = call.node.descendants.get(id(reward))
    if node is None:
        node = await _start_unlisted_child(reward, call.node)
        call = call._replace(batchers=None)  # The child may be made anew for each call.
    return await run(node, samples, call)


async def run(node: Node, samples: Sequence[Sample], call: Call) -> list[Score]:
    """Give a reward the samples that its scope promises, and return its scores."""
    if not samples and not node.syncs_ranks:
        return []
    if call.batchers and node.can_merge:
        return await _run_merged(node, samples, call, call.batchers)

    given = samples
    if node.reads_columns or node.prefill is not None or node.reward.tags:
        samples = apply_settings(node, samples)
    if call.missing.reference or call.missing.prompt or node.reads_columns:
        check_inputs(node, samples, call.missing)
    if not node.syncs_ranks:
        return await evaluate(node, samples, call)

    with (call.ranks or Ranks()).take_turn(node.path) as ranks:
        if node.widest_scope != "group":
            return await evaluate(node, samples, call._replace(ranks=ranks))
        kept, dropped = _prompts_passed_on(node, given, call)
        _check_groups_are_whole(node, call, kept & dropped)
        run_node = _evaluate_groups if node.scope == "group" else evaluate
        scores = await run_node(node, samples, call._replace(ranks=ranks))
        if ranks.size > 1 and call.node:
            # One rank may have dropped all that it holds of a group, and another none.
            # This exchange comes last, so that no rank waits for the others before it scores.
            all_kept, all_dropped = zip(*await ranks.all_gather((kept, dropped)), strict=True)
            _check_groups_are_whole(node, call, set().union(*all_kept) & set().union(*all_dropped))
        return scores


async def evaluate(node: Node, samples: Sequence[Sample], call: Call) -> list[Score]:
    """Call the reward's `evaluate`. An exception fails the samples, unless it is a `FatalError`."""
    # Another parent may have closed a child that the two share.
    if not node.reward._reward_lifetime.is_set_up:
        await in_thread(ensure_setup, node.reward)
    if node.traits.makes_samples and node.traits.needs_reference is not None:
        # The reward has declared what its samples are made from, and that has been checked.
        call = call._replace(missing=Missing(reference_source=call.missing.reference_source))
    if node.traits.log_path:
        call = call._replace(logs=(*call.logs, node.traits.log_path))
    if node.traits.divides == "groups":
        call = call._replace(split_by=node.kind)
    token = current_call.set(call._replace(node=node, samples=samples))
    began = time.perf_counter()
    try:
        pending = node.reward.evaluate(samples)
        if not inspect.isawaitable(pending):
            raise UsageError(f"'{node.name}' has a plain `def evaluate`. Write `async def evaluate`.")
        results = await pending
        if isinstance(results, Mapping | set) or not isinstance(results, Iterable):
            raise RewardError(f"'{node.name}' returned {excerpt(results, 80)}, not a list of scores")
        scores = [result if type(result) is Score else Score.of(result) for result in results]
        if len(scores) != len(samples):
            raise RewardError(f"'{node.name}' returned {len(scores)} scores for {len(samples)} samples")
        return scores
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if isinstance(error, FatalError) or cancels_this_task(error):
            raise
        return [Score.failed(as_ordinary(error))] * len(samples)
    finally:
        current_call.reset(token)
        if call.trainer_logs:
            spans = call.trainer_logs.spans
            spans[node] = (min(began, spans.get(node, (began,))[0]), time.perf_counter())


def is_retry() -> bool:
    """In `evaluate`, tell whether the server has scored these samples before and their client asks again.

    A reward that keeps a count, as `Tolerate` does of failures, uses it to count each sample once.

    Example:
        >>> from rl_rewards import Reward, Sample, is_retry
        >>> class Counting(Reward):
        ...     seen = 0
        ...
        ...     async def evaluate(self, samples):
        ...         if not is_retry():
        ...             self.seen += len(samples)
        ...         return [0.0] * len(samples)
        >>> reward = Counting()
        >>> _ = reward.score([Sample("Hi", "Hello")])
        >>> reward.seen
        1
    """
    return current_call.get().is_retry


def current_ranks() -> Ranks:
    """Return the ranks that share the call in progress. Only a reward that syncs ranks may use them."""
    return current_call.get().ranks or Ranks()


def _has_skips(score: Score) -> bool:
    return score.status == "skipped" or any(map(_has_skips, score.parts.values()))


def _check_prefill_is_known(root: Node, samples: Sequence[Sample]) -> None:
    """Refuse a reply with no tags once another reply has shown that the template opens the thinking.

    Such a reply is either an answer or a draft that was cut off, and only the prefill can tell which.
    """
    lifetime = root.reward._reward_lifetime
    unknown = [sample for sample in samples if sample.prefill is None]
    if root.all_tags.thinking:
        unknown = [with_markup(sample, None, root.all_tags) for sample in unknown]
    if not lifetime.saw_unopened_thinking and any(map(closes_unopened_thinking, unknown)):
        lifetime.saw_unopened_thinking = True
    if lifetime.saw_unopened_thinking:
        for sample in unknown:
            if may_be_draft(sample):
                raise unknown_prefill(root, sample)


def closes_unopened_thinking(sample: Sample) -> bool:
    """Tell whether a reply shows that its template opened thinking which nobody told us of."""
    text = sample.completion
    if isinstance(text, str) and sample.tags is None:
        # Most strings can be ruled out without the full reading, which the reward may never need.
        if text.startswith(THINK.open):
            return False
        cues = find_cues(text)
        cache_cues(sample, cues)  # A later `read` need not search the text again.
        if not cues:
            return False
    return read(sample).closes_unopened_thinking


def may_be_draft(sample: Sample) -> bool:
    """Tell whether a reply with no known prefill could be thinking that was cut off."""
    return sample.truncated is not False and read(sample).may_be_draft


def unknown_prefill(root: Node, sample: Sample) -> UsageError:
    return UsageError(
        f"'{root.name}' was given a reply that closes thinking which it never opened. So a reply with "
        f"no tags, such as {excerpt(sample.completion, 80)}, may be a draft that was cut off. {SET_PREFILL}"
    )


async def _start_unlisted_child(reward: Reward, parent: Node) -> Node:
    """Start a child that the search of its parent's attributes missed, such as one in a closure."""
    node = reward._reward_lifetime.root or build(reward)
    if not node.syncs_ranks:
        node = reward._reward_lifetime.root or await in_thread(start, reward)
    if node.syncs_ranks:
        need = "whole groups" if node.widest_scope == "group" else "the trainer's GPU"
        raise UsageError(
            f"{node.group_reward_kind} needs {need}, so it must be known before the first call, but "
            f"'{parent.name}' does not list it. Keep it in an attribute that `__init__` or `setup` sets, "
            "by itself or in a list, a dict or a dataclass."
        )
    for inner in node.walk():
        check_prefill(inner.reward, parent.prefill)
    return node


# Merging the work of concurrent callers.


def _run_merged(
    node: Node, samples: Sequence[Sample], call: Call, batchers: Batchers[Score]
) -> Awaitable[list[Score]]:
    shared = call.portable()._replace(trainer_logs=call.trainer_logs, callers_thread=call.callers_thread)

    async def run_batch(batch: Sequence[Sample], deliver: Deliver[Score]) -> list[Score]:
        batchers.on_batch(len(batch))
        return await run(node, batch, shared)

    return batchers.submit((node, call.portable()), run_batch, samples)


async def merge_with_other_callers(
    work: Callable[[Sequence[T], Deliver[Score]], Awaitable[list[Score]]], items: Sequence[T]
) -> list[Score]:
    """Do one step of `evaluate` in a batch with concurrent callers, as `RemoteReward` sends its requests."""
    call = current_call.get()
    if call.batchers is None:
        return await work(items, lambda position, score: None)
    return await call.batchers.submit((call.node, call.portable(), "step"), work, items)


def failure_causes(scores: Iterable[Score]) -> Iterator[int]:
    """Yield an id for each failure that a run with fewer batch mates might avoid."""
    for score in scores:
        if score.status == "failed" and getattr(score.error, "worth_rerunning", True):
            yield id(score.error or score)  # A score from another process has lost its error.
        if score.parts:
            yield from failure_causes(score.parts.values())


# Whole groups.


async def _evaluate_groups(node: Node, samples: Sequence[Sample], call: Call) -> list[Score]:
    size = node.traits.group_size
    keys = [""] * len(samples) if size == "batch" else [sample.group_key for sample in samples]
    # The groups run side by side, and a model inside should get them in one batch.
    batchers = call.batchers or Batchers(failure_causes, lingers=False)
    # A group is scored without the other ranks, which are busy with other groups.
    group_call = call._replace(batchers=batchers, ranks=None)
    try:
        return await map_groups(
            lambda group: evaluate(node, group, group_call._replace(ranks=Ranks())),
            samples,
            keys,
            size=None if size == "batch" else size,
            ranks=call.ranks or Ranks(),
            for_other_rank=lambda sample: _drop_unpicklable_columns(sample, node),
        )
    finally:
        if batchers is not call.batchers:
            batchers.cancel()


def _drop_unpicklable_columns(sample: Sample, node: Node) -> Sample:
    """Prepare a sample for another rank, which cannot be sent a live object such as an environment."""
    info, errors = split_by_picklable(sample.info)
    for name in [*node.columns, *node.reference_columns] if errors else ():
        if column(info, name) is ABSENT and column(sample.info, name) is not ABSENT:
            raise UsageError(
                f"'{node.name}' reads the column '{name}', but a group is split over ranks and that column "
                f"cannot be sent: {describe(errors.get(name) or errors[name.partition('.')[0]])}. "
                "Make it picklable, or give each rank whole groups."
            )
    return replace(sample, info=info)


def _prompts_passed_on(node: Node, samples: Sequence[Sample], call: Call) -> tuple[set[str], set[str]]:
    """Return the prompts of which the parent passed samples on, and those of which it held some back."""
    parent = call.node
    if parent is None or parent.traits.makes_samples or parent.traits.divides:
        return set(), set()
    passes_all = len(samples) >= len(call.samples)
    if passes_all and (call.ranks is None or call.ranks.size == 1):
        return set(), set()
    compares_batch = any(inner.traits.group_size == "batch" for inner in node.walk())

    def key(sample: Sample) -> str:
        if compares_batch:
            return ""
        # The reference is no part of this key, because a parent may supply its own.
        return digest([sample.prompt, *prompt_images(sample)]) if sample.group is None else sample.group_key

    held = Counter(map(key, call.samples))
    passed = held if passes_all else Counter(map(key, samples))
    return set(passed), set(held - passed)


def _check_groups_are_whole(node: Node, call: Call, split_prompts: set[str]) -> None:
    if split_prompts and call.node:
        raise UsageError(
            f"{node.group_reward_kind} needs whole groups, but '{call.node.name}' passed on only some "
            "samples of one. Move it outside that filter. If the filter never splits a group, "
            'declare that with Traits(divides="batch").'
        )
