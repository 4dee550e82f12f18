"""Reads the value that an equation states, and decides whether two equations have the same solutions.

An equation is a "relation" node, whose arguments are its signs and then its terms.
"""

from collections.abc import Sequence

from rl_rewards.rewards.verifier.compare.arithmetic import Calculator, Undefined, Value, is_close
from rl_rewards.rewards.verifier.compare.values import amount, rounds_to
from rl_rewards.rewards.verifier.parse.tree import Node, difference, node, number

_NAME_KINDS = ("symbol", "apply", "text")  # the left sides of x = 1, f(2) = 1 and maximum = 1
_TRIGONOMETRIC = ("sin", "cos", "tan")
_ZERO, _ONE = number(0), number(1)
_X, _Y, _Z = node("symbol", "x"), node("symbol", "y"), node("symbol", "z")


def left_side(equation: Node) -> Node:
    return equation.args[1]


def right_side(equation: Node) -> Node:
    return equation.args[-1]


def is_assignment(tree: Node) -> bool:
    """Return whether the tree is a relation with a lone name on its left."""
    return tree.kind == "relation" and left_side(tree).kind in _NAME_KINDS


# The value that an equation states


def states_a_value(equation: Node, loosely: bool) -> bool:
    """Return whether the equation gives a result, as x = 7 and 3 + 4 = 7 do.

    With `loosely`, a + b = 7 and tan x = 2 count too. A curve such as x^2 + y^2 = 7 never does.
    """
    left, right = left_side(equation), right_side(equation)
    is_chain = len(equation.args) > 3  # a = b = c
    if left.kind in _NAME_KINDS or not left.variables() or is_chain:
        return True
    if not loosely or right == _ZERO or right.variables():
        return False
    if left.kind in _TRIGONOMETRIC or right.kind == "column":
        return True
    return all(part == _ONE for part in left.walk() if part.kind == "number")


def names_a_quantity(reference: Node) -> bool:
    """Return whether a bare value may answer the reference: true of m + n = 22, but not of x + y = 22."""
    left = left_side(reference)
    is_curve = not left.variables().isdisjoint((_X, _Y)) and left.kind not in _TRIGONOMETRIC
    return states_a_value(reference, loosely=not is_curve)


def stated_values(equation: Node, calculator: Calculator) -> list[Node]:
    """Return the last term. If that only rounds the term before, as in x = 1/3 ≈ 0.33, return both."""
    signs, *_, previous, last = equation.args
    exact, rounded = amount(previous), amount(last)
    if rounded.kind == "decimal" and rounds_to(exact, rounded, calculator):
        return [last, last.replace(rounded, exact)]
    if _is_plain_number(previous) and _is_plain_number(last) and not calculator.equal(previous, last):
        is_rounding = previous.kind == "decimal" and signs[-1] != "="  # 6.9 ≈ 7
        if not is_rounding:
            return []  # 1/2 = 1/3 is false, and states nothing.
    return [last]


def _is_plain_number(tree: Node) -> bool:
    if tree.kind == "/":
        return all(map(_is_plain_number, tree.args))
    return tree.kind in ("number", "decimal")


# Lists of equations


def assignments(tree: Node) -> list[Node]:
    """Return the equations of "x = 1, y = 2" or "(x, y) = (1, 2)", and [] for any other tree.

    Each must name a different variable, so the roots "x_1 = 1, x_2 = 2" do not count.
    """
    match tree:
        case Node("relation", (("=",), Node("()", names), Node("()", values))) if len(names) == len(values):
            return [_equation(name, value) for name, value in zip(names, values, strict=True)]
        case Node("list", items) if all(map(is_assignment, items)):
            variables = {_without_subscript(left_side(item)) for item in items}
            if len(variables) == len(items):
                are_coordinates = variables <= {_X, _Y, _Z}
                return sorted(items, key=left_side) if are_coordinates else list(items)
    return []


