"""Evaluates a tree within a budget of steps: exactly while the value is rational, else to 115 digits."""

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

_PRECISION_BITS = 384
_TRUSTED_BITS = 300  # Whatever lies this many bits below a value is rounding error.
_MAX_ARGUMENT_BITS = 48  # of an exponent, or of the argument of a function such as sin
_mp = mpmath.MPContext()  # Other libraries cannot change the precision of a private context.
_EPSILON = _mp.ldexp(1, -_TRUSTED_BITS)
_lock = PerProcess(threading.Lock)  # mpmath changes a context's precision while it works.

# Expressions are compared at sample points. At each point, all variables are drawn from one range.
_REAL_RANGES = (
    (1, 4),
    (0, 1),
    (-12, -1),
    (4, 12),
    (0, 1),
    (-1, 0),
    (-5, 5),
    (-5, 5),
    (200, 900),
    (-900, -200),
)
_INTEGER_RANGES = ((2, 9), (5, 20), (9, 40))
_RANGES = _REAL_RANGES + _INTEGER_RANGES
_INTEGER_VARIABLES = ("n", "k")  # These are positive integers at every point.
_MIN_POINTS = 3  # at which an expression must be defined
_MAX_EXTRA_POINTS = 20  # They are drawn from the last range, because (n - k)! is undefined at many points.

_FUNCTIONS = {name: getattr(_mp, name) for name in ("sin", "cos", "sinh", "cosh", "tanh", "exp")}
_FUNCTIONS |= {"arcsin": _mp.asin, "arccos": _mp.acos, "arctan": _mp.atan}
_QUOTIENTS = {"tan": ("sin", "cos"), "cot": ("cos", "sin"), "sec": (None, "cos"), "csc": (None, "sin")}


class Undefined(ArithmeticError):
    """The expression has no value here, or its value cannot be computed precisely enough."""


class TooMuchWork(Exception):
    """The budget of steps is spent."""


