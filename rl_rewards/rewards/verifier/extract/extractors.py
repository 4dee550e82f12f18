"""The ways in which a reply marks its answer. To add one, add an entry to `EXTRACTORS`."""

import re
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from itertools import islice
from typing import NamedTuple

import regex

from rl_rewards.rewards.verifier.extract.spans import NOUNS, Reply, Span, is_at_end, sentence_end, value_at
from rl_rewards.rewards.verifier.extract.statement import stated_results
from rl_rewards.rewards.verifier.limits import MAX_ANSWER, MAX_MARKERS, MAX_SHORT_TEXT, MAX_TOKENS
from rl_rewards.rewards.verifier.parse.notation import GREEK, normalize
from rl_rewards.rewards.verifier.parse.units import parse_unit
from rl_rewards.rewards.verifier.words import FUNCTION, SCALES

CUT_OFF = "\0cut off"  # stands for the answer of a box or a tag that never closes


class Rank(IntEnum):
    """How explicitly a reply marks a value as its answer. The lowest rank is the most explicit."""

    ENCLOSED = 0  # in a box or in tags
    LABELLED = 1  # after words such as "the answer is"
    EMPHASISED = 2  # in bold, or alone on the first line
    UNMARKED = 3  # only stated at the end


class Extractor(NamedTuple):
    name: str  # ends the score's reason
    rank: Rank
    cues: tuple[str, ...]  # `read` is called wherever a cue occurs. With no cues, it is called once.
    read: Callable[[Reply, int], list[Span]]
    max_cues: int = MAX_MARKERS  # counted from the end

    def find(self, reply: Reply, start: int) -> list[Span]:
        """Return this extractor's candidates from `start` onwards, in order."""
        text = reply.text
        positions = [] if self.cues else [start]
        for cue in self.cues:  # On long text, str.rfind is several times as fast as a regular expression.
            if cue[0] not in text:  # A search for one character is faster still.
                continue
            position = len(text)
            for _ in range(self.max_cues):
                position = text.rfind(cue, start, position)
                if position < 0:
                    break
                positions.append(position)
        if not positions:
            return []

        found: list[Span] = []
        for position in sorted(positions)[-self.max_cues :]:
            if found and position < found[-1].end:
                continue  # This cue is inside the last candidate.
            for span in self.read(reply, position):
                found.append(Span(span.start, span.end, span.answer, span.kind, self.name))
        return found