def group_solutions(tree: Node) -> Node:
    """Group a flat list of equations: "x = 1, y = 4, x = 6, y = 9" is two solutions of two equations."""
    if tree.kind != "list" or not is_assignment(tree.args[0]):
        return tree
    items = tree.args
    size = len({_without_subscript(left_side(item)) for item in items if is_assignment(item)})

    if not all(map(is_assignment, items)):
        if size == 1:
            return tree
        # A bare value belongs to the variable before it: in "x = 1, 2, y = 3", the 2 is an x.
        equations: list[Node] = []
        for item in items:
            if item.kind != "relation":
                item = _equation(left_side(equations[-1]), item)
            equations.append(item)
        return node("list", *equations)

    if not 1 < size < len(items):
        return tree
    groups = [node("list", *items[start : start + size]) for start in range(0, len(items), size)]
    if all(len(assignments(group)) == size for group in groups):
        return node("list", *groups)
    return tree


def are_roots(items: Sequence[Node]) -> bool:
    """Return whether the items are values of one unknown, as in "x = -2, 6", and so not coordinates."""
    names = [left_side(item) for item in items if item.kind == "relation"]
    if len(set(names)) != 1:
        return False
    return len(names) > 1 or items[0].kind == "relation"


# Comparing two equations


def rename_argument(equation: Node, other: Node) -> Node:
    """Rewrite f(t) = t as f(x) = x, if the other equation defines a function of x."""
    match left_side(equation), left_side(other):
        case Node("apply", (_, Node("symbol") as old)), Node("apply", (_, Node("symbol") as new)):
            if new not in equation.variables():
                return equation.replace(old, new)
    return equation


def same_name(left: Node, right: Node) -> bool:
    """Return whether two left sides may name one thing: y and f(x), or x and x_1, but not x and y."""
    if left.kind not in _NAME_KINDS or right.kind not in _NAME_KINDS:
        return left == right
    if left.kind != right.kind:
        return _X not in (left, right)
    return left in (right, _without_subscript(right)) or right == _without_subscript(left)


def same_solutions(answer: Node, reference: Node, calculator: Calculator) -> bool:
    name = left_side(reference)
    is_solved = name.kind in _NAME_KINDS and not right_side(reference).variables()
    if is_solved and right_side(answer) not in (name, _ZERO):
        return False  # 2x = 6 is only a step on the way to x = 3.
    if are_proportional(_residual(answer), _residual(reference), calculator):
        return True
    for equation, other in ((answer, reference), (reference, answer)):
        unknown = left_side(equation)
        if unknown.kind == "symbol" and is_only_solution(unknown, right_side(equation), other, calculator):
            return True
    return False


def is_only_solution(unknown: Node, value: Node, equation: Node, calculator: Calculator) -> bool:
    """Return whether the equation is linear in the unknown and the value solves it: 6/x for y in xy = 6."""
    residual = _residual(equation)
    if unknown in value.variables() or not calculator.equal(residual.replace(unknown, value), _ZERO):
        return False
    at_0, at_1, at_2 = [residual.replace(unknown, number(n)) for n in range(3)]
    is_linear = calculator.equal(difference(at_2, at_1), difference(at_1, at_0))
    return is_linear and not calculator.equal(at_0, at_1)


def are_proportional(left: Node, right: Node, calculator: Calculator, positive: bool = False) -> bool:
    """Return whether left / right is a constant other than zero. With `positive`, it must be above zero."""
    if not right.variables():
        return False
    quotient = node("/", left, right)
    factors: list[Value] = []

    def has_first_factor() -> bool:
        factor = calculator.value(quotient)
        if not factor:
            raise Undefined
        factors.append(factor)
        return is_close(factor, factors[0]) and (factor.real > 0 or not positive)

    return calculator.holds(has_first_factor, [quotient])


def _equation(left: Node, right: Node) -> Node:
    return node("relation", ("=",), left, right)


def _residual(equation: Node) -> Node:
    return difference(left_side(equation), right_side(equation))


def _without_subscript(name: Node) -> Node:
    return node("symbol", name.args[0].partition("_")[0]) if name.kind == "symbol" else name
