"""Normalises notation: rewrites the many ways to write an answer as plain LaTeX without typography."""

import re
import unicodedata
from collections.abc import Callable

from rl_rewards.rewards.verifier.limits import MAX_ANSWER, cached
from rl_rewards.rewards.verifier.words import (
    CHINESE_NUMBER,
    ENGLISH_NUMBER,
    HAN,
    SPOKEN,
    chinese_to_digits,
    english_to_digits,
)

# `normalize` replaces \text{m} with this mark and "m", so the lexer knows that m is a metre, not a variable.
TEXT_MARK = "\N{NO-BREAK SPACE}"
GREEK = (
    "alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lambda|mu|nu|xi|omicron|pi|rho|varsigma|"
    "sigma|tau|upsilon|phi|chi|psi|omega"
)

Replacement = str | Callable[[re.Match[str]], str]
Rewrite = tuple[str, re.Pattern[str], Replacement]


def _compile_rules(*rules: tuple[str, str, Replacement]) -> list[Rewrite]:
    """Compile rules of (cue, pattern, replacement). A pattern is only tried on text that holds its cue."""
    return [(cue, re.compile(pattern), replacement) for cue, pattern, replacement in rules]


def _flatten_equations(environment: re.Match[str]) -> str:
    """Join the rows of an `align` or `cases` with commas. A row that starts with "=" continues the last."""
    rows = environment[2].replace("&", "").strip().removesuffix("\\\\")
    return re.sub(r"\\\\(?=\s*=)", "", rows).replace("\\\\", ",")


# These rules run before Unicode normalisation (NFKC), which would turn 2³ into 23 and 1½ into 11/2.
_BEFORE_NFKC = _compile_rules(
    ("", "[⁰¹²³⁴-⁹]{1,9}⁄[₀-₉]+|[¼-¾⅐-⅞]", r" \g<0> "),  # 1½
    ("", "[⁰¹²³⁴-⁹⁺⁻ⁿˣ]+(?![⁰¹²³⁴-⁹]{0,9}⁄)", r"^{\g<0>}"),  # x²
    ("", "(?<![⁄₀-₉])[₀-₉ₙ]+", r"_{\g<0>}"),  # x₁
    ("", "(?<=[①-⑳])(?=[①-⑳])", ","),  # ①③ is a list.
    ("", "(?:\\d[\u0304\u0305])+", lambda digits: rf"\overline{{{digits[0][::2]}}}"),  # overlined digits
    ("", "[º˚]", "°"),
    ("ℝ", "ℝ", r"\\reals "),
)
_UNICODE_COMMANDS = {"≤⩽≦": "le", "≥⩾≧": "ge", "≠": "ne", "≈": "approx", "±": "pm", "∓": "mp", "∞": "infty"}
_UNICODE_COMMANDS |= {"√": "sqrt", "∪": "cup", "∩": "cap", "∈": "in", "∅": "emptyset", "∖": "setminus"}
_UNICODE_COMMANDS |= {"⌊": "lfloor", "⌋": "rfloor", "⌈": "lceil", "⌉": "rceil", "∀": "forall", "∃": "exists"}
_UNICODE_COMMANDS |= {"∉": "notin", "∠": "angle", "△": "triangle", "Δ": "Delta", "Ω": "Omega"}
_UNICODE_COMMANDS |= {chr(ord("α") + n): name for n, name in enumerate(GREEK.split("|"))}
_UNICODE_SIGNS = {"−–—‐": "-", "×·⋅∙∗": "*", "÷∕": "/", "∶": ":", "、": ",", "。": ".", "⟨": "(", "⟩": ")"}
_UNICODE_SIGNS |= {"‘’′": "'", "“”": '"', "∛": r"\sqrt[3]", "\u200b\u200c\u200d\u2060\ufeff": ""}
_UNICODE_SIGNS |= {signs: rf"\{command} " for signs, command in _UNICODE_COMMANDS.items()}
_TO_ASCII = {ord(sign): written for signs, written in _UNICODE_SIGNS.items() for sign in signs}
_AFTER_NFKC = _compile_rules(
    ("⁄", r"(\d{1,9})⁄(\d+)", r"\\frac{\1}{\2}"),
    (
        "",
        rf"(?:^|(?<=^负)|(?<=分之)){CHINESE_NUMBER}(?=$|分之|[万亿个])",
        lambda spelled: chinese_to_digits(spelled[0]),
    ),
    ("分之", r"(\d{1,9})分之(\d+)", r"\\frac{\2}{\1}"),  # 3分之2 is 2/3.
    ("根号", "根号", r"\\sqrt "),
    ("", "^(?:无(?:实数)?解|空集)", r"\\emptyset "),
    ("负", r"^负(?=[\d\\])", "-"),
    ("度", r"(?<=\d)\s*度", "°"),
    ("或", "或者?", " or "),
    ("", "[和且]", " and "),
)

