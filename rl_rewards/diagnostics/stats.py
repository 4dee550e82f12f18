"""Rates, AUC and a logistic fit, with no library beyond the standard one. Intervals are at 95%."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Z = 1.959964


@dataclass(frozen=True)
class Rate:
    count: int
    total: int
    rate: float
    low: float
    high: float


def rate_of(hits: Iterable[bool]) -> Rate | None:
    """None if there was nothing to count."""
    if not (seen := list(hits)):
        return None
    count, total = sum(seen), len(seen)
    return Rate(count, total, count / total, *wilson_interval(count / total, total))


def wilson_interval(rate: float, total: float) -> tuple[float, float]:
    """It holds at 0% and 100% too."""
    centre = (rate * total + Z**2 / 2) / (total + Z**2)
    reach = Z * math.sqrt(total * rate * (1 - rate) + Z**2 / 4) / (total + Z**2)
    return centre - reach if rate > 0 else 0.0, centre + reach if rate < 1 else 1.0


def are_verdicts(values: Sequence[float]) -> bool:
    """Whether nearly all the scores lie at two ends, rather than being spread out."""
    low, high = min(values, default=0), max(values, default=0)
    return sum(min(value - low, high - value) <= 0.15 * (high - low) for value in values) >= 0.9 * len(values)


def auc(right: Sequence[float], wrong: Sequence[float]) -> float:
    """The chance that a right answer outscores a wrong one. A tie counts half."""
    ranked = sorted(wrong)
    wins = sum(bisect_left(ranked, value) + bisect_right(ranked, value) for value in right) / 2
    return wins / (len(right) * len(wrong))


def roc_curve(right: Sequence[float], wrong: Sequence[float]) -> tuple[list[float], list[float]]:
    """The shares of wrong and of right answers that are accepted, as the threshold falls."""
    thresholds = [math.inf, *sorted({*right, *wrong}, reverse=True)]

    def accepted(ranked: list[float]) -> list[float]:
        return [1 - bisect_left(ranked, threshold) / len(ranked) for threshold in thresholds]

    return accepted(sorted(wrong)), accepted(sorted(right))


def auc_interval(area: float, right: int, wrong: int) -> tuple[float, float]:
    """The areas within Z standard errors (Hanley and McNeil's) of the one seen. It has a width even at 1."""

    def is_plausible(a: float) -> bool:
        pairs = 1 + ((right + wrong) / 2 - 1) * ((1 - a) / (2 - a) + a / (1 + a))
        return (a - area) ** 2 <= Z**2 * a * (1 - a) * pairs / (right * wrong)

    plausible = [area, *filter(is_plausible, (step / 1000 for step in range(1001)))]
    return min(plausible), max(plausible)


def fit_logistic(inputs: Sequence[float], labels: Sequence[bool]) -> tuple[float, float]:
    """Platt scaling: the scale and bias with which sigmoid(scale * input + bias) best predicts the labels."""
    right, wrong = sum(labels), len(labels) - sum(labels)
    # Targets just short of 1 and 0 keep the fit finite when the two classes do not overlap.
    targets = [(right + 1) / (right + 2) if label else 1 / (wrong + 2) for label in labels]
    centre = sum(inputs) / len(inputs)
    points = [(value - centre, target) for value, target in zip(inputs, targets, strict=True)]

    def loss(scale: float, bias: float) -> float:
        return sum(_softplus(scale * x + bias) - target * (scale * x + bias) for x, target in points)

    scale = bias = 0.0
    for _ in range(100):  # Newton's method, with steps halved until they help
        by_scale = by_bias = cross = 0.0
        scale_curvature = bias_curvature = 1e-9
        for x, target in points:
            p = math.exp(-_softplus(-(scale * x + bias)))
            by_scale, by_bias = by_scale + (p - target) * x, by_bias + p - target
            scale_curvature += p * (1 - p) * x * x
            bias_curvature += p * (1 - p)
            cross += p * (1 - p) * x
        determinant = scale_curvature * bias_curvature - cross**2
        scale_step = (bias_curvature * by_scale - cross * by_bias) / determinant
        bias_step = (scale_curvature * by_bias - cross * by_scale) / determinant
        current = loss(scale, bias)
        moves = ((scale - scale_step / 2**n, bias - bias_step / 2**n) for n in range(20))
        if (better := next((move for move in moves if loss(*move) < current - 1e-10), None)) is None:
            break
        scale, bias = better
    return scale, bias - scale * centre


def _softplus(x: float) -> float:
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))
