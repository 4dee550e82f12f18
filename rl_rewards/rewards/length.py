"""The soft overlong penalty of DAPO (arXiv 2503.14476)."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from rl_rewards.chat.messages import has_other_speakers
from rl_rewards.chat.quoting import replace_surrogates
from rl_rewards.chat.tokenizers import load_tokenizer
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import POLICY_TOKENS, Sample, read
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import UsageError
from rl_rewards.runtime.loop import in_thread

_BATCH_CHARS = 500_000  # A tokenizer takes some 40 bytes of memory for each character that it is given.


@settings
class Length(Reward):
    """Penalises a long reply: 0 up to `max_tokens - buffer`, then falling evenly to -1 at `max_tokens`.

    Add it to a task's reward with `Sum`, so that the policy learns to finish before it is cut off.

    Args:
        max_tokens: The length at which the penalty reaches -1, usually the trainer's limit on a completion.
        buffer: How many tokens before that the penalty starts. The default is a fifth of `max_tokens`.
        tokenizer: A Hub name, a folder or a tokenizer to count with. Without one, it counts those of
            the trainer's `completion_ids` that the policy wrote.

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
        if self.tokenizer is None:
            counts = [_count_completion_ids(sample) for sample in samples]
        else:
            counts = await in_thread(self._count_with_tokenizer, samples)
        return [Score(self._penalty(count), reason=f"{count} tokens") for count in counts]

    def _count_with_tokenizer(self, samples: Sequence[Sample]) -> list[int]:
        texts = (replace_surrogates(read(sample).written, "?") for sample in samples)
        counts: list[int] = []
        for batch in _batches(texts):
            counts += map(len, self._tokenizer(batch, add_special_tokens=False)["input_ids"])
        return counts

    def _penalty(self, count: int) -> float:
        buffer = self.max_tokens // 5 if self.buffer is None else self.buffer
        excess = count - (self.max_tokens - buffer)
        if excess <= 0:
            return 0.0
        return -excess / buffer if excess < buffer else -1.0


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """Yield the texts in batches of about `_BATCH_CHARS` characters."""
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _count_completion_ids(sample: Sample) -> int:
    ids = sample.info.get("completion_ids")
    if ids is None or isinstance(ids, str):
        raise UsageError(
            "Length has no tokens to count: these samples have no completion_ids, so set `tokenizer`"
        )
    if sample.info.get(POLICY_TOKENS) is not None:
        return int(sample.info[POLICY_TOKENS])
    if has_other_speakers(sample.completion):
        raise UsageError(
            "Length cannot tell the policy's tokens from its tools' in completion_ids, so set `tokenizer`"
        )
    return len(ids)
