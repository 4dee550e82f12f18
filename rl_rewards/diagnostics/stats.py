"""The statistics that the commands share, with the standard library alone. All intervals are at 95%."""

import math
from bisect import bisect_left, bisect_right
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


def rate_of(outcomes: Iterable[bool]) -> Rate | None:
    """Return the rate of true outcomes, or None if there are no outcomes."""
    outcomes = list(outcomes)
    if not outcomes:
        return None
    count, total = sum(outcomes), len(outcomes)
    return Rate(count, total, count / total, *wilson_interval(count / total, total))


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


def auc(right: Sequence[float], wrong: Sequence[float]) -> float:
    """Return the chance that a right answer outscores a wrong one. A tie counts half."""
    ranked = sorted(wrong)
    wins = sum(bisect_left(ranked, score) + bisect_right(ranked, score) for score in right) / 2
    return wins / (len(right) * len(wrong))


def auc_interval(observed: float, right_count: int, wrong_count: int) -> Interval:
    """Return the range of true AUCs from which the observed one is at most Z standard errors away.

    The standard error is Hanley and McNeil's. It is taken at each candidate AUC, so the interval has a
    width even when the observed AUC is 1.
    """
    mean_count = (right_count + wrong_count) / 2
    plausible = [observed]
    for thousandths in range(1001):
        area = thousandths / 1000
        # The pairs share their samples, so they vary more than independent pairs would.
        inflation = 1 + (mean_count - 1) * ((1 - area) / (2 - area) + area / (1 + area))
        if (area - observed) ** 2 <= Z**2 * area * (1 - area) * inflation / (right_count * wrong_count):
            plausible.append(area)
    return min(plausible), max(plausible)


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

    Set `classes` to 2 if each comparison is added twice, once for its right completion and once for its
    wrong one, and the weights of each class add up to 1. The variance is then DeLong's.
    """

    def __init__(self, classes: int = 1) -> None:
        self.count = 0
        self._classes = classes
        self._total = self._weight = 0.0
        self._prompt: Hashable = None
        self._prompt_total = self._prompt_weight = 0.0
        # These add up each prompt's total squared, its total times its weight, and its weight squared.
        self._total_squares = self._products = self._weight_squares = 0.0

    def add(self, prompt: Hashable, value: float, weight: float = 1.0) -> None:
        if prompt != self._prompt:
            self._prompt = prompt
            self._prompt_total = self._prompt_weight = 0.0
        old_total, old_weight = self._prompt_total, self._prompt_weight
        new_total, new_weight = old_total + weight * value, old_weight + weight
        self._total_squares += new_total * new_total - old_total * old_total
        self._products += new_total * new_weight - old_total * old_weight
        self._weight_squares += new_weight * new_weight - old_weight * old_weight
        self._prompt_total, self._prompt_weight = new_total, new_weight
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
        return (self._weight / self._classes) ** 2 / self._weight_squares

    @property
    def variance(self) -> float:
        """The square of the mean's standard error."""
        mean = self.mean
        residual_squares = (
            self._total_squares - 2 * mean * self._products + mean * mean * self._weight_squares
        )
        return max(residual_squares, 0.0) / (self._weight / self._classes) ** 2

    def interval(self, lowest: float = 0.0) -> Interval:
        """Return the interval for the mean of values that lie between `lowest` and 1.

        It is Wilson's interval, for the number of coin flips whose mean would vary as much.
        """
        span, size = 1 - lowest, self.effective_size
        rate = min(max((self.mean - lowest) / span, 0.0), 1.0)
        # One extra prompt with the widest spread is counted, so a few that happen to agree prove little.
        variance = (size * self.variance / span**2 + rate * (1 - rate) / size) / (size + 1)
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
