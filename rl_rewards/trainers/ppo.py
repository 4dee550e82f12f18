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
    """The `reward_model` for TRL's `PPOTrainer`: a module that decodes token ids and scores the text.

    A failed or masked sample raises `RewardError`. Rewards that need whole groups are refused.

    Args:
        reward: The reward.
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
