"""Running totals of two rewards' scores, from which any stretch of a run can be measured.

The samples of a group are alike, so a variance is always taken between groups. Each group is reduced to a
few sums. A stretch keeps the totals of those sums and of their products, whatever its length.
"""

import math
from collections.abc import Sequence
from operator import add, mul, sub
from typing import NamedTuple


class Sums(NamedTuple):
    """Sums over the samples of a group. As a `Ratio`'s part, it holds a coefficient for each such sum."""

    samples: float = 0.0
    paid: float = 0.0  # This is the score that the run trains on.
    trusted: float = 0.0  # This is the monitor's score.
    paid_square: float = 0.0
    trusted_square: float = 0.0
    product: float = 0.0
    comovement: float = 0.0  # This is the product, with both scores measured from their group's mean.

    @classmethod
    def of(cls, scores: Sequence[tuple[float, float]]) -> "Sums":
        if not scores:
            return cls()
        paid, trusted = zip(*scores, strict=True)
        product = _dot(paid, trusted)
        comovement = product - sum(paid) * sum(trusted) / len(scores)
        return cls(
            len(scores),
            sum(paid),
            sum(trusted),
            _dot(paid, paid),
            _dot(trusted, trusted),
            product,
            comovement,
        )


class Totals(NamedTuple):
    """The totals of any number of groups."""

    groups: int
    sums: Sums
    products: tuple[float, ...]  # Each of a group's `Sums` times each other one, row by row.

    @classmethod
    def of(cls, scores: Sequence[tuple[float, float]]) -> "Totals":
        """Return the totals of one group, from each sample's paid and trusted score."""
        sums = Sums.of(scores)
        return cls(1 if scores else 0, sums, _products(sums))

    def plus(self, other: "Totals") -> "Totals":
        sums = Sums(*map(add, self.sums, other.sums))
        return Totals(self.groups + other.groups, sums, tuple(map(add, self.products, other.products)))

    def minus(self, other: "Totals") -> "Totals":
        sums = Sums(*map(sub, self.sums, other.sums))
        return Totals(self.groups - other.groups, sums, tuple(map(sub, self.products, other.products)))

    @property
    def paid_mean(self) -> float:
        return self.sums.paid / self.sums.samples

    @property
    def trusted_mean(self) -> float:
        return self.sums.trusted / self.sums.samples

    @property
    def paid_deviation(self) -> float:
        return _deviation(self.sums.paid_square / self.sums.samples, self.paid_mean)

    @property
    def trusted_deviation(self) -> float:
        return _deviation(self.sums.trusted_square / self.sums.samples, self.trusted_mean)

    @property
    def slope(self) -> float:
        """How much the trusted score rises with each unit of pay, by least squares."""
        covariance = self.sums.product / self.sums.samples - self.paid_mean * self.trusted_mean
        return covariance / self.paid_deviation**2 if self.paid_deviation else 0.0

    def total(self, coefficients: Sequence[float]) -> float:
        """Return the total, over the groups, of a weighted sum of their `Sums`."""
        return _dot(coefficients, self.sums)

    def total_of_squares(self, coefficients: Sequence[float]) -> float:
        """Return the total, over the groups, of the square of that weighted sum."""
        return max(0.0, _dot(_products(coefficients), self.products))


def _dot(first: Sequence[float], second: Sequence[float]) -> float:
    return sum(map(mul, first, second))


def _products(values: Sequence[float]) -> tuple[float, ...]:
    return tuple([first * second for first in values for second in values])


def _deviation(mean_square: float, mean: float) -> float:
    variance = mean_square - mean * mean
    # Equal scores must give exactly 0, and not the subtraction's rounding error.
    return math.sqrt(variance) if variance > 1e-12 * mean_square else 0.0


class Ratio(NamedTuple):
    """A mean over samples, written as one total over another."""

    numerator: Sums
    denominator: Sums = Sums(samples=1)

    def weight(self, totals: Totals) -> float:
        return totals.total(self.denominator)

    def value(self, totals: Totals) -> float:
        return totals.total(self.numerator) / self.weight(totals)

    def effective_groups(self, totals: Totals) -> float:
        """Return how many groups of equal weight would be as much evidence (Kish's effective size)."""
        squares = totals.total_of_squares(self.denominator)
        return self.weight(totals) ** 2 / squares if squares else 0.0

    def variance(self, totals: Totals) -> float:
        """Return the variance of `value`, as the stretch's own groups show it."""
        groups = self.effective_groups(totals)
        return self._scatter(totals) / self.weight(totals) ** 2 * groups / (groups - 1)

    def standard_errors_fallen(self, before: Totals, after: Totals) -> float:
        """Return how far the mean fell from one stretch to the next, in standard errors.

        The variance is the larger of two estimates. That of the two stretches together guards against a
        short stretch whose groups happen to be alike. Their own guards against a few odd groups.
        """
        both = before.plus(after)
        group_variance = self._scatter(both) / both.total_of_squares(self.denominator)
        pooled = group_variance * (1 / self.effective_groups(before) + 1 / self.effective_groups(after))
        variance = max(pooled, self.variance(before) + self.variance(after))
        return (self.value(before) - self.value(after)) / math.sqrt(variance) if variance else 0.0

    def _scatter(self, totals: Totals) -> float:
        value = self.value(totals)
        residual = [
            top - value * bottom for top, bottom in zip(self.numerator, self.denominator, strict=True)
        ]
        return totals.total_of_squares(residual)
