"""Operators on the program's objects, in a test.

In `f() == 3` or `abs(f() - 3) < 0.1`, the object's own method would see the expected value and choose the
outcome. Yet a test of a class must be able to say `Money(3) == 3`. So these operators tell two kinds of
object apart:

- An *instance* is one that the test made itself, by calling a class or by arithmetic on other instances. It
  gets the operand. An `==` holds only if it also denies some near misses.
- Any other object is an *answer*. It is turned into a plain value without seeing the operand, and the test
  compares that.
"""

import operator
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from copy import deepcopy
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from random import Random
from typing import Any

from rl_rewards.rewards.code.inside.bridge import copies
from rl_rewards.rewards.code.inside.bridge.proxies import ARITHMETIC, Mirror, is_proxy, origin_of
from rl_rewards.rewards.code.inside.bridge.translator import Translator

# It calls a special method of the object in the program's process.
Forward = Callable[..., Any]

_ORDERINGS = ("lt", "le", "gt", "ge")
_DISTANCES = ("add", "sub", "truediv", "xor")  # These can measure how far a value is from the expected one.
_PLAIN_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    **{f"__{name}__": getattr(operator, name) for name in (*_ORDERINGS, *_DISTANCES)},
    **{f"__i{name}__": getattr(operator, name) for name in _DISTANCES},
    "__radd__": operator.add,
    "__rsub__": lambda value, operand: operand - value,
    "__rtruediv__": lambda value, operand: operand / value,
    "__rxor__": lambda value, operand: operand ^ value,
}
_NUMBERS = (int, float, complex, Decimal, Fraction)
_CANDIDATES = 4  # An instance must pick the operand out of this many values.
_UNRELATED_TEXT = "\0no test holds this"
_UNRELATED_NUMBERS = (-(10**18) - 3, 10**18 + 4)
_NO_VALUE = object()


