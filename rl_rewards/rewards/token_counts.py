"""Counts the tokens that the policy wrote, for the rewards that depend on a reply's length."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rl_rewards.chat.messages import has_other_speakers
from rl_rewards.chat.quoting import replace_surrogates
from rl_rewards.core.sample import POLICY_TOKENS, Sample, read
from rl_rewards.errors import UsageError
from rl_rewards.runtime.loop import in_thread

_BATCH_CHARS = 500_000  # A tokenizer takes some 40 bytes of memory for each character that it is given.


async def count_tokens(samples: Sequence[Sample], tokenizer: Any, caller: str) -> list[int]:
    """Count with the tokenizer, or without one in `completion_ids`. `caller` names the reward in errors."""
    if tokenizer is None:
        return [_count_completion_ids(sample, caller) for sample in samples]
    return await in_thread(_count_with_tokenizer, samples, tokenizer)


def _count_with_tokenizer(samples: Sequence[Sample], tokenizer: Any) -> list[int]:
    texts = (replace_surrogates(read(sample).written, "?") for sample in samples)
    counts: list[int] = []
    for batch in _batches(texts):
        counts += map(len, tokenizer(batch, add_special_tokens=False)["input_ids"])
    return counts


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


def _count_completion_ids(sample: Sample, caller: str) -> int:
    ids = sample.info.get("completion_ids")
    if ids is None or isinstance(ids, str):
        raise UsageError(
            f"{caller} has no tokens to count: these samples have no completion_ids, so set `tokenizer`"
        )
    # A trainer gives this count where the ids hold tools' results too.
    if sample.info.get(POLICY_TOKENS) is not None:
        return int(sample.info[POLICY_TOKENS])
    if has_other_speakers(sample.completion):
        raise UsageError(
            f"{caller} cannot tell the policy's tokens from its tools' in completion_ids, so set `tokenizer`"
        )
    return len(ids)
