"""A recursive-descent parser for answers. Each method is one rule, from the loosest to the tightest."""

import re
from collections.abc import Callable

from rl_rewards.rewards.verifier.limits import MAX_ANSWER, MAX_DEPTH, cached
from rl_rewards.rewards.verifier.parse.descriptions import description_length
from rl_rewards.rewards.verifier.parse.notation import as_text, normalize
from rl_rewards.rewards.verifier.parse.tokens import RELATIONS, Token, is_ambiguous, tokenize
from rl_rewards.rewards.verifier.parse.tree import Node, Unreadable, negated, node, number
from rl_rewards.rewards.verifier.parse.units import DEGREE, PERCENT, Unit

_DATE = re.compile(r"\d{4}([-/])\d\d?\1\d\d?|\d\d?([-/])\d\d?\2\d{4}")
_SENTENCE = re.compile(r"[^\d\\]*[a-zA-Z]{5} [a-zA-Z]{2}[^\d\\]*")  # has only one reading
_ENDS_ITEM = {"end", "}", ")", ","}
_ENDS_TERM = {*_ENDS_ITEM, "+", "-", "*", "/", "=", "unit"}
_SIGNS = ("+", "-", r"\pm", r"\mp")
_ENCLOSING = {"|": ("|", "abs"), r"\lfloor": (r"\rfloor", "floor"), r"\lceil": (r"\rceil", "ceil")}
_STARTS_FACTOR = {"value", "symbol", "function", "(", "[", "{", r"\frac", r"\binom", r"\begin", *_ENCLOSING}


def read(text: str) -> Node | None:
    """The likeliest reading of an answer. None if it is outside the grammar or its limits."""
    return parse(text, False) or parse(text, True)


@cached
def parse(text: str, literally: bool) -> Node | None:
    """The usual reading, or the literal one: see `tokens`."""
    if len(text) > MAX_ANSWER or len(plain := normalize(text)) > MAX_ANSWER:
        return None
    if plain.isascii() and plain.isdigit() and len(plain) < 100:
        return number(int(plain))
    if _DATE.fullmatch(plain):
        return None  # and no subtraction or division
    if literally and (not is_ambiguous(plain) or _SENTENCE.fullmatch(plain)):
        return parse(text, False)
    try:
        parser = _Parser(tokenize(plain, literally), literally)
        return parser.until("end", parser.alternatives)
    except Unreadable:
        return None


