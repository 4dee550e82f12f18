"""A reward manager for verl, which is given the prompt, the token ids and the group."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rl_rewards.chat.tokenizers import Policy
from rl_rewards.core.columns import ColumnReader, Missing
from rl_rewards.core.markup import check_template
from rl_rewards.core.outcomes import failure_error
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import EVALUATION, Sample
from rl_rewards.core.score import Score
from rl_rewards.core.tree import Node, check_prefill_is_understood
from rl_rewards.errors import UsageError
from rl_rewards.plain import from_array, widen_floats
from rl_rewards.rewards.combine.tolerate import Tolerate
from rl_rewards.runtime.loop import run_async
from rl_rewards.trainers.limits import refuse_colocation, refuse_group_size, tree_for_adapter
from rl_rewards.trainers.scorer import SharedScorer
from rl_rewards.trainers.scores import ScoreConverter
from rl_rewards.trainers.verl_groups import MAX_WAITING, Groups, owner_of
from rl_rewards.trainers.verl_run import LeftOut, is_validation_group, stopping_the_run_on_error

_GROUND_TRUTH = "reward_model.ground_truth"
# These say how to run a rollout or repeat what the sample holds, and a tool's settings may hold a secret.
_NOT_COLUMNS = {
    *("prompt", "raw_prompt", "uid", "global_steps", "prompt_len", "response_len", "dummy_tensor"),
    *("tools_kwargs", "interaction_kwargs", "multi_modal_inputs", "tool_extra_fields", "__num_turns__"),
}


def verl_reward_manager(reward: Reward, skipped: float | None = None) -> type:
    """The class for verl's `reward.reward_manager`. A config that works under TRL works here unchanged.

    A masked or skipped sample is left out of training. A failure stops the run.

    Args:
        reward: The reward, such as `load("reward.yaml")`.
        skipped: The value of a skipped sample. Without it, such a sample is left out, or is an error
            with `trainer.use_v1=False`.

    Example:
        >>> from rl_rewards import Verifier
        >>> from rl_rewards.trainers import verl_reward_manager
        >>> RewardManager = verl_reward_manager(Verifier())  # doctest: +SKIP
    """
    root = tree_for_adapter(reward)
    refuse_colocation(root, "verl")
    check_prefill_is_understood(root)
    from verl.experimental.reward_loop.reward_manager.base import RewardManagerBase

    class RewardManager(RewardManagerBase):
        def __init__(self, config: Any, tokenizer: Any, compute_score: Any = None, **_: Any) -> None:
            super().__init__(config, tokenizer, compute_score)
            with stopping_the_run_on_error():
                self._worker = _Worker(root, skipped, config, tokenizer)

        async def run_single(self, data: Any) -> dict[str, Any]:
            return await self._worker.answer(data)

    return RewardManager


class _Worker:
    """Scores the rollouts that come to one of verl's reward workers."""

    def __init__(self, root: Node, skipped: float | None, config: Any, tokenizer: Any) -> None:
        self._root, self._config, self._tokenizer = root, config, tokenizer
        self._can_leave_out = bool(config.trainer.get("use_v1"))
        self._check_tree(root)
        self._scorer = SharedScorer(root.reward, self._check_tree)
        self._converter = ScoreConverter(root, skipped)
        self._reader = ColumnReader(root)
        rollout = config.actor_rollout_ref.rollout
        self._sample_groups, self._value_groups = Groups(rollout.n), Groups(rollout.n)
        # A server may mask a sample too.
        self._may_mask = self._can_leave_out and any(
            _masks(node) or node.traits.needs_prefill is None for node in root.walk()
        )
        # Asking verl's queue takes time, so it is done only for a log, or for a server that may keep one.
        self._marks_evaluation = self._can_leave_out and any(
            node.traits.records or node.traits.needs_prefill is None for node in root.walk()
        )

        options = dict(config.data.get("apply_chat_template_kwargs") or {})
        template = config.actor_rollout_ref.model.get("custom_chat_template")
        self._policy = Policy(tokenizer, {"chat_template": template, **options}, root.all_tags)
        check_template(root, self._policy.render, has_tools=rollout.multi_turn.enable)

    async def answer(self, data: Any) -> dict[str, Any]:
        needs_group = self._root.widest_scope == "group"
        with stopping_the_run_on_error():
            group = str(data.non_tensor_batch["uid"][-1])
            owner = (
                owner_of(group, self._config.reward.num_workers) if needs_group or self._may_mask else None
            )
            if owner is None:
                try:
                    sample, missing = self._read(data, group)
                    if self._marks_evaluation and await asyncio.to_thread(is_validation_group, group):
                        sample = replace(sample, info={**sample.info, EVALUATION: True})
                    return await self._score(sample, missing, needs_group)
                except LeftOut:
                    raise
                except Exception:
                    self._value_groups.give_up(group)
                    raise
        return await owner.compute_score.remote(data)  # The owner deals with any error of its own.

    async def _score(self, sample: Sample, missing: Missing, needs_group: bool) -> dict[str, Any]:
        async def score_all(samples: Sequence[Sample]) -> list[Score]:
            return await run_async(self._scorer.score(samples, missing))

        if needs_group:
            score = await self._sample_groups.score_together(sample, score_all)
        else:
            (score,) = await score_all([sample])
        if score.status == "failed":
            raise failure_error(self._root.name, [sample], [score])

        value = self._converter.value(score)
        if not self._can_leave_out:
            (value,) = self._converter.rewards([sample], [score])
        elif self._may_mask:
            group = str(sample.group)
            # A group in validation has another size, and no advantages.
            if value is not None or not await asyncio.to_thread(is_validation_group, group):
                value = await self._value_groups.value_to_train_on(group, value)
        if value is None:
            raise LeftOut(f"'{self._root.name}' {score.status} a sample, which is left out: {score.reason}")
        parts = {name: values[0] for name, values in self._converter.metric_keys.values([score]).items()}
        extra = {"score": value, "rate/truncated": float(bool(sample.truncated)), **parts}
        return {"reward_score": value, "reward_extra_info": extra}

    def _read(self, data: Any, group: str) -> tuple[Sample, Missing]:
        """Return the sample for a rollout. Of several sequences, verl scores the last."""
        fields = {name: _as_column(name, values[-1]) for name, values in data.non_tensor_batch.items()}
        prompt = fields["raw_prompt"]
        prompt_ids = data.batch["prompts"][-1][: fields["prompt_len"]].tolist()
        ids = data.batch["responses"][-1][: fields["response_len"]].tolist()
        prefill, tags = self._policy.opening_in(prompt, self._tokenizer.decode(prompt_ids))
        has_ended = self._policy.ends_turn(ids)
        completion = self._tokenizer.decode(ids[:-1] if has_ended else ids)
        truncated = not has_ended and len(ids) >= self._config.actor_rollout_ref.rollout.response_length

        row = {name: value for name, value in fields.items() if name not in _NOT_COLUMNS}
        has_ground_truth = (
            isinstance(row.get("reward_model"), Mapping) and "ground_truth" in row["reward_model"]
        )
        source = _GROUND_TRUTH if has_ground_truth and not self._reader.named else None
        facts = {"prefill": prefill, "tags": tags.as_setting(), "truncated": truncated}
        sample, missing = self._reader.sample(prompt, completion, row, source, **facts)
        # verl's own managers offer these entries as columns. They come last, since none is the reference.
        entries = {**(row.get("extra_info") or {}), **(fields.get("tool_extra_fields") or {})}
        entries = {
            name: _as_column(name, value) for name, value in entries.items() if name not in _NOT_COLUMNS
        }
        info = {**entries, **sample.info, "completion_ids": ids, "step": fields.get("global_steps")}
        return replace(sample, group=group, info=info), missing

    def _check_tree(self, root: Node) -> None:
        """Refuse a mode of verl in which the reward would not be called, or an error would go unnoticed."""
        config = self._config
        refuse_colocation(root, "verl")
        if config.reward.reward_model.enable or config.reward.custom_reward_function.path:
            raise UsageError(
                "verl's own reward_model or custom_reward_function is set, and this manager uses neither. "
                "Remove them, and put a RewardModel or as_reward(style='verl') in the reward."
            )
        if self._can_leave_out:
            _check_sampler(config.trainer.v1.sampler.get("custom_sampler"))
        elif any(map(_masks, root.walk())):
            raise UsageError(
                "with trainer.use_v1=False, verl cannot leave a masked sample out. Give Tolerate a fallback."
            )
        if root.widest_scope == "group":
            _check_groups_can_form(root, config)