# In a file that did not double its backslashes, \frac has become a form feed and "rac".
_MANGLED_COMMAND = re.compile("\f(?=rac)|\t(?=imes|heta|ext\\{)|\b(?=egin|inom|eta)|\r(?=ight)")
_ESCAPE_LETTERS = {"\f": "f", "\t": "t", "\b": "b", "\r": "r"}
# \text{...}, \mathbf{...} and the like, with at most one level of braces inside
_FONT_COMMAND = re.compile(
    r"\\(?:text(?:bf|it|rm|normal|sf|tt|up)?|math(?:rm|bf|it|sf|tt|cal)|[mhf]box|operatorname|emph|"
    r"boldsymbol|bm|boxed|underline)\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
)
# Each command, and the other commands that mean the same.
_ALIASES = {
    "frac": "dfrac tfrac cfrac nicefrac sfrac",
    "binom": "dbinom tbinom",
    "le": "leq leqslant leqq",
    "ge": "geq geqslant geqq",
    "ne": "neq",
    "emptyset": "varnothing empty",
    "setminus": "backslash",
    "overline": "bar",
    "vec": "overrightarrow",
    "phi": "varphi",
    "epsilon": "varepsilon",
    "$": "textdollar",
}
# Each plain spelling, and the commands that it replaces.
_PLAIN_SPELLINGS = {
    "": "left right big Big bigg Bigg bigl bigr Bigl Bigr biggl biggr displaystyle textstyle rm bf",
    " ": "quad qquad space",
    "i": "imath",
    "Å": "AA",
    "\\\\": "cr",
    "*": "times cdot ast",
    "/": "div",
    "|": "mid vert lvert rvert",
    "<": "lt",
    ">": "gt",
    "(": "langle",
    ")": "rangle",
    ":": "colon",
    "°": "degree textdegree",
    "...": "ldots dots cdots",
    r"\{": "lbrace",
    r"\}": "rbrace",
    " or ": "lor vee",
    " and ": "land wedge",
} | {rf"\{command}": aliases for command, aliases in _ALIASES.items()}
_REPLACEMENTS = {
    rf"\{name}": written for written, names in _PLAIN_SPELLINGS.items() for name in names.split()
}
_REPLACEMENTS |= dict.fromkeys((r"\,", r"\;", r"\:", "\\ ", "~"), " ")
_REPLACEMENTS |= dict.fromkeys((r"\!", r"\(", r"\)", r"\[", r"\]", "$", "`"), "")
_REPLACEMENTS |= {r"\%": "%", "<=": r"\le ", ">=": r"\ge ", "+/-": r"\pm ", " != ": r"\ne "}

_SPOKEN = re.compile(rf"(?<![a-z\\])(?:{'|'.join(f'({words})' for words in SPOKEN)})\b", re.I | re.A)
_SPOKEN_NOTATION = ["", *SPOKEN.values()]  # by the number of the group that matched

