"""Many ways to write the same thing, brought to one: plain LaTeX without its typography."""

import re
import unicodedata
from collections.abc import Callable

from rl_rewards.rewards.verifier.limits import MAX_ANSWER, cached
from rl_rewards.rewards.verifier.words import (
    HAN,
    HAN_NUMBER,
    SPELLED_NUMBER,
    SPOKEN,
    han_in_digits,
    in_digits,
)

TEXT = "\N{NO-BREAK SPACE}"  # left before what was in \text{}, where "m" is a metre and no variable
GREEK = (
    "alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lambda|mu|nu|xi|omicron|pi|rho|varsigma|"
    "sigma|tau|upsilon|phi|chi|psi|omega"
)

Replacement = str | Callable[[re.Match[str]], str]
Rewrite = tuple[str, re.Pattern[str], Replacement]


def _compiled(*rules: tuple[str, str, Replacement]) -> list[Rewrite]:
    """A rule starts with a cue: text without which its pattern is not even tried."""
    return [(cue, re.compile(pattern), replacement) for cue, pattern, replacement in rules]


def _equations(environment: re.Match[str]) -> str:
    """Its rows as a list, or as a chain where a row starts with "="."""
    rows = environment[2].replace("&", "").strip().removesuffix("\\\\")
    return re.sub(r"\\\\(?=\s*=)", "", rows).replace("\\\\", ",")


# Before NFKC, which would make 2³ into 23 and 1½ into 11/2.
_RAISED_AND_JOINED = _compiled(
    ("", "[⁰¹²³⁴-⁹]{1,9}⁄[₀-₉]+|[¼-¾⅐-⅞]", r" \g<0> "),
    ("", "[⁰¹²³⁴-⁹⁺⁻ⁿˣ]+(?![⁰¹²³⁴-⁹]{0,9}⁄)", r"^{\g<0>}"),
    ("", "(?<![⁄₀-₉])[₀-₉ₙ]+", r"_{\g<0>}"),
    ("", "(?<=[①-⑳])(?=[①-⑳])", ","),
    ("", "(?:\\d[\u0304\u0305])+", lambda digits: rf"\overline{{{digits[0][::2]}}}"),
    ("", "[º˚]", "°"),
    ("ℝ", "ℝ", r"\\reals "),
)
_COMMANDS = {"≤⩽≦": "le", "≥⩾≧": "ge", "≠": "ne", "≈": "approx", "±": "pm", "∓": "mp", "∞": "infty"}
_COMMANDS |= {"√": "sqrt", "∪": "cup", "∩": "cap", "∈": "in", "∅": "emptyset", "∖": "setminus"}
_COMMANDS |= {"⌊": "lfloor", "⌋": "rfloor", "⌈": "lceil", "⌉": "rceil", "∀": "forall", "∃": "exists"}
_COMMANDS |= {"∉": "notin", "∠": "angle", "△": "triangle", "Δ": "Delta", "Ω": "Omega"}
_COMMANDS |= {chr(ord("α") + n): name for n, name in enumerate(GREEK.split("|"))}
_SIGNS = {"−–—‐": "-", "×·⋅∙∗": "*", "÷∕": "/", "∶": ":", "、": ",", "。": ".", "⟨": "(", "⟩": ")"}
_SIGNS |= {"‘’′": "'", "“”": '"', "∛": r"\sqrt[3]", "\u200b\u200c\u200d\u2060\ufeff": ""}
_SIGNS |= {signs: rf"\{command} " for signs, command in _COMMANDS.items()}
_TO_ASCII = {ord(sign): written for signs, written in _SIGNS.items() for sign in signs}
_AFTER_NFKC = _compiled(
    ("⁄", r"(\d{1,9})⁄(\d+)", r"\\frac{\1}{\2}"),
    (
        "",
        rf"(?:^|(?<=^负)|(?<=分之)){HAN_NUMBER}(?=$|分之|[万亿个])",
        lambda spelled: han_in_digits(spelled[0]),
    ),
    ("分之", r"(\d{1,9})分之(\d+)", r"\\frac{\2}{\1}"),
    ("根号", "根号", r"\\sqrt "),
    ("", "^(?:无(?:实数)?解|空集)", r"\\emptyset "),
    ("负", r"^负(?=[\d\\])", "-"),
    ("度", r"(?<=\d)\s*度", "°"),
    ("或", "或者?", " or "),
    ("", "[和且]", " and "),
)

