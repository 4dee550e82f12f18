"""The tree that an answer is parsed into."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple


class Unreadable(Exception):
    """The text is not in the grammar, or is beyond its limits."""


class Node(NamedTuple):
    """An operator, a function or a structure, with its arguments.

    Leaves: number (value), decimal (value, digits as written), symbol (name), text (words),
        time (hour, minute, second, "a", "p" or ""), pi, e, i, infty, reals.
    Arithmetic: + * / ^ neg pm mp root log binom ! abs floor ceil min max sin ..., apply (name, *arguments),
        quantity (value, unit), ratio.
    Structures: list, or, set, "()", "[]", "(]", "[)", row, column, cup, cap, setminus,
        relation (signs, *terms).
    """

    kind: str
    args: tuple[Any, ...] = ()

    def walk(self) -> Iterator["Node"]:
        pending = [self]
        while pending:
            yield (current := pending.pop())
            if current.kind not in ("number", "symbol"):
                pending += [argument for argument in current.args if isinstance(argument, Node)]

    def replace(self, old: "Node", new: "Node") -> "Node":
        if self == old:
            return new
        return Node(self.kind, tuple(a.replace(old, new) if isinstance(a, Node) else a for a in self.args))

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
