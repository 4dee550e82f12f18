"""What a judge is asked to decide. `Rubric` and `Pairwise` send theirs along with each sample."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from rl_rewards.core.sample import Sample
from rl_rewards.core.traits import Traits
from rl_rewards.errors import UsageError
from rl_rewards.rewards.judge import templates
from rl_rewards.rewards.judge.placeholders import INFO, OF_A_PAIR, OF_A_RESPONSE, OF_A_ROW, Template
from rl_rewards.runtime.process import fork_safe

_KEY = "judge_task"  # in a sample's `info`
_KINDS = {
    "response": (templates.for_response, OF_A_RESPONSE),
    "criterion": (templates.for_criterion, (*OF_A_RESPONSE, "criterion")),
    "pair": (templates.for_pair, OF_A_PAIR),
}


@fork_safe
@dataclass(frozen=True)
class Task:
    kind: Literal["response", "criterion", "pair"]
    template: str | None = None  # else a built-in one
    is_fault: bool = False  # meeting the criterion is bad, so an empty response counts as meeting it

    @property
    def fields(self) -> tuple[str, ...]:
        return (*OF_A_ROW, *_KINDS[self.kind][1])

    def built_in(self, rubric: str | None) -> templates.BuiltIn:
        return _KINDS[self.kind][0](rubric)

    def sent_with(self, sample: Sample, **columns: Any) -> Sample:
        return replace(sample, info={**sample.info, **columns, _KEY: self})

    def lacks(self) -> str | None:
        """A field without which its template cannot work."""
        needed = {"response": ["response"], "criterion": ["response", "criterion"], "pair": OF_A_PAIR}
        used = {"response" if field in OF_A_RESPONSE else field for field in self._used}
        return next((field for field in needed[self.kind] if field not in used), None)

    def check(self, owner: str) -> None:
        """Refuse a template that lacks a field which it needs, or has a near miss of a field's name."""
        if self.template is None:
            return
        near_misses = Template(self.template, self.fields).near_misses()
        if field := self.lacks():
            if "{{" + field + "}}" in self.template:
                fix = "Doubled braces give the literal text, so write single ones."
            elif near_misses:
                fix = near_misses
            else:
                fix = "Give a file's path as template_file, and criteria alone as a Judge's rubric."
            raise UsageError(
                f"{owner}: the template has no {{{field}}}, so the judge would never see it. {fix}"
            )
        if near_misses:
            raise UsageError(f"{owner}: {near_misses}")

    def traits(self) -> Traits:
        """What the template needs of a caller."""
        return Traits(
            needs_reference="reference" in self._used,
            needs_prompt=self.template is None or not {"question", "conversation"}.isdisjoint(self._used),
            row_columns=[field.removeprefix(INFO) for field in self._used if field.startswith(INFO)],
            parts=(),
        )

    @cached_property
    def _used(self) -> list[str]:
        return Template(self.template or "", self.fields).fields


def task_in(info: Mapping[str, Any]) -> Task | None:
    task = info.get(_KEY)
    if task is None or isinstance(task, Task):
        return task
    raise UsageError(
        f"a sample has the column '{_KEY}', which only Rubric and Pairwise may set. "
        "If one of them sent it to a server, serve it there too, around the judge."
    )
