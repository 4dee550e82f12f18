"""Cuts normalised text into tokens.

Some notation has a usual meaning and a literal one. The `literally` flag selects the literal meaning:

    Text    Usually       Literally
    1,234   a number      a list
    2 m     a length      a product
    4:30    a time        a ratio
    2e-1    a fifth       2e minus one
"""

import re
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from rl_rewards.rewards.verifier.limits import MAX_TOKENS, cached_small
from rl_rewards.rewards.verifier.parse.notation import GREEK, TEXT_MARK
from rl_rewards.rewards.verifier.parse.tree import Node, ParseError, node, number
from rl_rewards.rewards.verifier.parse.units import Unit, parse_unit
from rl_rewards.rewards.verifier.words import FUNCTION, HAN, SCALES, STOP_WORDS


class Token(NamedTuple):
    kind: str  # value, symbol, word, function, unit, money, scale, or else the sign or command itself
    value: Any = None


RELATIONS = ("=", "<", ">", r"\le", r"\ge", r"\ne", r"\approx", r"\in", r"\notin")

# 1,2 or 4:3, a run of letters, a letter after a value, or \log, whose base may be 10 or e
_AMBIGUOUS = re.compile(r"\d[,:]\d|(?<![\\a-zA-Z])[a-zA-Z]{2}|[\d)}]\s*[a-zA-Z]|\\log")
# Most tokens mean the same in any context. The group holds such a token, and is empty before any other.
_SIMPLE_TOKEN = re.compile(
    r"\s*([-+*/}=<>|&]|\\[a-zA-Z]{1,20}|[{^](?![{\sa-z]*[a-z]{2})|\d{1,9}(?= ?[-+*/}=)^]|$)|)"
)
_TIME = re.compile(  # 16:30, 4:30:15 p.m., 4 o'clock
    r"([01]?\d|2[0-4])(?::([0-5]\d)(?::([0-5]\d))?)?(?![\d:])(?:\s*(?:([ap])\.?\s?m\b\.?|o'clock))?",
    re.I,
)
_SPACED_DIGITS = re.compile(r"[1-9]\d{0,2}(?:[ _']\d{3})+(?![\d/])|\d*")  # 1 000 000, or plain digits
_GROUPED_DIGITS = re.compile(  # also 1,000,000 and the Indian 10,00,000
    rf"(?<!\d,)[1-9]\d{{0,2}}(?:,\d\d)*(?:,\d{{3}})+(?!,?\d)|{_SPACED_DIGITS.pattern}"
)
_PADDED_GROUP = re.compile(r"\d{1,3},0\d\d")  # 1,080 is one number, since no list has an item 080.
_REPEATING_DECIMALS = re.compile(  # .1\overline{6}, .1(6), .1\dot{6}, .166...
    r"\.(\d*)\s*(?:\\overline\s*\{?(\d+)\}?|\((\d+)\)|\\dot\s*\{?(\d)\}?(?:(\d*)\\dot\s*\{?(\d)\}?)?)"
    r"|\.(\d{0,20}?)(\d{1,20}?)\8+\s*\.\.\."
)
_DECIMALS = re.compile(r"\.(\d+(?:(?<=\.\d{3})(?: \d{3})*(?: \d{1,3})\b)?|(?!\.))")  # .5, .141 592
_EXPONENT = re.compile(r"[eE]([-+]?\d{1,9})(?![\d.])")
_MIXED_FRACTION = re.compile(  # the fraction in 2\frac{1}{2} or 2 1/2
    r"\s*\\frac\{\s*(\d{1,20})\s*\}\s*(?:\{\s*(\d{1,20})\s*\}|(\d))|\s+(\d{1,20})/(\d{1,20})(?![\d.^])"
)
_NUMBER_BASE = re.compile(r"_\s*(?:\{\s*\(?(\d+)\)?\s*\}|(\d+))")  # the _2 in 101_2
_UNIT_WORD = (  # kg, ft., cm^2
    rf"(?!(?:or|and)\b)(?:[A-Za-z]+\b\.?|[{HAN}]+|[€£¥¢Å]|\\\$)(?:\s*\^\s*(?:\{{\s*-?\d\s*\}}|-?\d))?"
)
_UNIT = re.compile(  # up to six words at the end of an item, such as "kg m/s^2" or "red apples"
    rf"(?:\^?\{{\s*(?=[a-z]{{2}}))?(?:(?:{_UNIT_WORD}(?![{HAN}])|(?<=/)\([a-zA-Z\s*]+\))[\s*/-]*){{1,6}}"
    r"(?:(?<=[a-z ])\}\s*$)?"
    r"(?<![*/-])(?=$|[,;)\]=]|(?<=\s)\d|\\approx|\\\}|or\b|and\b)"
)
_SCALE = re.compile(rf"(?i)({'|'.join(SCALES)})s?(?![a-z])", re.A)
_LETTERS = re.compile(r"[^\W\d_]+")
_SIGN = re.compile(r"\\[a-zA-Z]{1,20}|\\.|!!|.")
_BARE_FUNCTION = re.compile(rf"({FUNCTION}|pi)([a-zA-Z]?)")  # sin or sinx, without a backslash
_STOP_WORD = re.compile(STOP_WORDS)
_KEYWORDS = {"or": "or", "and": ",", "is": "=", "are": "=", "equals": "=", r"\cupdot": r"\cup"}
_CONSTANTS = {"pi": "pi", r"\pi": "pi", "e": "e", "i": "i", r"\infty": "infty", r"\reals": "reals"}
_CONSTANTS |= {r"\emptyset": "set"}
_COMMAND_SYMBOLS = {rf"\{name}" for name in f"{GREEK}|{GREEK.title()}|ell|hbar|angle|min|max".split("|")}
_COMMAND_FUNCTIONS = {rf"\{name}" for name in FUNCTION.split("|")}


