"""The ways in which a reply shows its answer. A new one is an entry in `EXTRACTORS`."""

import re
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from functools import partial
from itertools import islice
from typing import NamedTuple

import regex

from rl_rewards.rewards.verifier.extract.prose import NOUNS, Mark, Reply, is_last, sentence_end, value_at
from rl_rewards.rewards.verifier.extract.statement import stated
from rl_rewards.rewards.verifier.limits import MAX_ANSWER, MAX_MARKERS, MAX_TOKENS
from rl_rewards.rewards.verifier.parse.notation import GREEK, normalize
from rl_rewards.rewards.verifier.parse.units import read_unit
from rl_rewards.rewards.verifier.words import FUNCTION, SCALES

CUT_OFF = "\0cut off"  # the answer of a box or a tag that never closes


class Rank(IntEnum):
    """How plainly a reply marks a value as its answer, the plainest first."""

    ENCLOSED = 0  # in a box or in tags
    NAMED = 1  # after words such as "the answer is"
    STRESSED = 2  # in bold, or alone on the first line
    UNMARKED = 3  # only stated at the end


class Extractor(NamedTuple):
    name: str
    rank: Rank
    cues: tuple[str, ...]  # `read` is tried at each of these; with none, once
    read: Callable[[Reply, int], Iterable[Mark]]
    most: int = MAX_MARKERS  # of the last cues

    def find(self, reply: Reply, start: int) -> list[Mark]:
        text, places = reply.text, [] if self.cues else [start]
        for cue in self.cues:  # several times as fast as a regular expression
            if cue[0] in text and (place := text.rfind(cue, start)) >= 0:
                for _ in range(self.most):
                    places.append(place)
                    if (place := text.rfind(cue, start, place)) < 0:
                        break
        found: list[Mark] = []
        for place in places and sorted(places)[-self.most :]:
            if not found or place >= found[-1].end:
                found += [Mark(*candidate[:4], self.name) for candidate in self.read(reply, place)]
        return found


_BOX = re.compile(r"(?:boxed|fbox)\s{0,9}\{|(?<=\\)boxed(?:$| ([^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]")
_FACTOR = re.compile(r"(?:[$(]|= )(-|-?\d+|±|\\p[im] ?)$|\bis (?:negative|minus) \$?$")
_FORMULA = regex.compile(  # the rest of a formula, unless that goes on to an equals sign
    rf"(?:\$(?=[π√]))?(?=(?:[ ~]|\\[ ,;!]){{0,3}}(?:\\(?:{FUNCTION}|{GREEK}|d?frac|times|cdot|pm)(?![a-z])"
    r"|[π√²³×]|[-+*/^] ?\{?(?:\d|\\(?:pi|sqrt|d?frac|boxed)|[a-z]\b(?! [a-z]{2})))"
    r"|(?![mgsh])[a-z\d](?![a-z])|\.\d|!\$)"
    r"(?:(?!\\[)\]]|[.,](?!\d)|\*\*| [a-z]{2}|\\(?:approx|text|q?quad))[^$\n=;]){1,200}+(?!=)"
)
_UNIT = regex.compile(
    r"(?P<typeset>(?:(?:[ ~/]|\\[ ,;]){0,4}\\(?:text|mathrm)\{[^{}]{1,40}\}(?:\^(?:\d|\{-?\d\}))?){1,4})"
    rf"|\$*(?:\\[)\]])?(?:(?P<percent>\\?%)|(?P<words>{NOUNS})(?![$\\]))"
)
_SCALE = re.compile(rf"(?:[ ~$]|\\[ ,;)]|\\text\{{){{0,5}}({'|'.join(SCALES)})(?![a-z-])")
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
_IS_SUBJECT = re.compile(r"\** (?!because|since|as\b)(?=[a-z$\\\d])[^.\n]*\d")  # Answer: 225 has 9 divisors
_ARITHMETIC = re.compile(r"[$\\(-]*\d[\d.,() ]*(?:(?:[+*×÷·]|- |\\times|\\div|\\cdot)[\d.,() ]+)+[$\\)]*")
_WORKED_OUT = re.compile(  # a bare number only: "30 + 30, which is 1 hour" is still 60
    r",? (?:(?:which|that) (?:is(?: equal to)?|equals|gives|makes|(?:comes|simplifies) to)|i\.e\.|so),? "
    r"(?:\$|\\\()?(-?\d+(?:[.,]\d+)*)(?:\$|\\\))?(?=\.?(?:\n|$)|\. )"
)
_BOLD = re.compile(
    r"\*\*(?<![\w)]..)(?![\s*])([^*\n]{1,200})(?<![:：])\*\*(?![:：\d])|\\(?:text|math)bf\{([^{}]+)\}"
)
_FIRST_LINE = re.compile(r"(?i)^([^\n]{1,200})(?=\n\W{0,9}(?:explanation|reason|because|解析))")


