"""The rewards that a trainer's way of calling rules out, refused before they give a wrong number."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from rl_rewards.core.groups import group_key
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.tree import Tree
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.runtime.groups import split_groups

OPENRLHF_ESTIMATOR = "--algo.advantage.estimator group_norm (--advantage_estimator before 0.10.2)"


def tree_of(reward: object) -> Tree:
    if not isinstance(reward, Reward):
        raise UsageError(f"expected a Reward, such as load('reward.yaml'), not {excerpt(reward, 80)}")
    return Tree(reward)


def refuse_sleeping(tree: Tree, trainer: str) -> None:
    for node in tree:
        if node.traits.borrows_gpu:
            raise UsageError(
                f"'{node.name}' has colocate=True, so it sleeps until the trainer leaves the GPU free. "
                f"{trainer} scores while it generates, so there is no gap to borrow. Remove colocate and "
                "keep the model resident in a fixed share of a GPU: engine: vllm, "
                "engine_args: {gpu_memory_utilization: 0.15}."
            )


def refuse_groups(tree: Tree, trainer: str, estimator: str) -> str:
    """Raise if the tree needs whole groups. Returns the error's text, for a child that `setup` adds."""
    message = (
        f"{{0}} needs whole groups, and {trainer} does not pass them to a reward. Remove {{0}}; "
        f"to compare scores, use the trainer's own estimator: {estimator}. "
        "Or call it in a server: rl-rewards serve --group-size N."
    )
    if tree.scope == "group":
        raise UsageError(message.format(tree.group_reward_kind()))
    return message


def as_consecutive_groups(samples: Sequence[Sample]) -> list[Sample]:
    """Make each run of one prompt and reference a group, under a name that no other request has."""
    request = uuid.uuid4().hex[:12]
    runs = enumerate(groupby(samples, group_key))
    return [replace(sample, group=f"{request}-{number}") for number, (_, run) in runs for sample in run]


def refuse_broken_groups(tree: Tree, samples: Sequence[Sample]) -> None:
    """A reward that compares would give zeros for these, or the statistics of half a group."""
    groups = [len(group) for group in split_groups(map(group_key, samples))]
    for wanted in {node.traits.group_size for node in tree if node.own_scope == "group" and samples}:
        multiple = wanted if isinstance(wanted, int) else 1
        for size in [len(samples)] if wanted == "batch" else groups:
            if size < 2 or size % multiple:
                whole = f"groups of {multiple}" if multiple > 1 else "groups"
                place = "" if wanted == "batch" else " in a row for one prompt"
                hold = "" if wanted == "batch" else "serve it with --group-size, the samples a prompt; or "
                raise UsageError(
                    f"{tree.group_reward_kind()} needs whole {whole} in one request, but this one has only "
                    f"{size} sample{'s' * (size > 1)}{place}. From 0.9.1 on, OpenRLHF sends one sample a "
                    f"request: {hold}remove it and use the trainer's own group estimator, "
                    f"{OPENRLHF_ESTIMATOR}."
                )


def refuse_group_size(tree: Tree, size: int) -> None:
    """For a server that scores `size` samples of one prompt at a time."""
    for node in tree:
        wanted = node.traits.group_size
        if wanted == "batch":
            raise UsageError(
                f"{tree.group_reward_kind()} compares a whole batch, but --group-size gives it one group at "
                "a time. Compare by group, or remove it and use the trainer's own estimator."
            )
        if wanted and size % wanted:
            raise UsageError(
                f"--group-size {size} does not split into the group_size={wanted} of '{node.name}'. "
                "Set both to the trainer's samples a prompt."
            )