class Calculator:
    """Evaluates trees, all on one budget of steps. Use it in a `with` block."""

    def __init__(self) -> None:
        self._steps = 0
        self._point = 0  # the index of the sample point that gives variables their values
        self._became_complex = False  # whether a function of real numbers gave a complex one at this point

    def __enter__(self) -> "Calculator":
        _lock.value.acquire()
        _mp.prec = _PRECISION_BITS
        return self

    def __exit__(self, *exception: object) -> None:
        _lock.value.release()

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise TooMuchWork

    def equal(self, left: Node, right: Node) -> bool:
        return self.holds(lambda: is_close(self.value(left), self.value(right)), (left, right))

    def holds(self, claim: Callable[[], bool], trees: Iterable[Node]) -> bool:
        """Return whether a claim about the trees is true at every sample point where they are defined."""
        kinds = [part.kind for tree in trees for part in tree.walk()]
        self.spend(len(kinds))
        if "symbol" in kinds or "apply" in kinds:
            min_points, max_points = _MIN_POINTS, len(_RANGES)
            if "!" in kinds:
                max_points += _MAX_EXTRA_POINTS
        else:
            min_points = max_points = 1

        confirmed = 0
        for point in range(max_points):
            if point >= len(_RANGES) and confirmed >= min_points:
                break
            self._point = point
            self._became_complex = False
            try:
                is_true = claim()
            except ArithmeticError:
                continue
            if is_true:
                confirmed += 1
            elif not self._became_complex:  # ln(x^2) equals 2 ln(x), although they differ below zero.
                return False
        return confirmed >= min_points

    def value(self, tree: Node) -> Value:
        """Evaluate the tree at the current sample point."""
        self.spend(2)
        kind, args = tree
        match kind:
            case "number" | "decimal":
                return args[0]
            case "symbol" | "apply":
                return self._variable(tree)
            case "pi" | "e" | "i":
                constant = getattr(_mp, "j" if kind == "i" else kind)
                return +constant  # The plus makes mpmath compute the digits.
            case "quantity":
                amount, unit = args
                if not unit.factor:
                    raise Undefined
                return self._multiply(self.value(amount), self.value(unit.factor))
        if not args or not isinstance(args[0], Node):  # Words, times and relations have no value.
            raise Undefined
        return self._operate(kind, [self.value(argument) for argument in args])

    def _variable(self, variable: Node) -> Fraction:
        self.spend(8)
        name = variable.args[0]
        value = _draw_value(name, self._point)
        if variable.kind == "apply":
            # An unknown f(x) is evaluated as c / (x + c^3), which no answer will equal by chance.
            argument = self.value(variable.args[1])
            return self._divide(value, self._add(argument, value**3))
        if name in _INTEGER_VARIABLES or self._point >= len(_REAL_RANGES):
            return Fraction(math.floor(abs(value)) % 50 + 1)
        return value

    def _operate(self, kind: str, values: list[Value]) -> Value:
        first = values[0]
        match kind:
            case "+":
                return reduce(self._add, values)
            case "*":
                return reduce(self._multiply, values)
            case "/":
                return self._divide(*values)
            case "neg":
                return -first
            case "abs":
                return abs(first)
            case "^":
                return self._power(*values)
            case "root":
                return self._power(first, 1 / values[1])
            case "log":
                return self._divide(self._ln(first), self._ln(values[1]))
            case "min" | "max" if not any(value.imag for value in values):
                extreme = min if kind == "min" else max
                return extreme(values, key=lambda value: to_mpmath(value).real)
            case "floor":
                return _floor(first)
            case "ceil":
                return -_floor(-first)
            case "!":
                return self._combinatorial(math.factorial, first)
            case "binom":
                return self._combinatorial(math.comb, *values)
            case "tan" | "cot" | "sec" | "csc":
                above, below = _QUOTIENTS[kind]
                numerator = self._function(above, first) if above else Fraction(1)
                return self._divide(numerator, self._function(below, first))
        return self._function(kind, first)

    def _add(self, left: Value, right: Value) -> Value:
        total = self._binary(operator.add, left, right)
        if isinstance(total, Fraction) or not left or not right:
            return total
        small, large = sorted((_magnitude(left), _magnitude(right)))
        if small < large - _TRUSTED_BITS + 8:
            raise Undefined  # The smaller term would vanish, and 2^100000 + 1 must not equal 2^100000.
        return _drop_rounding_error(total, large)

    def _multiply(self, left: Value, right: Value) -> Value:
        return self._binary(operator.mul, left, right)

    def _divide(self, left: Value, right: Value) -> Value:
        return self._binary(operator.truediv, left, right)

    def _binary(self, operation: Callable[[Value, Value], Value], left: Value, right: Value) -> Value:
        if isinstance(left, Fraction) and isinstance(right, Fraction):
            self.spend(4 + (_bit_length(left) + _bit_length(right)) ** 2 // 400_000)
            return operation(left, right)
        self.spend(20)
        return operation(to_mpmath(left), to_mpmath(right))

    def _power(self, base: Value, exponent: Value) -> Value:
        exponent = _snap_to_integer(exponent)
        if _magnitude(exponent) > _MAX_ARGUMENT_BITS or (base and abs(_magnitude(base)) > 2**32):
            raise Undefined
        if isinstance(exponent, Fraction):
            if isinstance(base, Fraction) and exponent.denominator == 1:
                bits = (_bit_length(base) - 1) * abs(exponent.numerator)
                if bits <= MAX_EXACT_BITS:
                    self.spend(4 + bits // 100)
                    return base**exponent.numerator
            elif exponent.denominator % 2 == 1 and not base.imag and base.real < 0:
                # An odd root of a negative number is real: the cube root of -8 is -2.
                sign = -1 if exponent.numerator % 2 == 1 else 1
                return self._power(-base, exponent) * sign
        self.spend(80)
        return self._check_result(_mp.power(to_mpmath(base), to_mpmath(exponent)), base, exponent)

    def _ln(self, value: Value) -> Value:
        self.spend(60)
        result = self._check_result(_mp.ln(to_mpmath(value)), value)
        return _drop_rounding_error(result, 0)

    def _function(self, name: str, argument: Value) -> Value:
        argument = to_mpmath(argument)
        magnitude = _mp.mag(argument) if argument else 0
        if name not in _FUNCTIONS or not -_TRUSTED_BITS // 3 < magnitude < _MAX_ARGUMENT_BITS:
            raise Undefined
        is_inverse = name.startswith("arc")
        if _mp.im(argument) and (is_inverse or magnitude > 8):
            raise Undefined
        self.spend(200 if is_inverse else 60)
        result = self._check_result(_FUNCTIONS[name](argument), argument)
        return _drop_rounding_error(result, magnitude) if name in ("sin", "cos") else result

    def _combinatorial(self, function: Callable[..., int], *values: Value) -> Fraction:
        """Compute a factorial or a binomial coefficient, unless the result would be too large."""
        integers = []
        for value in map(_snap_to_integer, values):
            if not isinstance(value, Fraction) or value.denominator != 1 or value < 0:
                raise Undefined
            integers.append(value.numerator)
        n = integers[0]
        factors = n if len(integers) == 1 else max(0, min(integers[1], n - integers[1]))
        bits = factors * n.bit_length()
        if bits > MAX_EXACT_BITS:
            raise Undefined
        self.spend(4 + bits // 20)
        return Fraction(function(*integers))

    def _check_result(self, result: Value, *arguments: Value) -> Value:
        """Refuse an infinite result of mpmath, note a newly complex one, and drop its rounding error."""
        if not _mp.isfinite(result):
            raise Undefined
        if _mp.im(result) and not any(argument.imag for argument in arguments):
            self._became_complex = True
        return _drop_rounding_error(result, _mp.mag(result)) if result else Fraction(0)


def is_close(left: Value, right: Value, tolerance: Value = 0) -> bool:
    """Return whether the values differ by no more than rounding error and a tolerance relative to `right`."""
    if isinstance(left, Fraction) and isinstance(right, Fraction) and not tolerance:
        return left == right
    left, right = to_mpmath(left), to_mpmath(right)
    allowed = to_mpmath(tolerance) + _EPSILON if tolerance else _EPSILON
    return abs(left - right) <= abs(right) * allowed


def is_integer(value: Value) -> bool:
    return is_close(_mp.nint(value), value)


def to_mpmath(value: Value) -> Value:
    if not isinstance(value, Fraction):
        return _mp.convert(value)
    numerator = _integer_to_mpmath(value.numerator)
    if value.denominator == 1:
        return numerator
    return numerator / _integer_to_mpmath(value.denominator)


def _integer_to_mpmath(integer: int) -> Value:
    """Convert only the leading bits, because mpmath takes quadratic time over trailing zeros."""
    excess = integer.bit_length() - _PRECISION_BITS
    return _mp.ldexp(integer >> excess, excess) if excess > 0 else _mp.mpf(integer)


@cached
def _draw_value(name: str, point: int) -> Fraction:
    """Return a variable's pseudo-random value at a sample point. The value is the same in every process."""
    digest = hashlib.sha256(f"{point} {name}".encode(errors="replace")).digest()
    low, high = _RANGES[min(point, len(_RANGES) - 1)]
    denominator = 10_007  # A prime keeps the value from being a simple fraction.
    step = 1 + int.from_bytes(digest[:4], "big") % (denominator - 1)
    return Fraction(low * denominator + (high - low) * step, denominator)


def _magnitude(value: Value) -> int:
    """Return roughly the base-2 logarithm of the absolute value."""
    if isinstance(value, Fraction):
        return value.numerator.bit_length() - value.denominator.bit_length() + 1
    return _mp.mag(value)


def _bit_length(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _drop_rounding_error(value: Value, magnitude: int) -> Value:
    """Zero a real or imaginary part that is negligible beside `magnitude`, so that sin(pi) is exactly 0."""
    threshold = magnitude - _TRUSTED_BITS
    if isinstance(value, _mp.mpf):
        return value if value and _mp.mag(value) >= threshold else Fraction(0)
    real = 0 if _mp.mag(value.real) < threshold else value.real
    imaginary = 0 if _mp.mag(value.imag) < threshold else value.imag
    if imaginary:
        return _mp.mpc(real, imaginary)
    return real or Fraction(0)


def _snap_to_integer(value: Value) -> Value:
    """Make a value exact if it is an integer but for rounding error, as log_2(8) is."""
    if isinstance(value, Fraction) or value.imag or abs(_mp.mag(value)) > _MAX_ARGUMENT_BITS:
        return value
    nearest = Fraction(int(_mp.nint(value.real)))
    return nearest if is_close(nearest, value) else value


def _floor(value: Value) -> Fraction:
    value = _snap_to_integer(value)
    if isinstance(value, Fraction):
        return Fraction(math.floor(value))
    if value.imag or _mp.mag(value) > _MAX_ARGUMENT_BITS:
        raise Undefined
    return Fraction(int(_mp.floor(value.real)))
