"""What constraints are written in: the types of their arguments, and the wording of a miss."""

from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StringConstraints

Miss = str | None  # what a reply got wrong, or None if it meets the constraint

_COUNTED_SURPLUS = 1000  # an endless reply is not counted to its end


def _only_entry(value: Any) -> Any:
    """IF-RLVR stores some single words as lists of one."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


Phrase = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1), BeforeValidator(_only_entry)]
Phrases = Annotated[list[Phrase], Field(min_length=1)]
Letter = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1)]
Count = Annotated[int, Field(ge=0, le=10**9)]
Position = Annotated[int, Field(ge=1, le=10**9)]
Relation = Literal["less than", "at least", "at most", "exactly"]


def counted(what: str, found: int | Iterator[object], relation: Relation, wanted: int) -> Miss:
    is_cut = False
    if not isinstance(found, int):
        found = len(list(islice(found, wanted + _COUNTED_SURPLUS)))
        is_cut = found == wanted + _COUNTED_SURPLUS
    least = wanted if relation in ("at least", "exactly") else 0
    most = {"less than": wanted - 1, "at least": found}.get(relation, wanted)
    if least <= found <= most:
        return None
    off = f"{least - found} too few" if found < least else f"{found - most} too many"
    return f"{what}: {found}{' or more' * is_cut}, wanted {relation} {wanted} ({off})"


def unless(met: object, miss: str) -> Miss:
    return None if met else miss
