"""The `reward_model` of TRL's PPO, which last shipped in TRL 1.12.0."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from rl_rewards.chat.tokenizers import load_tokenizer
from rl_rewards.core.call import Call, score_batch, start_for
from rl_rewards.core.columns import Missing, check_tree_inputs
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.tree import Node, started_tree
from rl_rewards.errors import UsageError, require
from rl_rewards.runtime.loop import run_sync
from rl_rewards.trainers.limits import refuse_groups, tree_for_adapter
from rl_rewards.trainers.reader import RolloutReader
from rl_rewards.trainers.references import Source
from rl_rewards.trainers.scores import ScoreConverter

if TYPE_CHECKING:
    from rl_rewards.trainers.ppo_module import Decoded

_ONLY_TOKEN_IDS = (
    "PPO passes only token ids. Pass references=: a file, a mapping from question to reference, "
    "or the data set's rows."
)


def ppo_reward_model(
    reward: Reward, tokenizer: Any, references: Source | None = None, *, skipped: float | None = None
) -> Any:
    """The `reward_model` for TRL's `PPOTrainer`: a module that decodes token ids and scores the text.

    A failed or masked sample raises `RewardError`. Rewards that need whole groups are refused.

    Args:
        reward: The reward, such as `load("reward.yaml")`.
        tokenizer: The policy's tokenizer, or its name.
        references: Where to find the reference and other columns by the question, since PPO passes only token
            ids: a file, a mapping from question to reference, or a data set's rows.
        skipped: The value of a skipped sample. PPO cannot skip, so without it such a sample is an error.

    Example:
        >>> from rl_rewards import Verifier
        >>> from rl_rewards.trainers import ppo_reward_model
        >>> policy, answers = "Qwen/Qwen2.5-0.5B-Instruct", {"What is 2 + 2?": "4"}
        >>> reward_model = ppo_reward_model(Verifier(), policy, answers)  # doctest: +SKIP
    """
    root = tree_for_adapter(reward)
    _check_tree(root)
    if references is None:
        if root.required_columns:
            raise UsageError(
                f"'{root.name}' needs the column '{root.required_columns[0]}', but {_ONLY_TOKEN_IDS}"
            )
        check_tree_inputs(root, [Sample("", "")], Missing(_ONLY_TOKEN_IDS))
    tokenizer = load_tokenizer(tokenizer)
    reader = RolloutReader(root, references, tokenizer)
    require("torch", "models")
    from rl_rewards.trainers.ppo_module import RewardAsModel

    return RewardAsModel(_TextScorer(reward, reader, ScoreConverter(root, skipped)), tokenizer)


def _check_tree(root: Node) -> None:
    refuse_groups(root, "TRL's PPO", "PPOConfig(whiten_rewards=True)")


@dataclass
class _TextScorer:
    reward: Reward
    reader: RolloutReader
    converter: ScoreConverter

    def __call__(self, rollouts: Sequence["Decoded"]) -> list[float]:
        samples = []
        for query, prompt, is_full in rollouts:
            # A plain prompt may go on after its question, by which the references know it.
            sample = self.reader.read(query, None if self.reader.splits_at_question(query) else prompt)
            samples.append(replace(sample, truncated=is_full and sample.truncated is not False))
        missing = self.reader.with_references(Missing(_ONLY_TOKEN_IDS))
        # The tree is checked again, because a `setup` may have added to it.
        _check_tree(started_tree(self.reward) or start_for(self.reward, samples, missing))
        scores = run_sync(score_batch(self.reward, samples, Call(missing)))
        return self.converter.rewards(samples, scores)
