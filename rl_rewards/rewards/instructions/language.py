"""Which language a reply is in, by CLD2: it has no randomness, and its tables come with it."""

from typing import Annotated

import pycld2
import regex
from pydantic import AfterValidator

from rl_rewards.rewards.instructions.terms import Miss, unless

_REFUSED_BY_CLD2 = regex.compile(r"[\p{Cc}\p{Cs}\p{Cn}]+")
_CHARACTERS_READ = 10_000  # as in IFEval's checker
_RENAMED = {"iw": "he", "jw": "jv"}


def _plain(code: str) -> str:
    """ISO 639-1, with no region or script."""
    code = code.strip().lower().partition("-")[0]
    return _RENAMED.get(code, code)


_KNOWN = {_plain(code) for name, code in pycld2.LANGUAGES if name in pycld2.DETECTED_LANGUAGES}


def _known(code: str) -> str:
    if _plain(code) not in _KNOWN:
        raise ValueError("not the code of a language that can be detected, such as 'de'")
    return _plain(code)


Language = Annotated[str, AfterValidator(_known)]


def in_language(text: str, language: Language) -> Miss:
    opening = _REFUSED_BY_CLD2.sub(" ", text[:_CHARACTERS_READ])
    _, _, likeliest = pycld2.detect(opening, isPlainText=True, bestEffort=True)
    name, code, *_ = likeliest[0]
    return unless(_plain(code) == language, f"the language is {name.title()}, wanted '{language}'")