# What is left of \frac or \times in a file that was written without doubling its backslashes.
_MISREAD_ESCAPE = re.compile("\f(?=rac)|\t(?=imes|heta|ext\\{)|\b(?=egin|inom|eta)|\r(?=ight)")
_ESCAPES = {"\f": "f", "\t": "t", "\b": "b", "\r": "r"}
_FONT = re.compile(
    r"\\(?:text(?:bf|it|rm|normal|sf|tt|up)?|math(?:rm|bf|it|sf|tt|cal)|[mhf]box|operatorname|emph|"
    r"boldsymbol|bm|boxed|underline)\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
)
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
_PLAIN = {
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
_RESPELLED = {rf"\{name}": written for written, names in _PLAIN.items() for name in names.split()}
_RESPELLED |= dict.fromkeys((r"\,", r"\;", r"\:", "\\ ", "~"), " ")
_RESPELLED |= dict.fromkeys((r"\!", r"\(", r"\)", r"\[", r"\]", "$", "`"), "")
_RESPELLED |= {r"\%": "%", "<=": r"\le ", ">=": r"\ge ", "+/-": r"\pm ", " != ": r"\ne "}

_SPOKEN = re.compile(rf"(?<![a-z\\])(?:{'|'.join(f'({words})' for words in SPOKEN)})\b", re.I | re.A)
_WRITTEN = ["", *SPOKEN.values()]
_REWRITES = _compiled(
    # Typography
    (
        "\\\\",
        r"\\\\(?=(?:d?frac|sqrt|pi|left|right|bigg?|infty|cdot|times)\b)(?!.*\\end)",
        r"\\",
    ),  # escaped twice
    ("$", r"^([^$]*)(?<!\\)\$(?=[\d.][^$]*$)", r"\1\\$"),  # a lone dollar sign is money
    ("US", r"^\s*US(?:D|\\\$)\s*", r"\\$"),
    ("\\", r"\\(?:(?:left|right)\.|(?:text)?color\{\w+\})", ""),
    (r"\!", r"(?<=\d), ?\\! ?(?=\d{3}(?!\d))", ""),
    (r"\\[", r"\\\\\[[\d.]+(?:pt|mm|e[xm])\]", r"\\\\"),
    (r"\begin", r"\\begin\{(cases|align(?:ed|\*?))\}((?:[^&,]|&(?=\s?=)){1,600}?)\\end\{\1\}", _equations),
    ("\\", r"(?<=[\d}])\s*(?:\\q?quad|\\\\)(?=\s*[a-z](?:_\S{1,4})? ?=)", ","),  # x = 1 \quad y = 2
    ("", r"\\[a-zA-Z]+|\\.|[$~`]|[<>]=|\+/-| != ", lambda found: _RESPELLED.get(found[0], found[0])),
    ("**", r"\*\*(?:(?<=[\w)]..)(?=[\w(-])|(?<=[\w)] ..) (?=[\w(-]))", "^"),
    ("", r"\*\*|^ +|!(?<=[a-zA-Z][a-z]{2}!)\s*$", ""),
    ("[", r"^\[\s*([\"'].*[\"'])\s*\]$", lambda printed: re.sub("[\"']", "", printed[1])),  # ["A", "D"]
    ("", r"(?<=\d)(\s+)[A-Za-z](?:-(?=[a-z]{4})|\\?&(?=[A-Z]s))", r"\1x"),  # T-shirts and M&Ms are nouns
    ("<su", r"<su([pb])>(.{1,20}?)</su.>", lambda tag: f"{'^' if tag[1] == 'p' else '_'}{{{tag[2]}}}"),
    # Numbers and units
    ("{,}", r"\{,\}(?=\d{3}(?!\d))", ","),
    ("{,}", r"\{,\}", "."),
    ("{:}", r"\{:\}", ":"),
    (")_", r"\((\d+)\)(?=_)", r"\1"),
    ("or", r"\(\s*or\b([^()]{1,80})\)\s*$", r" or \1"),
    ("(", r"\((?:approximately|about|\\approx)([^()]{1,40})\)\s*$", r"\\approx \1"),
    ("", r"(\d)(?: ?[xX] ?(?=10\s*\^)| x (?=\d))", r"\1*"),
    ("", r"(?:\{\})?\^\s*(?:\{\s*(?:\\circ|°)\s*\}|\\circ|°)|\\circ\b", "°"),
    ("°", r"°(?<=\d°) ?([0-5]?\d)'$", r" \1/60°"),
    ("(", rf"\((?:(?<={TEXT}\()([a-z/]+)|([ckm]m|kg|[{HAN}]+))\)\s*$", rf"{TEXT}\1\2"),  # 12 (cm)
    (r"\frac", rf"\\frac\{{({TEXT}[a-zA-Z]+ )\}}\{{({TEXT}[a-zA-Z]+ (?:\^\d)?)\}}$", r"\1/\2"),
    (r"\frac", rf"{TEXT}\\frac\{{([a-zA-Z]+)\}}\{{([a-zA-Z]+(?:\^\d)?)\}}\s*$", rf"{TEXT}\1/\2"),
    (r"\mu", r"\\mu\s+(?=(?:[mgsACFLT]|mol)\b)", f"{TEXT}u"),
    (r"\Omega", rf"(?:{TEXT}([kM]) ?|(?<=[\d\s]))\\Omega\s*$", r" \1ohm"),
    # Functions, points and matrices
    (r"\over", r"(?:\{|^)([^{}=]{1,80})\\over(?![a-z])([^{}]{1,80})(?:\}|$)", r"\\frac{\1}{\2}"),
    (r"\choose", r"\{([^{}]{1,80})\\choose\b([^{}]{1,80})\}", r"\\binom{\1}{\2}"),
    ("C_", r"C_\{?(\d+|\d?n(?:[-+]\d)?)\}?\^(?:\{(\d+|[kn])\}|([\dkn]))", r"\\binom{\1}{\2\3}"),
    (r"\frac", r"\\frac\{\s*d\s*([a-z])\}\{\s*d\s*[xt]\}(?= ?=)", r"\1'"),
    ("|", r"^\|\s*([A-Z]{2})\s*\|(?=\s*=)", r"\1"),  # a length
    ("=", r"^(?:[fgh]\^\{-1\}|\(f ?° ?g\))(?=\([a-z]\) ?=)", "f_0"),  # only a name
    (r"\vec", r"\\vec ?(?:\{ ?([a-z]) ?\}|([a-z]))", r" \1\2"),  # as if it were bold
    (")^", r"^(\([^()]*,[^()]*\))\^\{?\s*(?:T|\\top)\s*\}?$", r"\1"),
    ("\\", r"\\(frac|binom)\s*(\d)", r"\\\1{\2}"),
    ("log", r"log(?<!\\log)(2|10)\(", r"log_{\1}("),
    ("(", r"^[A-Z] ?(?=\([^,]*,[^=]*$)", ""),  # the point P(1, 2)
    (r"\begin", r"\\begin\s*\{(?:[pbB]?matrix|smallmatrix|array\}\s*\{[lcr| ]*)\}", r"\\begin "),
    ("end", r"\\(?:\\\s*\\)?end\s*\{(?:[pbB]?matrix|smallmatrix|array)\}", r"\\end "),
    # Sets
    ("U", r"([)\]]) ?U ?(?=[(\[])", r"\1\\cup "),
    (
        r"\mathbb",
        r"\\mathbb\s*\{?\s*([A-Z])(?:\s*\})?",
        lambda name: r"\reals " if name[1] == "R" else name[1],
    ),
    (r"\{", r"\\\{\s*[a-z]\s*(?:\\in\s*(?:\\reals|R)\s*)?[|:]", r"\\{"),  # {x | x > 1} is its condition
    # What goes without saying
    ("\\", r"^(?:\([a-z, ]+\) ?\\in ?(?=\\\{)|[A-Z] ?\\c[au]p ?[A-Z] ?=)", ""),
    (r"\in", r"[,(]\s*(?:where\s+)?(?:[kn]\s*\\in\s*Z|n\s*\\in\s*N\s*(?:[_^]\{?[*+]\}?)?)\s*\)?$", ""),
    (r"\ge", r"^([^,n]*\bn\b[^,]*?)(?:[,(]|\bfor)\s*n ?\\ge ?1\)?$", r"\1"),
    ("for", r"for (?:all|every|any|each) [a-z\s,]{1,40}?(?:\\in\s*[^\s,]+\s*)?(?=\.?$|,\s*and\b)", ""),
    ("", r"(?i)^[\s\"]*(?:(?:answer:|about|approximately|exactly|\\approx|\\sim\b|=|约)\s*)?", ""),
    ("(", r"^([-\d\\][^()]*?[\d}°%])\s+(\([A-E]\))\s*$", r"\2 \1"),  # an option's value, then its letter
    (r"\#", r"\\# ?\\#", "="),  # between two forms of one answer, in GAOKAO-Bench
)
_SPELLED = re.compile(rf"(?ia)(?<![a-z\\]){SPELLED_NUMBER}")
_PLAIN_ALREADY = re.compile(r"-?[0-9]+(?:[./][0-9]+)?|[A-J]|\([A-J]\)|\\frac\{[0-9]+\}\{[0-9]+\}")
_WORD = re.compile(r"(?<![\\a-zA-Z])[^\W\d_]{2,}")


@cached
def normalize(text: str) -> str:
    if _PLAIN_ALREADY.fullmatch(text):
        return text
    if not text.isprintable():
        text = _MISREAD_ESCAPE.sub(lambda escape: f"\\{_ESCAPES[escape[0]]}", text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _rewrite(text, _RAISED_AND_JOINED))
        if len(text) > MAX_ANSWER:  # one character can become 18
            return text
        text = _rewrite(text.translate(_TO_ASCII), _AFTER_NFKC)
    text = " ".join(text.split())
    for _ in range(min(3, text.count("{"))):  # fonts within fonts
        text = _FONT.sub(lambda font: f"{TEXT}{font[1].strip(' ~')} ", text)
    if _WORD.search(text):
        text = _SPOKEN.sub(lambda spoken: _WRITTEN[spoken.lastindex or 0], text)
        text = _SPELLED.sub(lambda spelled: in_digits(spelled[0]), text)
    text = _rewrite(text, _REWRITES).rstrip(f' {TEXT}",;')
    return text if text.endswith("..") else text.removesuffix(".").rstrip(f' {TEXT}",')


_SAME_WORD = {"true": "yes", "false": "no", "是": "yes", "否": "no", "正确": "yes", "错误": "no"}
_SAME_WORD |= {"对": "yes", "错": "no", "是的": "yes", "dne": "doesnotexist", "不存在": "doesnotexist"}
_FORMULA = re.compile(r"[\\=+^<>(]|\d ?- ?\d")
_PUNCTUATION = re.compile(r"^(?:the|an?) (?=[a-z]{2})|(?<=[a-zA-Z])[-!]|(?<=\d)-(?=[a-z])|[.,](?!\d)|['\"_]")
_SPACE = re.compile(r"(?<![\d\s])\s+|\s+(?![\d\s])")  # between two digits, it matters


@cached
def as_text(text: str) -> str:
    """What is left to compare of words, or of mathematics outside the grammar."""
    if len(text) > MAX_ANSWER or len(normalize(text)) > MAX_ANSWER:
        return text.strip()
    text = re.sub(r"([_^])\{(\w)\}", r"\1\2", " ".join(normalize(text).split()))
    if _FORMULA.search(text):  # x is not X there, and every sign counts
        text = _WORD.sub(lambda word: word[0].casefold(), text)
    else:
        text = _PUNCTUATION.sub("", text.casefold())
    text = _SPACE.sub("", text)
    return _SAME_WORD.get(text, text)


def _rewrite(text: str, rules: list[Rewrite]) -> str:
    for cue, pattern, replacement in rules:
        if cue in text and pattern.search(text):  # far cheaper than a sub that finds nothing
            text = pattern.sub(replacement, text)
    return text
