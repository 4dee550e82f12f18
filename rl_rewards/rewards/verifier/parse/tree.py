"""The syntax tree that an answer is parsed into."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple


class ParseError(Exception):
    """The text is not in the grammar, or is beyond its limits."""


class Node(NamedTuple):
    """A leaf, an operation or a structure. The kinds follow, with their arguments in brackets.

    Leaves: number (value), decimal (value, digits as written), symbol (name), text (words),
        time (hour, minute, second, "a", "p" or ""), pi, e, i, infty, reals.
    Operations: + * / ^ neg pm mp root log binom ! abs floor ceil min max sin ..., ratio,
        quantity (value, unit), and apply (name, argument) for an unknown function such as f(x).
    Structures: list, or, set, "()", "[]", "(]", "[)", row, column, cup, cap, setminus,
        relation (signs, *terms).

    For example, `0 < x` is `Node("relation", (("<",), number(0), node("symbol", "x")))`.
    """

    kind: str
    args: tuple[Any, ...] = ()

    def walk(self) -> Iterator["Node"]:
        """Yield this node and every node below it."""
        pending = [self]
        while pending:
            current = pending.pop()
            yield current
            if current.kind not in ("number", "symbol"):
                pending += [argument for argument in current.args if isinstance(argument, Node)]

    def replace(self, old: "Node", new: "Node") -> "Node":
        """Return the tree with `new` in place of every `old`."""
        if self == old:
            return new
        args = [arg.replace(old, new) if isinstance(arg, Node) else arg for arg in self.args]
        return Node(self.kind, tuple(args))

    def variables(self) -> set["Node"]:
        return {part for part in self.walk() if part.kind in ("symbol", "apply")}


def node(kind: str, *args: Any) -> Node:
    return Node(kind, args)


def number(value: int | Fraction) -> Node:
    return node("number", Fraction(value))


def negated(value: Node) -> Node:
    if value.kind in ("number", "decimal"):
        return node(value.kind, -value.args[0], *value.args[1:])
    if value.kind == "quantity":
        return node("quantity", negated(value.args[0]), value.args[1])
    return node("neg", value)


def difference(left: Node, right: Node) -> Node:
    return node("+", left, node("neg", right))
