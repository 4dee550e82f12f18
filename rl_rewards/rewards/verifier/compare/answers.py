"""Compares an answer with a reference: first as text, then as trees, from the outside in."""

import re
from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

from rl_rewards.rewards.verifier.compare import equations
from rl_rewards.rewards.verifier.compare.arithmetic import Calculator, TooMuchWork
from rl_rewards.rewards.verifier.compare.regions import ascending, is_region, same_region
from rl_rewards.rewards.verifier.compare.values import (
    Tolerance,
    amounts_to_compare,
    is_rounded_form,
    is_unit_conversion,
    same_value,
)
from rl_rewards.rewards.verifier.limits import MAX_ANSWER, cached
from rl_rewards.rewards.verifier.parse.notation import canonical_text, normalize
from rl_rewards.rewards.verifier.parse.parser import parse, parse_reading
from rl_rewards.rewards.verifier.parse.tree import Node, difference, negated, node
from rl_rewards.rewards.verifier.words import MAYBE

# A chain such as "a = b = 7" that offers no alternative. The group is the last term.
_CHAIN_OF_EQUALS = re.compile(
    rf"(?s)(?!.*(?:\b(?:or|and|not|if|else|otherwise)\b|{MAYBE}|[<>!]=|, ))[^=]+(?:=[^=]+)*=([^=]+)"
)
_INTEGER = re.compile(r"\$?([0-9]+)(?:\.0+)?\$?")  # 7, $7$, 7.00
_SPACE_BESIDE_SIGN = re.compile(r" (?=[-+=)}]|\\sqrt|\\pi)|(?<=[-+=({]) ")

_COLLECTIONS = ("list", "or", "set")  # The order of their items does not matter.
_SEQUENCES = ("()", "[]", "(]", "[)", "row", "column", "named")  # A "named" tuple is x = 1, y = 2.


class Verdict(NamedTuple):
    matches: bool
    reason: str


TOO_MUCH_WORK = Verdict(False, "too much work to evaluate")
SAME_TEXT = Verdict(True, "the same text")
_SAME_VALUE = Verdict(True, "the same value")
_VALUES_DIFFER = Verdict(False, "the values differ")


@cached
def compare(answer: str, reference: str, tolerance: Tolerance, in_order: bool = False) -> Verdict:
    """Return whether the answer equals the reference, and why. With `in_order`, a list is no set."""
    # Most answers can be judged without parsing.
    if answer == reference:
        return SAME_TEXT
    given_integer, expected_integer = _INTEGER.fullmatch(answer), _INTEGER.fullmatch(reference)
    if given_integer and expected_integer:
        is_same = given_integer[1].lstrip("0") == expected_integer[1].lstrip("0")
        return _SAME_VALUE if is_same else _VALUES_DIFFER
    if len(answer) <= MAX_ANSWER and len(reference) <= MAX_ANSWER:
        compact = _SPACE_BESIDE_SIGN.sub("", normalize(answer))
        if compact and compact == _SPACE_BESIDE_SIGN.sub("", normalize(reference)):
            return _SAME_VALUE

    given, expected = parse(answer), parse(reference)
    if given is None and expected is not None and len(answer) < MAX_ANSWER:
        chain = _CHAIN_OF_EQUALS.fullmatch(answer)
        if chain:
            given = parse(chain[1])  # The working cannot be parsed, but its result is enough.
    if given is None or expected is None:
        text = canonical_text(answer)
        if text and text == canonical_text(reference):
            return SAME_TEXT
        unparsed = "reference" if expected is None else "answer"
        return Verdict(False, f"the text differs, and the {unparsed} is no formula")
    if given.kind == expected.kind == "number":  # No literal reading is tried: 250,250 is not 250 twice.
        return _SAME_VALUE if given == expected else _VALUES_DIFFER

    try:
        with Calculator() as calculator:
            comparison = _TreeComparison(calculator, tolerance, in_order)
            if comparison.same(_rename_counter(given, expected), expected):
                return _SAME_VALUE
            reason = "the text differs" if expected.kind == "text" else comparison.mismatch
            # Only one side at a time is read literally. With both, 100,200 would equal 200,100.
            readings = [(parse_reading(answer, True), expected), (given, parse_reading(reference, True))]
            for left, right in readings:
                if left and right and (left, right) != (given, expected) and comparison.same(left, right):
                    return _SAME_VALUE
            return Verdict(False, reason)
    except TooMuchWork:
        return TOO_MUCH_WORK


def is_restatement(first: str, second: str) -> bool:
    """Return whether the second value only repeats the first: in another form or unit, or rounded."""
    exact = Tolerance()
    return compare(f"{first} or {second}", first, exact).matches or compare(second, first, exact).matches


