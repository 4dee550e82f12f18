"""The value of a tree: exact while it is rational, else to 115 digits, within a budget of steps."""

import hashlib
import math
import operator
import threading
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import reduce
from typing import Any

import mpmath

from rl_rewards.rewards.verifier.limits import MAX_EXACT_BITS, MAX_STEPS, cached
from rl_rewards.rewards.verifier.parse.tree import Node
from rl_rewards.runtime.process import PerProcess

Value = Any  # a Fraction, or one of mpmath's real or complex numbers

_PRECISION = 384  # bits
_NOISE = 300  # what lies this many bits below a value is rounding error
_MAX_ARGUMENT_BITS = 48  # of an exponent, or of what a sine is taken of
_mp = mpmath.MPContext()  # our own, so that no other library's precision reaches it
_EPSILON = _mp.ldexp(1, -_NOISE)
_lock = PerProcess(threading.Lock)  # mpmath changes a context's precision while it works

# Where variables are tried: each point draws them all from one range. The last three are whole numbers.
_RANGES = ((1, 4), (0, 1), (-12, -1), (4, 12), (0, 1), (-1, 0), (-5, 5), (-5, 5), (200, 900), (-900, -200))
_WHOLE_RANGES = ((2, 9), (5, 20), (9, 40))
_ALL_RANGES = _RANGES + _WHOLE_RANGES
_COUNTERS = ("n", "k")  # always positive whole numbers
_ENOUGH_POINTS = 3
_SPARE_POINTS = 20  # more from the last range: (n - k)! is undefined at many

_FUNCTIONS = {name: getattr(_mp, name) for name in ("sin", "cos", "sinh", "cosh", "tanh", "exp")}
_FUNCTIONS |= {"arcsin": _mp.asin, "arccos": _mp.acos, "arctan": _mp.atan}
_QUOTIENTS = {"tan": ("sin", "cos"), "cot": ("cos", "sin"), "sec": ("", "cos"), "csc": ("", "sin")}


class Undefined(ArithmeticError):
    """No value here, or none that can be told from its neighbours."""


class TooMuchWork(Exception):
    """The budget of steps is spent."""