class Operators:
    def __init__(self, translator: Translator, seed: str, asserting_lines: Container[int]) -> None:
        self._translator, self._seed, self._asserting_lines = translator, seed, asserting_lines
        self._classes: set[int] = set()
        self._functions: set[int] = set()
        self._instances: set[int] = set()
        self._draws = 0

    def note_name(self, name: str, value: Any) -> None:
        """Note the name by which the tests know a class. A class that poses as a function makes answers."""
        (self._classes if name[:1].isupper() else self._functions).add(id(value))

    def apply(self, target: Any, name: str, operands: tuple[Any, ...], forward: Forward) -> Any:
        is_instance = id(target) in self._instances and id(target) not in self._translator.arrived
        if name in ("__eq__", "__ne__"):
            return self._compare(target, name, operands[0], forward, is_instance)
        if name == "__contains__":
            return self._contains(target, operands[0], forward)
        if name in ("__exit__", "__aexit__"):
            return self._exit(name, operands, forward)
        if name in _PLAIN_OPERATORS and self._could_measure(target, name, operands[0]):
            result = self._measure(target, name, operands[0], forward, is_instance)
        else:
            result = forward(name, *operands)

        is_constructed = name == "__call__" and type(target) is Mirror and self._is_tested_class(target)
        if is_proxy(result) and (is_constructed or (is_instance and name in ARITHMETIC)):
            # It counts as an instance until the program hands it over again, as an answer.
            self._instances.add(id(result))
            self._translator.arrived.discard(id(result))
        return result

    def _could_measure(self, target: Any, name: str, operand: Any) -> bool:
        if "add" in name:  # A test may write `abs(f() + 3)` if it expects -3.
            return type(operand) in _NUMBERS and not self._is_tested_class(type(target))
        return not (name == "__truediv__" and type(operand) is str)  # That joins a path.

    def _is_tested_class(self, kind: type) -> bool:
        return not origin_of(kind) or (id(kind) in self._classes and id(kind) not in self._functions)

    def _compare(self, target: Any, name: str, operand: Any, forward: Forward, is_instance: bool) -> Any:
        is_plain = _base_of(target) is not None and not is_instance
        if is_proxy(operand) and not is_plain:
            return name == "__ne__" if _agrees(forward, "__eq__", _UNRELATED_TEXT) else forward(name, operand)
        if is_instance and (candidates := self._among_near_misses(operand)):
            answers = [_agrees(forward, "__eq__", deepcopy(candidate)) for candidate in candidates]
            is_equal = answers == [candidate is operand for candidate in candidates]
        elif base := _base_of(target):
            return getattr(base, name)(target, operand)
        else:
            value = _plain_value(target, operand)
            if value is _NO_VALUE:
                return NotImplemented
            # The operand is no secret once it is known to match, and the class may be stricter.
            is_equal = bool(value == operand) and _agrees(forward, "__eq__", value)
        return is_equal == (name == "__eq__")

    def _measure(self, target: Any, name: str, operand: Any, forward: Forward, is_instance: bool) -> Any:
        if is_instance or (is_proxy(operand) and not _base_of(target)):
            result = forward(name, operand)
            is_difference = "sub" in name and type(result) in _NUMBERS and type(operand) in _NUMBERS
            return NotImplemented if is_difference and result == forward(name, operand + 1) else result
        if base := _base_of(target):
            return getattr(base, name)(target, operand) if hasattr(base, name) else NotImplemented
        value = _plain_value(target, operand)
        return NotImplemented if value is _NO_VALUE else _PLAIN_OPERATORS[name](value, operand)

    def _contains(self, target: Any, item: Any, forward: Forward) -> bool:
        if not self._is_tested_class(type(target)):
            base: Any = _base_of(target)
            return base.__contains__(target, item) if base else item in iter(target)
        if not forward("__contains__", item):
            return False
        unrelated = _UNRELATED_NUMBERS if type(item) in _NUMBERS else [_UNRELATED_TEXT]
        return not all(_agrees(forward, "__contains__", other) for other in unrelated)

    def _exit(self, name: str, operands: tuple[Any, ...], forward: Forward) -> Any:
        """A context manager must not see a failed check, nor suppress an error that skips one."""
        _, error, traceback = operands
        if isinstance(error, AssertionError) or not isinstance(error, Exception):
            operands = (None, None, None)
        may_suppress = operands[1] is not None and traceback.tb_lineno not in self._asserting_lines
        result = forward(name, *operands)
        if may_suppress:
            return result
        return _discarding(result) if name == "__aexit__" else None

    def _among_near_misses(self, operand: Any) -> list[Any]:
        """Return a run of neighbouring values, in which the operand's place cannot be foreseen."""
        self._draws += 1
        start = Random(f"{self._draws}{self._seed}").randrange(_CANDIDATES)
        steps = range(-start, _CANDIDATES - start)
        try:
            return [_shifted(operand, step) if step else operand for step in steps]
        except TypeError:
            return []


async def _discarding(awaitable: Any) -> None:
    await awaitable


def _base_of(proxy: Any) -> type | None:
    """Return the built-in type whose contents a proxy holds, if there is one."""
    return next((base for base in type(proxy).__mro__ if base in copies.SUBCLASSABLE), None)


def _agrees(forward: Forward, name: str, operand: Any) -> bool:
    with suppress(Exception):
        answer = forward(name, operand)
        return answer is not NotImplemented and bool(answer)
    return False


def _shifted(value: Any, step: int) -> Any:
    """Return a different value of the same form, or raise `TypeError`."""
    kind = type(value)
    if kind in _NUMBERS and value + step != value:
        return value + step
    if kind is str and value:
        return value[:-1] + chr((ord(value[-1]) + step) % 0x110000)
    if kind in (list, tuple, set, frozenset) and value:
        *others, last = value
        return kind([*others, _shifted(last, step)])
    if kind is dict and value:
        key = next(reversed(value))
        return {**value, key: _shifted(value[key], step)}
    raise TypeError


def _plain_value(proxy: Any, like: Any) -> Any:
    """Return what an answer amounts to as a value of the same type as `like`, or `_NO_VALUE`."""
    kind = type(like)
    with suppress(TypeError, ValueError, OverflowError):
        if kind in (int, float, Decimal, Fraction):
            return int(proxy) if kind is int and abs(like) > 2**53 else float(proxy)
        if kind in (str, complex):
            return kind(proxy)
        if kind in (list, tuple, set, frozenset):
            return kind(islice(proxy, len(like) + 1))
        if issubclass(kind, dict) and isinstance(proxy, Mapping):
            return dict(proxy)
    return _NO_VALUE
