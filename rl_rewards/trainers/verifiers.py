"""A reward function for verifiers, and so for prime-rl."""

import math
from collections.abc import Awaitable, Callable
from typing import Any

from rl_rewards.core.columns import ColumnReader, Missing
from rl_rewards.core.outcomes import failure_error
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import POLICY_TOKENS, Sample
from rl_rewards.core.score import walk_parts
from rl_rewards.core.tree import Node
from rl_rewards.errors import RewardError
from rl_rewards.runtime.loop import run_async
from rl_rewards.trainers.limits import refuse_colocation, refuse_groups, tree_for_adapter
from rl_rewards.trainers.scorer import SharedScorer

# Every task has these fields, which say how to run it. Its `image` is a container's, and no picture.
_NOT_COLUMNS = {
    *("prompt", "system_prompt", "image", "workdir", "agent_user", "skills", "timeout", "resources"),
    *("network_allow", "network_block", "artifacts", "artifact_max_bytes"),
}


def verifiers_reward(reward: Reward) -> Callable[..., Awaitable[float]]:
    """The async function that a verifiers task names as `rewards.NAME.fn`. Parts become the trace's metrics.

    A failed, masked or skipped sample raises `RewardError`, so its trace has an error and is not trained on.
    Rewards that need whole groups are refused.

    Args:
        reward: The reward, such as `load("reward.yaml")`.

    Example:
        >>> from rl_rewards import Verifier
        >>> from rl_rewards.trainers import verifiers_reward
        >>> correct = verifiers_reward(Verifier())
    """
    root = tree_for_adapter(reward)
    _check_tree(root)
    scorer, reader = SharedScorer(reward, _check_tree), ColumnReader(root)

    async def score_trace(task: Any, trace: Any) -> float:
        sample, missing = _read(reader, task, trace)
        (score,) = await run_async(scorer.score([sample], missing))
        if score.status == "failed":
            raise failure_error(root.name, [sample], [score])
        if score.value is None:
            raise RewardError(f"'{root.name}' {score.status} a sample, which is left out: {score.reason}")
        for path, part in walk_parts(score):
            if part.value is not None:
                trace.record_metric(f"{root.name}/{path}", part.value)
        for name, value in root.gauges().items():
            if not math.isnan(value):
                trace.record_metric(f"{root.name}/{name}", value)
        return score.value

    score_trace.__name__ = root.name  # verifiers names the reward after its function.
    return score_trace


def _read(reader: ColumnReader, task: Any, trace: Any) -> tuple[Sample, Missing]:
    """Return the sample for a trace's last branch. The prompt is what precedes the first sampled message."""
    nodes = trace.branches[-1].nodes if trace.branches else []
    start = next((index for index, node in enumerate(nodes) if node.sampled), len(nodes))
    messages = [node.message.model_dump(exclude_none=True, exclude={"provider_state"}) for node in nodes]
    for message in messages:
        message.setdefault("content", "")

    row = task.model_dump(exclude=_NOT_COLUMNS)
    if nodes and nodes[0].tools:
        row.setdefault("tools", [tool.model_dump(exclude_none=True) for tool in nodes[0].tools])
    ids = [token for node in nodes[start:] for token in node.token_ids]
    if ids:  # Only a training run has them.
        row |= {"completion_ids": ids, POLICY_TOKENS: sum(sum(node.mask) for node in nodes[start:])}
    # The limit on turns counts as truncation there, although the last reply is whole.
    was_cut = any(call.finish_reason == "length" for call in trace.calls[-1:])
    truncated = was_cut or (trace.is_truncated and trace.stop_condition != "max_turns")
    return reader.sample(messages[:start], messages[start:], row, truncated=truncated)


def _check_tree(root: Node) -> None:
    refuse_groups(root, "verifiers", "that of prime-rl's algorithm")
    refuse_colocation(root, "verifiers")