def _as_column(name: str, value: Any) -> Any:
    """Return a field as Python's own values. A picture's tensors are no column, and too large to widen."""
    return from_array(value if name in _NOT_COLUMNS else widen_floats(value))


def _masks(node: Node) -> bool:
    return isinstance(node.reward, Tolerate) and node.reward.fallback is None


def _check_sampler(sampler: Any) -> None:
    if not (sampler and sampler.get("path")):
        return
    from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
    from verl.utils.import_utils import load_extern_object

    method = "_sync_metadata_from_transfer_queue"
    if getattr(load_extern_object(sampler.path, sampler.name), method, None) is not getattr(
        ReplayBuffer, method
    ):
        raise UsageError(
            "a failure stops the run through verl's ReplayBuffer, so a custom_sampler must inherit its "
            f"{method}. Make it do so, or set trainer.use_v1=False."
        )


def _check_groups_can_form(root: Node, config: Any) -> None:
    rollout, kind = config.actor_rollout_ref.rollout, root.group_reward_kind
    refuse_group_size(root, rollout.n, "actor_rollout_ref.rollout.n")
    validates = config.trainer.val_before_train or config.trainer.test_freq > 0
    if validates and rollout.val_kwargs.n != rollout.n:
        raise UsageError(
            f"{kind} needs whole groups in validation too. Set actor_rollout_ref.rollout.val_kwargs.n="
            f"{rollout.n}, or turn validation off with trainer.val_before_train=False trainer.test_freq=-1."
        )
    if validates and not config.data.get("val_batch_size"):
        raise UsageError(
            f"{kind} makes samples wait for their group, so set data.val_batch_size to bound them."
        )
    prompts = max(config.data.train_batch_size, config.data.val_batch_size if validates else 0)
    # A sample waits both at the worker that got it and at its group's.
    # The load is uneven, so half of the room is kept free.
    needed = -(-4 * prompts * rollout.n // MAX_WAITING)
    if config.reward.num_workers < needed:
        raise UsageError(
            f"{kind} makes samples wait for their group, and a reward worker can hold only {MAX_WAITING}. "
            f"For batches of {prompts} prompts, set reward.num_workers={needed} or more."
        )