def _rename_counter(answer: Node, reference: Node) -> Node:
    """Give a family of angles the reference's counter, so that nπ matches kπ."""
    if node("pi") not in reference.walk():
        return answer
    counters = {node("symbol", "n"), node("symbol", "k")}
    in_answer = counters & answer.variables()
    in_reference = counters & reference.variables()
    if len(in_answer) == len(in_reference) == 1:
        return answer.replace(in_answer.pop(), in_reference.pop())
    return answer


class _TreeComparison:
    """Compares trees. Each method takes the answer's side first and the reference's side second."""

    def __init__(self, calculator: Calculator, tolerance: Tolerance, in_order: bool) -> None:
        self.calculator = calculator
        self.tolerance = tolerance
        self.in_order = in_order
        self.mismatch = _VALUES_DIFFER.reason  # the reason for the latest mismatch

    def same(self, answer: Node, reference: Node) -> bool:
        if answer == reference:
            return True
        self.calculator.spend(15)

        if is_region(answer) or is_region(reference):
            if self._same_inequalities(answer, reference) or same_region(answer, reference, self.calculator):
                return True
            return self._reject("they cover different ranges")

        if _is_list_of_lists(answer) or _is_list_of_lists(reference):
            are_collections = answer.kind in _COLLECTIONS and reference.kind in _COLLECTIONS
            if are_collections and self._same_in_any_order(answer.args, reference.args):
                return True
            if _is_list_of_lists(answer) and _is_list_of_lists(reference):
                return False

        given, expected = self._members(answer), self._members(reference)
        if given != [answer] or expected != [reference]:
            return self._same_members(given, expected, answer.kind, reference.kind)

        if "relation" in (answer.kind, reference.kind):
            return self._same_equations(answer, reference)
        if answer.kind == reference.kind == "named":
            return self._same_in_any_order(answer.args, reference.args)
        if answer.kind in _SEQUENCES or reference.kind in _SEQUENCES:
            if not _same_brackets(answer, reference):
                return self._reject("the brackets or shapes differ")
            return self._same_in_order(answer.args, reference.args)
        if "quantity" in (answer.kind, reference.kind):
            pairs = amounts_to_compare(answer, reference)
            if not pairs:
                return self._reject("the units differ")
            return any(self.same(*pair) for pair in pairs)
        if answer.kind == reference.kind == "ratio":
            given = [node("/", *pair) for pair in pairwise(answer.args)]
            expected = [node("/", *pair) for pair in pairwise(reference.args)]
            return self._same_in_order(given, expected)
        return same_value(answer, reference, self.calculator, self.tolerance)

    def _reject(self, reason: str) -> bool:
        self.mismatch = reason
        return False

    def _same_in_order(self, given: Sequence[Node], expected: Sequence[Node]) -> bool:
        return len(given) == len(expected) and all(map(self.same, given, expected))

    def _same_in_any_order(self, given: Sequence[Node], expected: Sequence[Node]) -> bool:
        if len(given) != len(expected):
            return self._reject(f"the number of values is {len(given)}, not {len(expected)}")
        unmatched = list(expected)
        for item in given:
            if item in unmatched:
                unmatched.remove(item)
                continue
            partner = next((other for other in unmatched if self.same(item, other)), None)
            if partner is None:
                return False
            unmatched.remove(partner)
        return True

    def _same_inequalities(self, answer: Node, reference: Node) -> bool:
        """Compare inequalities term by term. Unlike `same_region`, this handles several variables."""
        if answer.kind != reference.kind:
            return False
        if answer.kind in _COLLECTIONS:
            return self._same_in_any_order(answer.args, reference.args)
        if answer.kind != "relation":
            return False
        given_signs, given = ascending(answer)
        expected_signs, expected = ascending(reference)
        if given_signs != expected_signs:
            return False
        if self._same_in_order(given, expected):
            return True
        # Terms may move across a sign, and both sides may be scaled: 2x < 2y + 2 equals x - y < 1.
        return all(
            equations.are_proportional(difference(*left), difference(*right), self.calculator, positive=True)
            for left, right in zip(pairwise(given), pairwise(expected), strict=True)
        )

    def _members(self, tree: Node) -> list[Node]:
        """Split a tree into the answers that it lists: two for "1, 2" or ±3, and one for "x = 1, y = 2"."""
        tree = equations.group_solutions(tree)
        assignments = equations.assignments(tree)
        if assignments:
            tree = node("named", *assignments)
        elif equations.is_assignment(tree) and equations.right_side(tree).kind == "set":  # A = {1, 2}
            tree = equations.right_side(tree)

        if tree.kind in _COLLECTIONS:
            members: list[Node] = []
            for item in tree.args:
                members += [item] if item.kind == "set" else self._members(item)
            return members

        kinds = [part.kind for part in tree.walk()]
        self.calculator.spend(3 * len(kinds))
        if "pm" not in kinds and "mp" not in kinds:
            return [tree]
        are_linked = "mp" in kinds  # a ± b ∓ c has two values, but (±1, ±2) has four.
        upper = _choose_signs(tree, upper=True, everywhere=are_linked)
        lower = _choose_signs(tree, upper=False, everywhere=are_linked)
        return self._members(upper) + self._members(lower)

    def _same_members(
        self, given: list[Node], expected: list[Node], given_kind: str, expected_kind: str
    ) -> bool:
        """Compare the members of two trees of these kinds. In some cases, several members match one."""
        if len(given) > 1 and len(expected) == 1:
            target = expected[0]
            is_bare_tuple = given_kind == "list" and not equations.are_roots(given)
            if is_bare_tuple and target.kind in ("()", "named") and self._same_in_order(given, target.args):
                return True  # 1, 2 for (1, 2)
            if given_kind != "set" and all(self.same(item, target) for item in given):
                return True  # 1/2 or 0.5
            if given_kind != "set" and len(given) == 2:
                first, second = given
                if given_kind == "or" and is_rounded_form(second, first, self.calculator):
                    return self.same(first, target)  # 1/3, or about 0.33
                if is_unit_conversion(first, second, self.calculator):
                    return self.same(first, target) or self.same(second, target)  # 2 hours, or 120 minutes

        elif len(given) == 1:
            only = given[0]
            if expected_kind == "or" and self._are_forms_of_one_value(expected):
                return any(self.same(only, form) for form in expected)
            is_bare_tuple = (
                expected_kind == "list" and len(expected) > 1 and not equations.are_roots(expected)
            )
            if is_bare_tuple and only.kind == "named":
                return self._same_in_any_order(only.args, expected)
            if is_bare_tuple and only.kind == "()" and self._same_in_order(only.args, expected):
                return True  # (1, 2) for 1, 2

        if self.in_order:
            return self._same_in_order(given, expected) or self._reject("the values or their order differ")
        return self._same_in_any_order(given, expected)

    def _are_forms_of_one_value(self, forms: list[Node]) -> bool:
        """Return whether a reference such as "3/4 or 0.75" gives one value in several forms."""
        first = forms[0]
        return all(
            self.same(form, first)
            or is_rounded_form(form, first, self.calculator)
            or is_unit_conversion(form, first, self.calculator)
            for form in forms[1:]
        )

    def _same_equations(self, answer: Node, reference: Node) -> bool:
        """Compare two trees of which one or both are equations."""
        calculator = self.calculator
        if answer.kind == reference.kind:
            answer = equations.rename_argument(answer, reference)
            given = equations.stated_values(answer, calculator)
            expected = equations.stated_values(reference, calculator)
            names_agree = equations.same_name(equations.left_side(answer), equations.left_side(reference))
            if names_agree and any(self.same(*pair) for pair in product(given, expected)):
                return True
            if equations.same_solutions(answer, reference, calculator):
                return True
            return self._reject("the equations differ")

        if answer.kind == "relation":  # x = 3 for 3
            if not equations.states_a_value(answer, loosely=True):
                return False
            return any(self.same(value, reference) for value in equations.stated_values(answer, calculator))

        if equations.names_a_quantity(reference):  # 3 for x = 3
            if any(self.same(answer, value) for value in equations.stated_values(reference, calculator)):
                return True
            if equations.states_a_value(reference, loosely=False):
                return False
        # The answer may solve the reference for the one variable that the answer lacks: 6/x for xy = 6.
        unknowns = reference.variables() - answer.variables()
        if len(unknowns) != 1 or not answer.variables():
            return self._reject("the reference is an equation")
        return equations.is_only_solution(unknowns.pop(), answer, reference, calculator)


