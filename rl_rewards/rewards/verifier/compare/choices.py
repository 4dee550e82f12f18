"""Multiple choice: finds the options in a question, and compares the options that answers pick."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from rl_rewards.rewards.verifier.compare.answers import TOO_MUCH_WORK, Verdict, compare
from rl_rewards.rewards.verifier.compare.values import Tolerance
from rl_rewards.rewards.verifier.limits import MAX_ANSWER, MAX_REPLY, cached
from rl_rewards.rewards.verifier.parse.notation import normalize
from rl_rewards.rewards.verifier.words import MAYBE, ROMAN_NUMERAL

LETTERS = "ABCDEFGHIJ"

# An option's label in a question: (A), A., a) or \textbf{(A)}
_LABEL = r"(?:\\(?:text|math)[a-z]*\s*\{\s*)?(?:[(（]([A-Ja-j])[)）]|([A-Ja-j])[).:．、：])(?:\s*\})?"
_LABEL_ON_NEW_LINE = re.compile(rf"\n[ \t$*-]*{_LABEL}")
_LABEL_IN_LINE = re.compile(rf"(?:(?<=[\s$])|(?<=quad)){_LABEL}")
_LABEL_B = re.compile(r"[Bb][).:．、：）]")

# Letters in an answer: (B), [B], B) or BD
_LETTER = r"(?:\(\s*[A-J]\s*\)|\[[A-J]\]|[A-J]+(?![a-zA-Z\d])\)?)"
_OPTION_WORD = r"(?:(?i:options?|choices?|letter)\s*|选项)?"
# In "Options (A) and (C): 48", the groups are "(A) and (C)" and ": 48".
_LETTERS_AND_REST = re.compile(
    rf"{_OPTION_WORD}({_LETTER}(?:(?!{ROMAN_NUMERAL})(?:[\s,;/&]|\\&|and\b|or\b)*{_OPTION_WORD}{_LETTER})*)"
    r"(?:选?项)?(.*)",
    re.S,
)
_ANY_LETTER = re.compile(r"[A-JＡ-Ｊ]|\b[a-j]\b")
# A letter that is named after the first option's value: "(C)", "or C", "maybe C"
_FURTHER_LETTER = re.compile(
    rf"(?<![a-zA-Z])\(([A-J])\)|(?:\bor|{MAYBE}|[.,;](?=\s+[A-J](?:\.\s|$)))\s+([A-J])\b"
)
_IS_WRONG = re.compile(r"is (?:not|wrong|incorrect)\b")


class Pick(NamedTuple):
    """The options that an answer names."""

    letters: str  # in the order written
    value: str  # the text after the letters: the 48 of "(B) 48"
    is_hedged: bool  # "B or C"


def options_in(question: str) -> Mapping[str, str]:
    """Return the text of each option by its letter, from the question's last list A, B, C ..."""
    return _options_in(question[-MAX_REPLY:])


@lru_cache(maxsize=16)  # A group's samples come together, and share their question.
def _options_in(question: str) -> Mapping[str, str]:
    question = "\n" + question
    if not _LABEL_B.search(question):  # Most questions have no options, and this test is cheap.
        return {}
    for pattern in (_LABEL_ON_NEW_LINE, _LABEL_IN_LINE):
        labels: list[re.Match[str]] = []  # the last run of two or more
        run: list[re.Match[str]] = []
        for label in pattern.finditer(question):
            index = ord((label[1] or label[2]).upper()) - ord("A")
            if index == 0:
                run = [label]
            elif index == len(run):
                run.append(label)
                labels = run
        if labels:
            ends = [label.start() for label in labels[1:]] + [len(question)]
            return {
                letter: question[label.end() : end].strip().partition("\n")[0]
                for letter, label, end in zip(LETTERS, labels, ends, strict=False)
            }
    return {}


