"""From a data set's columns to samples."""

import math
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

from rl_rewards.core.sample import Sample, Text
from rl_rewards.core.traits import Traits
from rl_rewards.errors import UsageError, suggest
from rl_rewards.runtime.process import fork_safe

REFERENCE_COLUMNS = ("reference", "solution", "answer", "label", "ground_truth")
ABSENT: Any = object()


def column(row: Mapping[str, Any], name: str, default: Any = ABSENT) -> Any:
    """A column's value. Unless a column has that very name, a dot reaches into an object."""
    if name in row:
        return row[name]
    value: Any = row
    for key in name.split("."):
        if value is None:
            return None
        if not isinstance(value, Mapping) or key not in value:
            return default
        value = value[key]
    return value


def values_of(row: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
    return [column(row, name, None) for name in names]


class Need(IntEnum):
    """How surely a tree of rewards needs something from its caller, such as a reference."""

    NO = 0
    MAYBE = 1  # only if a sample reaches the reward that needs it, and no reward above has supplied it
    YES = 2


class Lacking(dict[str, Any]):
    """A sample's `info`, with the errors to raise if a reward turns out to need what the caller lacked.

    The keys of `errors` are "reference", "prompt" and "column NAME".
    """

    errors: Mapping[str, str]

    def refuse(self, sample: Sample, traits: Traits, named: str | None) -> None:
        if named and f"column {named}" in self.errors and column(self, named) is ABSENT:
            raise UsageError(self.errors[f"column {named}"])
        if traits.needs_reference and sample.reference is None and "reference" in self.errors:
            raise UsageError(self.errors["reference"])
        if traits.needs_prompt and not sample.prompt and "prompt" in self.errors:
            raise UsageError(self.errors["prompt"])


def without(what: str, sample: Sample, need: Need, error: str) -> Sample:
    """The sample of a caller who lacks `what`. By `need`, the `error` is raised now, later or never."""
    if need is Need.YES:
        raise UsageError(error)
    if need is Need.NO:
        return sample
    info = Lacking(sample.info)
    info.errors = {**getattr(sample.info, "errors", {}), what: error}
    return replace(sample, info=info)


@fork_safe
@dataclass(frozen=True)
class ColumnReader:
    """Builds the samples for one tree of rewards."""

    named: Mapping[str, Need]  # the `reference_column` settings in the tree
    need: Need  # of a reference, by the rewards that name no column
    routed: Collection[str]  # the columns that decide how a sample is scored
    keeps_all: bool = False  # whether the reference's and the group's columns stay in `info`

    def sample(
        self, prompt: Text, completion: Text, columns: Mapping[str, Any], source: str | None = None
    ) -> Sample:
        """`source` is the reference's column, if the caller knows it."""
        found = [source] if source else self._reference_columns(columns)
        source = found[0] if len(found) == 1 else None
        taken = () if self.keeps_all else {"group", source} - self._kept
        info = {key: value for key, value in columns.items() if key not in taken}
        reference = column(columns, source, None) if source else None
        group = columns.get("group")
        is_blank = isinstance(group, float) and math.isnan(group)  # an empty cell in pandas
        sample = Sample(prompt, completion, reference, None if is_blank else group, info)
        for name, need in self.named.items():
            if column(columns, name) is ABSENT:
                problem = f"reference_column is '{name}', but no column is. {suggest(name, columns)}"
                sample = without(f"column {name}", sample, need, problem)
        return sample if source else self._without_reference(sample, found, columns)

    @cached_property
    def _kept(self) -> set[str]:
        """A column that a reward names also stays in `info`, where that reward looks."""
        return {*self.named, *(name.partition(".")[0] for name in (*self.named, *self.routed))}

    def _reference_columns(self, columns: Mapping[str, Any]) -> list[str]:
        if not self.need and (certain := [name for name, need in self.named.items() if need is Need.YES]):
            return certain[:1]
        found = [name for name in REFERENCE_COLUMNS if name in columns]
        is_verls = isinstance(held := columns.get("reward_model"), Mapping) and "ground_truth" in held
        return ["reward_model.ground_truth"] if is_verls and not found else found

    def _without_reference(self, sample: Sample, found: list[str], columns: Collection[str]) -> Sample:
        if found:
            problem = (
                f"several columns could be the reference: {', '.join(found)}. "
                "Choose with reference_column (--reference-column)."
            )
            if not self.need and not self.keeps_all:
                warnings.warn(f"Samples get no reference, since {problem}", stacklevel=1)
        elif self.need:
            problem = (
                f"the reward needs a reference, but no column is named {', '.join(REFERENCE_COLUMNS)}. "
                "Name yours with reference_column (--reference-column). "
                f"The other columns are: {', '.join(columns) or 'none'}."
            )
        else:
            return sample
        return without("reference", sample, self.need, problem)