def _is_list_of_lists(tree: Node) -> bool:
    """Return whether semicolons divide the tree into lists of equal length, as in "1, 4; 6, 9"."""
    if tree.kind != "list" or any(item.kind != "list" for item in tree.args):
        return False
    return len({len(item.args) for item in tree.args}) == 1


def _same_brackets(left: Node, right: Node) -> bool:
    """Return whether two sequences are of kinds that may be equal."""
    kinds = {left.kind, right.kind}
    if len(kinds) == 1 or kinds == {"()", "named"}:
        return True
    if kinds == {"()", "[]"}:
        return len(left.args) > 2  # With two items, they are different intervals.
    # A tuple may equal a row or column vector.
    return not kinds.isdisjoint(("()", "[]")) and not kinds.isdisjoint(("row", "column"))


def _choose_signs(tree: Node, upper: bool, everywhere: bool) -> Node:
    """Replace the first ± or ∓, or every one, with its upper or its lower sign."""
    is_first = True

    def choose(part: Node) -> Node:
        nonlocal is_first
        if part.kind in ("pm", "mp") and (everywhere or is_first):
            is_first = False
            value = choose(part.args[0])
            is_plus = upper if part.kind == "pm" else not upper
            return value if is_plus else negated(value)
        return Node(part.kind, tuple(choose(arg) if isinstance(arg, Node) else arg for arg in part.args))

    return choose(tree)
