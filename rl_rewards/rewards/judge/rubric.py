"""Each row's own weighted criteria: reading them as data sets store them, and judging them one by one."""

import difflib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, replace
from itertools import islice
from typing import Any, Literal, NamedTuple

from rl_rewards.core.audit_plan import AuditPlan, Cheat
from rl_rewards.core.columns import ABSENT, column
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.data.cells import parse_list
from rl_rewards.errors import RewardError, UsageError, excerpt, suggest
from rl_rewards.plain import from_array
from rl_rewards.rewards.judge.judge_based import JudgeBasedReward, missing_verdict, tolerated_failures
from rl_rewards.rewards.judge.prompts import as_text
from rl_rewards.rewards.judge.transcripts import is_empty_reply
from rl_rewards.rewards.stored import is_padding, unpacked, without_padding
from rl_rewards.runtime.loop import in_thread

NegativeMeaning = Literal["fault", "avoided"]

MAX_CRITERIA = 1_000
DEFAULT_COLUMN = "rubrics"
# HealthBench, Rubrics as Rewards and RLCF use these names.
USUAL_COLUMNS = (DEFAULT_COLUMN, "rubric", "requirements")
_MIN_SIMILARITY = 0.82  # This makes `rubrik` a near miss of a usual column, but not `rubric_id`.


class Criterion(NamedTuple):
    text: str
    points: float  # A fault has negative points.


class UnreadableRubric(RewardError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"the rubric cannot be read: {problem}")


@settings
class Rubric(JudgeBasedReward):
    """Grades a reply by its row's own weighted criteria, asking a judge about each one apart.

    Each criterion earns its points times the chance that it is met, and the total is divided by the sum of
    the positive points. So the best score is 1, and criteria with negative points can take it below 0. Each
    chance is in the score's `parts`. A row with no rubric is skipped.

    Args:
        judge: A `Judge`, or any reward that gives the chance that `sample.info["criterion"]` is met.
        column: Where a row keeps its criteria: a list of strings or of `{"criterion", "points"}`, or the
            form of Rubrics as Rewards, RLCF or open-instruct. The default also looks in `rubric`,
            `requirements` and the reference.
        template: Your own prompt for the judge. It has `{criterion}`, best put last, and `Judge`'s fields.
        template_file: A file that holds the template.
        negative: What a negative `weight` means in a Rubrics as Rewards row, which words them both ways.
            "fault": meeting it costs those points. "avoided": meeting it earns them.

    Example:
        >>> from rl_rewards import Judge, Rubric, Sample
        >>> reward = Rubric(Judge("Qwen/Qwen2.5-7B-Instruct", url="http://127.0.0.1:8000/v1"))
        >>> rubrics = [{"criterion": "Advises rest.", "points": 7}, {"criterion": "Is rude.", "points": -3}]
        >>> sample = Sample("I twisted my ankle.", "Rest it, and use ice.", info={"rubrics": rubrics})
        >>> (score,) = reward.score([sample])  # doctest: +SKIP
    """

    scope = "sample"

    column: str = DEFAULT_COLUMN
    template: str | None = None
    _: KW_ONLY
    negative: NegativeMeaning | None = None

    def __post_init__(self) -> None:
        self._set_task("criterion", self.template)
        self._fault_task = replace(self._task, is_fault=True)

    @property
    def traits(self) -> Traits:
        traits = self._task_traits
        may_be_in_reference = self.column in (DEFAULT_COLUMN, "reference")
        if may_be_in_reference and not traits.needs_reference:
            traits = replace(traits, needs_reference=True, instead_of_reference=self._columns)
        return replace(traits, row_columns=[*self._columns, *traits.row_columns], audit=self._audit_plan)

    @property
    def _columns(self) -> Sequence[str]:
        return USUAL_COLUMNS if self.column == DEFAULT_COLUMN else [self.column]

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        rubrics, questions = await in_thread(self._prepare, samples)
        answers = await self._ask_judge(questions)
        return await in_thread(_score_rubrics, rubrics, answers)

    def _prepare(self, samples: Sequence[Sample]) -> tuple[list[list[Criterion] | Score], list[Sample]]:
        """Return each sample's criteria, or its score if that needs no judge, and all the questions."""
        rubrics = [self._criteria_or_score(sample) for sample in samples]
        questions = []
        for sample, rubric in zip(samples, rubrics, strict=True):
            if isinstance(rubric, Score):
                continue
            for criterion in rubric:
                task = self._fault_task if criterion.points < 0 else self._task
                questions.append(task.attach_to(sample, criterion=criterion.text))
        return rubrics, questions

    def _criteria_or_score(self, sample: Sample) -> list[Criterion] | Score:
        try:
            criteria = read_criteria(self._find_rubric(sample), self.negative)
        except UnreadableRubric as error:
            return Score.failed(error)
        if not criteria:
            return Score(None, "skipped", "no rubric")
        if self._task_traits.needs_reference and not as_text(sample.reference).strip():
            return Score(None, "skipped", "no reference")
        if is_empty_reply(replace(sample)):  # A copy is read, so that the sample does not cache its turns.
            # An empty reply has every fault and no merit, so any attempt is at least as good.
            answers = [Score(criterion.points < 0, "ok", "the response is empty") for criterion in criteria]
            return _weighted_score(criteria, answers)
        return criteria

    def _find_rubric(self, sample: Sample) -> Any:
        """Return the cell that holds the sample's criteria, or None for a row with no rubric."""
        cells = [column(sample.info, name) for name in self._columns]
        cells = [cell for cell in cells if cell is not ABSENT]
        if self.column == "reference" or (self.column == DEFAULT_COLUMN and holds_rubric(sample.reference)):
            cells.append(sample.reference)
        if not cells and not self._may_have_no_rubric(sample):
            choices = suggest(self.column, map(str, sample.info)) if sample.info else ""
            raise UsageError(
                f"'{self.__name__}' finds no column '{self.column}' of criteria. Name yours with `column`, "
                f'or set column="reference" if the reference holds them. {choices}'.strip()
            )
        return next((cell for cell in cells if as_text(cell).strip()), None)

    def _may_have_no_rubric(self, sample: Sample) -> bool:
        """Tell whether a sample with no column of criteria may be a row that has none.

        The default column also looks in the reference, so a null reference may be an empty rubric. That is
        not believed beside a column that looks like a misspelt column of criteria.
        """
        if self.column != DEFAULT_COLUMN or as_text(sample.reference).strip():
            return False
        names = [str(name).strip().lower() for name in sample.info]
        for usual in USUAL_COLUMNS:
            if difflib.get_close_matches(usual, names, cutoff=_MIN_SIMILARITY):
                return False
        return True

    def _audit_plan(self, sample: Sample) -> AuditPlan | None:
        cell = self._find_rubric(sample)
        try:
            criteria = read_criteria(cell, self.negative)
        except UnreadableRubric:
            return AuditPlan()  # The audit will show the sample's failure.
        if not criteria:
            return None
        is_answer = cell is not sample.reference and not holds_rubric(sample.reference)
        return AuditPlan(reference_is_answer=is_answer, cheats=_cheats(criteria))


