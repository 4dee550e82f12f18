"""A reward class for ms-swift's `orms`."""

from collections.abc import Sequence
from typing import Any

from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Message
from rl_rewards.core.trl_call import score_for_trainer
from rl_rewards.trainers.limits import tree_for_adapter
from rl_rewards.trainers.scores import ScoreConverter


def swift_reward(reward: Reward, *, skipped: float | None = None) -> type:
    """A reward class for ms-swift. In a plug-in file, put it in `swift.rewards.orms` under a name of yours.

    ms-swift would train on a missing reward as 0, so a failed or masked sample raises `RewardError`.

    Args:
        reward: The reward.
        skipped: The value of a skipped sample. Without it such a sample is an error.

    Example:
        >>> from rl_rewards import Verifier
        >>> from rl_rewards.trainers import swift_reward
        >>> orm = swift_reward(Verifier())()  # ms-swift makes the instance, and calls it like this
        >>> chat = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}]
        >>> orm(["4"], messages=[chat], solution=["4"])
        [1.0]
    """
    converter = ScoreConverter(tree_for_adapter(reward), skipped)

    class SwiftReward:
        def __init__(self, args: Any = None, **_: Any) -> None:
            self.args = args

        def __call__(
            self, completions: Sequence[str], messages: Sequence[Sequence[Message]], **columns: Any
        ) -> list[float]:
            turns = columns.pop("response_token_ids", None)
            if turns and all(turns):
                columns["completion_ids"] = [[token for turn in row for token in turn] for row in turns]
            prompt_ids = columns.get("prompt_id")
            if "group" not in columns and prompt_ids and all(prompt_ids):
                # After the first turn a group's messages differ. The ids start again with each batch.
                step = getattr(columns.get("trainer_state"), "global_step", 0)
                columns["group"] = [f"{step}/{prompt_id}" for prompt_id in prompt_ids]
            prompts = [conversation[:-1] for conversation in messages]
            batch = score_for_trainer(reward, prompts, completions, columns, is_trl_call=False)
            return converter.rewards(batch.samples, batch.scores)

    SwiftReward.__name__ = reward.__name__  # ms-swift names its metrics after the class.
    return SwiftReward
