"""The `reward_model` of TRL's PPO, which last shipped in TRL 1.12.0."""

from typing import Any

from rl_rewards.chat.tokenizers import load_tokenizer
from rl_rewards.core.columns import Need
from rl_rewards.core.reward import Reward
from rl_rewards.errors import UsageError, require
from rl_rewards.trainers.limits import refuse_groups, tree_of
from rl_rewards.trainers.numbers import Numbers
from rl_rewards.trainers.reader import RolloutReader
from rl_rewards.trainers.references import Source


def ppo_reward_model(
    reward: Reward, tokenizer: Any, references: Source | None = None, *, skipped: float | None = None
) -> Any:
    """A module with no parameters that decodes the policy's token ids and scores the text.

    `tokenizer` is the policy's. `references` is a file, a mapping from question to reference, or rows.
    """
    tree = tree_of(reward)
    refuse_groups(tree, "TRL's PPO", "PPOConfig(whiten_rewards=True)")
    if references is None and (tree.need("needs_reference") is Need.YES or tree.required_columns):
        raise UsageError(
            f"'{reward.__name__}' needs a reference or another column, and PPO passes only token ids. "
            "Pass references=: a file, a mapping from question to reference, or the data set's rows."
        )
    tokenizer = load_tokenizer(tokenizer)
    reader = RolloutReader(reward, references, tokenizer)
    require("torch", "models")
    from rl_rewards.trainers.ppo_module import RewardAsModel

    return RewardAsModel(reward, tokenizer, reader, Numbers(tree, skipped))