class _Parser:
    def __init__(self, tokens: list[Token], literally: bool) -> None:
        self.tokens, self.literally = tokens[::-1], literally
        self.depth = 0
        self.between_bars = False

    def peek(self, ahead: int = 0) -> str:
        return self.tokens[-1 - ahead].kind if ahead < len(self.tokens) else "end"

    def take(self, *kinds: str) -> Token | None:
        return self.tokens.pop() if self.tokens and self.tokens[-1].kind in kinds else None

    def expect(self, *kinds: str) -> Token:
        if token := self.take(*kinds):
            return token
        raise Unreadable

    def until(self, closing: str, rule: Callable[[], Node]) -> Node:
        result = rule()
        self.expect(closing)
        return result

    def separated(self, rule: Callable[[], Node], *separators: str) -> list[Node]:
        items = [rule()]
        while self.peek() in separators:
            self.tokens.pop()
            self.take(",")  # 1, 2, and 3
            if self.peek() != "or":
                items.append(rule())
        return items

    def deeper(self) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise Unreadable

    def alternatives(self) -> Node:
        return _joined("or", self.separated(self.groups, "or"))

    def groups(self) -> Node:
        return _joined(
            "list", self.separated(lambda: _joined("list", self.separated(self.relation, ",")), ";")
        )

    def relation(self) -> Node:
        if self.peek() == "value" and self.peek(1) in _ENDS_ITEM:  # as most are
            return self.tokens.pop().value
        if "word" in (self.peek(), self.peek(1)):
            del self.tokens[len(self.tokens) - description_length(self.tokens[: -MAX_DEPTH - 1 : -1]) :]
        terms, signs = [self.union()], []
        while sign := self.take(*RELATIONS):
            signs.append(sign.kind)
            terms.append(self.union())
        return node("relation", tuple(signs), *terms) if signs else terms[0]

    def union(self) -> Node:
        terms = [self.ratio()]
        kind = self.peek()
        while kind in (r"\cup", r"\cap", r"\setminus") and self.take(kind):
            terms.append(self.ratio())
        return _joined(kind[1:], terms)

    def ratio(self) -> Node:
        terms = self.separated(self.quantity, ":")
        return _joined("/" if len(terms) == 2 else "ratio", terms)

    def quantity(self) -> Node:
        if self.peek() == "word":
            words = []
            while word := self.take("word", "symbol"):
                words.append(word.value)
            return node("text", as_text(" ".join(words)))
        minus = self.peek(1) == "money" and self.take("-")
        money = self.take("money")
        value = negated(self.sum()) if minus else self.sum()
        unit = self.take("unit")
        if not (unit := money or unit) or unit.value == Unit():
            return value
        if value.kind == "quantity":  # 20°C, or 5% profit
            return node(
                "quantity", value.args[0], Unit(unit.value.measure or value.args[1].measure, unit.value.nouns)
            )
        measured = node("quantity", value, unit.value)
        if self.peek() == "value":  # 2 hours 30 minutes
            self.deeper()
            return node("list", measured, self.quantity())
        return measured

    def sum(self) -> Node:
        terms = [self.signed(self.product)]
        while self.peek() in _SIGNS:
            terms.append(self.signed(self.product))
        return _joined("+", terms)

    def signed(self, rule: Callable[[], Node]) -> Node:
        sign = self.take(*_SIGNS)
        value = negated(rule()) if sign and self.take("-") else rule()
        if not sign or sign.kind == "+":
            return value
        return negated(value) if sign.kind == "-" else node(sign.kind[1:], value)

    def product(self) -> Node:
        factors = [self.side_by_side()]
        while operator := self.take("*", "/"):
            factor = self.signed(self.power)
            factors.append(factor if operator.kind == "*" else node("/", number(1), factor))
            if self.starts_factor(factor):
                factors.append(self.side_by_side())
        return _joined("*", factors)

    def side_by_side(self, stop: str = "") -> Node:
        if self.peek() == "value" and self.peek(1) in _ENDS_TERM:
            return self.tokens.pop().value
        factors = [self.power()]
        while self.peek() != stop and self.starts_factor(factors[-1]):
            factors.append(self.power())
        if len(factors) == 2 and factors[1].kind in ("row", "column"):
            return _scaled(*factors)
        return _joined("*", factors)

    def starts_factor(self, previous: Node) -> bool:
        kind = self.peek()
        if kind == "value" and self.tokens[-1].value.args:  # digits: "5 6" is no product, nor is "x2"
            return previous.kind in ("^", "root", "!") or (previous.kind == "symbol" and self.peek(1) == "^")
        return kind in _STARTS_FACTOR and not (kind == "|" and self.between_bars)

    def power(self) -> Node:
        depth = self.depth
        value = self.atom()
        while token := self.take("^", "!", "%", "°", "scale"):
            self.deeper()
            if token.kind == "^":
                value = node("^", value, self.exponent())
            elif token.kind == "!":
                value = node("!", value)
            elif token.kind == "scale":
                value = node("*", value, token.value)
            elif value.kind == "quantity":
                raise Unreadable  # 50%% would be three guesses
            else:
                value = node("quantity", value, PERCENT if token.kind == "%" else DEGREE)
        self.depth = depth
        return value

    def exponent(self) -> Node:
        self.deeper()
        value = self.signed(self.atom)
        return node("^", value, self.exponent()) if self.take("^") else value

    def atom(self) -> Node:
        depth = self.depth
        self.deeper()
        value = self.primary()
        if value.kind == "text":
            raise Unreadable  # no arithmetic on words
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
                rows = self.separated(lambda: _joined("row", self.separated(self.sum, "&")), "\\\\")
                self.expect(r"\end")
                return _joined("column", rows)
            case "{" | r"\{":
                return self.braces(token.kind)
            case "(" | "[":
                return self.brackets(token.kind)
        closing, function = _ENCLOSING[token.kind]
        outer, self.between_bars = self.between_bars, closing == "|"
        inside = self.until(closing, self.sum)
        self.between_bars = outer
        return node(function, inside)

    def braces(self, opening: str) -> Node:
        closing = opening.replace("{", "}")
        if self.take(closing):
            return node("set")
        inside = self.until(closing, self.relation if self.peek(1) == closing else self.alternatives)
        if inside.kind == "list":
            return node("set", *dict.fromkeys(inside.args))
        return inside if opening == "{" else node("set", inside)

    def brackets(self, opening: str) -> Node:
        items = self.separated(self.relation, ",", ";")
        kind = opening + self.expect(")", "]").kind
        if len(items) != 2 and kind not in ("()", "[]"):
            raise Unreadable
        return _joined(kind, items)

    def symbol(self, name: str) -> Node:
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
        simple = self.peek(1) in ("symbol", "value") and self.peek(2) == ")"
        if self.peek() == "(" and (name[0] == "f" or (simple and (name[0] == "g" or self.peek(3) == "="))):
            return node("apply", name, self.atom())
        return node("symbol", name)

    def subscript(self) -> str:
        """Spelled out, so that it is the same name however its letters were cut into tokens."""
        tokens = [self.expect("{", "word", "symbol", "value")]
        depth = int(tokens[0].kind == "{")
        while depth and self.peek() != "end":
            tokens.append(self.tokens.pop())
            depth += (tokens[-1].kind == "{") - (tokens[-1].kind == "}")
        try:
            return "".join(map(_spelling, tokens))
        except ValueError:  # a number too long to print
            raise Unreadable from None

    def root(self) -> Node:
        degree = self.until("]", self.sum) if self.take("[") else number(2)
        return node("root", self.signed(self.atom), degree)

    def function(self, name: str) -> Node:
        base = self.atom() if self.take("_") else None
        exponent = self.exponent() if self.take("^") else None
        bracketed = self.peek() in ("(", "[", "{")
        argument = self.atom() if bracketed else self.signed(lambda: self.side_by_side(stop="function"))
        if exponent == number(-1) and name in ("sin", "cos", "tan"):
            name, exponent = f"arc{name}", None
        if name in ("log", "ln", "lg"):
            natural = name == "ln" or (name == "log" and self.literally)
            value = node("log", argument, base or (node("e") if natural else number(10)))
        else:
            value = node(name, argument)
        return node("^", value, exponent) if exponent else value


def _spelling(token: Token) -> str:
    if token.kind == "value":
        return f"({token.value.args[0]})" if token.value.args else token.value.kind
    return str(token.value or token.kind).strip("\\{}")


def _scaled(factor: Node, matrix: Node) -> Node:
    if matrix.kind not in ("row", "column"):
        return node("*", factor, matrix)
    return node(matrix.kind, *(_scaled(factor, entry) for entry in matrix.args))


def _joined(kind: str, items: list[Node]) -> Node:
    return items[0] if len(items) == 1 else node(kind, *items)
