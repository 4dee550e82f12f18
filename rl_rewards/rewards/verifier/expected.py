"""Decides once, from a reference and its question, what kind of answer is wanted."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.rewards.stored import unpacked
from rl_rewards.rewards.verifier.compare.choices import LETTERS, expected_letters
from rl_rewards.rewards.verifier.compare.literal import range_parts, unquoted
from rl_rewards.rewards.verifier.extract.spans import Kind
from rl_rewards.rewards.verifier.limits import MAX_STATEMENT, cached
from rl_rewards.rewards.verifier.parse.notation import canonical_text, normalize
from rl_rewards.rewards.verifier.parse.parser import parse
from rl_rewards.rewards.verifier.reference import is_list, reference_answers
from rl_rewards.rewards.verifier.words import SCALES

CHOICE_COLUMNS = ("choices", "options")

# These match Chinese, or a run of letters that is not a LaTeX command.
_TWO_LETTERS = re.compile(r"(?<![\\a-zA-Z])[^\W\d_]{2}|[\u4e00-\u9fff]")
_THREE_LETTERS = re.compile(r"(?<![\\a-zA-Z])[^\W\d_]{3}|[\u4e00-\u9fff]")
_PLAINLY_PROSE = re.compile(r"^\D*[a-z]{4} [a-z]{2}\D*$")  # two words and no digits
# A name has a capitalised word and no sign of a formula, or is syllables such as "li na".
_NAME = re.compile(
    r"(?=.*\b[A-Z][a-zà-ÿ]+\b)(?:[^\W_]|[ .,'’&]|(?<=[^\W\d_]{2})-(?=\w))+|[a-z]{2}(?: [a-z]{2})+"
)
_NUMBER_AND_WORDS = re.compile(r"[\d.,]+ ?(\D+)")
_INDEX = re.compile(r"\d{1,2}(?:\.0)?")

_ASKS_FOR_AMOUNT = re.compile(
    r"(?i)\b(?:how (?:many|much|long|far|old)|number of"
    r"|calculate|compute|find|cost|price|total|sum|value|average)\b"
)
# The words count only in a sentence that tells what to do. A problem may well describe a sorted list.
_ASKS_FOR_ORDER = re.compile(
    r"""(?ix) (?: ^ | [.?!:,\n]\s* | \b(?:please|and|then|to)\ ) (?:
        (?:sort|(?:re)?arrange|rank|reverse|(?:re)?order)\ (?!of\b|\d\b(?!,))
      | (?:put|list|enter|write|give|express|return|output|print|place|find|what\ are)\b [^.?!\n]{0,200}?
        (?: \b(?:ascending|descending|(?:in|de)creasing|alphabetical|chronological|numerical
                 |reversed?|sorted|that|this|the\ same)\ order
          | \bfrom\ \w+st\ to\b | \b(?:next|first)\ \w+\ terms\b | \bin\ order\b(?!\ to) ) )
    | 从[小大低高]到[小大低高] | 排序 | 依次"""
)
_ASKS_FOR_LIST = re.compile(r"(?i)\b(?:as|return|output|print) an? (?:\w+ ){0,2}(?:list|array)\b")


class Expected(NamedTuple):
    """One answer that a sample's reference accepts.

    Its `kind` says how a reply's answer is compared with it:
        options   by the options' letters
        name      as words, never as a product of variables or a number with a unit
        range     number by number, as for years, a score or a code
        sequence  value by value, in order
        value     as mathematics, or as text where it is none
    """

    text: str
    kind: Literal["options", "name", "range", "sequence", "value"]
    to_find: tuple[Kind, ...]  # These are the kinds of span to look for in the reply, the likeliest first.
    letters: str = ""


def expected_answers(reference: Any, question: str, options: Mapping[str, str]) -> list[Expected]:
    """Return the answers that a stored reference accepts. A missing reference has none."""
    if isinstance(reference, str) and reference.isdigit():  # Most are, and need none of the tests below.
        return [Expected(reference, "value", _spans_for("math", options))]
    answers = reference_answers(reference, question)
    if len(answers) > 1 and is_list(reference) and not any("," in answer for answer in answers):
        asked = question[-MAX_STATEMENT:]
        if _ASKS_FOR_LIST.search(asked) or _ASKS_FOR_ORDER.search(asked):  # Then the list is one answer.
            return [_sequence(", ".join(answers), answers[0], options)]
    return [_expected(answer, question, options) for answer in answers]


def _expected(text: str, question: str, options: Mapping[str, str]) -> Expected:
    letters = expected_letters(text, options)
    if letters:
        option = options.get(letters, "")
        # The pattern spares parsing most options that are prose.
        is_prose = _PLAINLY_PROSE.search(option) or (option and _span_kind(option) == "text")
        return Expected(
            text, "options", ("choice", "text") if is_prose else ("choice", "math", "text"), letters
        )

    asked = question[-MAX_STATEMENT:]
    if "," in text and _ASKS_FOR_ORDER.search(asked):
        items = unquoted(text)
        if _is_name(items) or ((tree := parse(items)) and tree.kind == "list"):
            return _sequence(text, items, options)
    if _is_name(text) and not (_NUMBER_AND_WORDS.fullmatch(text) and _ASKS_FOR_AMOUNT.search(asked)):
        return Expected(text, "name", _spans_for("text", options))
    return Expected(text, "range" if range_parts(text) else "value", _spans_for(_span_kind(text), options))


def _sequence(text: str, items: str, options: Mapping[str, str]) -> Expected:
    return Expected(text, "sequence", _spans_for("text" if _is_name(items) else _span_kind(items), options))


@cached
def _is_name(text: str) -> bool:
    """Tell "7 Wonders" and "Li Na" from "7 Hz", "Yes" and "Twelve"."""
    if len(text) > MAX_STATEMENT or not _NAME.fullmatch(text) or _span_kind(text) == "yes/no":
        return False
    amount = _NUMBER_AND_WORDS.fullmatch(text)
    if amount and amount[1].split()[0].lower() in SCALES:
        return False
    tree = parse(text)
    if tree is None:
        return True
    if tree.kind == "quantity":
        return not tree.args[1].measure
    return tree.kind not in ("number", "/", "pi", "time")


def _spans_for(kind: Kind, options: Mapping[str, str]) -> tuple[Kind, ...]:
    if kind == "text":
        return ("choice", "text") if options else ("text",)
    return (kind, "choice", "text") if options else (kind, "text")


@cached
def _span_kind(text: str) -> Kind:
    if not _TWO_LETTERS.search(text):
        return "math"
    tree = parse(text)
    if tree is None:
        return "text" if _THREE_LETTERS.search(normalize(text[:200])) else "math"
    if canonical_text(text) in ("yes", "no"):
        return "yes/no"
    items = tree.args if tree.kind in ("list", "or") else [tree]
    return "text" if any(item.kind == "text" for item in items) else "math"


# A reference that is an option's index.


def indexed_option(sample: Sample, listed: Mapping[str, str]) -> tuple[str, Mapping[str, str]] | None:
    """Return the right letter and all options, if the reference is an index into a column of choices.

    `listed` has the options that the question shows.
    """
    cell = next((sample.info[name] for name in CHOICE_COLUMNS if sample.info.get(name) is not None), None)
    if cell is None or isinstance(sample.reference, bool) or not _INDEX.fullmatch(str(sample.reference)):
        return None
    choices = unpacked(cell)
    if not isinstance(choices, list | tuple) or not 1 < len(choices) <= len(LETTERS):
        return None
    texts, index = [str(choice).strip() for choice in choices], int(float(sample.reference))

    # A reference is a choice's value only if it is stored as the choices are: both text, or both numbers.
    if str(index) in texts and isinstance(sample.reference, str) == isinstance(choices[0], str):
        is_from_table = isinstance(cell, str) and isinstance(sample.reference, str)
        if is_from_table and index < len(texts) and texts[index] != str(index):
            raise UsageError(
                f"Verifier: the reference {index} may be an index or a value of {excerpt(texts, 80)}. "
                "Give the option's letter, or save the data as JSON Lines or Parquet, which keep the types."
            )
        return None
    if index == len(texts):
        raise UsageError(
            f"Verifier: the reference {index} is none of {excerpt(texts, 80)}, and an index counts from 0. "
            "Give the option's letter."
        )
    if index > len(texts):
        return None
    # The question may show the choices in another order.
    shown = [letter for letter, text in listed.items() if text == texts[index]]
    letter = shown[0] if len(shown) == 1 else LETTERS[index]
    return letter, listed or dict(zip(LETTERS, texts, strict=False))
