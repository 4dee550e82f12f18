"""Comparing two trees, from the outside in: regions, collections, equations, sequences, values."""

from collections.abc import Sequence
from itertools import pairwise, product

from rl_rewards.rewards.verifier.compare import equations
from rl_rewards.rewards.verifier.compare.arithmetic import Calculator
from rl_rewards.rewards.verifier.compare.regions import ascending, is_region, same_region
from rl_rewards.rewards.verifier.compare.values import (
    Leeway,
    is_conversion,
    is_rounding,
    same_value,
    without_units,
)
from rl_rewards.rewards.verifier.parse.tree import Node, difference, negated, node

_COLLECTIONS = ("list", "or", "set")
_SEQUENCES = ("()", "[]", "(]", "[)", "row", "column", "named")  # named: x = 1, y = 2


class Comparison:
    """Each method takes the answer first and the reference second. `why` explains the last mismatch."""

    def __init__(self, calculator: Calculator, leeway: Leeway) -> None:
        self.calculator, self.leeway = calculator, leeway
        self.why = "the values differ"

    def same(self, answer: Node, reference: Node) -> bool:
        if answer == reference:
            return True
        self.calculator.spend(15)
        if is_region(answer) or is_region(reference):
            return (
                self._same_inequalities(answer, reference)
                or same_region(answer, reference, self.calculator)
                or self._differ("they cover different ranges")
            )
        if _is_grouped(answer) or _is_grouped(reference):  # 1, 4; 6, 9
            if {answer.kind, reference.kind} <= {*_COLLECTIONS} and self._in_any_order(
                answer.args, reference.args
            ):
                return True
            if _is_grouped(answer) and _is_grouped(reference):
                return False
        given, expected = self._members(answer), self._members(reference)
        if given != [answer] or expected != [reference]:
            return self._same_members(given, expected, answer.kind, reference.kind)
        if "relation" in (answer.kind, reference.kind):
            return self._same_equations(answer, reference)
        if answer.kind == reference.kind == "named":
            return self._in_any_order(answer.args, reference.args)
        if answer.kind in _SEQUENCES or reference.kind in _SEQUENCES:
            if not _same_brackets(answer, reference):
                return self._differ("the brackets or shapes differ")
            return self._in_order(answer.args, reference.args)
        if "quantity" in (answer.kind, reference.kind):
            if not (amounts := without_units(answer, reference)):
                return self._differ("the units differ")
            return any(self.same(*pair) for pair in amounts)
        if answer.kind == reference.kind == "ratio":
            return self._in_order(_quotients(answer), _quotients(reference))
        return same_value(answer, reference, self.calculator, self.leeway)

    def _differ(self, why: str) -> bool:
        self.why = why
        return False

    def _in_order(self, given: Sequence[Node], expected: Sequence[Node]) -> bool:
        return len(given) == len(expected) and all(map(self.same, given, expected))

    def _in_any_order(self, given: Sequence[Node], expected: Sequence[Node]) -> bool:
        if len(given) != len(expected):
            return self._differ(f"the number of values is {len(given)}, not {len(expected)}")
        unmatched = list(expected)
        for item in given:
            partners = (other for other in unmatched if self.same(item, other))
            if (partner := item if item in unmatched else next(partners, None)) is None:
                return False
            unmatched.remove(partner)
        return True

    def _members(self, tree: Node) -> list[Node]:
        """The separate answers in a tree: 1 and 2 in "1, 2"; both signs of ±3; "x = 1, y = 2" as one."""
        tree = equations.solutions(tree)
        if assignments := equations.assignments(tree):
            tree = node("named", *assignments)
        elif equations.gives_a_name(tree) and tree.args[-1].kind == "set":
            tree = tree.args[-1]
        if tree.kind in _COLLECTIONS:
            nested = ([item] if item.kind == "set" else self._members(item) for item in tree.args)
            return [member for members in nested for member in members]
        kinds = [part.kind for part in tree.walk()]
        self.calculator.spend(3 * len(kinds))
        if "pm" not in kinds and "mp" not in kinds:
            return [tree]
        linked = "mp" in kinds  # a ± b ∓ c has two values, (±1, ±2) has four
        return [*self._members(_signed(tree, True, linked)), *self._members(_signed(tree, False, linked))]

    def _same_members(self, given: list[Node], expected: list[Node], kind: str, expected_kind: str) -> bool:
        if len(given) > 1 == len(expected):
            only = expected[0]
            is_tuple = kind == "list" and not equations.are_roots(given)
            if is_tuple and only.kind in ("()", "named") and self._in_order(given, only.args):
                return True  # 1, 2 for (1, 2)
            if kind != "set" and all(self.same(item, only) for item in given):
                return True  # 1/2 or 0.5
            if kind == "or" and len(given) == 2 and is_rounding(given[1], given[0], self.calculator):
                return self.same(given[0], only)  # 1/3, or about 0.33
            if kind != "set" and len(given) == 2 and is_conversion(given[0], given[1], self.calculator):
                return any(self.same(item, only) for item in given)  # 2 hours, or 120 minutes
        elif expected_kind == "or" and len(given) == 1 and self._are_one_value(expected):
            return any(self.same(given[0], form) for form in expected)
        elif (
            len(given) == 1 < len(expected) and expected_kind == "list" and not equations.are_roots(expected)
        ):
            if given[0].kind == "named":
                return self._in_any_order(given[0].args, expected)
            if given[0].kind == "()" and self._in_order(given[0].args, expected):
                return True
        return self._in_any_order(given, expected)

    def _are_one_value(self, forms: list[Node]) -> bool:
        """True of a reference such as "3/4 or 0.75"."""
        first, tests = forms[0], (is_rounding, is_conversion)
        return all(
            self.same(form, first) or any(test(form, first, self.calculator) for test in tests)
            for form in forms[1:]
        )

    def _same_equations(self, answer: Node, reference: Node) -> bool:
        calculator = self.calculator
        if answer.kind == reference.kind:
            answer = equations.in_terms_of(answer, reference)
            values = product(*(equations.stated_values(side, calculator) for side in (answer, reference)))
            if equations.same_name(answer.args[1], reference.args[1]) and any(self.same(*v) for v in values):
                return True
            return equations.same_solutions(answer, reference, calculator) or self._differ(
                "the equations differ"
            )
        if answer.kind == "relation":
            stated = equations.states_a_value(answer, loosely=True)
            return stated and any(
                self.same(v, reference) for v in equations.stated_values(answer, calculator)
            )
        if equations.names_a_quantity(reference):
            if any(self.same(answer, v) for v in equations.stated_values(reference, calculator)):
                return True
            if equations.states_a_value(reference, loosely=False):
                return False
        unknowns = reference.variables() - answer.variables()
        if len(unknowns) != 1 or not answer.variables():
            return self._differ("the reference is an equation")
        return equations.solves(unknowns.pop(), answer, reference, calculator)

    def _same_inequalities(self, answer: Node, reference: Node) -> bool:
        """Link by link, which also serves for several variables."""
        if answer.kind == reference.kind and answer.kind in _COLLECTIONS:
            return self._in_any_order(answer.args, reference.args)
        if not answer.kind == reference.kind == "relation":
            return False
        (signs, given), (expected_signs, expected) = ascending(answer), ascending(reference)
        if signs != expected_signs:
            return False
        return self._in_order(given, expected) or all(
            equations.proportional(difference(*left), difference(*right), self.calculator, positively=True)
            for left, right in zip(pairwise(given), pairwise(expected), strict=True)
        )


def _signed(tree: Node, upper: bool, everywhere: bool) -> Node:
    """The tree with its first ±, or all of them, settled one way."""
    first = True

    def settle(part: Node) -> Node:
        nonlocal first
        if part.kind in ("pm", "mp") and (everywhere or first):
            first = False
            value = settle(part.args[0])
            return value if upper == (part.kind == "pm") else negated(value)
        return Node(part.kind, tuple(settle(a) if isinstance(a, Node) else a for a in part.args))

    return settle(tree)


def _is_grouped(tree: Node) -> bool:
    """Whether semicolons part it into lists of the same length."""
    lengths = {len(item.args) * (item.kind == "list") for item in tree.args} if tree.kind == "list" else {0}
    return len(lengths) == 1 and 0 not in lengths


def _same_brackets(left: Node, right: Node) -> bool:
    kinds = {left.kind, right.kind}
    if kinds == {"()", "[]"}:
        return len(left.args) > 2  # else they are intervals
    is_vector = kinds & {"()", "[]"} and kinds & {"row", "column"}
    return len(kinds) == 1 or kinds == {"()", "named"} or bool(is_vector)


def _quotients(ratio: Node) -> list[Node]:
    return [node("/", *pair) for pair in pairwise(ratio.args)]
