"""The statistics that the commands share, with the standard library alone. All intervals are at 95%."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from rl_rewards.core.groups import is_flat

Z = 1.959964  # A 95% interval reaches this many standard errors to each side.
MAX_SCORE = 1e100  # Up to this size, sums of squares and a plot's ticks stay finite.

Interval = tuple[float, float]


# Rates.


@dataclass(frozen=True)
class Rate:
    """A count out of a total, with its interval. The fields are keys in the audit's JSON file."""

    count: int
    total: int
    rate: float
    low: float
    high: float


def rate_by_prompt(prompts: Iterable[Iterable[bool]]) -> Rate | None:
    """Return the rate of true outcomes, given each prompt's own, or None if there are no outcomes."""
    estimate, count = ClusteredMean(), 0
    for prompt, outcomes in enumerate(prompts):
        for outcome in outcomes:
            estimate.add(prompt, outcome)
            count += outcome
    return Rate(count, estimate.count, estimate.mean, *estimate.interval()) if estimate.count else None


def rate_of(outcomes: Iterable[bool]) -> Rate | None:
    """Return the rate of true outcomes, where each comes from another prompt."""
    return rate_by_prompt([outcome] for outcome in outcomes)


def wilson_interval(rate: float, total: float) -> Interval:
    """Return Wilson's interval for a rate, which is sound even at 0% and 100%."""
    centre = (rate * total + Z**2 / 2) / (total + Z**2)
    margin = Z * math.sqrt(total * rate * (1 - rate) + Z**2 / 4) / (total + Z**2)
    low = centre - margin if rate > 0 else 0.0
    high = centre + margin if rate < 1 else 1.0
    return low, high


# Scores against labels.


def is_nearly_binary(scores: Sequence[float]) -> bool:
    """Tell whether nearly all scores lie at the two ends of their range, as pass-or-fail scores do."""
    low, high = min(scores, default=0), max(scores, default=0)
    near_an_end = sum(min(score - low, high - score) <= 0.15 * (high - low) for score in scores)
    return near_an_end >= 0.9 * len(scores)


def roc_curve(right: Sequence[float], wrong: Sequence[float]) -> tuple[list[float], list[float]]:
    """Return the shares of wrong and of right answers that are accepted, as the threshold falls."""
    thresholds = [math.inf, *sorted({*right, *wrong}, reverse=True)]

    def accepted(ranked: list[float]) -> list[float]:
        return [1 - bisect_left(ranked, threshold) / len(ranked) for threshold in thresholds]

    return accepted(sorted(wrong)), accepted(sorted(right))


def fit_logistic(inputs: Sequence[float], labels: Sequence[bool]) -> tuple[float, float]:
    """Return the scale and bias with which sigmoid(scale * input + bias) best predicts the labels.

    This is Platt scaling, fitted by Newton's method.
    """
    right_count = sum(labels)
    wrong_count = len(labels) - right_count
    # Targets just short of 1 and 0 keep the fit finite when the two classes do not overlap.
    targets = [(right_count + 1) / (right_count + 2) if label else 1 / (wrong_count + 2) for label in labels]
    centre = sum(inputs) / len(inputs)
    points = [(value - centre, target) for value, target in zip(inputs, targets, strict=True)]

    def loss(scale: float, bias: float) -> float:
        return sum(_softplus(scale * x + bias) - target * (scale * x + bias) for x, target in points)

    scale = bias = 0.0
    for _ in range(100):
        scale_step, bias_step = _newton_step(points, scale, bias)
        current_loss = loss(scale, bias)
        # A full step may overshoot, so it is halved until it lowers the loss.
        for halvings in range(20):
            candidate = scale - scale_step / 2**halvings, bias - bias_step / 2**halvings
            if loss(*candidate) < current_loss - 1e-10:
                scale, bias = candidate
                break
        else:
            break  # No step lowers the loss, so the fit has converged.
    return scale, bias - scale * centre


def _newton_step(points: Sequence[tuple[float, float]], scale: float, bias: float) -> tuple[float, float]:
    """Return the logistic loss's gradient, times the inverse of its Hessian."""
    scale_gradient = bias_gradient = cross_curvature = 0.0
    scale_curvature = bias_curvature = 1e-9
    for x, target in points:
        p = math.exp(-_softplus(-(scale * x + bias)))  # This form of the sigmoid cannot overflow.
        scale_gradient += (p - target) * x
        bias_gradient = bias_gradient + p - target
        scale_curvature += p * (1 - p) * x * x
        bias_curvature += p * (1 - p)
        cross_curvature += p * (1 - p) * x
    determinant = scale_curvature * bias_curvature - cross_curvature**2
    scale_step = (bias_curvature * scale_gradient - cross_curvature * bias_gradient) / determinant
    bias_step = (scale_curvature * bias_gradient - cross_curvature * scale_gradient) / determinant
    return scale_step, bias_step


def _softplus(x: float) -> float:
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))


# Running statistics, which take constant memory.


