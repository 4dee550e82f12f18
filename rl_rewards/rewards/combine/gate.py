"""A reward that has to be earned."""

from collections.abc import Sequence
from itertools import compress

from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.rewards.combine.base import combination_traits, decided_by


@settings
class Gate(Reward):
    """Pays a reward only to the samples that meet a condition. The others never reach it.

    Args:
        condition: The reward that decides who gets through. If it skips or fails a sample, so does the gate.
        reward: The reward for the samples that get through.
        otherwise: The score of the rest. It has no default, since 0 beats a reward model's negative scores.
        threshold: A sample gets through if its condition's score is above this.

    Example:
        >>> from rl_rewards import Format, Gate, Verifier
        >>> reward = Gate(Format(), Verifier(), otherwise=-1)
        >>> replies = ["<think>Easy.</think> 4", "<think>Easy.</think> 5", "4"]
        >>> reward(prompts=["2 + 2?"] * 3, completions=replies, answer=["4"] * 3)
        [1.0, 0.0, -1.0]
    """

    scope = "sample"

    condition: Reward
    reward: Reward
    otherwise: float
    threshold: float = 0.5

    def __post_init__(self) -> None:
        self.validate()

    @property
    def traits(self) -> Traits:
        return combination_traits(
            parts={"condition": self.condition, "reward": self.reward}, divides="groups"
        )

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        conditions = await self.condition.ascore(samples)
        passed = [score.value is not None and score.value > self.threshold for score in conditions]
        earned = iter(await self.reward.ascore(list(compress(samples, passed))))

        scores = []
        for condition, has_passed in zip(conditions, passed, strict=True):
            parts = {"condition": condition}
            if has_passed:
                scores.append(decided_by("reward", parts | {"reward": next(earned)}))
            elif condition.status != "ok":
                scores.append(decided_by("condition", parts))
            else:
                reason = f"condition not met: {condition.reason}".removesuffix(": ")
                scores.append(Score(self.otherwise, reason=reason, parts=parts))
        return scores
