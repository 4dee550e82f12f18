"""A recursive-descent parser for answers."""

import re
from collections.abc import Callable
from itertools import takewhile

from rl_rewards.rewards.verifier.limits import MAX_ANSWER, MAX_DEPTH, cached
from rl_rewards.rewards.verifier.parse.lexer import RELATIONS, Token, is_ambiguous, tokenize
from rl_rewards.rewards.verifier.parse.notation import canonical_text, normalize
from rl_rewards.rewards.verifier.parse.tree import Node, ParseError, negated, node, number
from rl_rewards.rewards.verifier.parse.units import DEGREE, PERCENT, Unit

_DATE = re.compile(r"\d{4}([-/])\d\d?\1\d\d?|\d\d?([-/])\d\d?\2\d{4}")  # 2024-01-31, 31/1/2024
_SENTENCE = re.compile(r"[^\d\\]*[a-zA-Z]{5} [a-zA-Z]{2}[^\d\\]*")  # words with no digits or commands
_DOUBTING_WORDS = {"not", "never", "no", "if", "unless", "except", "maybe", "perhaps", "possibly", "wrong"}

# Kinds of token
_ENDS_ITEM = {"end", "}", ")", ","}
_ENDS_TERM = {*_ENDS_ITEM, "+", "-", "*", "/", "=", "unit"}
_ENDS_LEFT_SIDE = (*RELATIONS, ",", ";", "or", "word", "end")
_SIGNS = ("+", "-", r"\pm", r"\mp")
# Each opening delimiter, with its closing delimiter and the function that the pair stands for
_DELIMITERS = {"|": ("|", "abs"), r"\lfloor": (r"\rfloor", "floor"), r"\lceil": (r"\rceil", "ceil")}
_STARTS_FACTOR = {"value", "symbol", "function", "(", "[", "{", r"\frac", r"\binom", r"\begin", *_DELIMITERS}

Rule = Callable[[], Node]


def parse(text: str) -> Node | None:
    """Return the likeliest reading of an answer, or None if the text is outside the grammar or its limits."""
    return parse_reading(text, False) or parse_reading(text, True)


@cached
def parse_reading(text: str, literally: bool) -> Node | None:
    """Return the usual reading of an answer, or the literal one. The lexer lists the differences."""
    if len(text) > MAX_ANSWER:
        return None
    plain = normalize(text)
    if len(plain) > MAX_ANSWER:
        return None
    if plain.isascii() and plain.isdigit() and len(plain) < 100:
        return number(int(plain))
    if _DATE.fullmatch(plain):
        return None  # A date must not be read as a subtraction or a division.
    if literally and (not is_ambiguous(plain) or _SENTENCE.fullmatch(plain)):
        return parse_reading(text, False)  # The text has only one reading, which may be in the cache.
    try:
        parser = _Parser(tokenize(plain, literally), literally)
        return parser.until("end", parser.alternatives)
    except ParseError:
        return None


