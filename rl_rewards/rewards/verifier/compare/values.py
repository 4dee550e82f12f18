"""Comparing single values: numbers and expressions, quantities with units, times of day."""

from collections import Counter
from fractions import Fraction
from typing import NamedTuple

from rl_rewards.rewards.verifier.compare.arithmetic import Calculator, Value, close, inexact, is_whole
from rl_rewards.rewards.verifier.compare.surds import same_surd
from rl_rewards.rewards.verifier.parse.tree import Node, difference, number

_FULL_PRECISION = 10  # significant digits from which a decimal stands for a value that has no end


class Leeway(NamedTuple):
    tolerance: float = 0.0
    rounded_references: bool = False


def same_value(answer: Node, reference: Node, calculator: Calculator, leeway: Leeway) -> bool:
    if answer.kind == reference.kind == "time":
        return _same_time(answer, reference)
    if answer.kind == reference.kind == "+" and Counter(answer.args) == Counter(reference.args):
        return True  # even if too large to evaluate
    if calculator.equal(answer, reference):
        return True
    value, both = calculator.value, (answer, reference)
    kinds = {part.kind for tree in both for part in tree.walk()}
    if {"^", "root"} <= kinds and same_surd(answer, reference, calculator):
        return True
    if leeway.rounded_references and _rounds_to_reference(answer, reference, calculator):
        return True
    if leeway.tolerance and "decimal" in kinds:
        margin = Fraction(str(leeway.tolerance))
        if calculator.holds(lambda: close(value(answer), value(reference), margin), both):
            return True
    shown, exact = both if answer.kind == "decimal" else both[::-1]
    return (
        _is_written_out(shown)
        and rounds_to(exact, shown, calculator)
        and calculator.holds(lambda: not _terminates(value(exact)), [exact])
    )


def _rounds_to_reference(answer: Node, reference: Node, calculator: Calculator) -> bool:
    """Whether it is within half a unit of the reference's last digit, as in 0.42, 41.4% or 6.02e23."""
    decimals = [part for part in reference.walk() if part.kind == "decimal"]
    if len(decimals) != 1 or reference.variables() or not _has_two_digits(shown := decimals[0]):
        return False
    half = Fraction(1, 2 * 10 ** len(shown.args[1].partition(".")[2]))
    errors = [difference(answer, reference.replace(shown, number(shown.args[0] + h))) for h in (-half, half)]

    def is_between() -> bool:
        below, above = (inexact(calculator.value(error)) for error in errors)
        return not (below.imag or above.imag) and below.real * above.real <= 0

    return calculator.holds(is_between, errors)


def _has_two_digits(decimal: Node) -> bool:
    return len(decimal.args[1].replace(".", "").lstrip("0")) > 1


def is_conversion(left: Node, right: Node, calculator: Calculator) -> bool:
    """True of 2 hours and 120 minutes."""
    factor = left.kind == right.kind == "quantity" and left.args[1].size_in(right.args[1])
    return bool(factor) and calculator.equal(Node("*", (amount(left), number(factor or 1))), amount(right))


def rounds_to(exact: Node, decimal: Node, calculator: Calculator) -> bool:
    shown, places = decimal.args[0], len(decimal.args[1].partition(".")[2])
    last_place = inexact(max(Fraction(1, 10**places), abs(shown) / 2**52))  # a float's last digit is noise
    error = difference(exact, decimal)
    return calculator.holds(lambda: abs(inexact(calculator.value(error))) < last_place, [error])


def is_rounding(shown: Node, exact: Node, calculator: Calculator) -> bool:
    """Whether it only puts a fraction or a surd in decimals, to two digits or more."""
    decimal = amount(shown)
    if decimal.kind != "decimal" or amount(exact).kind in ("number", "decimal"):
        return False
    if shown.kind == "quantity" != exact.kind and shown.args[1].factor:
        exact = Node("/", (exact, shown.args[1].factor))
    return _has_two_digits(decimal) and rounds_to(amount(exact), decimal, calculator)


def without_units(answer: Node, reference: Node) -> list[tuple[Node, Node]]:
    """The pairs of amounts that would make two quantities the same. None do if their units disagree."""
    units = [tree.args[1] for tree in (answer, reference) if tree.kind == "quantity"]
    symbols = {symbol for unit in units for symbol, _ in unit.measure}
    amounts = (amount(answer), amount(reference))
    if len(units) == 1:  # 35% is 35 or 0.35
        return [amounts, (_as_number(answer), _as_number(reference))] if units[0].factor else [amounts]
    if units[0].agrees_with(units[1]) or symbols in ({"°", "C"}, {"°", "F"}):
        return [amounts]
    return [(_as_number(answer), _as_number(reference))] if symbols == {"°", "rad"} else []


def amount(tree: Node) -> Node:
    return tree.args[0] if tree.kind == "quantity" else tree


def _as_number(tree: Node) -> Node:
    factor = tree.kind == "quantity" and tree.args[1].factor
    return Node("*", (tree.args[0], factor)) if factor else amount(tree)


def _is_written_out(tree: Node) -> bool:
    """Whether it has as many digits as a calculator shows."""
    if tree.kind != "decimal":
        return False
    whole, _, decimals = tree.args[1].partition(".")
    return len((whole + decimals).lstrip("0")) >= _FULL_PRECISION and len(decimals) >= _FULL_PRECISION // 2


def _terminates(value: Value) -> bool:
    if isinstance(value, Fraction):
        return pow(10, value.denominator.bit_length(), value.denominator) == 0
    return is_whole(value * 10**40)


def _same_time(left: Node, right: Node) -> bool:
    def hours(time: Node) -> set[int]:
        hour, *_, half = time.args
        if half:
            return {hour % 12 + (12 if half == "p" else 0)}
        either_half = 0 < hour <= 12 and (left.args[3] or right.args[3])
        return {hour % 12, hour % 12 + 12} if either_half else {hour}

    return left.args[1:3] == right.args[1:3] and bool(hours(left) & hours(right))
