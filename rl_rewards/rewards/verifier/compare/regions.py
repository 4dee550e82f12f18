"""Compares regions of the number line, however they are written: intervals, inequalities or set operations.

Each side is first rewritten as intervals and set operations on them. The endpoints of both sides then cut
the line into cells: the endpoints themselves, and the gaps between them. Two regions are the same if they
cover the same cells.
"""

from itertools import pairwise

from rl_rewards.rewards.verifier.compare.arithmetic import Calculator, Undefined, is_close, to_mpmath
from rl_rewards.rewards.verifier.parse.tree import Node, difference, negated, node, number

_INFINITY = node("infty")
_MINUS_INFINITY = node("neg", _INFINITY)
_REAL_LINE = node("()", _MINUS_INFINITY, _INFINITY)
_INTERVALS = ("()", "[]", "(]", "[)")
_SET_OPERATIONS = ("cup", "cap", "setminus")
_REVERSED_SIGNS = {">": "<", r"\ge": r"\le"}
_OPENING_BRACKETS = {"<": "(", r"\le": "["}
_CLOSING_BRACKETS = {"<": ")", r"\le": "]"}
_MIRRORED_BRACKETS = str.maketrans("()[]", ")(][")


def is_region(tree: Node) -> bool:
    """Return whether the tree can only be a region. (1, 2) does not count, because it may be a point."""
    if tree.kind == "relation":
        return not set(tree.args[0]) <= {"=", r"\approx"}
    if tree.kind in ("list", "or", "set", "+"):
        return any(map(is_region, tree.args))
    return tree.kind in _SET_OPERATIONS or tree.kind == "reals"


def same_region(left: Node, right: Node, calculator: Calculator) -> bool:
    converter = _IntervalConverter(calculator)
    try:
        left = converter.convert(left)
        right = converter.convert(right)
    except Undefined:
        return False
    endpoints: set[Node] = set()
    for part in (*left.walk(), *right.walk()):
        if part.kind in _INTERVALS:
            endpoints.update(part.args)
    variables = converter.variables
    if len(variables) > 1 or any(variables & endpoint.variables() for endpoint in endpoints):
        return False

    def cover_the_same_cells() -> bool:
        cells = _number_cells(endpoints, calculator)
        return _covered_cells(left, cells) == _covered_cells(right, cells)

    return calculator.holds(cover_the_same_cells, endpoints)


def ascending(relation: Node) -> tuple[tuple[str, ...], tuple[Node, ...]]:
    """Return the signs and the terms of a relation, with a > b turned into b < a."""
    signs, terms = relation.args[0], relation.args[1:]
    if set(signs) <= _REVERSED_SIGNS.keys():
        return tuple(_REVERSED_SIGNS[sign] for sign in reversed(signs)), terms[::-1]
    return signs, terms


