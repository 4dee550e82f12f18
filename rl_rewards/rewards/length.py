"""The soft overlong penalty of DAPO (arXiv 2503.14476)."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from rl_rewards.chat.tokenizers import load_tokenizer
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import UsageError
from rl_rewards.rewards.token_counts import count_tokens


@settings
class Length(Reward):
    """Penalises a long reply: 0 up to `max_tokens - buffer`, then falling evenly to -1 at `max_tokens`.

    Add it to a task's reward with `Sum`, so that the policy learns to finish before it is cut off.

    Args:
        max_tokens: The length at which the penalty reaches -1, usually the trainer's limit on a completion.
        buffer: How many tokens before that the penalty starts. The default is a fifth of `max_tokens`.
        tokenizer: A Hub name, a folder or a tokenizer to count with. Without one, it counts the trainer's
            `completion_ids`, which files and servers seldom have.

    Example:
        >>> from rl_rewards import Length, Sample
        >>> samples = [Sample("Hi", "...", info={"completion_ids": [0] * n}) for n in (80, 90, 100)]
        >>> [score.value for score in Length(max_tokens=100, buffer=20).score(samples)]
        [0.0, -0.5, -1.0]
    """

    scope = "sample"

    max_tokens: PositiveInt
    buffer: NonNegativeInt | None = None
    tokenizer: Any = None

    def __post_init__(self) -> None:
        if self.buffer is not None and self.buffer > self.max_tokens:
            raise UsageError(f"Length: buffer ({self.buffer}) cannot exceed max_tokens ({self.max_tokens})")

    @property
    def traits(self) -> Traits:
        return Traits(
            needs_reference=False, needs_prefill=False, needs_token_ids=self.tokenizer is None, parts=()
        )

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.tokenizer)

    def setup(self) -> None:
        _ = self._tokenizer

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        counts = await count_tokens(samples, self._tokenizer, "Length")
        return [Score(self._penalty(count), reason=f"{count} tokens") for count in counts]

    def _penalty(self, count: int) -> float:
        buffer = self.max_tokens // 5 if self.buffer is None else self.buffer
        excess = count - (self.max_tokens - buffer)
        if excess <= 0:
            return 0.0
        return -excess / buffer if excess < buffer else -1.0