# These rules run in order. A comment gives an example of the text that the next rule rewrites.
_REWRITES = _compile_rules(
    # --- Typography ---
    # \\frac, escaped twice
    ("\\\\", r"\\\\(?=(?:d?frac|sqrt|pi|left|right|bigg?|infty|cdot|times)\b)(?!.*\\end)", r"\\"),
    # $5, where a lone dollar sign is money
    ("$", r"^([^$]*)(?<!\\)\$(?=[\d.][^$]*$)", r"\1\\$"),
    # USD 5
    ("US", r"^\s*US(?:D|\\\$)\s*", r"\\$"),
    # \right. and \color{red}
    ("\\", r"\\(?:(?:left|right)\.|(?:text)?color\{\w+\})", ""),
    # 1,\!000
    (r"\!", r"(?<=\d), ?\\! ?(?=\d{3}(?!\d))", ""),
    # \\[2pt]
    (r"\\[", r"\\\\\[[\d.]+(?:pt|mm|e[xm])\]", r"\\\\"),
    # \begin{cases} x = 1 \\ y = 2 \end{cases}
    (
        r"\begin",
        r"\\begin\{(cases|align(?:ed|\*?))\}((?:[^&,]|&(?=\s?=)){1,600}?)\\end\{\1\}",
        _flatten_equations,
    ),
    # x = 1 \quad y = 2
    ("\\", r"(?<=[\d}])\s*(?:\\q?quad|\\\\)(?=\s*[a-z](?:_\S{1,4})? ?=)", ","),
    # \dfrac, \leq, <= and all else in _REPLACEMENTS
    ("", r"\\[a-zA-Z]+|\\.|[$~`]|[<>]=|\+/-| != ", lambda found: _REPLACEMENTS.get(found[0], found[0])),
    # 2**3
    ("**", r"\*\*(?:(?<=[\w)]..)(?=[\w(-])|(?<=[\w)] ..) (?=[\w(-]))", "^"),
    # **bold**, and the "!" of "Paris!"
    ("", r"\*\*|^ +|!(?<=[a-zA-Z][a-z]{2}!)\s*$", ""),
    # ["A", "D"]
    ("[", r"^\[\s*([\"'].*[\"'])\s*\]$", lambda printed: re.sub("[\"']", "", printed[1])),
    # 5 T-shirts and 5 M&Ms, whose first letters are not variables or units
    ("", r"(?<=\d)(\s+)[A-Za-z](?:-(?=[a-z]{4})|\\?&(?=[A-Z]s))", r"\1x"),
    # x<sup>2</sup>
    ("<su", r"<su([pb])>(.{1,20}?)</su.>", lambda tag: f"{'^' if tag[1] == 'p' else '_'}{{{tag[2]}}}"),
    # --- Numbers and units ---
    # 1{,}000
    ("{,}", r"\{,\}(?=\d{3}(?!\d))", ","),
    # 0{,}5
    ("{,}", r"\{,\}", "."),
    # 4{:}30
    ("{:}", r"\{:\}", ":"),
    # (101)_2
    (")_", r"\((\d+)\)(?=_)", r"\1"),
    # 1/2 (or 0.5)
    ("or", r"\(\s*or\b([^()]{1,80})\)\s*$", r" or \1"),
    # 1/3 (about 0.33)
    ("(", r"\((?:approximately|about|\\approx)([^()]{1,40})\)\s*$", r"\\approx \1"),
    # 3 x 10^8 and 3 x 4
    ("", r"(\d)(?: ?[xX] ?(?=10\s*\^)| x (?=\d))", r"\1*"),
    # 30^{\circ}
    ("", r"(?:\{\})?\^\s*(?:\{\s*(?:\\circ|°)\s*\}|\\circ|°)|\\circ\b", "°"),
    # 30°15'
    ("°", r"°(?<=\d°) ?([0-5]?\d)'$", r" \1/60°"),
    # 12 (cm)
    ("(", rf"\((?:(?<={TEXT_MARK}\()([a-z/]+)|([ckm]m|kg|[{HAN}]+))\)\s*$", rf"{TEXT_MARK}\1\2"),
    # \frac{\text{m}}{\text{s}^2}
    (r"\frac", rf"\\frac\{{({TEXT_MARK}[a-zA-Z]+ )\}}\{{({TEXT_MARK}[a-zA-Z]+ (?:\^\d)?)\}}$", r"\1/\2"),
    # 5 \text{\frac{m}{s}}
    (r"\frac", rf"{TEXT_MARK}\\frac\{{([a-zA-Z]+)\}}\{{([a-zA-Z]+(?:\^\d)?)\}}\s*$", rf"{TEXT_MARK}\1/\2"),
    # 5 \mu m
    (r"\mu", r"\\mu\s+(?=(?:[mgsACFLT]|mol)\b)", f"{TEXT_MARK}u"),
    # 5 \text{k}\Omega
    (r"\Omega", rf"(?:{TEXT_MARK}([kM]) ?|(?<=[\d\s]))\\Omega\s*$", r" \1ohm"),
    # --- Functions, points and matrices ---
    # {1 \over 2}
    (r"\over", r"(?:\{|^)([^{}=]{1,80})\\over(?![a-z])([^{}]{1,80})(?:\}|$)", r"\\frac{\1}{\2}"),
    # {5 \choose 2}
    (r"\choose", r"\{([^{}]{1,80})\\choose\b([^{}]{1,80})\}", r"\\binom{\1}{\2}"),
    # C_5^2
    ("C_", r"C_\{?(\d+|\d?n(?:[-+]\d)?)\}?\^(?:\{(\d+|[kn])\}|([\dkn]))", r"\\binom{\1}{\2\3}"),
    # \frac{dy}{dx} = 2x
    (r"\frac", r"\\frac\{\s*d\s*([a-z])\}\{\s*d\s*[xt]\}(?= ?=)", r"\1'"),
    # |AB| = 5
    ("|", r"^\|\s*([A-Z]{2})\s*\|(?=\s*=)", r"\1"),
    # f^{-1}(x) = 2x, where the left side is only a name
    ("=", r"^(?:[fgh]\^\{-1\}|\(f ?° ?g\))(?=\([a-z]\) ?=)", "f_0"),
    # \vec{a}
    (r"\vec", r"\\vec ?(?:\{ ?([a-z]) ?\}|([a-z]))", r" \1\2"),
    # (1, 2)^T
    (")^", r"^(\([^()]*,[^()]*\))\^\{?\s*(?:T|\\top)\s*\}?$", r"\1"),
    # \frac12
    ("\\", r"\\(frac|binom)\s*(\d)", r"\\\1{\2}"),
    # log2(8)
    ("log", r"log(?<!\\log)(2|10)\(", r"log_{\1}("),
    # P(1, 2), a point with its name
    ("(", r"^[A-Z] ?(?=\([^,]*,[^=]*$)", ""),
    # \begin{pmatrix}
    (r"\begin", r"\\begin\s*\{(?:[pbB]?matrix|smallmatrix|array\}\s*\{[lcr| ]*)\}", r"\\begin "),
    # \end{pmatrix}
    ("end", r"\\(?:\\\s*\\)?end\s*\{(?:[pbB]?matrix|smallmatrix|array)\}", r"\\end "),
    # --- Sets ---
    # (0, 1) U (2, 3)
    ("U", r"([)\]]) ?U ?(?=[(\[])", r"\1\\cup "),
    # \mathbb{R}
    (
        r"\mathbb",
        r"\\mathbb\s*\{?\s*([A-Z])(?:\s*\})?",
        lambda name: r"\reals " if name[1] == "R" else name[1],
    ),
    # \{x | x > 1\}, of which only the condition is kept
    (r"\{", r"\\\{\s*[a-z]\s*(?:\\in\s*(?:\\reals|R)\s*)?[|:]", r"\\{"),
    # --- Text that adds nothing to the answer ---
    # The left sides of (x, y) \in \{...\} and A \cap B = ...
    ("\\", r"^(?:\([a-z, ]+\) ?\\in ?(?=\\\{)|[A-Z] ?\\c[au]p ?[A-Z] ?=)", ""),
    # k\pi, k \in Z
    (r"\in", r"[,(]\s*(?:where\s+)?(?:[kn]\s*\\in\s*Z|n\s*\\in\s*N\s*(?:[_^]\{?[*+]\}?)?)\s*\)?$", ""),
    # 2^n for n \ge 1
    (r"\ge", r"^([^,n]*\bn\b[^,]*?)(?:[,(]|\bfor)\s*n ?\\ge ?1\)?$", r"\1"),
    # f(x) = x for all x
    ("for", r"for (?:all|every|any|each) [a-z\s,]{1,40}?(?:\\in\s*[^\s,]+\s*)?(?=\.?$|,\s*and\b)", ""),
    # Answer: about 5
    ("", r"(?i)^[\s\"]*(?:(?:answer:|about|approximately|exactly|\\approx|\\sim\b|=|约)\s*)?", ""),
    # 48 (B), which becomes (B) 48
    ("(", r"^([-\d\\][^()]*?[\d}°%])\s+(\([A-E]\))\s*$", r"\2 \1"),
    # 1/2 \#\# 0.5, GAOKAO-Bench's way to give two forms of one answer
    (r"\#", r"\\# ?\\#", "="),
)
_ENGLISH_NUMBER = re.compile(rf"(?ia)(?<![a-z\\]){ENGLISH_NUMBER}")
_ALREADY_NORMAL = re.compile(r"-?[0-9]+(?:[./][0-9]+)?|[A-J]|\([A-J]\)|\\frac\{[0-9]+\}\{[0-9]+\}")
_WORD = re.compile(r"(?<![\\a-zA-Z])[^\W\d_]{2,}")

