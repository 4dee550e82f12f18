"""Exact arithmetic with square roots, for sums too lopsided to round: (1 + √2)^400 + (1 - √2)^400."""

import math
from collections import defaultdict
from fractions import Fraction
from functools import reduce

from rl_rewards.rewards.verifier.compare.arithmetic import Calculator, Undefined
from rl_rewards.rewards.verifier.parse.tree import Node, difference, number

Surd = dict[int, Fraction]  # 2 + 3√5 is {1: 2, 5: 3}; no key has a square factor

_MAX_RADICAND = 10**6


def same_surd(left: Node, right: Node, calculator: Calculator) -> bool:
    """False also if either is anything but sums, products and whole powers of square roots."""
    try:
        return not _Surds(calculator).value(difference(left, right))
    except Undefined:
        return False


class _Surds:
    def __init__(self, calculator: Calculator) -> None:
        self.spend = calculator.spend

    def value(self, tree: Node) -> Surd:
        match tree:
            case Node("number" | "decimal", (value, *_)):
                return {1: value} if value else {}
            case Node("neg", (inside,)):
                return {root: -factor for root, factor in self.value(inside).items()}
            case Node("+", terms):
                return _collected([term for part in terms for term in self.value(part).items()])
            case Node("*", factors):
                return reduce(self.product, map(self.value, factors))
            case Node("/", (above, below)):
                return self.product(self.value(above), self.inverse(self.value(below)))
            case Node("^", (base, exponent)):
                return self.power(self.value(base), self.whole(exponent))
            case Node("root", (radicand, degree)) if degree == number(2):
                return self.root(self.whole(radicand))
        raise Undefined

    def whole(self, tree: Node) -> int:
        value = self.value(tree)
        rational = value.pop(1, Fraction(0))
        if value or rational.denominator != 1:
            raise Undefined
        return rational.numerator

    def root(self, radicand: int) -> Surd:
        if not 0 < radicand <= _MAX_RADICAND:
            raise Undefined
        self.spend(math.isqrt(radicand) // 10)
        outside = max(n for n in range(1, math.isqrt(radicand) + 1) if radicand % n**2 == 0)
        return {radicand // outside**2: Fraction(outside)}

    def product(self, left: Surd, right: Surd) -> Surd:
        bits = sum(max(map(_bits, side.values()), default=0) for side in (left, right))
        self.spend(1 + len(left) * len(right) * (8 + bits**2 // 400_000))
        pairs = ((a, b, math.gcd(a, b)) for a in left for b in right)
        return _collected([(a * b // common**2, left[a] * right[b] * common) for a, b, common in pairs])

    def inverse(self, surd: Surd) -> Surd:
        """By its conjugate, which clears one root from a denominator of at most two terms."""
        if not 0 < len(surd) <= 2:
            raise Undefined
        conjugate = {root: -factor if root == max(surd) else factor for root, factor in surd.items()}
        return self.product(conjugate, {1: 1 / self.product(surd, conjugate)[1]})

    def power(self, base: Surd, exponent: int) -> Surd:
        if exponent < 0:
            return self.power(self.inverse(base), -exponent)
        if exponent == 0:
            return self.product(base, self.inverse(base))  # 1, unless the base is 0
        result = base
        for bit in f"{exponent:b}"[1:]:
            result = self.product(result, result)
            result = self.product(result, base) if bit == "1" else result
        return result


def _collected(terms: list[tuple[int, Fraction]]) -> Surd:
    total: Surd = defaultdict(Fraction)
    for root, factor in terms:
        total[root] += factor
    return {root: factor for root, factor in total.items() if factor}


def _bits(value: Fraction) -> int:
    return value.numerator.bit_length() + value.denominator.bit_length()
