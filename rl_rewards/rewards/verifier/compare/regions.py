"""Parts of the number line, however they are written: intervals, inequalities, unions, exceptions.

The endpoints of both sides cut the line into cells: the endpoints themselves and the gaps between.
Two regions are the same when they cover the same cells.
"""

from itertools import pairwise

from rl_rewards.rewards.verifier.compare.arithmetic import Calculator, Undefined, close, inexact
from rl_rewards.rewards.verifier.parse.tree import Node, difference, negated, node, number

_ABOVE, _BELOW = node("infty"), node("neg", node("infty"))
_LINE = node("()", _BELOW, _ABOVE)
_INTERVALS = ("()", "[]", "(]", "[)")
_REVERSED = {">": "<", r"\ge": r"\le"}


def is_region(tree: Node) -> bool:
    """Whether it can be nothing else. (1, 2) alone may be a point."""
    if tree.kind == "relation":
        return not set(tree.args[0]) <= {"=", r"\approx"}
    if tree.kind in ("list", "or", "set", "+"):
        return any(map(is_region, tree.args))
    return tree.kind in ("cup", "cap", "setminus", "reals")


def ascending(relation: Node) -> tuple[tuple[str, ...], tuple[Node, ...]]:
    """The signs and terms of a relation, with a > b turned into b < a."""
    signs, terms = relation.args[0], relation.args[1:]
    if set(signs) <= _REVERSED.keys():
        return tuple(_REVERSED[sign] for sign in reversed(signs)), terms[::-1]
    return signs, terms


def same_region(left: Node, right: Node, calculator: Calculator) -> bool:
    variables: set[Node] = set()
    try:
        shapes = [_shape(tree, variables, calculator) for tree in (left, right)]
    except Undefined:
        return False
    ends = {end for shape in shapes for part in shape.walk() if part.kind in _INTERVALS for end in part.args}
    if len(variables) > 1 or any(variables & end.variables() for end in ends):
        return False

    def cover_the_same() -> bool:
        cells = _cells(ends, calculator)
        return _covered(shapes[0], cells) == _covered(shapes[1], cells)

    return calculator.holds(cover_the_same, ends)


def _shape(tree: Node, variables: set[Node], calculator: Calculator) -> Node:
    """The region as intervals and operations on them. The variable it speaks of goes in `variables`."""
    match tree:
        case Node("reals") | Node("symbol", ("R",)):
            return _LINE
        case Node("()" | "[]" | "(]" | "[)", (_, _)):
            return tree
        case Node("+", (whole, Node("neg", (Node("set") as excepted,)))):
            return node(
                "setminus", _shape(whole, variables, calculator), _shape(excepted, variables, calculator)
            )
        case Node("cup" | "cap" | "setminus" | "or" | "list" | "set" as kind, parts):
            if kind == "set" and any(part.kind in _INTERVALS for part in parts):
                raise Undefined  # a set of pairs
            if kind in ("cup", "cap", "setminus") and not all(map(_may_be_region, parts)):
                raise Undefined
            return node(kind, *(_shape(part, variables, calculator) for part in parts))
        case Node("relation"):
            return _solutions(*ascending(tree), variables, calculator)
    if tree in (_BELOW, _ABOVE):
        raise Undefined
    return node("[]", tree, tree)


def _may_be_region(tree: Node) -> bool:
    return is_region(tree) or tree.kind in (*_INTERVALS, "set") or tree == node("symbol", "R")


