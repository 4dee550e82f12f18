"""How many tokens go in one forward pass."""

import logging

import torch

from rl_rewards.errors import RewardError

logger = logging.getLogger(__name__)

_PASSES_TO_RECOVER = 200  # one bad moment should not slow the rest of a week


class TokenBudget:
    """Halves when memory runs out, and doubles again after a long spell in which it has not."""

    def __init__(self, most: int) -> None:
        self.tokens = self._most = most
        self._good_passes = 0

    def sufficed(self) -> None:
        self._good_passes += 1
        if self._good_passes % _PASSES_TO_RECOVER == 0:
            self.tokens = min(self._most, 2 * self.tokens)

    def halve(self, tried: int) -> None:
        self.tokens, self._good_passes = max(1, min(self.tokens, tried) // 2), 0
        logger.warning("Out of memory with %d tokens in a batch. Going on with %d.", tried, self.tokens)


def is_out_of_memory(error: Exception) -> bool:
    messages = ("out of memory", "can't allocate memory", "not enough memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(m in str(error) for m in messages)


def too_long(tokens: int) -> RewardError:
    return RewardError(
        f"out of memory on one input of {tokens} tokens. Lower max_length, or free some memory"
    )