class _Parser:
    """Has a method for each rule of the grammar, from the loosest binding to the tightest.

    A rule's docstring shows what the rule reads.
    """

    def __init__(self, tokens: list[Token], literally: bool) -> None:
        self.tokens = tokens[::-1]  # The next token is last, where it is cheap to pop.
        self.literally = literally
        self.depth = 0
        self.between_bars = False  # Inside |...|, the next bar closes and cannot start a factor.

    def alternatives(self) -> Node:
        """1 or 2"""
        return _join("or", self.separated(self.groups, "or"))

    def groups(self) -> Node:
        """1, 4; 6, 9"""
        return _join("list", self.separated(self.items, ";"))

    def items(self) -> Node:
        """1, 4"""
        return _join("list", self.separated(self.relation, ","))

    def relation(self) -> Node:
        """0 < x < 1"""
        if self.peek() == "value" and self.peek(1) in _ENDS_ITEM:  # Most items are a lone number.
            return self.tokens.pop().value
        if "word" in (self.peek(), self.peek(1)):
            self.skip_description()
        terms = [self.set_operation()]
        signs = []
        while sign := self.take(*RELATIONS):
            signs.append(sign.kind)
            terms.append(self.set_operation())
        return node("relation", tuple(signs), *terms) if signs else terms[0]

    def skip_description(self) -> None:
        """Drop the words before an equation, as in "the line x = 3", so they are not taken for its name."""
        ahead = self.tokens[-MAX_DEPTH:][::-1]
        # The lexer takes the article "a" for a variable.
        words = list(takewhile(lambda token: token.kind == "word" or token.value == "a", ahead))
        if words and words[-1].kind != "word":
            words.pop()
        if not words:
            return
        equation = ahead[len(words) :]
        if equation and equation[0].kind == "=":  # The lexer makes "=" of the colon in "directrix: x = 3".
            equation = equation[1:]

        left_side = list(takewhile(lambda token: token.kind not in _ENDS_LEFT_SIDE, equation))
        if len(left_side) == len(equation) or equation[len(left_side)].kind not in RELATIONS:
            return
        symbols = {token.value for token in left_side if token.kind == "symbol"}
        is_one_symbol = len(symbols) == len(left_side) == 1
        if not is_one_symbol and symbols.isdisjoint(("x", "y")):
            return
        if any(word.value.lower() in _DOUBTING_WORDS for word in words):
            raise ParseError
        for _ in range(len(ahead) - len(equation)):
            self.tokens.pop()

    def set_operation(self) -> Node:
        r"""(0, 1) \cup (2, 3)"""
        terms = [self.ratio()]
        operator = self.peek()
        while operator in (r"\cup", r"\cap", r"\setminus") and self.take(operator):
            terms.append(self.ratio())
        return _join(operator[1:], terms)

    def ratio(self) -> Node:
        """1:2:3. A ratio of two terms is a fraction."""
        terms = self.separated(self.quantity, ":")
        return _join("/" if len(terms) == 2 else "ratio", terms)

    def quantity(self) -> Node:
        """8 kg, -$5, or plain words"""
        if self.peek() == "word":
            words = []
            while word := self.take("word", "symbol"):
                words.append(word.value)
            return node("text", canonical_text(" ".join(words)))

        minus = self.take("-") if self.peek(1) == "money" else None
        currency = self.take("money")
        value = negated(self.sum()) if minus else self.sum()
        suffix = self.take("unit")
        token = currency or suffix
        if not token or token.value == Unit():
            return value

        unit = token.value
        if value.kind == "quantity":  # The value already has a unit: 20°C, or 5% profit.
            amount, first_unit = value.args
            return node("quantity", amount, Unit(unit.measure or first_unit.measure, unit.nouns))
        quantity = node("quantity", value, unit)
        if self.peek() == "value":  # 2 hours 30 minutes
            self.descend()
            return node("list", quantity, self.quantity())
        return quantity

    def sum(self) -> Node:
        """a + b - c"""
        terms = [self.signed(self.product)]
        while self.peek() in _SIGNS:
            terms.append(self.signed(self.product))
        return _join("+", terms)

    def signed(self, rule: Rule) -> Node:
        """Read the rule after an optional sign. A minus may follow the sign, as in 3 - -2."""
        sign = self.take(*_SIGNS)
        if not sign:
            return rule()
        value = negated(rule()) if self.take("-") else rule()
        if sign.kind == "+":
            return value
        if sign.kind == "-":
            return negated(value)
        return node(sign.kind[1:], value)

    def product(self) -> Node:
        """a * b / c"""
        factors = [self.implicit_product()]
        while operator := self.take("*", "/"):
            factor = self.signed(self.power)
            factors.append(factor if operator.kind == "*" else node("/", number(1), factor))
            if self.factor_follows(factor):
                factors.append(self.implicit_product())
        return _join("*", factors)

    def implicit_product(self, stop_at: str = "") -> Node:
        """2xy"""
        if self.peek() == "value" and self.peek(1) in _ENDS_TERM:
            return self.tokens.pop().value
        factors = [self.power()]
        while self.peek() != stop_at and self.factor_follows(factors[-1]):
            factors.append(self.power())
        if len(factors) == 2 and factors[1].kind in ("row", "column"):
            return _scale_matrix(*factors)
        return _join("*", factors)

    def factor_follows(self, previous: Node) -> bool:
        """Return whether the next token starts a factor that multiplies `previous` without a sign."""
        kind = self.peek()
        is_digits = kind == "value" and self.tokens[-1].value.args  # A constant such as pi has no arguments.
        if is_digits:  # "2^n 3" and "x 2^n" are products, but "5 6" and "x2" are not.
            return previous.kind in ("^", "root", "!") or (previous.kind == "symbol" and self.peek(1) == "^")
        if kind == "|":
            return not self.between_bars
        return kind in _STARTS_FACTOR

    def power(self) -> Node:
        """x^2, and the other suffixes: 5!, 35%, 30°, 3 million"""
        depth = self.depth
        value = self.atom()
        while suffix := self.take("^", "!", "%", "°", "scale"):
            self.descend()
            if suffix.kind == "^":
                value = node("^", value, self.exponent())
            elif suffix.kind == "!":
                value = node("!", value)
            elif suffix.kind == "scale":
                value = node("*", value, suffix.value)
            elif value.kind == "quantity":
                raise ParseError  # 50%% would match three different numbers.
            else:
                value = node("quantity", value, PERCENT if suffix.kind == "%" else DEGREE)
        self.depth = depth
        return value

    def exponent(self) -> Node:
        self.descend()
        value = self.signed(self.atom)
        return node("^", value, self.exponent()) if self.take("^") else value

    def atom(self) -> Node:
        """Read a `primary` as an operand, one level deeper."""
        depth = self.depth
        self.descend()
        value = self.primary()
        if value.kind == "text":
            raise ParseError  # Words cannot be an operand.
        self.depth = depth
        return value

    def primary(self) -> Node:
        token = self.expect(*_STARTS_FACTOR, r"\{")
        match token.kind:
            case "value":
                return token.value
            case "symbol":
                return self.symbol(token.value)
            case "function":
                return self.root() if token.value == "sqrt" else self.function(token.value)
            case r"\frac":
                return node("/", self.atom(), self.atom())
            case r"\binom":
                return node("binom", self.atom(), self.atom())
            case r"\begin":
                rows = self.separated(self.matrix_row, "\\\\")
                self.expect(r"\end")
                return _join("column", rows)
            case "{" | r"\{":
                return self.braces(token.kind)
            case "(" | "[":
                return self.brackets(token.kind)
        closing, function = _DELIMITERS[token.kind]
        was_between_bars = self.between_bars
        self.between_bars = closing == "|"
        inside = self.until(closing, self.sum)
        self.between_bars = was_between_bars
        return node(function, inside)

    def matrix_row(self) -> Node:
        return _join("row", self.separated(self.sum, "&"))

    def braces(self, opening: str) -> Node:
        """A set, or one value in LaTeX's grouping braces"""
        closing = opening.replace("{", "}")
        if self.take(closing):
            return node("set")
        is_one_token = self.peek(1) == closing
        inside = self.until(closing, self.relation if is_one_token else self.alternatives)
        if inside.kind == "list":
            return node("set", *dict.fromkeys(inside.args))
        return inside if opening == "{" else node("set", inside)

    def brackets(self, opening: str) -> Node:
        """A tuple, an interval, or one value in brackets"""
        items = self.separated(self.relation, ",", ";")
        kind = opening + self.expect(")", "]").kind
        if len(items) != 2 and kind not in ("()", "[]"):
            raise ParseError
        return _join(kind, items)

    def symbol(self, name: str) -> Node:
        r"""x, a_1, y', \angle A, \min(1, 2), f(x)"""
        if name == r"\angle":
            name += self.expect("symbol", "word").value
        if name in (r"\min", r"\max") and self.take("(", r"\{"):
            values = self.separated(self.sum, ",")
            self.expect(")", r"\}")
            return node(name[1:], *values)
        if self.take("_"):
            name += f"_{self.subscript()}"
        while self.take("'"):
            name += "'"
        if self.peek() == "(":
            # f(x + 1), g(x) and the left side of h(x) = ... apply a function, but a(x + 1) is a product.
            has_simple_argument = self.peek(1) in ("symbol", "value") and self.peek(2) == ")"
            if name[0] == "f" or (has_simple_argument and (name[0] == "g" or self.peek(3) == "=")):
                return node("apply", name, self.atom())
        return node("symbol", name)

    def subscript(self) -> str:
        """Return a subscript as text, so a name is the same however the lexer cut its letters."""
        first = self.expect("{", "word", "symbol", "value")
        tokens = [first]
        open_braces = 1 if first.kind == "{" else 0
        while open_braces and self.peek() != "end":
            token = self.tokens.pop()
            tokens.append(token)
            if token.kind == "{":
                open_braces += 1
            elif token.kind == "}":
                open_braces -= 1
        try:
            return "".join(map(_token_text, tokens))
        except ValueError:  # A number has more digits than str() allows.
            raise ParseError from None

    def root(self) -> Node:
        r"""\sqrt{2}, \sqrt[3]{2}"""
        degree = self.until("]", self.sum) if self.take("[") else number(2)
        return node("root", self.signed(self.atom), degree)

    def function(self, name: str) -> Node:
        r"""\sin^2 x, \log_2(8), \tan^{-1} x"""
        base = self.atom() if self.take("_") else None
        exponent = self.exponent() if self.take("^") else None
        if self.peek() in ("(", "[", "{"):
            argument = self.atom()
        else:  # In \sin 2x \cos x, the argument ends at the next function.
            argument = self.signed(lambda: self.implicit_product(stop_at="function"))

        if exponent == number(-1) and name in ("sin", "cos", "tan"):
            return node(f"arc{name}", argument)
        if name in ("log", "ln", "lg"):
            if base is None:
                is_natural = name == "ln" or (name == "log" and self.literally)
                base = node("e") if is_natural else number(10)
            value = node("log", argument, base)
        else:
            value = node(name, argument)
        return node("^", value, exponent) if exponent else value

    # The methods below move through the tokens.

    def peek(self, ahead: int = 0) -> str:
        """Return the kind of the next token, or of a later one."""
        return self.tokens[-1 - ahead].kind if ahead < len(self.tokens) else "end"

    def take(self, *kinds: str) -> Token | None:
        """Consume and return the next token if it is of one of these kinds."""
        return self.tokens.pop() if self.tokens and self.tokens[-1].kind in kinds else None

    def expect(self, *kinds: str) -> Token:
        token = self.take(*kinds)
        if not token:
            raise ParseError
        return token

    def until(self, closing: str, rule: Rule) -> Node:
        """Read the rule, and then the closing token."""
        result = rule()
        self.expect(closing)
        return result

    def separated(self, rule: Rule, *separators: str) -> list[Node]:
        """Read the rule one or more times, with a separator in between."""
        items = [rule()]
        while self.peek() in separators:
            self.tokens.pop()
            self.take(",")  # The lexer makes a second comma of the "and" in "1, 2, and 3".
            if self.peek() != "or":
                items.append(rule())
        return items

    def descend(self) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ParseError


def _join(kind: str, items: list[Node]) -> Node:
    """Return a node that holds the items, or the item itself if there is only one."""
    return items[0] if len(items) == 1 else node(kind, *items)


def _scale_matrix(factor: Node, matrix: Node) -> Node:
    if matrix.kind not in ("row", "column"):
        return node("*", factor, matrix)
    return node(matrix.kind, *(_scale_matrix(factor, entry) for entry in matrix.args))


def _token_text(token: Token) -> str:
    if token.kind == "value":
        return f"({token.value.args[0]})" if token.value.args else token.value.kind
    return str(token.value or token.kind).strip("\\{}")
