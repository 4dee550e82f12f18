"""A reward class for ms-swift's `orms`."""

from collections.abc import Mapping, Sequence
from typing import Any

from rl_rewards.core.groups import digest
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import POLICY_TOKENS, Message, Text
from rl_rewards.core.tree import current_tree
from rl_rewards.core.trl_call import score_for_trainer
from rl_rewards.core.trl_trainer import find_trainer
from rl_rewards.trainers.limits import tree_for_adapter
from rl_rewards.trainers.scores import ScoreConverter


def swift_reward(reward: Reward, *, skipped: float | None = None) -> type:
    """A reward class for ms-swift. In a plug-in file, put it in `swift.rewards.orms` under a name of yours.

    A failure raises `RewardError`. ms-swift cannot leave a sample out, so a masked one gets the mean of its
    group's other scores, with which it neither wins nor loses.

    Args:
        reward: The reward, such as `load("reward.yaml")`.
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
            trainer = find_trainer(columns) if columns.get("trainer_state") else None
            token_ids = columns.pop("response_token_ids", None) or [[]] * len(messages)
            turns = [_as_turns(ids) for ids in token_ids]
            if all(turns):
                columns["completion_ids"] = [[token for turn in row for token in turn] for row in turns]
                columns[POLICY_TOKENS] = list(map(len, columns["completion_ids"]))
            if "group" not in columns and not (trainer and trainer.groups(len(messages), 0)):
                columns["group"] = _groups_by_prompt(columns, len(messages))
            prompts, replies = (
                zip(*map(_split, messages, map(len, turns)), strict=True) if messages else ((), ())
            )

            batch = score_for_trainer(reward, prompts, replies, columns, is_trl_call=False, trainer=trainer)
            for sample, score in zip(batch.samples, batch.scores, strict=True):
                if score.status == "skipped":
                    converter.rewards([sample], [score])  # It raises unless `skipped` gives a value.
            values = batch.with_group_means(current_tree(reward), list(map(converter.value, batch.scores)))
            return [value or 0.0 for value in values]  # If a whole group is masked, its members tie.

    SwiftReward.__name__ = reward.__name__  # ms-swift names its metrics after the class.
    return SwiftReward


def _as_turns(ids: Sequence[Any] | None) -> Sequence[Sequence[int]]:
    """Return a rollout's token ids by turn. They come so from a scheduler, and flat from a single turn."""
    if not ids:
        return []
    return [ids] if isinstance(ids[0], int) else ids


def _split(conversation: Sequence[Message], turn_count: int) -> tuple[Text, Text]:
    """Return the prompt, and the policy's turns with what came between them. One turn is given as text."""
    own = [position for position, message in enumerate(conversation) if message["role"] == "assistant"]
    if turn_count <= 1 or len(own) <= 1:
        return conversation[:-1], conversation[-1]["content"]
    start = own[-turn_count:][0]
    return conversation[:start], conversation[start:]


def _groups_by_prompt(columns: Mapping[str, Any], count: int) -> list[str | None]:
    """A `prompt_id` goes by the text alone, so problems with other pictures share one."""
    step = getattr(columns.get("trainer_state"), "global_step", 0)
    media = [columns[name] for name in ("images", "videos", "audios") if name in columns]
    groups = []
    for position, prompt_id in enumerate(columns.get("prompt_id") or [None] * count):
        shown = digest([values[position] for values in media])
        groups.append(f"{step}/{prompt_id}/{shown}" if prompt_id else None)
    return groups
