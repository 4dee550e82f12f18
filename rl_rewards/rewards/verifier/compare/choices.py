"""Multiple choice: the options in a prompt, and which of them an answer picks."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rl_rewards.rewards.verifier.compare.answers import Verdict, compare, matches_any
from rl_rewards.rewards.verifier.compare.values import Leeway
from rl_rewards.rewards.verifier.limits import MAX_ANSWER, MAX_REPLY, cached
from rl_rewards.rewards.verifier.parse.notation import normalize
from rl_rewards.rewards.verifier.words import MAYBE, ROMAN_OPTION

_LABEL = r"(?:\\(?:text|math)[a-z]*\s*\{\s*)?(?:[(（]([A-Ja-j])[)）]|([A-Ja-j])[).:．、：])(?:\s*\})?"
_LAYOUTS = (  # one a line, or run together
    re.compile(rf"\n[ \t$*-]*{_LABEL}"),
    re.compile(rf"(?:(?<=[\s$])|(?<=quad)){_LABEL}"),
)
_SECOND_LABEL = re.compile(r"[Bb][).:．、：）]")

_ONE = r"(?:\(\s*[A-J]\s*\)|\[[A-J]\]|[A-J]+(?![a-zA-Z\d])\)?)"
_INTRODUCTION = r"(?:(?i:options?|choices?|letter)\s*|选项)?"
_LETTERS = re.compile(
    rf"{_INTRODUCTION}({_ONE}(?:(?!{ROMAN_OPTION})(?:[\s,;/&]|\\&|and\b|or\b)*{_INTRODUCTION}{_ONE})*)"
    r"(?:选?项)?(.*)",
    re.S,
)
_ANY_LETTER = re.compile(r"[A-JＡ-Ｊ]|\b[a-j]\b")
_ANOTHER = re.compile(rf"(?<![a-zA-Z])\(([A-J])\)|(?:\bor|{MAYBE}|[.,;](?=\s+[A-J](?:\.\s|$)))\s+([A-J])\b")
_DISOWNED = re.compile(r"is (?:not|wrong|incorrect)\b")


class Pick(NamedTuple):
    letters: str  # as written
    value: str  # what follows them, as in "(B) 48"
    hedged: bool


def options_in(question: str) -> dict[str, str]:
    """The last list of options A, B, C ... in a question, by letter."""
    question = "\n" + question[-MAX_REPLY:]
    for layout in _LAYOUTS if _SECOND_LABEL.search(question) else ():
        listed: list[re.Match[str]] = []
        run: list[re.Match[str]] = []
        for label in layout.finditer(question):
            position = ord((label[1] or label[2]).upper()) - ord("A")
            if position in (0, len(run)):
                run = [*run[:position], label]
                listed = run if position else listed
        if listed:
            ends = [label.start() for label in listed[1:]] + [len(question)]
            return {
                letter: question[label.end() : end].strip().partition("\n")[0]
                for letter, label, end in zip("ABCDEFGHIJ", listed, ends, strict=False)
            }
    return {}


@cached
def read_pick(text: str) -> Pick | None:
    """The option letters that an answer consists of, or starts with."""
    if len(text) > MAX_ANSWER or not _ANY_LETTER.search(text):
        return None
    text = normalize(text)
    text = text.upper() if re.fullmatch(r"\(?[a-j]\)?|\([a-j]\)\s.*", text) else text
    if not (found := _LETTERS.fullmatch(text.strip("\\{}"))):
        return None
    listed, value = found[1], found[2].strip()
    if value and listed[-1] not in ")]" and not re.match(r"[.:,(]|-\s", value):
        return None  # A + B, or "A cat"
    if _DISOWNED.match(value):
        return None
    letters = "".join(re.findall(r"[A-J](?![a-z])", listed))
    others = {a or b for a, b in _ANOTHER.findall(value)} - set(letters)
    hedged = bool(others) or (len(set(letters)) > 1 and bool(re.search(r"\bor\b|/", listed)))
    return Pick(letters, value.lstrip(".:, "), hedged)


def labelled_value(text: str) -> str:
    """The 48 of "(B) 48"."""
    labelled = (
        "(" in text[:12]
        and len(text) < MAX_ANSWER
        and re.fullmatch(r"\([A-J]\)\s+(-?[\w\\].*)", normalize(text))
    )
    return labelled[1] if labelled else ""


def expected_letters(reference: str, options: Mapping[str, str]) -> str:
    """The letters that a reference names, or "" if it is something else, such as a or the word BAD."""
    pick = read_pick(reference)
    if not pick or pick.hedged or pick.letters != "".join(sorted(set(pick.letters))):
        return ""
    if set(pick.letters) <= options.keys():
        return pick.letters
    labelled = not pick.value or labelled_value(reference)
    return pick.letters if labelled and pick.letters[0] in reference else ""


def option_with_value(answers: Sequence[str], value: str, options: Mapping[str, str], leeway: Leeway) -> str:
    """The letter that the answers pick, if that option has this value; else ""."""
    pick = next(filter(None, map(read_pick, answers)), None) if options else None
    return pick.letters if pick and compare(options.get(pick.letters, ""), value, leeway).matches else ""


def compare_choices(
    answers: Sequence[str], letters: str, options: Mapping[str, str], leeway: Leeway
) -> Verdict:
    """`answers` are all that the reply ends on, such as a boxed value and a boxed letter."""

    def is_option(value: str, letter: str) -> bool:
        return bool(options.get(letter)) and compare(value, options[letter], leeway).matches

    picks = [pick for answer in answers if (pick := read_pick(answer))]
    values = [answer for answer in answers if not read_pick(answer)]
    # An option's own text may name others: "(D) Both (A) and (B)".
    if len(values) > 2 or any(pick.hedged and not is_option(pick.value, pick.letters) for pick in picks):
        return Verdict(False, "it hedges between options")
    if not picks:
        if all(is_option(value, letters) for value in values):
            return Verdict(True, f"it is the value of option {letters}")
        return Verdict(False, "it is neither that option's letter nor its value")
    written = "".join(pick.letters for pick in picks)
    is_an_order = not options and len(written) > 2 and written in answers  # BCA is not ABC
    if (written if is_an_order else "".join(sorted(set(written)))) != letters:
        return Verdict(False, "the options differ")
    value = values[-1] if values else picks[-1].value
    if value and len(letters) == 1 and not is_option(value, letters):
        others = [text for letter, text in options.items() if letter != letters and text]
        if matches_any(value, others, leeway):
            return Verdict(False, f"it names option {letters} but gives another's value")
    return Verdict(True, "the same option")
