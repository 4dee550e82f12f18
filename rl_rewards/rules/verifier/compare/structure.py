"""Comparing two trees: collections, equations, quantities, and at last values."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import pairwise

from rl_rewards.rules.verifier.compare.arithmetic import (
    Calculator,
    Undefined,
    Value,
    close,
    inexact,
    is_whole,
)
from rl_rewards.rules.verifier.compare.regions import ascending, is_region, same_region
from rl_rewards.rules.verifier.parse.tree import Node, difference, negated, node, number
from rl_rewards.rules.verifier.parse.units import DEGREE, PERCENT

_COLLECTIONS = ("list", "or", "set")
_SEQUENCES = ("()", "[]", "(]", "[)", "row", "column")
_NAMES = ("symbol", "apply", "text")
_FULL_PRECISION = 10  # significant digits from which a decimal stands for a value that has no end


class Comparison:
    """`same` takes the answer first and the reference second. `why` explains the last mismatch."""

    def __init__(self, calculator: Calculator, tolerance: float) -> None:
        self.calculator, self.tolerance = calculator, tolerance
        self.why = "the values differ"

    def differ(self, why: str) -> bool:
        self.why = why
        return False

    def same(self, answer: Node, reference: Node) -> bool:
        if answer == reference:
            return True
        self.calculator.spend(15)
        if is_region(answer) or is_region(reference):
            return (
                self.same_inequalities(answer, reference)
                or same_region(answer, reference, self.calculator)
                or self.differ("they cover different ranges")
            )
        given, expected = self.members(answer), self.members(reference)
        if given != [answer] or expected != [reference]:
            return self.same_collections(answer, reference, given, expected)
        if "relation" in (answer.kind, reference.kind):
            return self.same_equations(answer, reference)
        if "named" in (answer.kind, reference.kind):
            return self.same_named(answer, reference)
        if answer.kind in _SEQUENCES or reference.kind in _SEQUENCES:
            return _same_brackets(answer, reference) and self.in_order(answer.args, reference.args)
        if "quantity" in (answer.kind, reference.kind):
            return self.same_quantities(answer, reference)
        if answer.kind == reference.kind == "time":
            return _same_time(answer, reference)
        if answer.kind == reference.kind == "ratio":
            return self.in_order(
                *([node("/", *pair) for pair in pairwise(r.args)] for r in (answer, reference))
            )
        if answer.kind == reference.kind == "+" and Counter(answer.args) == Counter(reference.args):
            return True  # even if too large to evaluate
        return self.calculator.equal(answer, reference) or self.same_when_rounded(answer, reference)

    def in_order(self, given: Sequence[Node], expected: Sequence[Node]) -> bool:
        return len(given) == len(expected) and all(map(self.same, given, expected))

    def in_any_order(self, given: Sequence[Node], expected: Sequence[Node]) -> bool:
        if len(given) != len(expected):
            return self.differ(f"it gives {len(given)} values where the reference has {len(expected)}")
        unmatched = list(expected)
        for item in given:
            partners = (other for other in unmatched if self.same(item, other))
            if (partner := item if item in unmatched else next(partners, None)) is None:
                return False
            unmatched.remove(partner)
        return True

    def members(self, tree: Node) -> list[Node]:
        """The separate answers in a tree: 1 and 2 in "1, 2"; both signs of ±3; "x = 1, y = 2" as one."""
        if assignments := _assignments(tree):
            tree = node("named", *assignments)
        if tree.kind == "relation" and tree.args[-1].kind == "set" and tree.args[1].kind in _NAMES:
            tree = tree.args[-1]
        if tree.kind in _COLLECTIONS:
            nested = ([item] if item.kind == "set" else self.members(item) for item in tree.args)
            return [member for members in nested for member in members]
        parts = list(tree.walk())
        self.calculator.spend(len(parts))
        if not (signed := [part for part in parts if part.kind in ("pm", "mp")]):
            return [tree]
        linked = any(part.kind == "mp" for part in signed)  # a ± b ∓ c has two values, (±1, ±2) has four
        return [member for upper in (True, False) for member in self.members(_signed(tree, upper, linked))]

    def same_collections(
        self, answer: Node, reference: Node, given: list[Node], expected: list[Node]
    ) -> bool:
        if len(given) > 1 and len(expected) == 1:
            if (
                answer.kind == "list"
                and expected[0].kind in ("()", "named")
                and len(given) == len(expected[0].args)
            ):
                if self.in_order(given, expected[0].args):
                    return True
            if answer.kind != "set" and all(self.same(item, expected[0]) for item in given):
                return True  # 1/2 or 0.5
        if len(given) == 1 and len(expected) > 1 and reference.kind == "list":
            if given[0].kind == "named":
                return self.in_any_order(given[0].args, expected)
            if given[0].kind == "()" and len(given[0].args) == len(expected):
                return self.in_order(given[0].args, expected)
        return self.in_any_order(given, expected)

    def same_named(self, answer: Node, reference: Node) -> bool:
        if answer.kind == reference.kind:
            return self.in_any_order(answer.args, reference.args)
        return "()" in (answer.kind, reference.kind) and self.in_order(answer.args, reference.args)

    def same_equations(self, answer: Node, reference: Node) -> bool:
        if reference.kind != "relation":
            return _states_a_value(answer) and any(self.same(v, reference) for v in self.stated(answer))
        name = reference.args[1]
        if answer.kind != "relation":
            if name.kind in _NAMES or not name.variables():
                return any(self.same(answer, value) for value in self.stated(reference))
            unknowns = reference.variables() - answer.variables()
            return (
                bool(answer.variables()) and len(unknowns) == 1 and self.solves(*unknowns, answer, reference)
            )
        own_name = answer.args[1]
        if own_name.kind == name.kind == "apply" and own_name.args[1].kind == name.args[1].kind == "symbol":
            if name.args[1] not in answer.variables():
                answer = answer.replace(own_name.args[1], name.args[1])  # f(t) = t is f(x) = x
        if _same_name(answer.args[1], name) and any(
            self.same(value, expected) for value in self.stated(answer) for expected in self.stated(reference)
        ):
            return True
        return (
            self.proportional(difference(own_name, answer.args[-1]), difference(name, reference.args[-1]))
            or (own_name.kind == "symbol" and self.solves(own_name, answer.args[-1], reference))
            or (name.kind == "symbol" and self.solves(name, reference.args[-1], answer))
            or self.differ("the equations differ")
        )

    def stated(self, equation: Node) -> Iterator[Node]:
        """The last term of x = 1/3 ≈ 0.33, and the one before if the last merely rounds it."""
        *_, exact, last = equation.args
        yield last
        exact, rounded = _amount(exact), _amount(last)
        if rounded.kind == "decimal" and self.rounds_to(exact, rounded):
            yield last.replace(rounded, exact)

    def solves(self, unknown: Node, value: Node, equation: Node) -> bool:
        """Whether the value is the only solution, as 6/x is for y in xy = 6."""
        rest = difference(equation.args[1], equation.args[-1])
        at_0, at_1, at_2, at_value = (rest.replace(unknown, v) for v in (*map(number, range(3)), value))
        equal = self.calculator.equal
        linear = equal(difference(at_2, at_1), difference(at_1, at_0)) and not equal(at_0, at_1)
        return linear and unknown not in value.variables() and equal(at_value, number(0))

    def same_inequalities(self, answer: Node, reference: Node) -> bool:
        """Link by link, which also serves for several variables."""
        if answer.kind == reference.kind and answer.kind in _COLLECTIONS:
            return self.in_any_order(answer.args, reference.args)
        if not answer.kind == reference.kind == "relation":
            return False
        (signs, given), (expected_signs, expected) = ascending(answer), ascending(reference)
        return signs == expected_signs and (
            self.in_order(given, expected)
            or all(
                self.proportional(difference(*left), difference(*right), positively=True)
                for left, right in zip(pairwise(given), pairwise(expected), strict=True)
            )
        )

    def proportional(self, left: Node, right: Node, positively: bool = False) -> bool:
        quotient, factors = node("/", left, right), []

        def keeps_its_factor() -> bool:
            factors.append(factor := self.calculator.value(quotient))
            if not factor:
                raise Undefined
            return close(factor, next(filter(None, factors))) and (factor.real > 0 or not positively)

        return bool(right.variables()) and self.calculator.holds(keeps_its_factor, (quotient,))

    def same_quantities(self, answer: Node, reference: Node) -> bool:
        units = [tree.args[1] for tree in (answer, reference) if tree.kind == "quantity"]
        symbols = {symbol for unit in units for symbol, _ in unit.measure}
        if len(units) == 1 or units[0].agrees_with(units[1]) or symbols in ({"°", "C"}, {"°", "F"}):
            if self.same(_amount(answer), _amount(reference)):
                return True
            if len(units) == 2 or units[0] not in (PERCENT, DEGREE):
                return False
        elif symbols != {"°", "rad"}:
            return self.differ("the units differ")
        # 35% is 0.35, and 30° is pi/6.
        left, right = (
            t if t.args[1:] in ((PERCENT,), (DEGREE,)) else _amount(t) for t in (answer, reference)
        )
        return self.calculator.equal(left, right) or self.same_when_rounded(left, right)

    def same_when_rounded(self, answer: Node, reference: Node) -> bool:
        value, holds = self.calculator.value, self.calculator.holds
        if self.tolerance and (_has_decimals(answer) or _has_decimals(reference)):
            margin = Fraction(str(self.tolerance))
            if holds(lambda: close(value(answer), value(reference), margin), (answer, reference)):
                return True
        shown, exact = (answer, reference) if answer.kind == "decimal" else (reference, answer)
        return (
            _is_written_out(shown)
            and self.rounds_to(exact, shown)
            and holds(lambda: not _terminates(value(exact)), (exact,))
        )

    def rounds_to(self, exact: Node, decimal: Node) -> bool:
        shown, places = decimal.args[0], len(decimal.args[1].partition(".")[2])
        last_place = max(Fraction(1, 10**places), abs(shown) / 2**52)  # a float's last digit is noise
        error = difference(exact, decimal)
        return self.calculator.holds(
            lambda: abs(inexact(self.calculator.value(error))) < inexact(last_place), (error,)
        )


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


def _signed(tree: Node, upper: bool, everywhere: bool) -> Node:
    """The tree with its first ±, or all of them, settled one way."""
    pending = [True]

    def settle(part: Node) -> Node:
        if part.kind in ("pm", "mp") and (everywhere or pending):
            pending.clear()
            value = settle(part.args[0])
            return value if upper == (part.kind == "pm") else negated(value)
        return Node(part.kind, tuple(settle(a) if isinstance(a, Node) else a for a in part.args))

    return settle(tree)


def _assignments(tree: Node) -> list[Node]:
    """The equations in "x = 1, y = 2" or "(x, y) = (1, 2)". The roots x_1 and x_2 are a plain list."""
    match tree:
        case Node("relation", (("=",), Node("()", names), Node("()", values))) if len(names) == len(values):
            return [node("relation", ("=",), *pair) for pair in zip(names, values, strict=True)]
        case Node("list", items) if all(i.kind == "relation" and i.args[1].kind in _NAMES for i in items):
            stems = [_stem(item.args[1]) for item in items]
            if len(set(stems)) == len(items):
                coordinates = set(stems) <= {node("symbol", name) for name in "xyz"}
                return sorted(items, key=lambda item: item.args[1]) if coordinates else list(items)
    return []


def _stem(name: Node) -> Node:
    return node("symbol", re.sub("_.*", "", name.args[0])) if name.kind == "symbol" else name


def _same_name(left: Node, right: Node) -> bool:
    """x and y differ; y and f(x), or x and x_1, may name the same thing."""
    if left.kind not in _NAMES or right.kind not in _NAMES:
        return left == right
    if left.kind != right.kind:
        return node("symbol", "x") not in (left, right)
    return left in (right, _stem(right)) or right == _stem(left)


def _states_a_value(equation: Node) -> bool:
    """True of x = 7, 3 + 4 = 7 and a + b = 7; not of a curve such as x^2 + y^2 = 7."""
    left = equation.args[1]
    if left.kind in _NAMES or not left.variables() or len(equation.args) > 3:
        return True
    plain = all(part.kind != "number" or part == number(1) for part in left.walk())
    return plain and equation.args[-1] != number(0) and not equation.args[-1].variables()


def _same_brackets(left: Node, right: Node) -> bool:
    kinds = {left.kind, right.kind}
    if kinds == {"()", "[]"}:
        return len(left.args) > 2  # else they are intervals
    return len(kinds) == 1 or (bool(kinds & {"()", "[]"}) and bool(kinds & {"row", "column"}))


def _same_time(left: Node, right: Node) -> bool:
    def hours(time: Node) -> set[int]:
        hour, *_, half = time.args
        if half:
            return {hour % 12 + (12 if half == "p" else 0)}
        return {hour % 12, hour % 12 + 12} if 0 < hour <= 12 and (left.args[3] or right.args[3]) else {hour}

    return left.args[1:3] == right.args[1:3] and bool(hours(left) & hours(right))


def _amount(tree: Node) -> Node:
    return tree.args[0] if tree.kind == "quantity" else tree


def _has_decimals(tree: Node) -> bool:
    return any(part.kind == "decimal" for part in tree.walk())
