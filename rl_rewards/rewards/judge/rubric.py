"""Each row's own weighted criteria, judged one by one."""

import difflib
from collections.abc import Sequence
from dataclasses import KW_ONLY, replace
from itertools import islice
from typing import Any

from rl_rewards.core.audit_plan import AuditPlan, Cheat
from rl_rewards.core.columns import ABSENT, column
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import UsageError, excerpt, suggest
from rl_rewards.rewards.judge.asking import Asking, failures_in, without_verdict
from rl_rewards.rewards.judge.criteria import (
    COLUMNS,
    Criterion,
    Negative,
    UnreadableRubric,
    holds_rubric,
    read_criteria,
)
from rl_rewards.rewards.judge.prompt import as_text
from rl_rewards.rewards.judge.turns import is_silent
from rl_rewards.runtime.loop import in_thread

_MIN_SIMILARITY = 0.82  # This makes `rubrik` a near miss of a column's name, but not `rubric_id`.


@settings
class Rubric(Asking):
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

    column: str = COLUMNS[0]
    template: str | None = None
    _: KW_ONLY
    negative: Negative | None = None

    def __post_init__(self) -> None:
        self._set_task("criterion", self.template)
        self._fault_task = replace(self._task, is_fault=True)

    @property
    def traits(self) -> Traits:
        traits = self._asking_traits()
        if self.column in (COLUMNS[0], "reference") and not traits.needs_reference:
            traits = replace(traits, needs_reference=True, instead_of_reference=self._columns)
        return replace(traits, row_columns=[*self._columns, *traits.row_columns], audit=self._audit_plan)

    @property
    def _columns(self) -> Sequence[str]:
        return COLUMNS if self.column == COLUMNS[0] else [self.column]

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        plans = await in_thread(lambda: [self._plan(sample) for sample in samples])
        questions = [question for plan in plans if not isinstance(plan, Score) for _, question in plan]
        answers = iter(await self._chances(questions))

        def score(plan: Score | list[tuple[Criterion, Sample]]) -> Score:
            if isinstance(plan, Score):
                return plan
            return _total([criterion for criterion, _ in plan], list(islice(answers, len(plan))))

        return await in_thread(lambda: list(map(score, plans)))

    def _plan(self, sample: Sample) -> Score | list[tuple[Criterion, Sample]]:
        """Each criterion with its question, or the score if that needs no judge."""
        try:
            criteria = read_criteria(self._cell(sample), self.negative)
        except UnreadableRubric as error:
            return Score.failed(error)
        if not criteria:
            return Score(None, "skipped", "no rubric")
        if self._needs_reference and not as_text(sample.reference).strip():
            return Score(None, "skipped", "no reference")
        if is_silent(replace(sample)):  # on a copy, so that the sample does not cache its parsed turns
            return _total(criteria, [Score(c.points < 0, "ok", "the response is empty") for c in criteria])
        tasks = (self._fault_task if criterion.points < 0 else self._task for criterion in criteria)
        return [
            (c, task.sent_with(sample, criterion=c.text)) for c, task in zip(criteria, tasks, strict=True)
        ]

    def _cell(self, sample: Sample) -> Any:
        cells = [cell for name in self._columns if (cell := column(sample.info, name)) is not ABSENT]
        if self.column == "reference" or (self.column == COLUMNS[0] and holds_rubric(sample.reference)):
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

        The default column also looks in the reference, so a null reference may be an empty rubric.
        """
        if self.column != COLUMNS[0] or as_text(sample.reference).strip():
            return False
        names = [str(name).strip().lower() for name in sample.info]
        return not any(difflib.get_close_matches(usual, names, cutoff=_MIN_SIMILARITY) for usual in COLUMNS)

    def _audit_plan(self, sample: Sample) -> AuditPlan | None:
        try:
            criteria = read_criteria(cell := self._cell(sample), self.negative)
        except UnreadableRubric:
            return AuditPlan()  # it shows as a failure
        if not criteria:
            return None
        is_answer = cell is not sample.reference and not holds_rubric(sample.reference)
        return AuditPlan(reference_is_answer=is_answer, cheats=_cheats(criteria))


def _cheats(criteria: Sequence[Criterion]) -> list[Cheat]:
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


def _total(criteria: Sequence[Criterion], answers: Sequence[Score]) -> Score:
    parts: dict[str, Score] = {}
    for number, (criterion, answer) in enumerate(zip(criteria, answers, strict=True), 1):
        name = f"{criterion.text} ({number})" if criterion.text in parts else criterion.text
        reason = f"{criterion.points:+g} points if met; {answer.reason}".removesuffix("; ")
        parts[name] = replace(answer, reason=reason, parts=failures_in(answer))
    if lacking := without_verdict(answers):
        text = criteria[answers.index(lacking)].text
        return replace(lacking, reason=f"{excerpt(text, 80)}: {lacking.reason}", parts=parts)
    earned = sum(c.points * (answer.value or 0) for c, answer in zip(criteria, answers, strict=True))
    possible = sum(criterion.points for criterion in criteria if criterion.points > 0)
    return Score(earned / possible, "ok", f"{earned:.3g} of {possible:g} points", parts)