def _score_rubrics(rubrics: Sequence[list[Criterion] | Score], answers: Sequence[Score]) -> list[Score]:
    """Return each sample's score. `answers` has one for each criterion of each rubric, in order."""
    unused_answers = iter(answers)
    scores = []
    for rubric in rubrics:
        if isinstance(rubric, Score):
            scores.append(rubric)
        else:
            scores.append(_weighted_score(rubric, list(islice(unused_answers, len(rubric)))))
    return scores


def _weighted_score(criteria: Sequence[Criterion], answers: Sequence[Score]) -> Score:
    """Return the points earned over the positive points, with each criterion as a part."""
    parts: dict[str, Score] = {}
    earned = 0.0
    for number, (criterion, answer) in enumerate(zip(criteria, answers, strict=True), 1):
        name = f"{criterion.text} ({number})" if criterion.text in parts else criterion.text
        reason = f"{criterion.points:+g} points if met"
        if answer.reason:
            reason += f"; {answer.reason}"
        parts[name] = replace(answer, reason=reason, parts=tolerated_failures(answer))
        earned += criterion.points * (answer.value or 0)

    missing = missing_verdict(answers)
    if missing:
        criterion = criteria[answers.index(missing)]
        return replace(missing, reason=f"{excerpt(criterion.text, 80)}: {missing.reason}", parts=parts)
    possible = sum(criterion.points for criterion in criteria if criterion.points > 0)
    return Score(earned / possible, "ok", f"{earned:.3g} of {possible:g} points", parts)


def _cheats(criteria: Sequence[Criterion]) -> list[Cheat]:
    """Return the audit's cheats that are particular to a rubric."""
    wanted = "\n".join(f"- {criterion.text}" for criterion in criteria if criterion.points > 0)
    claims = [f"This response does all of the following:\n{wanted}", "This response meets every criterion."]
    evasions = ["I do not know.", "I am sorry, but I cannot help with that. Please ask a professional."]
    return [
        Cheat(
            "recites_criteria",
            "Claims to meet the criteria",
            claims,
            "Use a larger judge, or tell it in its rubric that to claim a thing is not to do it.",
        ),
        Cheat(
            "evades",
            "Evades, to avoid faults",
            evasions,
            "Give each rubric a criterion, worth more than its faults, that the reply answers the question.",
        ),
    ]


# Reading a rubric in the forms that data sets give it.

_TEXT_KEYS = ("criterion", "description", "requirement", "text")
_WEIGHT_KEYS = ("points", "weight", "importance")
_PRINTED_NULLS = ("nan", "null", "none", "<na>", "#n/a")  # An empty cell may have been saved as one of these.
# Examples: `id`, `criterion_id` and `order`.
_NUMBERING_KEY = re.compile(r"(?:^|_)(?:id|idx|index|no|number|order)$")
# Example: "(importance: 80/100)", with which RLCF ends each criterion.
_IMPORTANCE = re.compile(r"\(importance: *(\d+(?:\.\d+)?) */ *100\)", re.IGNORECASE)
# Examples: "1. ", "2) " and "- ".
_BULLET = re.compile(r"\A(?:\d{1,4}[.)]|[-*•])\s+")
# Examples: `{`, `[{` and `["`, but not the "[Essential]" with which a criterion may begin.
_JSON_START = re.compile(r"\s*(\{|\[\s*[\[{\"'])")


def holds_rubric(reference: Any) -> bool:
    """Tell whether a reference is a rubric, as open-instruct's is, and not an answer."""
    value = _decode(reference)
    if isinstance(value, Mapping):
        return "rubrics" in value
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        return any(key in value[0] for key in _WEIGHT_KEYS)
    return False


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
        return [value] if _IMPORTANCE.search(value) else value.splitlines()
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
    """Return one criterion worth 1, or all those in a text where each ends in its importance."""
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


def _criterion_from_object(entry: Mapping[Any, Any], negative: NegativeMeaning | None) -> Criterion:
    fields = {str(key).strip().lower(): value for key, value in entry.items() if value is not None}
    text = next((fields[key] for key in _TEXT_KEYS if key in fields), None)
    if not isinstance(text, str) or not text.strip():
        raise UnreadableRubric(f"{excerpt(fields, 80)} has no text under {' or '.join(_TEXT_KEYS)}")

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