def is_ambiguous(text: str) -> bool:
    """Return whether the usual and the literal reading of the text may differ."""
    return bool(_AMBIGUOUS.search(text))


def tokenize(text: str, literally: bool) -> list[Token]:
    """Return the tokens of normalised text, followed by an "end" token."""
    lexer = _Lexer(text, literally)
    tokens = [Token("start")]
    while True:
        simple = _SIMPLE_TOKEN.match(text, lexer.position)
        if not simple or simple.start(1) == len(text):
            return [*tokens[1:], Token("end")]
        lexer.position = simple.end()
        if simple[1]:
            tokens.append(_simple_token(simple[1]))
        else:
            tokens += lexer.next_tokens(previous=tokens[-1].kind)
        if len(tokens) > MAX_TOKENS:
            raise ParseError


class _Lexer:
    """Reads the tokens whose meaning depends on their context."""

    def __init__(self, text: str, literally: bool) -> None:
        self.text = text
        self.literally = literally
        self.position = 0
        self.open_brackets = 0

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Match the pattern at the current position, and move past the match."""
        found = pattern.match(self.text, self.position)
        if found:
            self.position = found.end()
        return found

    def next_tokens(self, previous: str) -> list[Token]:
        """Read one token, or one for each variable in a run such as "xy". `previous` is a token's kind."""
        ahead = self.text[self.position : self.position + 2]
        if ahead.removeprefix(".")[:1].isdecimal():
            return [Token("value", self.time() or self.number())]

        if previous in ("value", "}", ")"):
            scale = self.take(_SCALE)
            if scale:
                return [Token("scale", number(SCALES[scale[1].lower()]))]

        unit = self.unit(previous)
        if unit is not None:
            return [Token("unit", unit)]

        letters = self.take(_LETTERS)
        if letters:
            in_text = previous == "word" or self.text[letters.start() - 1] == TEXT_MARK
            return self.letters(letters[0], in_text)

        sign = self.take(_SIGN)
        if not sign:
            return []
        if sign[0] in ("(", "[", r"\{"):
            self.open_brackets += 1
        elif sign[0] in (")", "]", r"\}"):
            self.open_brackets -= 1
        elif sign[0] == ":" and previous == "word":  # "maximum: 5"
            return [Token("=")]
        return [_simple_token(sign[0])]

    def time(self) -> Node | None:
        if self.literally or self.text.endswith(":", 0, self.position):
            return None
        found = _TIME.match(self.text, self.position)
        if not found or found[0] == found[1]:  # An hour alone is just a number.
            return None
        self.position = found.end()
        hour, minute, second, half_of_day = found.groups("")
        return node("time", int(hour), int(minute or 0), int(second or 0), half_of_day.lower())

    def number(self) -> Node:
        is_exponent = self.text.endswith("^", 0, self.position)
        # Usually 1,234 is one number and (1,234) is a pair. The literal reading is the other way round.
        commas_group_digits = self.open_brackets != 0 if self.literally else self.open_brackets == 0
        if commas_group_digits or _PADDED_GROUP.match(self.text, self.position):
            digits = self.take(_GROUPED_DIGITS)
        else:
            digits = self.take(_SPACED_DIGITS)
        whole = "".join(filter(str.isdecimal, digits[0])) if digits else ""

        repeating = self.take(_REPEATING_DECIMALS)
        if repeating:
            fixed, *cycle_parts = [part for part in repeating.groups() if part is not None]
            cycle = "".join(cycle_parts)
            tail = _to_fraction(cycle) / (10 ** len(cycle) - 1) / 10 ** len(fixed)
            return number(_to_fraction(f"{whole}.{fixed}0") + tail)

        decimals = self.take(_DECIMALS)
        if decimals:
            written = f"{whole}.{decimals[1].replace(' ', '')}"
            value = node("decimal", _to_fraction(written), written)
        elif is_exponent:  # x^2\frac{1}{2} holds no mixed number.
            value = number(_to_fraction(whole))
        else:
            value = self.whole_number(_to_fraction(whole))

        exponent = None if self.literally else self.take(_EXPONENT)
        if exponent:
            return node("*", value, node("^", number(10), number(int(exponent[1]))))
        return value

    def whole_number(self, whole: Fraction) -> Node:
        """Read what may follow a whole number: its base, or the fraction of a mixed number."""
        base = self.take(_NUMBER_BASE)
        if base:
            unit = Unit(frozenset({(f"base {base[1] or base[2]}", 1)}))
            return node("quantity", number(whole), unit)
        mixed = _MIXED_FRACTION.match(self.text, self.position)
        if mixed:
            numerator, denominator = [int(part) for part in mixed.groups() if part]
            if numerator < denominator:
                self.position = mixed.end()
                return number(whole + Fraction(numerator, denominator))
        return number(whole)

    def unit(self, previous: str) -> Unit | None:
        if previous not in ("value", "scale", "symbol", "}", ")", "°", "%"):
            return None
        found = _UNIT.match(self.text, self.position)
        if not found or found[0].count("{") != found[0].count("}"):
            return None
        words = found[0].strip()
        before = self.text[: self.position]
        gap = before[len(before.rstrip()) :]
        in_text = TEXT_MARK in gap + words or previous == "°" or not words.isascii() or "$" in words
        if not in_text and (self.literally or previous == "symbol" or _are_variables(words, before)):
            return None
        unit = parse_unit(words, nouns_allowed=in_text or bool(gap) or words[0] == "{")
        if unit is not None:
            self.position = found.end()
        return unit

    def letters(self, run: str, in_text: bool) -> list[Token]:
        """Read a run of letters as a keyword, a function, a word or a product of variables."""
        if run.lower() in _KEYWORDS:
            return [Token(_KEYWORDS[run.lower()])]
        function = _BARE_FUNCTION.fullmatch(run)
        if function:
            name, argument = function.groups()
            return [_simple_token(f"\\{name}"), *map(_simple_token, argument)]
        if self.literally and f"\\{run}" in _COMMAND_SYMBOLS:  # "alpha" for \alpha
            return [_simple_token(f"\\{run}")]
        if self.is_word(run, in_text):
            return [Token("word", run)]
        return [_simple_token(letter) for letter in run]

    def is_word(self, run: str, in_text: bool) -> bool:
        """Tell a word from a product of variables."""
        if not run.isascii() or len(run) > 4:
            return True
        if len(run) == 1:
            return False
        if self.literally and len(run) == 2:
            return run in ("no", "to", "if", "of")
        if in_text or _STOP_WORD.fullmatch(run.lower()):
            return True
        return not self.literally and (len(run) > 2 or run.isupper())


def _are_variables(words: str, before: str) -> bool:
    """Return whether the words after a number are single letters that stand for variables, not units."""
    if re.search("[A-Za-z]{2}|/", words):
        return False
    if not re.search(r"\d [^T]$|[\d.]\d[mg]$", before[-2:] + words[0]):  # "5 m" and "800m" have units.
        return True
    return " " in words and "-" not in words  # "2 m g" is a product, but "2 m s^-1" is a speed.


@cached_small
def _simple_token(text: str) -> Token:
    if text.isdecimal():
        return Token("value", number(int(text)))
    if text in _CONSTANTS:
        return Token("value", node(_CONSTANTS[text]))
    if text in _COMMAND_SYMBOLS or text.isalpha():
        return Token("symbol", text)
    if text in _COMMAND_FUNCTIONS:
        return Token("function", text[1:])
    if text in (r"\$", "€", "£", "¥"):
        return Token("money", parse_unit(text))
    return Token(_KEYWORDS.get(text, text))


def _to_fraction(digits: str) -> Fraction:
    if len(digits) < 100 and digits.isdecimal():
        return Fraction(int(digits))
    return Fraction(Decimal(digits))  # int() limits the number of digits, and a process can lower the limit.