class _IntervalConverter:
    """Rewrites regions as intervals and set operations. Raises `Undefined` for a tree that is no region."""

    def __init__(self, calculator: Calculator) -> None:
        self.calculator = calculator
        self.variables: set[Node] = set()  # the variables that the converted relations constrain

    def convert(self, tree: Node) -> Node:
        match tree:
            case Node("reals") | Node("symbol", ("R",)):
                return _REAL_LINE
            case Node("()" | "[]" | "(]" | "[)", (_, _)):
                return tree
            case Node("+", (whole, Node("neg", (Node("set") as excluded,)))):  # R - {1}
                return node("setminus", self.convert(whole), self.convert(excluded))
            case Node("cup" | "cap" | "setminus" | "or" | "list" | "set" as kind, parts):
                if kind == "set" and any(part.kind in _INTERVALS for part in parts):
                    raise Undefined  # {(1, 2)} is a set of pairs.
                if kind in _SET_OPERATIONS and not all(map(_may_be_region, parts)):
                    raise Undefined
                return node(kind, *map(self.convert, parts))
            case Node("relation"):
                return self.solve(*ascending(tree))
        if tree in (_MINUS_INFINITY, _INFINITY):
            raise Undefined
        return node("[]", tree, tree)  # a single point

    def solve(self, signs: tuple[str, ...], terms: tuple[Node, ...]) -> Node:
        """Return the region in which a relation holds."""
        for term in terms:
            if term.kind == "abs" and term.variables():
                return self.solve_absolute_value(term, signs, terms)

        names = [term for term in terms if term.kind in ("symbol", "apply")]
        if not names or len(terms) > 3:
            raise Undefined
        variable = terms[1] if len(terms) == 3 else names[0]
        self.variables.add(variable)

        opening = _OPENING_BRACKETS.get(signs[0])
        closing = _CLOSING_BRACKETS.get(signs[-1])
        if opening and closing and variable in names:
            if len(terms) == 3:  # 1 < x < 2
                return node(opening + closing, terms[0], terms[2])
            if variable == terms[0]:  # x < 2
                return node(f"({closing}", _MINUS_INFINITY, terms[1])
            return node(f"{opening})", terms[0], _INFINITY)  # 1 < x
        if variable == terms[0] and signs in (("=",), (r"\in",)):
            return self.convert(terms[1])
        if variable == terms[0] and signs in ((r"\ne",), (r"\notin",)):
            return node("setminus", _REAL_LINE, self.convert(terms[1]))
        raise Undefined

    def solve_absolute_value(self, absolute: Node, signs: tuple[str, ...], terms: tuple[Node, ...]) -> Node:
        """Solve a relation about the absolute value of a linear expression: (1, 5) for |x - 3| < 2."""
        # Find the interval in which the absolute value itself lies.
        stand_in = node("symbol", "distance")
        terms = tuple(term.replace(absolute, stand_in) for term in terms)
        # A new converter keeps the stand-in out of `self.variables`.
        distances = _IntervalConverter(self.calculator).solve(signs, terms)

        # Write the expression as intercept + slope * variable.
        expression = absolute.args[0]
        unknowns = expression.variables()
        variable = node("symbol", "x") if node("symbol", "x") in unknowns else min(unknowns)
        intercept = expression.replace(variable, number(0))
        slope = difference(expression.replace(variable, number(1)), intercept)
        is_linear = self.calculator.equal(expression, node("+", intercept, node("*", slope, variable)))
        if not is_linear or distances.kind not in _INTERVALS:
            raise Undefined
        self.variables.add(variable)

        # The solutions are two intervals, mirrored about the point where the expression is zero.
        centre = negated(node("/", intercept, slope))
        near, far = distances.args
        brackets = distances.kind
        if near == _MINUS_INFINITY:  # A distance is never below zero.
            near = number(0)
            brackets = "[" + brackets[1]
        near_offset = node("/", near, node("abs", slope))
        if far == _INFINITY:
            lowest, highest = _MINUS_INFINITY, _INFINITY
        else:
            far_offset = node("/", far, node("abs", slope))
            lowest, highest = difference(centre, far_offset), node("+", centre, far_offset)
        below = node(brackets[::-1].translate(_MIRRORED_BRACKETS), lowest, difference(centre, near_offset))
        above = node(brackets, node("+", centre, near_offset), highest)
        return node("cup", below, above)


def _may_be_region(tree: Node) -> bool:
    return is_region(tree) or tree.kind in (*_INTERVALS, "set") or tree == node("symbol", "R")


def _number_cells(endpoints: set[Node], calculator: Calculator) -> dict[Node, int]:
    """Number the endpoints 0, 2, 4 ... from the left, which leaves the odd numbers for the gaps."""
    calculator.spend(40 * len(endpoints))
    values = {endpoint: calculator.value(endpoint) for endpoint in endpoints - {_MINUS_INFINITY, _INFINITY}}
    if any(value.imag for value in values.values()):
        raise Undefined
    ordered = sorted(values, key=lambda endpoint: to_mpmath(values[endpoint]).real)
    cells = {_MINUS_INFINITY: 0}
    if ordered:
        cells[ordered[0]] = 2
    for lower, upper in pairwise(ordered):
        cells[upper] = cells[lower] if is_close(values[lower], values[upper]) else cells[lower] + 2
    cells[_INFINITY] = max(cells.values()) + 2
    return cells


def _covered_cells(region: Node, cells: dict[Node, int]) -> set[int]:
    if region.kind in _INTERVALS:
        low, high = [cells[endpoint] for endpoint in region.args]
        if low > high or (low == high and region.kind != "[]"):
            raise Undefined
        if region.kind[0] == "(":
            low += 1
        if region.kind[1] == ")":
            high -= 1
        return set(range(low, high + 1)) - {cells[_MINUS_INFINITY], cells[_INFINITY]}

    parts = [_covered_cells(part, cells) for part in region.args]
    if not parts:
        return set()
    if region.kind == "setminus":
        return set.difference(*parts)
    common = set.intersection(*parts)
    if region.kind == "cap" or (region.kind in ("list", "set") and common and _is_conjunction(region)):
        return common
    union = set.union(*parts)
    parts_overlap = len(union) < sum(map(len, parts))
    if parts_overlap and region.kind != "cup":
        raise Undefined  # "x > 3 or x > 5" is two guesses, not one region.
    return union


def _is_conjunction(region: Node) -> bool:
    """Return whether the commas in a list mean "and", as in "x > 1, x < 3" and "x > 1, x ≠ 2"."""
    bounds = [part.args for part in region.args if part.kind != "setminus"]
    if len(bounds) == 2:
        return {_MINUS_INFINITY, _INFINITY} <= {*bounds[0], *bounds[1]}
    return len(bounds) < 2
