"""A row's rubric, in the forms that data sets give it."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from rl_rewards.data.cells import parse_list
from rl_rewards.errors import RewardError, UsageError, excerpt
from rl_rewards.plain import from_array
from rl_rewards.rewards.stored import is_padding, unpacked, without_padding

Negative = Literal["fault", "avoided"]

MAX_CRITERIA = 1_000
COLUMNS = ("rubrics", "rubric", "requirements")  # HealthBench's, Rubrics as Rewards' and RLCF's

_TEXT_KEYS = ("criterion", "description", "requirement", "text")
_WEIGHT_KEYS = ("points", "weight", "importance")
_NUMBERING = re.compile(r"(?:^|_)(?:id|idx|index|no|number|order)$")
_PRINTED_NULLS = ("nan", "null", "none", "<na>", "#n/a")  # an empty cell that was saved as text
_IMPORTANCE = re.compile(r"\(importance: *(\d+(?:\.\d+)?) */ *100\)", re.IGNORECASE)
_BULLET = re.compile(r"\A(?:\d{1,4}[.)]|[-*•])\s+")
_AMBIGUOUS = (
    "Rubric: the criterion {} has the weight {:g}. In Rubrics as Rewards that can mark a pitfall, worded "
    'as what a good reply does ("Avoids ..."): set negative="avoided", and meeting it earns points. If it '
    'describes the fault itself, as in HealthBench, set negative="fault", and meeting it costs points.'
)


class Criterion(NamedTuple):
    text: str
    points: float


class UnreadableRubric(RewardError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"the rubric cannot be read: {problem}")


def holds_rubric(reference: Any) -> bool:
    """Whether a reference is a rubric, as open-instruct's is, and not an answer."""
    value = _unwrapped(reference)
    if isinstance(value, Mapping):
        return "rubrics" in value
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and not first.keys().isdisjoint(_WEIGHT_KEYS)


def read_criteria(cell: Any, negative: Negative | None) -> list[Criterion]:
    """Empty for a row with no rubric. Below 0, the points are those of a fault."""
    value = _unwrapped(cell)
    if isinstance(value, Mapping) and "rubrics" in value:
        value, negative = _unwrapped(value["rubrics"]), negative or "fault"
    entries = _entries(value)
    if len(entries) > MAX_CRITERIA:
        raise UnreadableRubric(f"it has {len(entries):,} criteria, and the most is {MAX_CRITERIA:,}")
    criteria = [found for entry in entries for found in _criteria(entry, negative)]
    if criteria and not any(criterion.points > 0 for criterion in criteria):
        raise UnreadableRubric("no criterion has points above 0, so there is nothing to divide by")
    return criteria


def _unwrapped(cell: Any) -> Any:
    value = from_array(cell)
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return unpacked(value)
    value = parse_list(value)
    if isinstance(value, list | tuple) and len(value) == 1 and '"rubrics"' in str(value[0])[:100_000]:
        return _unwrapped(value[0])  # open-instruct keeps a list of ground truths
    return value


def _entries(value: Any) -> Sequence[Any]:
    if is_padding(value) or (isinstance(value, str) and value.strip().lower() in _PRINTED_NULLS):
        return []
    if isinstance(value, str):
        if re.match(r"\s*(\{|\[\s*[\[{\"'])", value):
            raise UnreadableRubric(f"{excerpt(value, 80)} is not valid JSON")
        return [value] if _IMPORTANCE.search(value) else value.splitlines()
    if isinstance(value, Mapping):
        value = without_padding(value)
        if lists := {key: item for key, item in value.items() if isinstance(item, list) and key != "tags"}:
            if len(set(map(len, lists.values()))) > 1:
                raise UnreadableRubric(f"its lists ({', '.join(lists)}) differ in length")
            # `datasets` stores a sequence of objects as an object of lists.
            return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
        return [value]
    if not isinstance(value, list | tuple):
        raise UnreadableRubric(f"{excerpt(value, 80)} is not a list of criteria")
    return value


def _criteria(entry: Any, negative: Negative | None) -> list[Criterion]:
    if isinstance(entry, Mapping):
        fields = {str(key).strip().lower(): value for key, value in entry.items() if value is not None}
        return [_from_object(fields, negative)]
    if not isinstance(entry, str):
        raise UnreadableRubric(f"the criterion {excerpt(entry, 80)} is neither text nor an object")
    *pieces, rest = _IMPORTANCE.split(entry)
    if pieces and re.search(r"\w", rest):
        raise UnreadableRubric(f"{excerpt(rest.strip(), 80)} has no importance, though others have")
    weighed = zip(pieces[::2], map(float, pieces[1::2]), strict=True) if pieces else [(rest, 1.0)]
    return [Criterion(_BULLET.sub("", text.strip()), points) for text, points in weighed if text.strip()]


def _weight_in(entry: Mapping[str, Any]) -> Any:
    """1 if it has none. A number under a key that we do not know may be one, and may be negative."""
    if weights := [entry[key] for key in _WEIGHT_KEYS if key in entry]:
        return min(weights, key=is_padding)  # pandas pads the others with NaN
    for key, value in entry.items():
        if type(value) in (int, float) and not _NUMBERING.search(key):
            raise UnreadableRubric(f"if {excerpt(key, 40)} is a criterion's weight, rename it to 'points'")
    return 1


def _from_object(entry: Mapping[str, Any], negative: Negative | None) -> Criterion:
    text = next((entry[key] for key in _TEXT_KEYS if key in entry), None)
    if not isinstance(text, str) or not text.strip():
        raise UnreadableRubric(f"{excerpt(entry, 80)} has no text under {' or '.join(_TEXT_KEYS)}")
    weight = _weight_in(entry)
    points = math.nan
    with suppress(TypeError, ValueError, OverflowError):
        points = float(weight)
    if not math.isfinite(points):
        raise UnreadableRubric(f"the weight of {excerpt(text, 80)} is {excerpt(weight, 40)}, not a number")
    may_be_avoided = "points" not in entry and (
        "title" in entry or text.lstrip().lower().startswith("pitfall")
    )
    if points < 0 and negative is None and may_be_avoided:
        raise UsageError(_AMBIGUOUS.format(excerpt(text, 120), points))
    return Criterion(text.strip(), abs(points) if negative == "avoided" and "points" not in entry else points)
