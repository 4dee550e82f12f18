"""The rewards that a trainer's way of calling rules out. Each is refused before it gives a wrong number."""

from collections.abc import Sequence

from rl_rewards.core.groups import split_groups
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.tree import Node, current_tree
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.rewards.functions.reward import check_shapes_are_set

OPENRLHF_ESTIMATOR = "--algo.advantage.estimator group_norm"


def tree_for_adapter(reward: object) -> Node:
    """Return the tree of the reward that an adapter was given, without loading anything."""
    if not isinstance(reward, Reward):
        raise UsageError(f"expected a Reward, such as load('reward.yaml'), not {excerpt(reward, 80)}")
    root = current_tree(reward)
    check_shapes_are_set(root)
    return root


def refuse_colocation(root: Node, trainer: str) -> None:
    for node in root.walk():
        if node.traits.borrows_gpu:
            raise UsageError(
                f"'{node.name}' has colocate=True, so it sleeps until the trainer leaves the GPU free. "
                f"{trainer} scores while it generates, so there is no gap to borrow. Remove colocate and "
                "keep the model resident in a fixed share of a GPU: engine: vllm, "
                "engine_args: {gpu_memory_utilization: 0.15}."
            )


def refuse_groups(root: Node, trainer: str, estimator: str) -> None:
    if root.widest_scope == "group":
        kind = root.group_reward_kind
        raise UsageError(
            f"{kind} needs whole groups, and {trainer} does not pass them to a reward. Remove {kind}; "
            f"to compare scores, use the trainer's own estimator: {estimator}. "
            "Or call it in a server: rl-rewards serve --group-size N."
        )


def refuse_broken_groups(root: Node, samples: Sequence[Sample]) -> None:
    """Refuse a request that would give a group reward a lone sample, or half a group."""
    if not samples:
        return
    group_sizes = [len(group) for group in split_groups(sample.group_key for sample in samples)]
    for wanted in {node.traits.group_size for node in root.walk() if node.scope == "group"}:
        multiple = wanted if isinstance(wanted, int) else 1
        for size in [len(samples)] if wanted == "batch" else group_sizes:
            if size >= 2 and size % multiple == 0:
                continue
            groups = f"groups of {multiple}" if multiple > 1 else "groups"
            found = "1 sample" if size == 1 else f"{size} samples"
            fix = f"remove it and use the trainer's own group estimator, {OPENRLHF_ESTIMATOR}"
            if wanted != "batch":
                found += " in a row for one prompt"
                fix = f"serve it with --group-size, the samples a prompt; or {fix}"
            raise UsageError(
                f"{root.group_reward_kind} needs whole {groups} in one request, but this one has only "
                f"{found}. From 0.9.1 on, OpenRLHF sends one sample a request: {fix}."
            )


def refuse_split_groups(root: Node, split_by: str) -> None:
    """Refuse to compare the samples of a request whose client holds only a share of their groups."""
    if root.widest_scope != "group":
        return
    kind = root.group_reward_kind
    fix = f"Move {kind} to the trainer's side"
    if all(node.traits.group_size != "batch" for node in root.walk()):
        fix += ", or serve it with --group-size, the samples a prompt"
    raise UsageError(
        f"{kind} compares samples, but a request may hold only some of them, because they are split by "
        f"{split_by}. {fix}."
    )


def refuse_group_size(root: Node, size: int, setting: str = "--group-size") -> None:
    """Refuse a reward that cannot work on `size` samples of one prompt at a time."""
    for node in root.walk():
        wanted = node.traits.group_size
        if wanted == "batch":
            raise UsageError(
                f"{root.group_reward_kind} compares a whole batch, but with {setting} it gets one group at "
                "a time. Compare by group, or remove it and use the trainer's own estimator."
            )
        if wanted and size % wanted:
            raise UsageError(
                f"{setting} {size} does not split into the group_size={wanted} of '{node.name}'. "
                "Set both to the trainer's samples a prompt."
            )
