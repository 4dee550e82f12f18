"""Means with 95% intervals, for values that are not independent within a prompt."""

import math
from collections.abc import Hashable

from rl_rewards.diagnostics.stats import Z, wilson_interval

Interval = tuple[float, float]


class Estimate:
    """A weighted mean in constant memory. Each prompt is one draw, and its values must come together.

    `classes` is 2 where each comparison is added twice, from its right and from its wrong side, with the
    weights of each class adding up to 1. The variance is then DeLong's.
    """

    def __init__(self, classes: int = 1) -> None:
        self.count = 0
        self._classes = classes
        self._total = self._weight = 0.0
        self._prompt: Hashable = None
        self._own_total = self._own_weight = 0.0  # of the current prompt
        self._total_squares = self._products = self._weight_squares = 0.0  # summed over prompts

    def add(self, prompt: Hashable, value: float, weight: float = 1.0) -> None:
        if prompt != self._prompt:
            self._prompt, self._own_total, self._own_weight = prompt, 0.0, 0.0
        total, own = self._own_total + weight * value, self._own_weight + weight
        self._total_squares += total * total - self._own_total * self._own_total
        self._products += total * own - self._own_total * self._own_weight
        self._weight_squares += own * own - self._own_weight * self._own_weight
        self._own_total, self._own_weight = total, own
        self._total += weight * value
        self._weight += weight
        self.count += 1

    @property
    def mean(self) -> float:
        return self._total / self._weight

    @property
    def mean_if_any(self) -> float | None:
        return self.mean if self.count else None

    @property
    def draws(self) -> float:
        """The number of prompts, less so far as they weigh unequally."""
        return (self._weight / self._classes) ** 2 / self._weight_squares

    @property
    def variance(self) -> float:
        """Of the mean."""
        mean = self.mean
        spread = self._total_squares - 2 * mean * self._products + mean * mean * self._weight_squares
        return max(spread, 0.0) / (self._weight / self._classes) ** 2

    def interval(self, lowest: float = 0.0) -> Interval:
        """For values from `lowest` to 1. Wilson's, at the number of coin flips that would vary as much."""
        span, draws = 1 - lowest, self.draws
        rate = min(max((self.mean - lowest) / span, 0.0), 1.0)
        # One more draw of the widest spread, so that a few prompts which happen to agree prove little.
        variance = (draws * self.variance / span**2 + rate * (1 - rate) / draws) / (draws + 1)
        low, high = wilson_interval(rate, rate * (1 - rate) / variance if 0 < rate < 1 else draws)
        return lowest + span * low, lowest + span * high

    def difference_interval(self) -> Interval:
        """For paired differences of two shares. Bonett and Price's: one more win and one more loss."""
        draws, mean = self.draws, self.mean
        centre = mean * draws / (draws + 2)
        squares = (draws * (draws * self.variance + mean * mean) + 2) / (draws + 2)
        reach = Z * math.sqrt((squares - centre * centre) / (draws + 2))
        return max(centre - reach, -1.0), min(centre + reach, 1.0)