_BOX = re.compile(r"(?:boxed|fbox)\s{0,9}\{|(?<=\\)boxed(?:$| ([^\s$]+))")  # \boxed{, or \boxed 7
_BRACE = re.compile(r"\\.|[{}]")  # An escaped brace is matched with its backslash, so it is not counted.
# A sign or a coefficient that ends just before a box: "$-", "= 2", "(\pm ", "is negative "
_FACTOR_BEFORE_BOX = re.compile(r"(?:[$(]|= )(-|-?\d+|±|\\p[im] ?)$|\bis (?:negative|minus) \$?$")
# The rest of a box's formula, such as "\pi", "^2" or " + 1", unless the formula goes on to an equals sign
_FORMULA_AFTER_BOX = regex.compile(
    rf"(?:\$(?=[π√]))?(?=(?:[ ~]|\\[ ,;!]){{0,3}}(?:\\(?:{FUNCTION}|{GREEK}|d?frac|times|cdot|pm)(?![a-z])"
    r"|[π√²³×]|[-+*/^] ?\{?(?:\d|\\(?:pi|sqrt|d?frac|boxed)|[a-z]\b(?! [a-z]{2})))"
    r"|(?![mgsh])[a-z\d](?![a-z])|\.\d|!\$)"
    r"(?:(?!\\[)\]]|[.,](?!\d)|\*\*| [a-z]{2}|\\(?:approx|text|q?quad))[^$\n=;]){1,200}+(?!=)"
)
# A unit after a value: "\text{ m}/\text{s}^2", "\%", or words outside the formula as in "$ kg"
_UNIT = regex.compile(
    r"(?P<typeset>(?:(?:[ ~/]|\\[ ,;]){0,4}\\(?:text|mathrm)\{[^{}]{1,40}\}(?:\^(?:\d|\{-?\d\}))?){1,4})"
    rf"|\$*(?:\\[)\]])?(?:(?P<percent>\\?%)|(?P<words>{NOUNS})(?![$\\]))"
)
# The "million" in "$\boxed{3}$ million"
_SCALE = re.compile(rf"(?:[ ~$]|\\[ ,;)]|\\text\{{){{0,5}}({'|'.join(SCALES)})(?![a-z-])")
# "answer is", "correct option would be", "Final Answer:", "答案是". It is matched at one of the cues below.
# The group "label" is set where a whole sentence may follow, as after a colon or a heading.
_PHRASE = regex.compile(
    r"""(?ix)
    (?: (?<!(?:this|your|wrong|incorrect|(?:check|verify)(?:ing)?\ (?:the|our|my))\ ) answers?
      | (?<=\bcorre)ct\ (?:option|choice) )
    (?: \ (?:choices?|options?|here|\d) | \ (?:to|for)\ (?:the|this|your)\ (?:question|problem) )? [*"}]*
    (?: (?P<label> \s{0,9} [:：] | \ is\ that\b
        | (?<=(?-i:A)nswer|final\ answer) (?:\ ?=|\ [-–—→]\ )       # but not a line of code
        | (?<=(?:^|\n) [#*\d. ]{0,9} (?:final\ )? answer \**) \ *\n )   # a heading
      | \ (?:is|are|(?:would|should|must|will|seems\ to)\ be)\b (?:(?:\ \w+ly)?\ not\b)? )
    | (?P<label> 答案(?:应该?|就)? (?:[】\]是为:：]|选(?!项)|\*\*)+ | 答[:：] | 故选 )
    """
)
_PHRASE_CUES = ("answer", "Answer", "ANSWER", "答", "故选", "ct option", "ct choice")
# The " has 9" of "Answer: 225 has 9 divisors", which shows that 225 is only the subject
_REST_OF_SENTENCE = re.compile(r"\** (?!because|since|as\b)(?=[a-z$\\\d])[^.\n]*\d")
# 3 + 4, $2 \times (3 + 4)$
_ARITHMETIC = re.compile(r"[$\\(-]*\d[\d.,() ]*(?:(?:[+*×÷·]|- |\\times|\\div|\\cdot)[\d.,() ]+)+[$\\)]*")
# ", which is 8." The result must be a bare number: "30 + 30, which is 1 hour" is still 60.
_STATED_RESULT = re.compile(
    r",? (?:(?:which|that) (?:is(?: equal to)?|equals|gives|makes|(?:comes|simplifies) to)|i\.e\.|so),? "
    r"(?:\$|\\\()?(-?\d+(?:[.,]\d+)*)(?:\$|\\\))?(?=\.?(?:\n|$)|\. )"
)
# **7** or \textbf{7}, but not a heading such as **Step 1:** or the power 2**3**2
_BOLD = re.compile(
    r"\*\*(?<![\w)]..)(?![\s*])([^*\n]{1,200})(?<![:：])\*\*(?![:：\d])|\\(?:text|math)bf\{([^{}]+)\}"
)
# A first line above "Explanation:" or the like
_FIRST_LINE = re.compile(r"(?i)^([^\n]{1,200})(?=\n\W{0,9}(?:explanation|reason|because|解析))")


def _tag_extractor(name: str, opening: str, closing: str) -> Extractor:
    left, right = re.escape(opening), re.escape(closing)
    tag = re.compile(rf"(?is){left}(?:((?:(?!{left}).)*?){right})?")  # The group is unset if it never closes.

    def read(reply: Reply, position: int) -> list[Span]:
        found = tag.match(reply.text, position)
        if not found:
            return []
        answer = CUT_OFF if found[1] is None else found[1].strip()
        return [Span(position, found.end(), answer, "tag")]

    return Extractor(name, Rank.ENCLOSED, (opening.lower(), opening.upper(), opening.title()), read)