def _solutions(
    signs: tuple[str, ...], terms: tuple[Node, ...], variables: set[Node], calculator: Calculator
) -> Node:
    if distance := next((term for term in terms if term.kind == "abs" and term.variables()), None):
        name = node("symbol", "distance")
        allowed = _solutions(signs, tuple(term.replace(distance, name) for term in terms), set(), calculator)
        return _at_distances(allowed, distance.args[0], variables, calculator)
    names = [term for term in terms if term.kind in ("symbol", "apply")]
    if not names or len(terms) > 3:
        raise Undefined
    variable = terms[1] if len(terms) == 3 else names[0]
    variables.add(variable)
    opening, closing = {"<": "(", r"\le": "["}.get(signs[0]), {"<": ")", r"\le": "]"}.get(signs[-1])
    if opening and closing and variable in names:
        if len(terms) == 3:
            return node(opening + closing, terms[0], terms[2])
        if variable == terms[0]:
            return node(f"({closing}", _BELOW, terms[1])
        return node(f"{opening})", terms[0], _ABOVE)
    if variable == terms[0] and signs in (("=",), (r"\in",)):
        return _shape(terms[1], variables, calculator)
    if variable == terms[0] and signs in ((r"\ne",), (r"\notin",)):
        return node("setminus", _LINE, _shape(terms[1], variables, calculator))
    raise Undefined


def _at_distances(allowed: Node, inside: Node, variables: set[Node], calculator: Calculator) -> Node:
    """Where |inside| lies in an interval, if `inside` is linear: (1, 5) for |x - 3| < 2."""
    unknowns = inside.variables()
    variable = node("symbol", "x") if node("symbol", "x") in unknowns else min(unknowns)
    at_0, at_1 = (inside.replace(variable, number(n)) for n in range(2))
    slope = difference(at_1, at_0)
    is_linear = calculator.equal(inside, node("+", at_0, node("*", slope, variable)))
    if not is_linear or allowed.kind not in _INTERVALS:
        raise Undefined
    variables.add(variable)
    centre, (near, far) = negated(node("/", at_0, slope)), allowed.args
    opening, closing = allowed.kind[0], allowed.kind[1]
    if near == _BELOW:
        near, opening = number(0), "["
    steps = [node("/", end, node("abs", slope)) for end in (near, far)]
    right, left = [node("+", centre, step) for step in steps], [difference(centre, step) for step in steps]
    if far == _ABOVE:
        right[1], left[1] = _ABOVE, _BELOW
    mirrored = (closing + opening).translate(str.maketrans("()[]", ")(]["))
    return node("cup", node(mirrored, *left[::-1]), node(opening + closing, *right))


def _cells(ends: set[Node], calculator: Calculator) -> dict[Node, int]:
    """Numbers the endpoints 0, 2, 4 ... from the left, which leaves the odd numbers for the gaps."""
    calculator.spend(40 * len(ends))
    values = {end: calculator.value(end) for end in ends - {_BELOW, _ABOVE}}
    if any(value.imag for value in values.values()):
        raise Undefined
    ordered = sorted(values, key=lambda end: inexact(values[end]).real)
    cells = {_BELOW: 0} | dict.fromkeys(ordered[:1], 2)
    for lower, upper in pairwise(ordered):
        cells[upper] = cells[lower] + (0 if close(values[lower], values[upper]) else 2)
    return cells | {_ABOVE: max(cells.values()) + 2}


def _covered(shape: Node, cells: dict[Node, int]) -> set[int]:
    if shape.kind in _INTERVALS:
        low, high = (cells[end] for end in shape.args)
        if low > high or (low == high and shape.kind != "[]"):
            raise Undefined
        inside = range(low + (shape.kind[0] == "("), high + (shape.kind[1] == "]"))
        return set(inside) - {cells[_BELOW], cells[_ABOVE]}
    first, *rest = [_covered(part, cells) for part in shape.args] or [set()]
    if shape.kind == "setminus":
        return first.difference(*rest)
    common, union = first.intersection(*rest), first.union(*rest)
    if shape.kind == "cap" or (shape.kind in ("list", "set") and common and _are_conditions(shape)):
        return common  # x > 1, x < 3
    if shape.kind != "cup" and len(union) < len(first) + sum(map(len, rest)):
        raise Undefined  # "x > 3 or x > 5" is two guesses
    return union


def _are_conditions(shape: Node) -> bool:
    """Whether the parts narrow each other, as bounds from opposite sides and exceptions do."""
    bounds = [part.args for part in shape.args if part.kind != "setminus"]
    return len(bounds) < 2 or (len(bounds) == 2 and {_BELOW, _ABOVE} <= {*bounds[0], *bounds[1]})