def _tagged(name: str, opening: str, closing: str) -> Extractor:
    def read(reply: Reply, place: int) -> Iterator[Mark]:
        if found := tag.match(reply.text, place):
            yield Mark(place, found.end(), CUT_OFF if found[1] is None else found[1].strip(), "tag")

    left, right = re.escape(opening), re.escape(closing)
    tag = re.compile(rf"(?is){left}(?:((?:(?!{left}).)*?){right})?")
    return Extractor(name, Rank.ENCLOSED, (opening.lower(), opening.upper(), opening.title()), read)


def _box(reply: Reply, place: int) -> Iterator[Mark]:
    if not (box := _BOX.match(text := reply.text, place)):
        return
    start, depth = place - text.endswith("\\", 0, place), 1
    if box[1]:  # \boxed 7
        yield Mark(start, box.end(), box[1].rstrip("."), "box")
        return
    for brace in islice(_BRACE.finditer(text, box.end(), box.end() + MAX_ANSWER), MAX_TOKENS):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            if "phantom" not in (inside := text[box.end() : brace.start()].strip()):  # a blank to fill in
                widen = _with_unit if reply.is_reference else _in_its_formula
                yield widen(reply, Mark(start, brace.end(), inside, "box"))
            return
    yield Mark(start, box.end(), CUT_OFF, "box")


def _in_its_formula(reply: Reply, box: Mark) -> Mark:
    """\\boxed{2}\\pi is not 2, nor is -\\boxed{2}."""
    text = reply.text
    if factor := _FACTOR.search(text, max(0, box.start - 14), box.start):
        box = box._replace(answer=f"{factor[1] or '-'}{{{box.answer}}}")
    if is_last(text, box.end):
        return box
    if (rest := _FORMULA.match(text, box.end)) and not re.search("[A-J]", box.answer):
        return box._replace(end=rest.end(), answer=f"{{{box.answer}}}{rest[0]}")
    return _with_unit(reply, box)


def _with_unit(reply: Reply, value: Mark) -> Mark:
    """With the kg of "$\\boxed{8}$ kg", or a "million" unless the question may count in millions."""
    if not value.answer[-1:].isdigit():
        return value
    if (scale := _SCALE.match(reply.text, value.end)) and scale[1] not in reply.question.lower():
        return value._replace(answer=rf"{value.answer}\text{{ {scale[1]}}}")
    if not (found := _UNIT.match(reply.text, value.end, value.end + 200)):
        return value
    unit = found["typeset"] or found["percent"] or rf"\text{{{found['words']}}}"
    known = found["percent"] or read_unit(found["words"] or normalize(unit), nouns_allowed=False)
    return value._replace(answer=value.answer + unit) if known else value