def _read_box(reply: Reply, position: int) -> list[Span]:
    text = reply.text
    opening = _BOX.match(text, position)
    if not opening:
        return []
    start = position - 1 if text.endswith("\\", 0, position) else position
    if opening[1]:  # \boxed 7
        return [Span(start, opening.end(), opening[1].rstrip("."), "box")]

    depth = 1
    for brace in islice(_BRACE.finditer(text, opening.end(), opening.end() + MAX_ANSWER), MAX_TOKENS):
        if brace[0] == "{":
            depth += 1
        elif brace[0] == "}":
            depth -= 1
        if depth == 0:
            inside = text[opening.end() : brace.start()].strip()
            if "phantom" in inside:  # The box is a blank to fill in.
                return []
            box = Span(start, brace.end(), inside, "box")
            return [_with_unit(reply, box) if reply.is_reference else _with_formula(reply, box)]
    return [Span(start, opening.end(), CUT_OFF, "box")]


def _with_formula(reply: Reply, box: Span) -> Span:
    r"""Extend a box to the formula around it, because \boxed{2}\pi and -\boxed{2} are not 2."""
    text = reply.text
    factor = _FACTOR_BEFORE_BOX.search(text, max(0, box.start - 14), box.start)
    if factor:
        box = box._replace(answer=f"{factor[1] or '-'}{{{box.answer}}}")
    if is_at_end(text, box.end):
        return box
    rest = _FORMULA_AFTER_BOX.match(text, box.end)
    if rest and not re.search("[A-J]", box.answer):  # An option's letter is not part of a formula.
        return box._replace(end=rest.end(), answer=f"{{{box.answer}}}{rest[0]}")
    return _with_unit(reply, box)


def _with_unit(reply: Reply, value: Span) -> Span:
    r"""Extend a number by the unit or the scale word after it, as in "$\boxed{8}$ kg"."""
    if not value.answer[-1:].isdigit():
        return value
    scale = _SCALE.match(reply.text, value.end)
    if scale and scale[1] not in reply.question.lower():  # A question that says "million" may count in them.
        return value._replace(answer=rf"{value.answer}\text{{ {scale[1]}}}")
    found = _UNIT.match(reply.text, value.end, value.end + 200)
    if not found:
        return value
    if found["percent"]:
        return value._replace(answer=value.answer + found["percent"])
    if not parse_unit(found["words"] or normalize(found["typeset"]), nouns_allowed=False):
        return value
    unit = found["typeset"] or rf"\text{{{found['words']}}}"
    return value._replace(answer=value.answer + unit)


def _read_line(marker: str, reply: Reply, position: int) -> list[Span]:
    """Read a value that fills the rest of the marker's line. Words must also end the reply."""
    value = value_at(reply.text, position + len(marker), reply.kinds)
    if not value:
        return []
    after = reply.text[value.end : value.end + 200]
    if "\nB:" in after:  # "A:" starts a list of options.
        return []
    if value.kind != "text":
        after = after.partition("\n")[0]
    if after.strip(" ."):  # "#### 2. Add them" is a heading.
        return []
    return [value]


def _read_phrase(reply: Reply, position: int) -> list[Span]:
    """Read the value right after a phrase such as "the answer is"."""
    text = reply.text
    phrase = _PHRASE.match(text, position)
    if not phrase:
        return []
    value = value_at(text, phrase.end(), reply.value_kinds or reply.kinds)
    if not value or "answer" in value.answer.lower():
        return []
    if phrase["label"] and value.kind == "math" and _REST_OF_SENTENCE.match(text, value.end):
        return []
    result = _STATED_RESULT.match(text, value.end)
    if result and _ARITHMETIC.fullmatch(value.answer):
        # "3 + 4, which is 8" becomes "3 + 4 = 8", so that the stated result is what counts.
        return [value._replace(end=result.end(), answer=f"{value.answer} = {result[1]}")]
    return [value]


