"""Compares single values: numbers, expressions, quantities with units, and times of day."""

import math
from collections import Counter, defaultdict
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

from rl_rewards.rewards.verifier.compare.arithmetic import (
    Calculator,
    Undefined,
    is_close,
    is_integer,
    to_mpmath,
)
from rl_rewards.rewards.verifier.parse.tree import Node, difference, node, number

# A decimal with this many digits is a calculator's output, and may stand for a value whose digits never end.
_MIN_CALCULATOR_DIGITS = 10  # significant digits
_MIN_CALCULATOR_PLACES = 5  # digits after the point
_MAX_RADICAND = 10**6

# A sum of square roots, as the coefficient of each square-free radicand: 2 + 3√5 is {1: 2, 5: 3}.
Surd = dict[int, Fraction]


class Tolerance(NamedTuple):
    """The settings of `Verifier` that let an inexact answer match."""

    relative: float = 0.0
    rounded_references: bool = False


def same_value(answer: Node, reference: Node, calculator: Calculator, tolerance: Tolerance) -> bool:
    if answer.kind == reference.kind == "time":
        return _same_time(answer, reference)
    if answer.kind == reference.kind == "+" and Counter(answer.args) == Counter(reference.args):
        return True  # Sums of the same terms are equal even if they are too large to evaluate.
    if calculator.equal(answer, reference):
        return True

    kinds = {part.kind for tree in (answer, reference) for part in tree.walk()}
    if "^" in kinds and "root" in kinds and _SurdCalculator(calculator).equal(answer, reference):
        return True
    if tolerance.rounded_references and _rounds_to_reference(answer, reference, calculator):
        return True
    if tolerance.relative and "decimal" in kinds:
        margin = Fraction(str(tolerance.relative))

        def is_within_margin() -> bool:
            return is_close(calculator.value(answer), calculator.value(reference), margin)

        if calculator.holds(is_within_margin, (answer, reference)):
            return True
    if answer.kind == "decimal":
        return _is_calculator_output(answer, reference, calculator)
    return reference.kind == "decimal" and _is_calculator_output(reference, answer, calculator)


def _same_time(left: Node, right: Node) -> bool:
    """Compare times of day. 4:30 equals 4:30 p.m., and so does 16:30, but 4:30 is not 16:30."""
    if left.args[1:3] != right.args[1:3]:  # the minutes and seconds
        return False
    is_twelve_hour_clock = bool(left.args[3] or right.args[3])

    def possible_hours(time: Node) -> set[int]:
        hour, _, _, half_of_day = time.args
        if half_of_day:
            return {hour % 12 + (12 if half_of_day == "p" else 0)}
        if is_twelve_hour_clock and 0 < hour <= 12:
            return {hour % 12, hour % 12 + 12}
        return {hour}

    return not possible_hours(left).isdisjoint(possible_hours(right))


# Rounded decimals


def rounds_to(exact: Node, decimal: Node, calculator: Calculator) -> bool:
    """Return whether the two differ by less than one unit of the decimal's last digit."""
    last_place = Fraction(1, 10 ** _decimal_places(decimal))
    float_precision = abs(decimal.args[0]) / 2**52  # The last digit of a printed float is noise.
    allowed = to_mpmath(max(last_place, float_precision))
    error = difference(exact, decimal)
    return calculator.holds(lambda: abs(to_mpmath(calculator.value(error))) < allowed, [error])


def is_rounded_form(rounded: Node, exact: Node, calculator: Calculator) -> bool:
    """Return whether `rounded` only writes a fraction or a surd as a decimal of two or more digits."""
    decimal = amount(rounded)
    if decimal.kind != "decimal" or amount(exact).kind in ("number", "decimal"):
        return False
    if rounded.kind == "quantity" and exact.kind != "quantity" and rounded.args[1].factor:
        exact = node("/", exact, rounded.args[1].factor)  # 1/3 is compared with 33.3% as 100/3.
    return _significant_digits(decimal) >= 2 and rounds_to(amount(exact), decimal, calculator)


def _rounds_to_reference(answer: Node, reference: Node, calculator: Calculator) -> bool:
    """Return whether the answer is within half a unit of the last digit of, say, 0.42, 41.4% or 6.02e23."""
    decimals = [part for part in reference.walk() if part.kind == "decimal"]
    if len(decimals) != 1 or reference.variables():
        return False
    decimal = decimals[0]
    if _significant_digits(decimal) < 2:
        return False
    half_unit = Fraction(1, 2 * 10 ** _decimal_places(decimal))
    lower = reference.replace(decimal, number(decimal.args[0] - half_unit))
    upper = reference.replace(decimal, number(decimal.args[0] + half_unit))
    errors = [difference(answer, lower), difference(answer, upper)]

    def is_between() -> bool:
        from_lower, from_upper = [to_mpmath(calculator.value(error)) for error in errors]
        return not from_lower.imag and not from_upper.imag and from_lower.real * from_upper.real <= 0

    return calculator.holds(is_between, errors)


def _is_calculator_output(decimal: Node, exact: Node, calculator: Calculator) -> bool:
    """Return whether the decimal is what a calculator shows for a value whose digits never end."""
    if _significant_digits(decimal) < _MIN_CALCULATOR_DIGITS:
        return False
    if _decimal_places(decimal) < _MIN_CALCULATOR_PLACES:
        return False

    def never_ends() -> bool:
        value = calculator.value(exact)
        if isinstance(value, Fraction):  # The digits end if the denominator divides a power of ten.
            return pow(10, value.denominator.bit_length(), value.denominator) != 0
        return not is_integer(value * 10**40)

    return rounds_to(exact, decimal, calculator) and calculator.holds(never_ends, [exact])