_SYNONYMS = {"true": "yes", "false": "no", "是": "yes", "否": "no", "正确": "yes", "错误": "no"}
_SYNONYMS |= {"对": "yes", "错": "no", "是的": "yes", "dne": "doesnotexist", "不存在": "doesnotexist"}
_LOOKS_LIKE_FORMULA = re.compile(r"[\\=+^<>(]|\d ?- ?\d")
# A leading article, and punctuation that is not part of a number
_IGNORED_IN_WORDS = re.compile(
    r"^(?:the|an?) (?=[a-z]{2})|(?<=[a-zA-Z])[-!]|(?<=\d)-(?=[a-z])|[.,](?!\d)|['\"_]"
)
_IGNORED_SPACE = re.compile(r"(?<![\d\s])\s+|\s+(?![\d\s])")  # A space only matters between two digits.


@cached
def normalize(text: str) -> str:
    """Return the text as plain LaTeX, which is what the lexer reads."""
    if _ALREADY_NORMAL.fullmatch(text):
        return text
    if not text.isprintable():
        text = _MANGLED_COMMAND.sub(lambda escape: "\\" + _ESCAPE_LETTERS[escape[0]], text)
    if not text.isascii():
        text = _rewrite(text, _BEFORE_NFKC)
        text = unicodedata.normalize("NFKC", text)
        if len(text) > MAX_ANSWER:  # NFKC can turn one character into 18.
            return text
        text = _rewrite(text.translate(_TO_ASCII), _AFTER_NFKC)
    text = " ".join(text.split())
    for _ in range(min(3, text.count("{"))):  # Font commands may be nested.
        text = _FONT_COMMAND.sub(lambda font: f"{TEXT_MARK}{font[1].strip(' ~')} ", text)
    if _WORD.search(text):
        text = _SPOKEN.sub(lambda spoken: _SPOKEN_NOTATION[spoken.lastindex or 0], text)
        text = _ENGLISH_NUMBER.sub(lambda spelled: english_to_digits(spelled[0]), text)
    text = _rewrite(text, _REWRITES).rstrip(f' {TEXT_MARK}",;')
    if text.endswith(".."):  # The dots of 0.333... are not a full stop.
        return text
    return text.removesuffix(".").rstrip(f' {TEXT_MARK}",')


@cached
def canonical_text(text: str) -> str:
    """Return the form in which words, and mathematics that cannot be parsed, are compared as text."""
    if len(text) > MAX_ANSWER or len(normalize(text)) > MAX_ANSWER:
        return text.strip()
    text = " ".join(normalize(text).split())
    text = re.sub(r"([_^])\{(\w)\}", r"\1\2", text)  # x^{2} is x^2.
    if _LOOKS_LIKE_FORMULA.search(text):  # In a formula, x differs from X and every sign counts.
        text = _WORD.sub(lambda word: word[0].casefold(), text)
    else:
        text = _IGNORED_IN_WORDS.sub("", text.casefold())
    text = _IGNORED_SPACE.sub("", text)
    return _SYNONYMS.get(text, text)


def _rewrite(text: str, rules: list[Rewrite]) -> str:
    for cue, pattern, replacement in rules:
        if cue in text and pattern.search(text):  # A failed search costs far less than a failed sub.
            text = pattern.sub(replacement, text)
    return text