def expected_letters(reference: str, options: Mapping[str, str]) -> str:
    """Return the letters that a reference names, or "" for anything else, such as the variable a or "BAD"."""
    pick = _parse_pick(reference)
    if not pick or pick.is_hedged or pick.letters != _sorted_letters(pick.letters):
        return ""
    if set(pick.letters) <= options.keys():
        return pick.letters
    # The question does not list these options, so the reference must be plainly "B" or "(B) 48".
    is_capital = pick.letters[0] in reference
    if is_capital and (not pick.value or value_after_label(reference)):
        return pick.letters
    return ""


def picked_letter_with_value(
    answers: Sequence[str], value: str, options: Mapping[str, str], tolerance: Tolerance
) -> str:
    """Return the first letter that the answers pick, if that option has this value. Otherwise return ""."""
    for answer in answers:
        pick = _parse_pick(answer)
        if pick:
            has_value = compare(options.get(pick.letters, ""), value, tolerance).matches
            return pick.letters if has_value else ""
    return ""


def value_after_label(text: str) -> str:
    """Return the 48 of "(B) 48", or "" if the text has another form."""
    if "(" not in text[:12] or len(text) >= MAX_ANSWER:
        return ""
    labelled = re.fullmatch(r"\([A-J]\)\s+(-?[\w\\].*)", normalize(text))
    return labelled[1] if labelled else ""


def compare_choices(
    answers: Sequence[str], letters: str, options: Mapping[str, str], tolerance: Tolerance
) -> Verdict:
    """Compare the expected letters with all of a reply's final answers, which may be letters or values."""

    def is_value_of(letter: str, value: str) -> bool:
        return bool(options.get(letter)) and compare(value, options[letter], tolerance).matches

    picks, values = [], []
    for answer in answers:
        pick = _parse_pick(answer)
        if pick:
            picks.append(pick)
        else:
            values.append(answer)

    # An option's own text may name other options without hedging: "(D) Both (A) and (B)".
    if len(values) > 2 or any(pick.is_hedged and not is_value_of(pick.letters, pick.value) for pick in picks):
        return Verdict(False, "it hedges between options")
    if not picks:
        if all(is_value_of(letters, value) for value in values):
            return Verdict(True, f"it is the value of option {letters}")
        return Verdict(False, "it is neither that option's letter nor its value")

    picked = "".join(pick.letters for pick in picks)
    # With no options in sight, a run of letters may be a code or an ordering, and CA then differs from AC.
    if options or picked not in map(normalize, answers):
        picked = _sorted_letters(picked)
    if picked != letters:
        return Verdict(False, "the options differ")

    value = values[-1] if values else picks[-1].value
    if value and len(letters) == 1 and not is_value_of(letters, value):
        other_values = [text for letter, text in options.items() if letter != letters and text]
        for other in other_values:
            verdict = compare(value, other, tolerance)
            if verdict.matches:
                return Verdict(False, f"it names option {letters} but gives another's value")
            if verdict == TOO_MUCH_WORK:
                break  # Each further option would spend another budget.
    return Verdict(True, "the same option")


@cached
def _parse_pick(text: str) -> Pick | None:
    """Return the option letters that the text starts with, or None if it starts with anything else."""
    if len(text) > MAX_ANSWER or not _ANY_LETTER.search(text):
        return None
    text = normalize(text)
    if re.fullmatch(r"\(?[a-j]\)?|\([a-j]\)\s.*", text):  # b, or (b) 48
        text = text.upper()
    found = _LETTERS_AND_REST.fullmatch(text.strip("\\{}"))
    if not found:
        return None
    listed, rest = found[1], found[2].strip()
    if rest and listed[-1] not in ")]" and not re.match(r"[.:,(]|-\s", rest):
        return None  # "A + B" and "A cat" pick nothing.
    if _IS_WRONG.match(rest):
        return None
    letters = "".join(re.findall(r"[A-J](?![a-z])", listed))
    further = {in_brackets or bare for in_brackets, bare in _FURTHER_LETTER.findall(rest)}
    are_alternatives = len(set(letters)) > 1 and bool(re.search(r"\bor\b|/", listed))
    return Pick(letters, rest.lstrip(".:, "), is_hedged=are_alternatives or not further <= set(letters))


def _sorted_letters(letters: str) -> str:
    return "".join(sorted(set(letters)))
