"""What the constraints share: the types of their arguments, and the checks that several data sets use.

A constraint is a function of the reply's text and a row's arguments, and returns a `Violation`.
"""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, Literal

import pycld2
import regex
from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

Violation = str | None  # what a reply got wrong, or None if it meets the constraint

_MAX_COUNTED_SURPLUS = 1000  # An endless reply is not counted to its end.
_MAX_DETECTED_CHARACTERS = 10_000  # IFEval's checker reads as many to detect the language.
_REFUSED_BY_CLD2 = regex.compile(r"[\p{Cc}\p{Cs}\p{Cn}]+")  # control, surrogate and unassigned characters
_OLD_LANGUAGE_CODES = {"iw": "he", "jw": "jv"}


def _unwrap_single(value: Any) -> Any:
    """Take a word out of its list, because IF-RLVR stores some single words as lists of one."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _iso_code(code: str) -> str:
    """Return a language's ISO 639-1 code, with no region or script."""
    code = code.strip().lower().partition("-")[0]
    return _OLD_LANGUAGE_CODES.get(code, code)


_DETECTABLE = {_iso_code(code) for name, code in pycld2.LANGUAGES if name in pycld2.DETECTED_LANGUAGES}


def _validate_language(code: str) -> str:
    code = _iso_code(code)
    if code not in _DETECTABLE:
        raise ValueError("not the code of a language that can be detected, such as 'de'")
    return code


# A row's arguments are validated against the annotations of its constraint.
Phrase = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1), BeforeValidator(_unwrap_single)
]
Phrases = Annotated[list[Phrase], Field(min_length=1)]
Letter = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1)]
Count = Annotated[int, Field(ge=0, le=10**9)]
Position = Annotated[int, Field(ge=1, le=10**9)]
Relation = Literal["less than", "at least", "at most", "exactly"]
Language = Annotated[str, AfterValidator(_validate_language)]


def check_count(what: str, found: int | Iterator[object], relation: Relation, wanted: int) -> Violation:
    """Compare a count, or the number of items in an iterator, with the number wanted."""
    or_more = ""
    if not isinstance(found, int):
        max_counted = wanted + _MAX_COUNTED_SURPLUS
        found = len(list(islice(found, max_counted)))
        if found == max_counted:
            or_more = " or more"

    minimum = wanted if relation in ("at least", "exactly") else 0
    maximum = wanted - 1 if relation == "less than" else wanted
    if found < minimum:
        error = f"{minimum - found} too few"
    elif found > maximum and relation != "at least":
        error = f"{found - maximum} too many"
    else:
        return None
    return f"{what}: {found}{or_more}, wanted {relation} {wanted} ({error})"


def check_paragraph_count(paragraphs: list[str], wanted: int) -> Violation:
    if not all(paragraphs):
        return "an empty paragraph between two dividers"
    return check_count("paragraphs", len(paragraphs), "exactly", wanted)


def check_json(text: str) -> Violation:
    try:
        json.loads(text, parse_int=str)  # int() refuses a very long number, which is still valid JSON.
    except ValueError as error:
        return f"not JSON: {error}"
    except RecursionError:
        return "JSON nested too deeply"
    return None


def check_language(text: str, language: Language) -> Violation:
    """Detect the language with CLD2, which is deterministic and needs no download."""
    opening = _REFUSED_BY_CLD2.sub(" ", text[:_MAX_DETECTED_CHARACTERS])
    _, _, likeliest = pycld2.detect(opening, isPlainText=True, bestEffort=True)
    name, code, *_ = likeliest[0]
    if _iso_code(code) != language:
        return f"the language is {name.title()}, wanted '{language}'"
    return None
