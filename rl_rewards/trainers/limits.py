"""The rewards that a trainer's way of calling rules out, refused before they give a wrong number."""

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from rl_rewards.compose.normalize import Normalize
from rl_rewards.core.groups import group_key, split_groups
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError

OPENRLHF_ESTIMATOR = "--algo.advantage.estimator group_norm (--advantage_estimator before 0.10.2)"


def refuse_sleeping(reward: Reward, trainer: str) -> None:
    for node in reward._walk():
        if getattr(node, "colocate", False):
            raise UsageError(
                f"'{node.__name__}' has colocate=True, so it sleeps until the trainer leaves the GPU free. "
                f"{trainer} scores while it generates, so there is no gap to borrow. Remove colocate and "
                "keep the model resident in a fixed share of a GPU: engine: vllm, "
                "engine_args: {gpu_memory_utilization: 0.15}."
            )


def refuse_normalize(reward: Reward, trainer: str, estimator: str) -> None:
    if reward._needs_groups:
        raise UsageError(
            f"Normalize needs whole groups, and {trainer} does not pass them to a reward. Remove Normalize "
            f"and use the trainer's own estimator: {estimator}."
        )


def as_consecutive_groups(samples: Sequence[Sample]) -> list[Sample]:
    """Make each run of one prompt and reference a group, under a name that no other request has."""
    request = uuid.uuid4().hex[:12]
    runs = enumerate(groupby(samples, group_key))
    return [replace(sample, group=f"{request}-{number}") for number, (_, run) in runs for sample in run]


def refuse_broken_groups(reward: Reward, samples: Sequence[Sample]) -> None:
    """`Normalize` would give zeros for these, or the statistics of half a group."""
    groups = [len(group) for group in split_groups(map(group_key, samples))]
    for node in reward._walk():
        if isinstance(node, Normalize) and samples:
            _refuse_sizes(node, groups if node.by == "group" else [len(samples)])


def _refuse_sizes(node: Normalize, sizes: Iterable[int]) -> None:
    group_size = node.group_size if node.by == "group" else None
    for size in sizes:
        if size < 2 or size % (group_size or 1):
            whole = f"groups of {group_size}" if group_size else "groups"
            place = " in a row for one prompt" if node.by == "group" else ""
            found = f"only {size} sample{'s' * (size > 1)}{place}"
            raise UsageError(
                f"Normalize needs whole {whole} in one request, but this one has {found}. From 0.9.1 on, "
                "OpenRLHF sends one sample a request: remove Normalize and use the trainer's own group "
                f"estimator, {OPENRLHF_ESTIMATOR}."
            )