def _significant_digits(decimal: Node) -> int:
    return len(decimal.args[1].replace(".", "").lstrip("0"))


def _decimal_places(decimal: Node) -> int:
    return len(decimal.args[1].partition(".")[2])


# Units


def amount(tree: Node) -> Node:
    """Return the tree without its unit."""
    return tree.args[0] if tree.kind == "quantity" else tree


def amounts_to_compare(answer: Node, reference: Node) -> list[tuple[Node, Node]]:
    """Return the pairs of unitless values of which one must match. The list is empty if the units differ."""
    units = [tree.args[1] for tree in (answer, reference) if tree.kind == "quantity"]
    as_written = (amount(answer), amount(reference))
    as_numbers = (_as_number(answer), _as_number(reference))
    if len(units) == 1:
        return [as_written, as_numbers] if units[0].factor else [as_written]  # 35% is 35 or 0.35.
    symbols = {symbol for unit in units for symbol, _ in unit.measure}
    if units[0].agrees_with(units[1]) or symbols in ({"°", "C"}, {"°", "F"}):
        return [as_written]
    if symbols == {"°", "rad"}:
        return [as_numbers]
    return []


def is_unit_conversion(left: Node, right: Node, calculator: Calculator) -> bool:
    """Return whether these are one quantity in two units, such as 2 hours and 120 minutes."""
    if left.kind != "quantity" or right.kind != "quantity":
        return False
    factor = left.args[1].size_in(right.args[1])
    return factor is not None and calculator.equal(node("*", amount(left), number(factor)), amount(right))


def _as_number(tree: Node) -> Node:
    """Return the number that a quantity stands for: 0.35 for 35%, and 8 for 8 kg."""
    if tree.kind == "quantity" and tree.args[1].factor:
        return node("*", amount(tree), tree.args[1].factor)
    return amount(tree)


# Square roots


class _SurdCalculator:
    """Exact arithmetic with square roots.

    It handles sums whose terms differ too much in size to be rounded, such as (1 + √2)^400 + (1 - √2)^400.
    """

    def __init__(self, calculator: Calculator) -> None:
        self.spend = calculator.spend

    def equal(self, left: Node, right: Node) -> bool:
        """Return False also if a side is more than sums, products and whole powers of square roots."""
        try:
            return self.value(difference(left, right)) == {}
        except Undefined:
            return False

    def value(self, tree: Node) -> Surd:
        match tree:
            case Node("number" | "decimal", (value, *_)):
                return {1: value} if value else {}
            case Node("neg", (inside,)):
                return {radicand: -coefficient for radicand, coefficient in self.value(inside).items()}
            case Node("+", parts):
                return _collect_terms([term for part in parts for term in self.value(part).items()])
            case Node("*", factors):
                return reduce(self.product, map(self.value, factors))
            case Node("/", (numerator, denominator)):
                return self.product(self.value(numerator), self.inverse(self.value(denominator)))
            case Node("^", (base, exponent)):
                return self.power(self.value(base), self.integer(exponent))
            case Node("root", (inside, degree)) if degree == number(2):
                return self.square_root(self.integer(inside))
        raise Undefined

    def integer(self, tree: Node) -> int:
        terms = self.value(tree)
        rational = terms.pop(1, Fraction(0))
        if terms or rational.denominator != 1:
            raise Undefined
        return rational.numerator

    def square_root(self, radicand: int) -> Surd:
        if not 0 < radicand <= _MAX_RADICAND:
            raise Undefined
        self.spend(math.isqrt(radicand) // 10)
        outside = max(n for n in range(1, math.isqrt(radicand) + 1) if radicand % n**2 == 0)
        return {radicand // outside**2: Fraction(outside)}

    def product(self, left: Surd, right: Surd) -> Surd:
        bits = _coefficient_bits(left) + _coefficient_bits(right)
        self.spend(1 + len(left) * len(right) * (8 + bits**2 // 400_000))
        terms = []
        for a in left:
            for b in right:
                common = math.gcd(a, b)  # √6 √10 = 2√15
                terms.append((a * b // common**2, left[a] * right[b] * common))
        return _collect_terms(terms)

    def inverse(self, surd: Surd) -> Surd:
        """Invert a surd of one or two terms. Its product with its conjugate is rational."""
        if not 0 < len(surd) <= 2:
            raise Undefined
        largest = max(surd)
        conjugate = surd | {largest: -surd[largest]}
        rational = self.product(surd, conjugate)[1]
        return self.product(conjugate, {1: 1 / rational})

    def power(self, base: Surd, exponent: int) -> Surd:
        if exponent < 0:
            return self.power(self.inverse(base), -exponent)
        if exponent == 0:
            return self.product(base, self.inverse(base))  # This is 1, but undefined for a base of 0.
        result = base
        for bit in f"{exponent:b}"[1:]:  # exponentiation by squaring
            result = self.product(result, result)
            if bit == "1":
                result = self.product(result, base)
        return result


def _collect_terms(terms: list[tuple[int, Fraction]]) -> Surd:
    total: Surd = defaultdict(Fraction)
    for radicand, coefficient in terms:
        total[radicand] += coefficient
    return {radicand: coefficient for radicand, coefficient in total.items() if coefficient}


def _coefficient_bits(surd: Surd) -> int:
    """Return the size of the longest coefficient."""
    sizes = [value.numerator.bit_length() + value.denominator.bit_length() for value in surd.values()]
    return max(sizes, default=0)