def _whole_line(marker: str, reply: Reply, place: int) -> Iterator[Mark]:
    """Not a heading such as "#### 2. Add them", nor the first of a list of options."""
    if value := value_at(reply.text, place + len(marker), reply.kinds):
        rest = reply.text[value.end : value.end + 200]
        if not (rest if value.kind == "text" else rest.partition("\n")[0]).strip(" .") and "\nB:" not in rest:
            yield value


def _after_phrase(reply: Reply, place: int) -> Iterator[Mark]:
    kinds = reply.value_kinds or reply.kinds
    if (phrase := _PHRASE.match(reply.text, place)) and (value := value_at(reply.text, phrase.end(), kinds)):
        is_subject = phrase["label"] and value.kind == "math" and _IS_SUBJECT.match(reply.text, value.end)
        if not is_subject and "answer" not in value.answer.lower():
            yield _with_result(reply.text, value)


def _with_result(text: str, value: Mark) -> Mark:
    """Reads "3 + 4, which is 8" as "3 + 4 = 8", so that the result is what counts."""
    if (result := _WORKED_OUT.match(text, value.end)) and _ARITHMETIC.fullmatch(value.answer):
        return value._replace(end=result.end(), answer=f"{value.answer} = {result[1]}")
    return value


def _in_sentence(reply: Reply, place: int) -> Iterator[Mark]:
    """The 7 of "Answer: There are 7 apples", from that line or else from what follows."""
    phrase = _PHRASE.match(text := reply.text, place)
    if phrase and (words := value_at(text, phrase.end(), ["text"])):
        find = partial(
            stated, reply._replace(kinds=reply.value_kinds if phrase["label"] else ()), words.start
        )
        in_line = "\n" not in text[place : words.start] and find(sentence_end(text, words.end))
        yield from in_line or find(len(text)) or [words]


def _stressed(pattern: re.Pattern[str], reply: Reply, place: int) -> Iterator[Mark]:
    if found := pattern.match(text := reply.text, place):
        inside = found[found.lastindex or 0].rstrip(".。 ")
        value = value_at(inside, 0, reply.kinds)
        opens_line = not text[max(0, place - 6) : place].rpartition("\n")[2].strip("-*#. 0123456789")
        if value and (value.end == len(inside) or value.kind == "choice"):
            like_a_title = pattern is _BOLD and (value.kind == "text" or found[0].endswith(".**"))
            if not (like_a_title and opens_line and found.end() < len(text) - 1):
                yield _with_unit(reply, value._replace(start=place, end=found.end()))


# Each looks only past what those above it found.
EXTRACTORS = (
    _tagged("answer tag", "<answer>", "</answer>"),
    _tagged("final answer tag", "<final_answer>", "</final_answer>"),
    _tagged("solution tag", "<SOLUTION>", "</SOLUTION>"),
    _tagged("box tokens", "<|begin_of_box|>", "<|end_of_box|>"),
    Extractor("box", Rank.ENCLOSED, ("boxed", "fbox"), _box),
    Extractor("#### line", Rank.NAMED, ("####",), partial(_whole_line, "####")),
    Extractor("A: line", Rank.NAMED, ("\nA:",), partial(_whole_line, "\nA:")),
    Extractor("answer phrase", Rank.NAMED, _PHRASE_CUES, _after_phrase),
    Extractor("answer sentence", Rank.NAMED, _PHRASE_CUES, _in_sentence, most=4),
    Extractor("first line", Rank.STRESSED, (), partial(_stressed, _FIRST_LINE)),
    Extractor("bold", Rank.STRESSED, ("**", r"\textbf", r"\mathbf"), partial(_stressed, _BOLD)),
    Extractor("closing statement", Rank.UNMARKED, (), lambda reply, at: stated(reply, at, len(reply.text))),
)
RANKS = {extractor.name: extractor.rank for extractor in EXTRACTORS}


def is_marked(reply: Reply) -> bool:
    return any(extractor.find(reply, 0) for extractor in EXTRACTORS if extractor.rank <= Rank.NAMED)