class Calculator:
    """Use it in a `with` block. One budget covers all that it is asked."""

    def __init__(self) -> None:
        self._steps = 0
        self._point = 0
        self._left_the_reals = False

    def __enter__(self) -> "Calculator":
        _lock.value.acquire()
        _mp.prec = _PRECISION
        return self

    def __exit__(self, *exception: object) -> None:
        _lock.value.release()

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise TooMuchWork

    def holds(self, claim: Callable[[], bool], about: Iterable[Node]) -> bool:
        """Whether a claim is true wherever the trees are defined, judged at seeded points."""
        parts = [part for tree in about for part in tree.walk()]
        self.spend(len(parts))
        varies = any(part.kind in ("symbol", "apply") for part in parts)
        spare = _SPARE_POINTS if any(part.kind == "!" for part in parts) else 0
        confirmed = 0
        for self._point in range(len(_ALL_RANGES) + spare if varies else 1):
            if self._point >= len(_ALL_RANGES) and confirmed >= _ENOUGH_POINTS:
                break
            self._left_the_reals = False
            try:
                if claim():
                    confirmed += 1
                elif not self._left_the_reals:  # ln(x^2) is 2 ln(x), whatever they do below zero
                    return False
            except ArithmeticError:
                continue
        return confirmed >= (_ENOUGH_POINTS if varies else 1)

    def equal(self, left: Node, right: Node) -> bool:
        return self.holds(lambda: close(self.value(left), self.value(right)), (left, right))

    def value(self, tree: Node) -> Value:
        self.spend(2)
        kind, args = tree
        match kind:
            case "number" | "decimal":
                return args[0]
            case "symbol" | "apply":
                return self._variable(tree)
            case "pi" | "e" | "i":
                return +getattr(_mp, "j" if kind == "i" else kind)
            case "quantity" if args[1].factor:
                kind, args = "*", (args[0], args[1].factor)
        if not args or not isinstance(args[0], Node) or kind == "quantity":
            raise Undefined
        return self._operate(kind, [self.value(argument) for argument in args])

    def _operate(self, kind: str, values: list[Value]) -> Value:
        first = values[0]
        match kind:
            case "+":
                return reduce(self._add, values)
            case "*":
                return reduce(lambda a, b: self._apply(operator.mul, a, b), values)
            case "/":
                return self._apply(operator.truediv, *values)
            case "neg":
                return -first
            case "abs":
                return abs(first)
            case "^":
                return self._power(*values)
            case "root":
                return self._power(first, 1 / values[1])
            case "log":
                return self._apply(operator.truediv, *map(self._log, values))
            case "min" | "max" if not any(value.imag for value in values):
                return (min if kind == "min" else max)(values, key=lambda value: inexact(value).real)
            case "floor":
                return _floor(first)
            case "ceil":
                return -_floor(-first)
            case "!":
                return self._count(math.factorial, first)
            case "binom":
                return self._count(math.comb, *values)
            case "tan" | "cot" | "sec" | "csc":
                sides = (self._function(name, first) if name else Fraction(1) for name in _QUOTIENTS[kind])
                return self._apply(operator.truediv, *sides)
        return self._function(kind, first)

    def _variable(self, variable: Node) -> Fraction:
        self.spend(8)
        value = _drawn(name := variable.args[0], self._point)
        if variable.kind == "apply":  # an unknown function stands in as one that no answer spells out
            return self._apply(operator.truediv, value, self._add(self.value(variable.args[1]), value**3))
        if name in _COUNTERS or self._point >= len(_RANGES):
            return Fraction(math.floor(abs(value)) % 50 + 1)
        return value

    def _apply(self, operation: Callable[[Value, Value], Value], left: Value, right: Value) -> Value:
        if isinstance(left, Fraction) and isinstance(right, Fraction):
            self.spend(4 + (_bits(left) + _bits(right)) ** 2 // 400_000)
            return operation(left, right)
        self.spend(20)
        return operation(inexact(left), inexact(right))

    def _add(self, left: Value, right: Value) -> Value:
        total = self._apply(operator.add, left, right)
        if isinstance(total, Fraction) or not left or not right:
            return total
        small, large = sorted((_size(left), _size(right)))
        if small < large - _NOISE + 8:
            raise Undefined  # the smaller would vanish, and 2^100000 + 1 is not 2^100000
        return _denoised(total, large)

    def _power(self, base: Value, exponent: Value) -> Value:
        exponent = _settled(exponent)
        if _size(exponent) > _MAX_ARGUMENT_BITS or abs(_size(base or 1)) > 2**32:
            raise Undefined
        if isinstance(exponent, Fraction):
            if isinstance(base, Fraction) and exponent.denominator == 1:
                bits = (_bits(base) - 1) * abs(exponent.numerator)
                if bits <= MAX_EXACT_BITS:
                    self.spend(4 + bits // 100)
                    return base**exponent.numerator
            elif exponent.denominator % 2 and _is_negative(base):  # the cube root of -8 is -2
                return self._power(-base, exponent) * (-1) ** (exponent.numerator % 2)
        self.spend(80)
        return self._checked(_mp.power(inexact(base), inexact(exponent)), base, exponent)

    def _log(self, value: Value) -> Value:
        self.spend(60)
        return _denoised(self._checked(_mp.ln(inexact(value)), value), 0)

    def _function(self, name: str, argument: Value) -> Value:
        argument = inexact(argument)
        size = _mp.mag(argument) if argument else 0
        if name not in _FUNCTIONS or not -_NOISE // 3 < size < _MAX_ARGUMENT_BITS:
            raise Undefined
        if _mp.im(argument) and (name.startswith("arc") or size > 8):
            raise Undefined
        self.spend(200 if name.startswith("arc") else 60)
        result = self._checked(_FUNCTIONS[name](argument), argument)
        return _denoised(result, size) if name in ("sin", "cos") else result

    def _count(self, function: Callable[..., int], *values: Value) -> Fraction:
        """A factorial or a binomial coefficient."""
        whole = [value.numerator for value in map(_settled, values) if _is_count(value)]
        if len(whole) < len(values):
            raise Undefined
        factors = whole[0] if len(whole) == 1 else max(0, min(whole[1], whole[0] - whole[1]))
        if (bits := factors * whole[0].bit_length()) > MAX_EXACT_BITS:
            raise Undefined
        self.spend(4 + bits // 20)
        return Fraction(function(*whole))

    def _checked(self, result: Value, *arguments: Value) -> Value:
        if not _mp.isfinite(result):
            raise Undefined
        if _mp.im(result) and not any(argument.imag for argument in arguments):
            self._left_the_reals = True
        return _denoised(result, _mp.mag(result)) if result else Fraction(0)


@cached
def _drawn(name: str, point: int) -> Fraction:
    seed = hashlib.sha256(f"{point} {name}".encode(errors="replace")).digest()
    low, high = _ALL_RANGES[min(point, len(_ALL_RANGES) - 1)]
    return Fraction(low * 10_007 + (high - low) * (1 + int.from_bytes(seed[:4], "big") % 10_006), 10_007)


def close(left: Value, right: Value, tolerance: Value = 0) -> bool:
    """Equal but for rounding error, or within a relative tolerance of `right`."""
    if isinstance(left, Fraction) and isinstance(right, Fraction) and not tolerance:
        return left == right
    left, right = inexact(left), inexact(right)
    return abs(left - right) <= abs(right) * (inexact(tolerance) + _EPSILON if tolerance else _EPSILON)


def is_whole(value: Value) -> bool:
    return close(_mp.nint(value), value)


def inexact(value: Value) -> Value:
    if isinstance(value, Fraction):
        above = _leading_bits(value.numerator)
        return above if value.denominator == 1 else above / _leading_bits(value.denominator)
    return _mp.convert(value)


def _size(value: Value) -> int:
    """About its logarithm to base 2."""
    if isinstance(value, Fraction):
        return value.numerator.bit_length() - value.denominator.bit_length() + 1
    return _mp.mag(value)


def _leading_bits(whole: int) -> Value:
    excess = whole.bit_length() - _PRECISION  # mpmath takes quadratic time over trailing zeros
    return _mp.ldexp(whole >> excess, excess) if excess > 0 else _mp.mpf(whole)


def _denoised(value: Value, size: int) -> Value:
    """Without the parts that are only rounding error of something that size: sin(pi) is 0."""
    if isinstance(value, _mp.mpf):
        return value if value and _mp.mag(value) >= size - _NOISE else Fraction(0)
    real, imaginary = (0 if _mp.mag(part) < size - _NOISE else part for part in (value.real, value.imag))
    return _mp.mpc(real, imaginary) if imaginary else real or Fraction(0)


def _settled(value: Value) -> Value:
    """The whole number that a value is but for rounding error, such as log_2(8); else the value."""
    if isinstance(value, Fraction) or value.imag or abs(_mp.mag(value)) > _MAX_ARGUMENT_BITS:
        return value
    nearest = Fraction(int(_mp.nint(value.real)))
    return nearest if close(nearest, value) else value


def _floor(value: Value) -> Fraction:
    if isinstance(value := _settled(value), Fraction):
        return Fraction(math.floor(value))
    if value.imag or _mp.mag(value) > _MAX_ARGUMENT_BITS:
        raise Undefined
    return Fraction(int(_mp.floor(value.real)))


def _is_negative(value: Value) -> bool:
    return not value.imag and value.real < 0


def _is_count(value: Value) -> bool:
    return isinstance(value, Fraction) and value.denominator == 1 and value >= 0


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())
