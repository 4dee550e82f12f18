"""What a group of completions teaches."""

import math

from rl_rewards.core.groups import is_flat

LARGEST_SCORE = 1e100  # sums of squares and a plot's ticks must stay finite


class Group:
    """Running figures on one group's ok scores, in constant memory."""

    def __init__(self) -> None:
        self.size = 0
        self._lowest, self._highest = math.inf, -math.inf
        self._mean_length = self._mean_value = 0.0
        self._length_squares = self._value_squares = self._products = 0.0

    def add(self, length: int, value: float) -> None:
        self.size += 1
        self._lowest, self._highest = min(self._lowest, value), max(self._highest, value)
        # Welford's update, which keeps its precision when the scores share a large offset.
        longer, higher = length - self._mean_length, value - self._mean_value
        self._mean_length += longer / self.size
        self._mean_value += higher / self.size
        self._length_squares += longer * (length - self._mean_length)
        self._value_squares += higher * (value - self._mean_value)
        self._products += longer * (value - self._mean_value)

    @property
    def flat(self) -> bool:
        return is_flat((self._lowest, self._highest))

    @property
    def length_correlation(self) -> float | None:
        """Pearson's r between length and score, or None if either does not vary."""
        squares = self._length_squares * self._value_squares
        return None if self.flat or not 0 < squares < math.inf else self._products / math.sqrt(squares)
