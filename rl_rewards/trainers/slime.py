"""A reward function for slime's `--custom-rm-path`."""

import threading
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from rl_rewards.core.columns import ColumnReader, Missing
from rl_rewards.core.outcomes import outcomes, with_group_means
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import POLICY_TOKENS, Sample
from rl_rewards.core.tree import Node
from rl_rewards.errors import UsageError
from rl_rewards.rewards.served import compared_on_servers
from rl_rewards.runtime.loop import in_thread, run_async
from rl_rewards.trainers.limits import refuse_colocation, refuse_group_size, tree_for_adapter
from rl_rewards.trainers.reader import RolloutReader
from rl_rewards.trainers.scorer import SharedScorer
from rl_rewards.trainers.scores import ScoreConverter

_WAS_TRUNCATED = {"completed": False, "truncated": True}  # The keys are slime's statuses.


def slime_reward(reward: Reward, skipped: float | None = None) -> Callable[..., Awaitable[Any]]:
    """The async function for slime's `--custom-rm-path`, with or without `--group-rm`.

    A failure raises `RewardError`, which stops slime. Rewards that need groups, and masking, need
    `--group-rm`: a masked sample then gets its group's mean and is left out of the loss.

    Args:
        reward: The reward, such as `load("reward.yaml")`.
        skipped: The value of a skipped sample. Without it, such a sample is treated like a masked one.

    Example:
        >>> from rl_rewards import Verifier
        >>> from rl_rewards.trainers import slime_reward
        >>> custom_rm = slime_reward(Verifier())  # In my_reward.py: --custom-rm-path my_reward.custom_rm
    """
    adapter = _Adapter(tree_for_adapter(reward), skipped)

    async def custom_rm(args: Any, sample: Any, **_: Any) -> Any:
        if isinstance(sample, list):
            return await run_async(adapter.score(args, sample))
        (result,) = await run_async(adapter.score(args, [sample]))
        return result

    return custom_rm


class _Adapter:
    def __init__(self, root: Node, skipped: float | None) -> None:
        _check_tree(root)
        self._root, self._converter = root, ScoreConverter(root, skipped)
        self._scorer = SharedScorer(root.reward, _check_tree)
        self._columns = ColumnReader(root)
        self._texts: RolloutReader | None = None  # It needs the tokenizer that slime's arguments name.
        self._loading = threading.Lock()

    async def score(self, args: Any, rollouts: Sequence[Any]) -> list[Any]:
        has_group = bool(getattr(args, "group_rm", False))
        if self._root.widest_scope == "group":
            if not has_group:
                raise UsageError(f"{self._root.group_reward_kind} needs whole groups, so pass --group-rm.")
            refuse_group_size(self._root, len(rollouts), "--n-samples-per-prompt")
        samples, missing = await in_thread(self._read_all, args, rollouts)
        scores = await self._scorer.score(samples, missing)
        if has_group and await compared_on_servers(self._root) == "batch":
            raise UsageError(
                "the served reward compares a whole batch, but slime sends one group at a time. "
                "Compare by group, or remove it and use the trainer's own estimator."
            )

        values = [self._converter.value(score) for score in scores]
        if not has_group or any(score.status == "failed" for score in scores):
            values = [*self._converter.rewards(samples, scores)]
        for rollout, value in zip(rollouts, values, strict=True):
            if value is None:
                rollout.remove_sample = True
        # A removed sample's reward stays in its group's mean, so it must not move that.
        group = outcomes(self._root, samples, scores)
        values = [value or 0.0 for value in with_group_means(values, group, group)]

        key = getattr(args, "reward_key", None)
        if not key:
            return values
        parts = self._converter.metric_keys.values(scores)
        return [
            {**{name: parts[name][row] for name in parts}, key: value} for row, value in enumerate(values)
        ]

    def _read_all(self, args: Any, rollouts: Sequence[Any]) -> tuple[list[Sample], Missing]:
        with self._loading:
            texts = self._texts = self._texts or RolloutReader(
                self._root, tokenizer=getattr(args, "hf_checkpoint", None)
            )
        samples, missing = [], Missing()
        for rollout in rollouts:
            sample, missing_from_row = self._read(args, rollout, texts)
            samples.append(sample)
            missing = missing.union(missing_from_row)
        return samples, missing

    def _read(self, args: Any, rollout: Any, texts: RolloutReader) -> tuple[Sample, Missing]:
        # The response has its special tokens. With --apply-chat-template, the prompt is rendered text.
        text = texts.read_apart(rollout.prompt, rollout.response)
        row = dict(rollout.metadata or {})
        if rollout.label is not None or getattr(args, "label_key", None):
            row["label"] = rollout.label
        if rollout.multimodal_inputs and rollout.multimodal_inputs.get("images"):
            row["images"] = rollout.multimodal_inputs["images"]
        if rollout.response_length:
            row["completion_ids"] = rollout.tokens[-rollout.response_length :]
            # With that flag, the mask also hides what the policy wrote in an earlier step.
            if rollout.loss_mask and not getattr(args, "mask_offpolicy_in_partial_rollout", False):
                row[POLICY_TOKENS] = sum(rollout.loss_mask)
        source = "label" if "label" in row and not self._columns.named else None
        facts = {"prefill": text.prefill, "truncated": _WAS_TRUNCATED.get(rollout.status.value)}
        sample, missing = self._columns.sample(text.prompt, text.completion, row, source, **facts)
        return replace(sample, group=rollout.group_index), missing


def _check_tree(root: Node) -> None:
    refuse_colocation(root, "slime")
