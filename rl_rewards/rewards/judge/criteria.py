"""Reading a rubric in the forms in which data sets store it."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from rl_rewards.data.cells import parse_list
from rl_rewards.errors import RewardError, UsageError, excerpt
from rl_rewards.plain import from_array
from rl_rewards.rewards.stored import is_padding, unpacked, without_padding

NegativeMeaning = Literal["fault", "avoided"]

MAX_CRITERIA = 1_000

_TEXT_KEYS = ("criterion", "description", "requirement", "text", "criteria", "point", "rubric", "question")
_WEIGHT_KEYS = ("points", "weight", "importance")
_PRINTED_NULLS = ("nan", "null", "none", "<na>", "#n/a")  # An empty cell may have been saved as one of these.
# Examples: `id`, `criterion_id` and `order`.
_NUMBERING_KEY = re.compile(r"(?:^|_)(?:id|idx|index|no|number|order)$")
# Example: "(importance: 80/100)", with which RLCF ends each criterion.
_IMPORTANCE = re.compile(r"\(importance: *(\d+(?:\.\d+)?) */ *100\)", re.IGNORECASE)
# Example: "Points: 1.5, Item:", with which FrontierScience starts each criterion.
_POINTS = re.compile(
    r"^[-*•\d.) \t]*Points: *([-+]?\d*\.?\d+)[ ,;*]*\s*Item:\**", re.IGNORECASE | re.MULTILINE
)
# Examples: "1. ", "2) " and "- ".
_BULLET = re.compile(r"\A(?:\d{1,4}[.)]|[-*•])\s+")
# Examples: `{`, `[{` and `["`, but not the "[Essential]" with which a criterion may begin.
_JSON_START = re.compile(r"\s*(\{|\[\s*[\[{\"'])")


class Criterion(NamedTuple):
    text: str
    points: float  # A fault has negative points.


class UnreadableRubric(RewardError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"the rubric cannot be read: {problem}")


def holds_rubric(reference: Any) -> bool:
    """Tell whether a reference is a rubric, as open-instruct's is, and not an answer."""
    value = _decode(reference)
    if isinstance(value, Mapping):
        return "rubrics" in value
    if isinstance(value, str):
        return _has_weights(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        return any(key in value[0] for key in (*_WEIGHT_KEYS, "criterion", "criteria"))
    return False


def lists_texts(reference: Any) -> bool:
    """Tell whether a reference has the shape of a rubric with no weights: a list, or several lines."""
    value = _decode(reference)
    return len(value.strip().splitlines()) > 1 if isinstance(value, str) else isinstance(value, list | tuple)


def _has_weights(text: str) -> bool:
    return bool(_POINTS.search(text) or _IMPORTANCE.search(text))


def read_criteria(cell: Any, negative: NegativeMeaning | None) -> list[Criterion]:
    """Return the criteria in a cell. A row with no rubric has none."""
    value = _decode(cell)
    if isinstance(value, Mapping) and "rubrics" in value:  # In open-instruct a negative weight is a fault.
        value = _decode(value["rubrics"])
        negative = negative or "fault"
    entries = _split_entries(value)
    if len(entries) > MAX_CRITERIA:
        raise UnreadableRubric(f"it has {len(entries):,} criteria, and the most is {MAX_CRITERIA:,}")

    criteria = []
    for entry in entries:
        if isinstance(entry, Mapping):
            criteria.append(_criterion_from_object(entry, negative))
        elif isinstance(entry, str):
            criteria += _criteria_from_text(entry)
        else:
            raise UnreadableRubric(f"the criterion {excerpt(entry, 80)} is neither text nor an object")
    if criteria and not any(criterion.points > 0 for criterion in criteria):
        raise UnreadableRubric("no criterion has points above 0, so there is nothing to divide by")
    return criteria


def _decode(cell: Any) -> Any:
    """Return a cell as plain lists and dicts, if it holds an array, or JSON or Python text."""
    value = from_array(cell)
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return unpacked(value)
    value = parse_list(value)
    if isinstance(value, list | tuple) and len(value) == 1 and '"rubrics"' in str(value[0])[:100_000]:
        return _decode(value[0])  # open-instruct keeps a list of ground truths.
    return value


def _split_entries(value: Any) -> Sequence[Any]:
    """Return a rubric's entries, each of which should be an object or a text."""
    if is_padding(value):
        return []
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, str):
        if value.strip().lower() in _PRINTED_NULLS:
            return []
        if _JSON_START.match(value):
            raise UnreadableRubric(f"{excerpt(value, 80)} is not valid JSON")
        return [value] if _has_weights(value) else value.splitlines()
    if not isinstance(value, Mapping):
        raise UnreadableRubric(f"{excerpt(value, 80)} is not a list of criteria")

    value = without_padding(value)
    lists = {key: item for key, item in value.items() if isinstance(item, list) and key != "tags"}
    if not lists:
        return [value]
    # `datasets` stores a sequence of objects as an object of lists.
    if len({len(items) for items in lists.values()}) > 1:
        raise UnreadableRubric(f"its lists ({', '.join(lists)}) differ in length")
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def _criteria_from_text(entry: str) -> list[Criterion]:
    """Return one criterion worth 1, or all those in a text where each has its points or its importance."""
    if _POINTS.search(entry):
        return _criteria_with_points(entry)
    *texts_and_weights, rest = _IMPORTANCE.split(entry)
    if not texts_and_weights:
        texts_and_weights = [rest, "1"]
    elif re.search(r"\w", rest):
        raise UnreadableRubric(f"{excerpt(rest.strip(), 80)} has no importance, though others have")
    criteria = []
    for text, weight in zip(texts_and_weights[::2], texts_and_weights[1::2], strict=True):
        if text.strip():
            criteria.append(Criterion(_BULLET.sub("", text.strip()), float(weight)))
    return criteria


