"""Detecting a server that silently drops part of a long prompt.

The *growth test* sends a prompt again with a few more words. If the server counts no more tokens than
before, it truncated the prompt. The test costs a request, so an unknown server gets it only for a prompt
that the earlier tests do not vouch for.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from rl_rewards.errors import RewardError
from rl_rewards.runtime.http.faults import TooLong

logger = logging.getLogger(__name__)

PADDING = " ok" * 8  # The growth test adds this to a prompt.
MIN_CONTEXT_TOKENS = 250  # No server truncates to fewer tokens, so a shorter prompt needs no test.
_COUNT_TOLERANCE = 16  # Prompts that one server truncated may differ by this many tokens.
_BYTES_PER_TOKEN_MARGIN = 1.25  # Ordinary texts vary, and each small rise should not cost a test.


@dataclass(frozen=True, eq=False)
class SentPrompt:
    """A prompt that the server has answered."""

    size: int  # This is in bytes of UTF-8.
    tokens: int  # This is the server's count.
    count_padded: Callable[[], Awaitable[int]]  # This sends the prompt with `PADDING`, and returns the count.


@dataclass
class _TestQueue:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    waiting: set[SentPrompt] = field(default_factory=set)


class TruncationDetector:
    """Runs growth tests on one server, and remembers their results."""

    def __init__(self) -> None:
        # These are the largest values among the prompts that passed.
        self._max_size = 0
        self._max_tokens = 0
        self._max_bytes_per_token = 0.0
        self._truncated_counts: set[int] = set()  # These are the token counts of the prompts that failed.
        self._queues: dict[asyncio.AbstractEventLoop, _TestQueue] = defaultdict(_TestQueue)

    async def check(self, prompt: SentPrompt, always_test: bool) -> None:
        """Raise `TooLong` if the server truncated the prompt."""
        if not always_test and self._can_share_test(prompt):
            await self._run_shared_tests(prompt)
        needs_test = always_test or self._exceeds_passed(prompt) or self._looks_truncated(prompt)
        if needs_test and not await self._passes_test(prompt):
            raise TooLong(_describe_truncation(prompt))

    def _exceeds_passed(self, prompt: SentPrompt) -> bool:
        """Tell whether a prompt is longer, or has far fewer tokens for its size, than any that passed.

        A server that keeps its whole context shows in the tokens. A server that keeps only half, as Ollama
        does behind a proxy, shows in the size or in the bytes per token.
        """
        return (
            prompt.tokens > self._max_tokens
            or prompt.size > self._max_size
            or prompt.size / prompt.tokens > _BYTES_PER_TOKEN_MARGIN * self._max_bytes_per_token
        )

    def _looks_truncated(self, prompt: SentPrompt) -> bool:
        """Tell whether a prompt has about as many tokens as one that failed."""
        return any(abs(prompt.tokens - count) <= _COUNT_TOLERANCE for count in self._truncated_counts)

    def _can_share_test(self, prompt: SentPrompt) -> bool:
        """Tell whether a prompt needs a test for which a longer prompt's test could stand in."""
        return self._exceeds_passed(prompt) and not self._looks_truncated(prompt)

    async def _run_shared_tests(self, prompt: SentPrompt) -> None:
        """Wait while the prompts that arrived together are tested, the longest first.

        One pass then vouches for the shorter prompts. This method only gathers results. If a test fails or
        gets no reply, the prompt's own `check` repeats it, so that the error reaches the right sample.
        """
        queue = self._queues[asyncio.get_running_loop()]
        queue.waiting.add(prompt)
        async with queue.lock:
            if prompt not in queue.waiting:
                return  # An earlier holder of the lock has dealt with this prompt.
            longest_first = sorted(queue.waiting, key=lambda each: (each.tokens, each.size), reverse=True)
            queue.waiting.clear()
            with suppress(RewardError):
                for each in longest_first:
                    if self._can_share_test(each):
                        await self._passes_test(each)

    async def _passes_test(self, prompt: SentPrompt) -> bool:
        """Run the growth test, and record its result."""
        try:
            passed = await prompt.count_padded() > prompt.tokens
        except TooLong:
            passed = True  # This server refuses what does not fit, so it read all of the prompt.
        if passed:
            self._max_size = max(self._max_size, prompt.size)
            self._max_tokens = max(self._max_tokens, prompt.tokens)
            self._max_bytes_per_token = max(self._max_bytes_per_token, prompt.size / prompt.tokens)
            return True
        if not self._truncated_counts:
            problem = _describe_truncation(prompt)
            logger.warning("%s, so it is shortened here. For Ollama, raise OLLAMA_CONTEXT_LENGTH.", problem)
        # The set is replaced, because a loop in another thread may be reading it.
        self._truncated_counts = self._truncated_counts | {prompt.tokens}
        return False


def _describe_truncation(prompt: SentPrompt) -> str:
    return f"The server read only {prompt.tokens:,} tokens of a longer prompt"