class GroupStats:
    """Tracks whether one group's scores are flat, and how they correlate with length."""

    def __init__(self) -> None:
        self.size = 0
        self._lowest, self._highest = math.inf, -math.inf
        self._mean_length = self._mean_score = 0.0
        # These add up the squares and the products of the deviations from the means.
        self._length_squares = self._score_squares = self._products = 0.0

    def add(self, length: int, score: float) -> None:
        self.size += 1
        self._lowest = min(self._lowest, score)
        self._highest = max(self._highest, score)
        # This is Welford's update, which keeps its precision when the scores share a large offset.
        length_delta = length - self._mean_length
        score_delta = score - self._mean_score
        self._mean_length += length_delta / self.size
        self._mean_score += score_delta / self.size
        self._length_squares += length_delta * (length - self._mean_length)
        self._score_squares += score_delta * (score - self._mean_score)
        self._products += length_delta * (score - self._mean_score)

    @property
    def is_flat(self) -> bool:
        return is_flat((self._lowest, self._highest))

    @property
    def length_correlation(self) -> float | None:
        """Pearson's r between length and score, or None if either does not vary."""
        squares = self._length_squares * self._score_squares
        if self.is_flat or not 0 < squares < math.inf:
            return None
        return self._products / math.sqrt(squares)


class ClusteredMean:
    """A weighted mean whose variance is clustered by prompt, because a prompt's values are not independent.

    Add the values of one prompt one after another.

    To compare all right completions with all wrong ones, add each completion with its `label`, and with
    weights that add up to 1 for each label. The variance is then DeLong's, as Obuchowski clustered it.
    """

    def __init__(self) -> None:
        self.count = 0
        self._labels: set[bool | None] = set()
        self._total = self._weight = 0.0
        self._prompt: Hashable = None
        self._prompt_total = 0.0
        self._prompt_weights: dict[bool | None, float] = defaultdict(float)  # The keys are the labels.
        # These add up each prompt's total squared, its total times its weight, and its weight squared.
        self._total_squares = self._products = self._weight_squares = 0.0
        self._label_weight_squares = 0.0  # Here a prompt's weight is squared apart for each label.

    def add(self, prompt: Hashable, value: float, weight: float = 1.0, label: bool | None = None) -> None:
        if prompt != self._prompt:
            self._prompt = prompt
            self._prompt_total = 0.0
            self._prompt_weights.clear()
        old_total, old_weight = self._prompt_total, sum(self._prompt_weights.values())
        new_total, new_weight = old_total + weight * value, old_weight + weight
        self._total_squares += new_total * new_total - old_total * old_total
        self._products += new_total * new_weight - old_total * old_weight
        self._weight_squares += new_weight * new_weight - old_weight * old_weight
        self._label_weight_squares += weight * (2 * self._prompt_weights[label] + weight)
        self._prompt_total = new_total
        self._prompt_weights[label] += weight
        self._labels.add(label)
        self._total += weight * value
        self._weight += weight
        self.count += 1

    @property
    def mean(self) -> float:
        return self._total / self._weight

    @property
    def mean_or_none(self) -> float | None:
        return self.mean if self.count else None

    @property
    def effective_size(self) -> float:
        """The effective sample size. It is the number of prompts, or less if their weights differ."""
        return (self._weight / len(self._labels)) ** 2 / self._label_weight_squares

    @property
    def variance(self) -> float:
        """The square of the mean's standard error."""
        mean = self.mean
        residual_squares = (
            self._total_squares - 2 * mean * self._products + mean * mean * self._weight_squares
        )
        return max(residual_squares, 0.0) / (self._weight / len(self._labels)) ** 2

    def interval(self, lowest: float = 0.0) -> Interval:
        """Return the interval for the mean of values that lie between `lowest` and 1.

        It is Wilson's interval, for the number of coin flips whose mean would vary as much.
        """
        span, size = 1 - lowest, self.effective_size
        rate = min(max((self.mean - lowest) / span, 0.0), 1.0)
        # Extra prompts with the widest spread are counted, so a few that happen to agree prove little.
        # It takes Z² of them to reach 95% on a dozen prompts. Two labels halve `size`, so one is enough.
        extra = Z**2 if len(self._labels) == 1 else 1
        variance = (size * self.variance / span**2 + extra * rate * (1 - rate) / size) / (size + extra)
        coin_flips = rate * (1 - rate) / variance if 0 < rate < 1 else size
        low, high = wilson_interval(rate, coin_flips)
        return lowest + span * low, lowest + span * high

    def difference_interval(self) -> Interval:
        """Return the interval for the mean of paired differences between two shares.

        It is Bonett and Price's interval, which counts one extra win and one extra loss.
        """
        size, mean = self.effective_size, self.mean
        centre = mean * size / (size + 2)
        mean_square = (size * (size * self.variance + mean * mean) + 2) / (size + 2)
        margin = Z * math.sqrt((mean_square - centre * centre) / (size + 2))
        return max(centre - margin, -1.0), min(centre + margin, 1.0)