def _criteria_with_points(entry: str) -> list[Criterion]:
    """Each criterion runs up to the next one's points, so the lines below it belong to it."""
    before, *weights_and_texts = _POINTS.split(entry)
    if before.strip() and not before.strip().endswith(":"):
        raise UnreadableRubric(f"{excerpt(before.strip(), 80)} has no points, though others have")
    pairs = zip(weights_and_texts[::2], weights_and_texts[1::2], strict=True)
    criteria = [Criterion(text.strip(), float(weight)) for weight, text in pairs]
    for criterion in criteria:
        if not criterion.text or re.search(r"(?i)\bPoints:.{0,20}\bItem:", criterion.text):
            raise UnreadableRubric(
                f"{excerpt(entry, 80)} needs 'Points: N, Item: ...' at the start of each line"
            )
    return criteria


def _criterion_from_object(entry: Mapping[Any, Any], negative: NegativeMeaning | None) -> Criterion:
    fields = {str(key).strip().lower(): value for key, value in entry.items() if value is not None}
    text = next((fields[key] for key in _TEXT_KEYS if key in fields), None)
    if not isinstance(text, str) or not text.strip():
        raise UnreadableRubric(f"{excerpt(fields, 80)} has no text under {' or '.join(_TEXT_KEYS)}")

    if str(fields.get("pass_criteria")).strip().lower() == "no":  # MultiChallenge asks about faults too.
        text = f'The answer to this question about the response is "no": {text.strip()}'

    weight = _find_weight(fields)
    try:
        points = float(weight)
    except (TypeError, ValueError, OverflowError):
        points = math.nan
    if not math.isfinite(points):
        raise UnreadableRubric(f"the weight of {excerpt(text, 80)} is {excerpt(weight, 40)}, not a number")

    if points < 0 and "points" not in fields:  # HealthBench's negative `points` always mark a fault.
        looks_like_pitfall = "title" in fields or text.lstrip().lower().startswith("pitfall")
        if negative == "avoided":
            points = -points
        elif negative is None and looks_like_pitfall:
            raise UsageError(
                f"Rubric: the criterion {excerpt(text, 120)} has the weight {points:g}. In Rubrics as "
                'Rewards that can mark a pitfall, worded as what a good reply does ("Avoids ..."): set '
                'negative="avoided", and meeting it earns points. If it describes the fault itself, as in '
                'HealthBench, set negative="fault", and meeting it costs points.'
            )
    return Criterion(text.strip(), points)


def _find_weight(fields: Mapping[str, Any]) -> Any:
    """Return a criterion's weight, or 1 if it has none."""
    weights = [fields[key] for key in _WEIGHT_KEYS if key in fields]
    for weight in weights:
        if not is_padding(weight):  # pandas pads the keys that this row lacks with NaN.
            return weight
    if weights:
        return weights[0]
    # A number under an unknown key may be the weight, and may be negative, so it must not count as 1.
    for key, value in fields.items():
        if type(value) in (int, float) and not _NUMBERING_KEY.search(key):
            raise UnreadableRubric(f"if {excerpt(key, 40)} is a criterion's weight, rename it to 'points'")
    return 1