def _read_sentence(reply: Reply, position: int) -> list[Span]:
    """Read the 7 of "Answer: There are 7 apples", from that sentence or a later one, or else the words."""
    text = reply.text
    phrase = _PHRASE.match(text, position)
    if not phrase:
        return []
    words = value_at(text, phrase.end(), ["text"])
    if not words:
        return []
    if phrase["label"]:
        values_only = reply._replace(kinds=reply.value_kinds)
        results = []
        if "\n" not in text[position : words.start]:
            results = stated_results(values_only, words.start, sentence_end(text, words.end))
        if not results:
            results = stated_results(values_only, words.start, len(text))
        if results:
            return results
    return [words]


def _read_emphasised(pattern: re.Pattern[str], reply: Reply, position: int) -> list[Span]:
    """Read a value that fills the pattern's group. An option's letter may be followed by more text."""
    text = reply.text
    found = pattern.match(text, position)
    if not found:
        return []
    inside = found[found.lastindex or 0].rstrip(".。 ")
    value = value_at(inside, 0, reply.kinds)
    if not value or (value.end != len(inside) and value.kind != "choice"):
        return []
    if pattern is _BOLD and (value.kind == "text" or found[0].endswith(".**")):
        # Bold words that open a line, perhaps after a bullet, are a heading unless they end the reply.
        line_so_far = text[max(0, position - 6) : position].rpartition("\n")[2]
        if not line_so_far.strip("-*#. 0123456789") and found.end() < len(text) - 1:
            return []
    return [_with_unit(reply, value._replace(start=position, end=found.end()))]


def _read_closing_statement(reply: Reply, position: int) -> list[Span]:
    return stated_results(reply, position, len(reply.text))


# These are tried in order. Each searches only the text after the candidates of those above it.
EXTRACTORS = (
    _tag_extractor("answer tag", "<answer>", "</answer>"),
    _tag_extractor("final answer tag", "<final_answer>", "</final_answer>"),
    _tag_extractor("solution tag", "<SOLUTION>", "</SOLUTION>"),
    _tag_extractor("box tokens", "<|begin_of_box|>", "<|end_of_box|>"),
    Extractor("box", Rank.ENCLOSED, ("boxed", "fbox"), _read_box),
    Extractor("#### line", Rank.LABELLED, ("####",), partial(_read_line, "####")),
    Extractor("A: line", Rank.LABELLED, ("\nA:",), partial(_read_line, "\nA:")),
    Extractor("answer phrase", Rank.LABELLED, _PHRASE_CUES, _read_phrase),
    Extractor("answer sentence", Rank.LABELLED, _PHRASE_CUES, _read_sentence, max_cues=4),
    Extractor("first line", Rank.EMPHASISED, (), partial(_read_emphasised, _FIRST_LINE)),
    Extractor("bold", Rank.EMPHASISED, ("**", r"\textbf", r"\mathbf"), partial(_read_emphasised, _BOLD)),
    Extractor("closing statement", Rank.UNMARKED, (), _read_closing_statement),
)
RANKS = {extractor.name: extractor.rank for extractor in EXTRACTORS}

_ANY_CUE = re.compile("|".join(re.escape(cue) for extractor in EXTRACTORS for cue in extractor.cues))
_EXTRACTORS_WITHOUT_CUES = tuple(extractor for extractor in EXTRACTORS if not extractor.cues)


def extractors_for(text: str) -> tuple[Extractor, ...]:
    """Return the extractors that are worth trying. In short text, one search can rule out most of them."""
    if len(text) <= MAX_SHORT_TEXT and not _ANY_CUE.search(text):
        return _EXTRACTORS_WITHOUT_CUES
    return EXTRACTORS


def has_explicit_marker(reply: Reply) -> bool:
    """Return whether the text encloses or labels an answer."""
    extractors = extractors_for(reply.text)
    return any(extractor.find(reply, 0) for extractor in extractors if extractor.rank <= Rank.LABELLED)
