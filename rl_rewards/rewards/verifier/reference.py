"""References, as data sets store them."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from rl_rewards.errors import UsageError, excerpt
from rl_rewards.rewards.verifier.extract.choice import NoAnswer, final_answer
from rl_rewards.rewards.verifier.extract.extractors import is_marked
from rl_rewards.rewards.verifier.extract.prose import Kind, Reply
from rl_rewards.rewards.verifier.extract.turn import own_words
from rl_rewards.rewards.verifier.limits import cached
from rl_rewards.rewards.verifier.parse.grammar import read
from rl_rewards.rewards.verifier.parse.notation import as_text, normalize
from rl_rewards.runtime.parsing import parse_literal

_ANY_KIND: tuple[Kind, ...] = ("choice", "math", "text")
_QUOTED = r"""(?:"[^"]*"|'[^']*')"""
_PRINTED_LIST = re.compile(rf"\[\s*{_QUOTED}(?:\s*,\s*{_QUOTED})*\s*\]")
_PRINTED_TARGET = re.compile(
    r"""(?s)\{\s*["']target["']:\s*(?:array\()?(.*?)(?:,\s*dtype=[^()]*\)|\))?\s*\}"""
)
_LETTERS = re.compile(r"(?<![\\a-zA-Z])[^\W\d_]{2}|[\u4e00-\u9fff]")


def reference_answers(reference: Any, question: str = "") -> list[str]:
    """The short answers that a stored reference stands for, any of which is right; none if it is missing."""
    if isinstance(reference, str):
        # Only a box is read by the question, whose length would keep short references out of the cache.
        return list(_in_text(reference, question if "box" in reference else ""))
    if hasattr(reference, "tolist"):  # numpy and torch
        return reference_answers(reference.tolist(), question)
    if isinstance(reference, list | tuple | set | frozenset):
        return [answer for item in reference for answer in reference_answers(item, question)]
    if isinstance(reference, Mapping) and "target" in reference:  # verl's search data sets
        return reference_answers(reference["target"], question)
    if isinstance(reference, Mapping | bytes):
        raise UsageError(
            f"Verifier cannot read the reference {excerpt(reference, 80)}. "
            "Give text, a number or a list of accepted answers."
        )
    if isinstance(reference, int) and not isinstance(reference, bool):
        return [str(Decimal(reference))]  # str() has a limit on digits
    if isinstance(reference, float):  # 15 digits, so that 0.1 + 0.2 is 0.3
        reference = (
            f"{reference:.0f}" if reference.is_integer() and abs(reference) < 2**53 else f"{reference:.15g}"
        )
    return [] if reference is None or str(reference) in ("nan", "NaN", "<NA>") else [str(reference)]


@cached
def kind_of(answer: str) -> Kind:
    """What to look for in a reply, when the reference is no option letter."""
    if not _LETTERS.search(answer):
        return "math"
    tree = read(answer)
    if tree is None:
        has_words = re.search(r"(?<![\\a-zA-Z])[^\W\d_]{3}|[\u4e00-\u9fff]", normalize(answer[:200]))
        return "text" if has_words else "math"
    if as_text(answer) in ("yes", "no"):
        return "yes/no"
    words = tree.args if tree.kind in ("list", "or") else [tree]
    return "text" if any(part.kind == "text" for part in words) else "math"


@cached
def _in_text(reference: str, question: str) -> tuple[str, ...]:
    reference = reference.strip(" \r\n")
    if target := _PRINTED_TARGET.fullmatch(reference):  # as a table's cell holds it
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            parse = json.loads if '"target"' in reference[:20] else parse_literal
            return tuple(reference_answers(parse(target[1]), question))
    if _PRINTED_LIST.fullmatch(reference):
        items = (item[1:-1].replace("\\\\", "\\") for item in re.findall(_QUOTED, reference))
        return tuple(answer for item in items for answer in _in_text(item, question))
    if "\n#### " in f"\n{reference}" and "\n" not in (last := reference.rpartition("#### ")[2]):
        return (last.strip(),) if last.strip() else ()
    solution = Reply(own_words(reference, ""), _ANY_KIND, question, is_reference=True)
    if len(reference) > 4 and is_marked(solution):
        with suppress(NoAnswer):
            return (", ".join(final_answer(solution, strict=True).values),)
    return (reference,) if reference.strip() else ()
