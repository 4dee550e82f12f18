"""Normalised text, cut into tokens.

Some notation has two meanings: 1,234 is a number or a list, 2 m a length or a product, 4:30 a time
or a ratio, 2e-1 a fifth or 2e minus one. `literally` asks for the less usual one.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from rl_rewards.rewards.verifier.limits import MAX_TOKENS, cached_small
from rl_rewards.rewards.verifier.parse.notation import GREEK, TEXT
from rl_rewards.rewards.verifier.parse.tree import Node, Unreadable, node, number
from rl_rewards.rewards.verifier.parse.units import Unit, read_unit
from rl_rewards.rewards.verifier.words import FUNCTION, GRAMMAR, HAN, SCALES


class Token(NamedTuple):
    """`kind` is value, symbol, word, function, unit, money or scale; else the sign or command itself."""

    kind: str
    value: Any = None


RELATIONS = ("=", "<", ">", r"\le", r"\ge", r"\ne", r"\approx", r"\in", r"\notin")

_AMBIGUOUS = re.compile(r"\d[,:]\d|(?<![\\a-zA-Z])[a-zA-Z]{2}|[\d)}]\s*[a-zA-Z]|\\log")
_SIMPLE = re.compile(  # a token that means the same in any context, as most do; or else nothing
    r"\s*([-+*/}=<>|&]|\\[a-zA-Z]{1,20}|[{^](?![{\sa-z]*[a-z]{2})|\d{1,9}(?= ?[-+*/}=)^]|$)|)"
)
_TIME = re.compile(
    r"([01]?\d|2[0-4])(?::([0-5]\d)(?::([0-5]\d))?)?(?![\d:])(?:\s*(?:([ap])\.?\s?m\b\.?|o'clock))?",
    re.I,
)
_SPACED_DIGITS = re.compile(r"[1-9]\d{0,2}(?:[ _']\d{3})+(?![\d/])|\d*")
_GROUPED_DIGITS = re.compile(
    rf"(?<!\d,)[1-9]\d{{0,2}}(?:,\d\d)*(?:,\d{{3}})+(?!,?\d)|{_SPACED_DIGITS.pattern}"
)
_PADDED_GROUP = re.compile(r"\d{1,3},0\d\d")  # no list has an item such as 080
_REPEATING = re.compile(  # .1\overline{6}, .1(6), .1\dot{6}, .166...
    r"\.(\d*)\s*(?:\\overline\s*\{?(\d+)\}?|\((\d+)\)|\\dot\s*\{?(\d)\}?(?:(\d*)\\dot\s*\{?(\d)\}?)?)"
    r"|\.(\d{0,20}?)(\d{1,20}?)\8+\s*\.\.\."
)
_DECIMALS = re.compile(r"\.(\d+(?:(?<=\.\d{3})(?: \d{3})*(?: \d{1,3})\b)?|(?!\.))")
_EXPONENT = re.compile(r"[eE]([-+]?\d{1,9})(?![\d.])")
_MIXED = re.compile(
    r"\s*\\frac\{\s*(\d{1,20})\s*\}\s*(?:\{\s*(\d{1,20})\s*\}|(\d))|\s+(\d{1,20})/(\d{1,20})(?![\d.^])"
)
_NUMBER_BASE = re.compile(r"_\s*(?:\{\s*\(?(\d+)\)?\s*\}|(\d+))")
_UNIT_WORD = (
    rf"(?!(?:or|and)\b)(?:[A-Za-z]+\b\.?|[{HAN}]+|[€£¥¢Å]|\\\$)(?:\s*\^\s*(?:\{{\s*-?\d\s*\}}|-?\d))?"
)
_UNIT = re.compile(  # a few words that end an item
    rf"(?:\^?\{{\s*(?=[a-z]{{2}}))?(?:(?:{_UNIT_WORD}(?![{HAN}])|(?<=/)\([a-zA-Z\s*]+\))[\s*/-]*){{1,6}}"
    r"(?:(?<=[a-z ])\}\s*$)?"
    r"(?<![*/-])(?=$|[,;)\]=]|(?<=\s)\d|\\approx|\\\}|or\b|and\b)"
)
_SCALE = re.compile(rf"(?i)({'|'.join(SCALES)})s?(?![a-z])", re.A)
_LETTERS = re.compile(r"[^\W\d_]+")
_SIGN = re.compile(r"\\[a-zA-Z]{1,20}|\\.|!!|.")
_NAMED = re.compile(rf"({FUNCTION}|pi)([a-zA-Z]?)")
_GRAMMAR = re.compile(GRAMMAR)
_KEYWORDS = {"or": "or", "and": ",", "is": "=", "are": "=", "equals": "=", r"\cupdot": r"\cup"}
_CONSTANTS = {"pi": "pi", r"\pi": "pi", "e": "e", "i": "i", r"\infty": "infty", r"\reals": "reals"}
_CONSTANTS |= {r"\emptyset": "set"}
_COMMAND_SYMBOLS = {rf"\{name}" for name in f"{GREEK}|{GREEK.title()}|ell|hbar|angle|min|max".split("|")}
_COMMAND_FUNCTIONS = {rf"\{name}" for name in FUNCTION.split("|")}


def is_ambiguous(text: str) -> bool:
    """False only if both readings are sure to be the same."""
    return bool(_AMBIGUOUS.search(text))


def tokenize(text: str, literally: bool) -> list[Token]:
    scanner, tokens = _Scanner(text, literally), [Token("start")]
    while (simple := _SIMPLE.match(text, scanner.at)) and simple.start(1) < len(text):
        scanner.at = simple.end()
        if not simple[1]:
            tokens += scanner.next(tokens[-1].kind)
        else:
            tokens.append(_token(simple[1]))
        if len(tokens) > MAX_TOKENS:
            raise Unreadable
    return [*tokens[1:], Token("end")]


class _Scanner:
    def __init__(self, text: str, literally: bool) -> None:
        self.text, self.literally = text, literally
        self.at = self.brackets = 0

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def next(self, previous: str) -> Iterator[Token]:
        if self.text[self.at : self.at + 2].removeprefix(".")[:1].isdecimal():
            yield Token("value", self.time() or self.number())
        elif previous in ("value", "}", ")") and (scale := self.take(_SCALE)):
            yield Token("scale", number(SCALES[scale[1].lower()]))
        elif (unit := self.unit(previous)) is not None:
            yield Token("unit", unit)
        elif letters := self.take(_LETTERS):
            yield from self.letters(letters[0], self.text[letters.start() - 1] == TEXT or previous == "word")
        elif sign := self.take(_SIGN):
            self.brackets += (sign[0] in ("(", "[", r"\{")) - (sign[0] in (")", "]", r"\}"))
            yield Token("=") if sign[0] == ":" and previous == "word" else _token(sign[0])

    def time(self) -> Node | None:
        found = _TIME.match(self.text, self.at)
        if self.literally or not found or found[0] == found[1] or self.text.endswith(":", 0, self.at):
            return None
        self.at = found.end()
        return node("time", *(int(part or 0) for part in found.groups()[:3]), (found[4] or "").lower())

    def number(self) -> Node:
        is_exponent = self.text.endswith("^", 0, self.at)
        commas_group = (self.brackets == 0) != self.literally or _PADDED_GROUP.match(self.text, self.at)
        found = self.take(_GROUPED_DIGITS if commas_group else _SPACED_DIGITS)
        whole = "".join(filter(str.isdecimal, found[0])) if found else ""
        if repeating := self.take(_REPEATING):
            fixed, *period = (part for part in repeating.groups() if part is not None)
            cycle = "".join(period)
            tail = _exactly(cycle) / (10 ** len(cycle) - 1) / 10 ** len(fixed)
            return number(_exactly(f"{whole}.{fixed}0") + tail)
        if decimals := self.take(_DECIMALS):
            written = f"{whole}.{decimals[1].replace(' ', '')}"
            value = node("decimal", _exactly(written), written)
        else:
            value = number(_exactly(whole)) if is_exponent else self.whole_number(_exactly(whole))
        if not self.literally and (exponent := self.take(_EXPONENT)):
            return node("*", value, node("^", number(10), number(int(exponent[1]))))
        return value

    def whole_number(self, whole: Fraction) -> Node:
        if base := self.take(_NUMBER_BASE):
            return node("quantity", number(whole), Unit(frozenset({(f"base {base[1] or base[2]}", 1)})))
        if mixed := _MIXED.match(self.text, self.at):
            above, below = (int(part) for part in mixed.groups() if part)
            if above < below:
                self.at = mixed.end()
                return number(whole + Fraction(above, below))
        return number(whole)

    def unit(self, previous: str) -> Unit | None:
        if previous not in ("value", "scale", "symbol", "}", ")", "°", "%"):
            return None
        if not (found := _UNIT.match(self.text, self.at)) or found[0].count("{") != found[0].count("}"):
            return None
        before, words = self.text[: self.at], found[0].strip()
        in_text = (
            TEXT in before[len(before.rstrip()) :] + words
            or previous == "°"
            or not words.isascii()
            or "$" in words
        )
        if not in_text:
            if self.literally or previous == "symbol":
                return None
            # A lone letter is a variable, except as in "5 m" and "800m".
            lone_letter = not re.search("[A-Za-z]{2}|/", words)
            if lone_letter and not re.search(r"\d [^T]$|[\d.]\d[mg]$", before[-2:] + words[0]):
                return None
            if lone_letter and " " in words and "-" not in words:
                return None  # 2 m g, but not 2 m s^-1
        unit = read_unit(words, nouns_allowed=in_text or before[-1].isspace() or words[0] == "{")
        if unit is not None:
            self.at = found.end()
        return unit

    def letters(self, run: str, in_text: bool) -> Iterator[Token]:
        """A keyword, a function, a word, or variables side by side."""
        if run.lower() in _KEYWORDS:
            yield Token(_KEYWORDS[run.lower()])
        elif named := _NAMED.fullmatch(run):
            yield _token(f"\\{named[1]}")
            yield from map(_token, named[2])
        elif self.literally and f"\\{run}" in _COMMAND_SYMBOLS:  # alpha
            yield _token(f"\\{run}")
        elif self.is_word(run, in_text):
            yield Token("word", run)
        else:
            yield from map(_token, run)

    def is_word(self, run: str, in_text: bool) -> bool:
        if not run.isascii() or len(run) > 4:
            return True
        if self.literally and len(run) == 2 and run not in ("no", "to", "if", "of"):
            return False
        usually = not self.literally and (len(run) > 2 or run.isupper())
        return len(run) > 1 and (in_text or usually or bool(_GRAMMAR.fullmatch(run.lower())))


@cached_small
def _token(sign: str) -> Token:
    if sign.isdecimal():
        return Token("value", number(int(sign)))
    if sign in _CONSTANTS:
        return Token("value", node(_CONSTANTS[sign]))
    if sign in _COMMAND_SYMBOLS or sign.isalpha():
        return Token("symbol", sign)
    if sign in _COMMAND_FUNCTIONS:
        return Token("function", sign[1:])
    if sign in (r"\$", "€", "£", "¥"):
        return Token("money", read_unit(sign))
    return Token(_KEYWORDS.get(sign, sign))


def _exactly(digits: str) -> Fraction:
    # int() has a limit on digits, which a process can lower.
    return Fraction(int(digits) if len(digits) < 100 and digits.isdecimal() else Decimal(digits))
