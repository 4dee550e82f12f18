"""Equations: the value that one states, and whether two have the same solutions."""

from collections.abc import Sequence
from itertools import accumulate

from rl_rewards.rewards.verifier.compare.arithmetic import Calculator, Undefined, Value, close
from rl_rewards.rewards.verifier.compare.values import amount, rounds_to
from rl_rewards.rewards.verifier.parse.tree import Node, difference, node, number

NAMES = ("symbol", "apply", "text")  # x = 1, f(2) = 1, maximum = 1
_ZERO = number(0)
_COORDINATES = {node("symbol", "x"), node("symbol", "y")}


def gives_a_name(tree: Node) -> bool:
    return tree.kind == "relation" and tree.args[1].kind in NAMES


def states_a_value(equation: Node, loosely: bool) -> bool:
    """True of x = 7 and 3 + 4 = 7, and loosely of a + b = 7; never of a curve such as x^2 + y^2 = 7."""
    left, right = equation.args[1], equation.args[-1]
    if left.kind in NAMES or not left.variables() or len(equation.args) > 3:
        return True
    if loosely and (left.kind in ("sin", "cos", "tan") or right.kind == "column") and not right.variables():
        return right != _ZERO
    plain = all(part.kind != "number" or part == number(1) for part in left.walk())
    return loosely and plain and right != _ZERO and not right.variables()


def stated_values(equation: Node, calculator: Calculator) -> list[Node]:
    """The last term of x = 1/3 ≈ 0.33, and the one before if the last merely rounds it."""
    *_, before, last = equation.args
    exact, rounded = amount(before), amount(last)
    if rounded.kind == "decimal" and rounds_to(exact, rounded, calculator):
        return [last, last.replace(rounded, exact)]
    if _is_plain(before) and _is_plain(last) and not calculator.equal(before, last):
        return [last] if before.kind == "decimal" and equation.args[0][-1] != "=" else []  # 1/2 = 1/3
    return [last]


def assignments(tree: Node) -> list[Node]:
    """The equations in "x = 1, y = 2" or "(x, y) = (1, 2)". The roots x_1 and x_2 are a plain list."""
    match tree:
        case Node("relation", (("=",), Node("()", names), Node("()", values))) if len(names) == len(values):
            return [node("relation", ("=",), *pair) for pair in zip(names, values, strict=True)]
        case Node("list", items) if all(map(gives_a_name, items)):
            stems = {_stem(item.args[1]) for item in items}
            if len(stems) == len(items):
                coordinates = stems <= {node("symbol", name) for name in "xyz"}
                return sorted(items, key=lambda item: item.args[1]) if coordinates else list(items)
    return []


def solutions(tree: Node) -> Node:
    """A list of equations in its groups: "x = 1, y = 4, x = 6, y = 9" is two solutions of two each."""
    if tree.kind != "list" or not gives_a_name(tree.args[0]):
        return tree
    stems = [_stem(item.args[1]) if gives_a_name(item) else None for item in tree.args]
    size = len(set(stems))
    if None in stems:  # in "x = 1, 2, y = 3" the 2 is an x
        named = accumulate(tree.args, _named_like)
        return node("list", *named) if size > 2 else tree
    groups = [node("list", *tree.args[n : n + size]) for n in range(0, len(stems), size)]
    is_grouped = 1 < size < len(stems) and all(len(assignments(group)) == size for group in groups)
    return node("list", *groups) if is_grouped else tree


def _named_like(equation: Node, item: Node) -> Node:
    return item if item.kind == "relation" else node("relation", ("=",), equation.args[1], item)


def are_roots(items: Sequence[Node]) -> bool:
    """True of "x = -2, 6": values of one unknown, and so no coordinates."""
    names = [item.args[1] for item in items if item.kind == "relation"]
    return bool(names) and len(set(names)) == 1 and (len(names) > 1 or items[0].kind == "relation")


def names_a_quantity(equation: Node) -> bool:
    """True of |MN| = 15, m + n = 22 and tan x = 2, but not of a curve in x and y."""
    left = equation.args[1]
    is_curve = left.variables() & _COORDINATES and left.kind not in ("sin", "cos", "tan")
    return states_a_value(equation, loosely=not is_curve)


def in_terms_of(equation: Node, other: Node) -> Node:
    """f(t) = t as f(x) = x, if the other defines a function of x."""
    match equation.args[1], other.args[1]:
        case Node("apply", (_, Node("symbol") as own)), Node("apply", (_, Node("symbol") as theirs)):
            return equation if theirs in equation.variables() else equation.replace(own, theirs)
    return equation


def same_name(left: Node, right: Node) -> bool:
    """x and y differ; y and f(x), or x and x_1, may name the same thing."""
    if left.kind not in NAMES or right.kind not in NAMES:
        return left == right
    if left.kind != right.kind:
        return node("symbol", "x") not in (left, right)
    return left in (right, _stem(right)) or right == _stem(left)


def same_solutions(answer: Node, reference: Node, calculator: Calculator) -> bool:
    name, value = reference.args[1], reference.args[-1]
    if name.kind in NAMES and not value.variables() and answer.args[-1] not in (name, _ZERO):
        return False  # 2x = 6 is on the way to x = 3, but not there
    return proportional(_balance(answer), _balance(reference), calculator) or any(
        solved.args[1].kind == "symbol" and solves(solved.args[1], solved.args[-1], other, calculator)
        for solved, other in ((answer, reference), (reference, answer))
    )


def solves(unknown: Node, value: Node, equation: Node, calculator: Calculator) -> bool:
    """Whether the value is the only solution, as 6/x is for y in xy = 6."""
    balance, equal = _balance(equation), calculator.equal
    if unknown in value.variables() or not equal(balance.replace(unknown, value), _ZERO):
        return False
    at_0, at_1, at_2 = (balance.replace(unknown, number(n)) for n in range(3))
    return equal(difference(at_2, at_1), difference(at_1, at_0)) and not equal(at_0, at_1)  # so it is linear


def proportional(left: Node, right: Node, calculator: Calculator, positively: bool = False) -> bool:
    quotient = node("/", left, right)
    factors: list[Value] = []

    def keeps_its_factor() -> bool:
        if not (factor := calculator.value(quotient)):
            raise Undefined
        factors.append(factor)
        return close(factor, factors[0]) and (factor.real > 0 or not positively)

    return bool(right.variables()) and calculator.holds(keeps_its_factor, [quotient])


def _is_plain(tree: Node) -> bool:
    return tree.kind in ("number", "decimal") or (tree.kind == "/" and all(map(_is_plain, tree.args)))


def _balance(equation: Node) -> Node:
    return difference(equation.args[1], equation.args[-1])


def _stem(name: Node) -> Node:
    return node("symbol", name.args[0].partition("_")[0]) if name.kind == "symbol" else name
