"""Reads references in the forms in which data sets store them."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from rl_rewards.errors import UsageError, excerpt
from rl_rewards.rewards.verifier.extract.extractors import has_explicit_marker
from rl_rewards.rewards.verifier.extract.selection import NoAnswer, clean_reply, final_answer
from rl_rewards.rewards.verifier.extract.spans import Reply
from rl_rewards.rewards.verifier.limits import cached
from rl_rewards.runtime.parsing import parse_printed, shortened_list

_QUOTED = r"""(?:"[^"]*"|'[^']*')"""
# Examples: ['1/2', "0.5"], and NumPy's ['a' 'b' ... 'z'].
_PRINTED_LIST = re.compile(rf"\[\s*{_QUOTED}(?:(?:\s*,\s*|\s+)(?:{_QUOTED}|\.\.\.))*\s*\]")
_PRINTED_NUMBERS = re.compile(
    r"\[ *-?\d+\.?\d*(?:\s+-?\d+\.?\d*)+ *\]"
)  # [12 13], but not the interval [12, 13]
_PRINTED_TARGET = re.compile(  # {'target': array(['Paris'], dtype=object)}
    r"""(?s)\{\s*["']target["']:\s*(?:array\()?(.*?)(?:,\s*dtype=[^()]*\)|\))?\s*\}"""
)
_PLACEHOLDERS = ("proof", "notfound")  # NuminaMath stores these where a problem has no answer.


def reference_answers(reference: Any, question: str = "") -> list[str]:
    """Return the short answers that a stored reference accepts. A missing reference has none."""
    is_placeholder = isinstance(reference, str) and reference in _PLACEHOLDERS
    return [] if is_placeholder else _answers_in(reference, question)


def is_list(reference: Any) -> bool:
    """Tell whether a reference is a list, or one as a table's cell holds it."""
    if isinstance(reference, str):
        return bool(
            _PRINTED_LIST.fullmatch(reference.strip()) or _PRINTED_NUMBERS.fullmatch(reference.strip())
        )
    return isinstance(reference, list | tuple) or getattr(reference, "ndim", 0) == 1


def _answers_in(reference: Any, question: str) -> list[str]:
    if isinstance(reference, str):
        # The question only affects how a box is read, and its length would keep the call out of the cache.
        return list(_answers_in_text(reference, question if "box" in reference else ""))
    if hasattr(reference, "tolist"):  # numpy and torch
        return _answers_in(reference.tolist(), question)
    if isinstance(reference, list | tuple | set | frozenset):
        return [answer for item in reference for answer in _answers_in(item, question)]
    if isinstance(reference, Mapping) and "target" in reference:  # verl's search data sets
        return _answers_in(reference["target"], question)
    if isinstance(reference, Mapping | bytes):
        raise UsageError(
            f"Verifier cannot read the reference {excerpt(reference, 80)}. "
            "Give text, a number or a list of accepted answers."
        )
    if reference is None:
        return []

    if isinstance(reference, int) and not isinstance(reference, bool):
        text = str(Decimal(reference))  # str() limits the number of digits of an int.
    elif isinstance(reference, float) and reference.is_integer() and abs(reference) < 2**53:
        text = f"{reference:.0f}"
    elif isinstance(reference, float):
        text = f"{reference:.15g}"  # At 15 digits, 0.1 + 0.2 is 0.3.
    else:
        text = str(reference)
    return [] if text in ("nan", "NaN", "<NA>") else [text]


@cached
def _answers_in_text(reference: str, question: str) -> tuple[str, ...]:
    reference = reference.strip(" \r\n")

    # A table's cell holds a mapping or a list as its printed form.
    target = _PRINTED_TARGET.fullmatch(reference)
    if target:
        decode = json.loads if '"target"' in reference[:20] else parse_printed
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return tuple(_answers_in(decode(target[1]), question))
    if _PRINTED_NUMBERS.fullmatch(reference):
        return tuple(number.removesuffix(".") for number in reference[1:-1].split())
    if _PRINTED_LIST.fullmatch(reference):
        if "..." in re.sub(_QUOTED, "", reference):
            raise shortened_list(reference)
        items = [quoted[1:-1].replace("\\\\", "\\") for quoted in re.findall(_QUOTED, reference)]
        return tuple(answer for item in items for answer in _answers_in_text(item, question))

    # A worked solution ends in GSM8K's "#### 72", or marks its answer as a reply would.
    if reference.startswith("#### ") or "\n#### " in reference:
        ending = reference.rpartition("#### ")[2]
        if "\n" not in ending:
            return (ending.strip(),) if ending.strip() else ()
    if len(reference) > 4:
        solution = Reply(clean_reply(reference, ""), ("choice", "math", "text"), question, is_reference=True)
        if has_explicit_marker(solution):
            with suppress(NoAnswer):
                return (", ".join(final_answer(solution, strict=True).values),)

    return (reference,) if reference.strip() else ()
