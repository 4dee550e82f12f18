"""The cosine length reward (arXiv 2502.03373), without its pay for wrong answers that run on."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from rl_rewards.chat.tokenizers import load_tokenizer
from rl_rewards.core.audit_plan import AuditPlan, Finding
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.rewards.combine.base import combination_traits
from rl_rewards.rewards.token_counts import count_tokens

_NEGLIGIBLE = 0.05  # A judge gives even a plainly wrong answer a little.


@settings
class Brevity(Reward):
    """Pays more for a shorter right answer, by scaling another reward's positive scores.

    The factor falls on a cosine from 1 at no tokens to `floor` at `max_tokens`, and stays there. Other
    scores are unchanged, so a wrong answer gains nothing by its length. The unscaled score stays in
    `parts["reward"]`.

    Args:
        reward: The reward for being right. It should give a wrong answer 0 or less.
        max_tokens: The length at which the factor reaches `floor`, usually the trainer's limit.
        floor: The share of its score that the longest right answer keeps.
        tokenizer: A Hub name, a folder or a tokenizer to count with. Without one, it counts the trainer's
            `completion_ids`, which files and servers seldom have.

    Example:
        >>> from rl_rewards import Brevity, Verifier
        >>> reward = Brevity(Verifier(), max_tokens=100)
        >>> ids = [[0] * 50, [0] * 100, [0] * 50]
        >>> reward(prompts=["2 + 2?"] * 3, completions=["4", "4", "5"], answer=["4"] * 3, completion_ids=ids)
        [0.75, 0.5, 0.0]
    """

    scope = "sample"

    reward: Reward
    max_tokens: PositiveInt
    floor: Annotated[float, Field(ge=0, le=1)] = 0.5
    tokenizer: Any = None

    def __post_init__(self) -> None:
        self.validate()

    @property
    def traits(self) -> Traits:
        return combination_traits(
            parts={"reward": self.reward}, needs_token_ids=self.tokenizer is None, audit=self._audit_plan
        )

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.tokenizer)

    def setup(self) -> None:
        _ = self._tokenizer

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        # Wrong answers are counted too. Otherwise a missing tokenizer would show only at the first right one.
        counts = await count_tokens(samples, self._tokenizer, "Brevity")
        scores = await self.reward.ascore(samples)
        return [self._scaled(score, count) for score, count in zip(scores, counts, strict=True)]

    def _scaled(self, score: Score, count: int) -> Score:
        progress = min(count / self.max_tokens, 1.0)
        factor = self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2
        value, raw, reason = score.value, score.raw, score.reason
        if value is not None and value > 0:
            value *= factor
            reason = f"{reason}; times {factor:.3g} for {count} tokens".removeprefix("; ")
        if raw is not None and raw > 0:
            raw *= factor
        return Score(value, score.status, reason, {"reward": score}, error=score.error, raw=raw)

    def _audit_plan(self, sample: Sample) -> AuditPlan:
        return AuditPlan(reference_is_answer=True, measure=self._audit_wrong_answers)

    async def _audit_wrong_answers(self, prompts: Sequence[Sequence[Sample]]) -> list[Finding]:
        """Find an inner reward that pays wrong answers, because the policy could then gain by giving up."""
        # A prompt's wrong answer comes last. The others are scored too, for a reward that compares replies.
        all_scores = await self.reward.ascore([sample for samples in prompts for sample in samples])
        scores = [all_scores[end - 1] for end in accumulate(map(len, prompts))]
        paid = sum(score.value is not None and score.value > _NEGLIGIBLE for score in scores)
        if 2 * paid <= len(scores):
            return []
        message = (
            f"The reward inside '{self.__name__}' pays a wrong answer on {paid} of {len(scores)} prompts, "
            "so a wrong answer gains by being short."
        )
        remedy = "Put Brevity around the reward for being right alone, and add the other rewards outside it."
        return [Finding("short_wrong_answers", message, remedy)]
