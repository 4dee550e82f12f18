"""A reward that has to be earned."""

from collections.abc import Sequence

from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.core.tree import Tree
from rl_rewards.rewards.combine.base import decided_by


@settings
class Gate(Reward):
    """Pays a reward only to the samples that meet a condition. The others never reach it.

    Args:
        condition: The reward that decides who gets through. If it skips or fails a sample, so does the gate.
        reward: Scores the samples that get through.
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
        Tree(self)  # it refuses a reward inside that needs more than it would get

    @property
    def traits(self) -> Traits:
        return Traits(parts={"condition": self.condition, "reward": self.reward}, divides="groups")

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        checks = await self.condition.ascore(samples)
        passed = [
            i for i, check in enumerate(checks) if check.value is not None and check.value > self.threshold
        ]
        earned = dict(zip(passed, await self.reward.ascore([samples[i] for i in passed]), strict=True))
        return [self._decide(check, earned.get(i)) for i, check in enumerate(checks)]

    def _decide(self, check: Score, earned: Score | None) -> Score:
        parts = {"condition": check}
        if earned is not None:
            return decided_by("reward", parts | {"reward": earned})
        if check.status != "ok":
            return decided_by("condition", parts)
        return Score(
            self.otherwise, reason=f"condition not met: {check.reason}".removesuffix(": "), parts=parts
        )
