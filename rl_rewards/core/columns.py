"""From a data set's columns to samples, and the errors for a reward whose input the data lacks."""

import math
import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rl_rewards.chat.tags import NO_TAGS
from rl_rewards.core.column_names import REFERENCE_COLUMNS, TRAINERS_REFERENCE_COLUMNS
from rl_rewards.core.sample import Sample, Text, with_markup
from rl_rewards.core.tree import Node
from rl_rewards.errors import UsageError, excerpt, suggest

TRUNCATION_COLUMNS = ("truncated", "is_truncated", "finish_reason")
ABSENT: Any = object()

_EMPTY_CELLS = ("", "none", "null", "nan")
BOOLEANS = {"true": True, "yes": True, "1": True, "1.0": True}
BOOLEANS |= {"false": False, "no": False, "0": False, "0.0": False}
# Other reasons, such as "abort", say neither that the reply ended by itself nor that it hit the limit.
_CUT_OFF_REASONS = ("length", "max_tokens", "max_output_tokens")
_ENDED_REASONS = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "tool_use")


def column(row: Mapping[str, Any], name: str, default: Any = ABSENT) -> Any:
    """Return a column's value. Unless a column has that very name, a dot reaches into an object."""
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


def split_by_picklable(row: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Exception]]:
    """Return the columns that can be sent to another rank, and the error of each that cannot."""
    picklable, errors = {}, {}
    for name, value in row.items():
        try:
            pickle.dumps(value)
        except Exception as error:
            errors[name] = error
        else:
            picklable[name] = value
    return picklable, errors


def truncation_in(row: Mapping[str, Any]) -> bool | None:
    """Return whether a row says that its reply was cut off, or None if it does not say."""
    verdicts = []
    for name in TRUNCATION_COLUMNS:
        value = row.get(name)
        if value is None:
            continue
        if name == "finish_reason":
            reason = value.get("type") if isinstance(value, Mapping) else value  # SGLang gives an object.
            text = str(reason).strip().lower()
            if text in _CUT_OFF_REASONS or text in _ENDED_REASONS:
                verdicts.append(text in _CUT_OFF_REASONS)
        elif (text := str(value).strip().lower()) in BOOLEANS:
            verdicts.append(BOOLEANS[text])
        elif text not in _EMPTY_CELLS:
            raise UsageError(
                f"'{name}' says whether the reply was cut off, so it must be true, false or empty, not "
                f"{excerpt(value, 40)}. Rename the column if it means something else."
            )
    return any(verdicts) if verdicts else None


class Missing(NamedTuple):
    """What a caller's data has no column for.

    A sample cannot show this: its reference is None both for a null cell, which skips the sample, and for
    a missing column, which is an error. The texts give the cause and the caller's own way to fix it.
    """

    reference: str = ""
    prompt: str = ""
    is_reference_ambiguous: bool = False  # The reference is missing because several columns could be it.
    # This is the column that the references came from, or "" for none. It is None if the caller does not
    # know its columns' names, as for a log. A `reference_column` that is not in `info` is then no error.
    reference_source: str | None = None

    def union(self, other: "Missing") -> "Missing":
        """Return what is missing from either of two rows."""
        if other == self:
            return self
        return Missing(
            self.reference or other.reference,
            self.prompt or other.prompt,
            self.is_reference_ambiguous or other.is_reference_ambiguous,
            other.reference_source if self.reference_source is None else self.reference_source,
        )


NOTHING_MISSING = Missing()


class ColumnReader:
    """Builds the samples for one tree of rewards."""

    def __init__(self, root: Node) -> None:
        self.named = root.reference_columns
        self.keeps_all = any(node.traits.keeps_columns for node in root.walk())
        # A column that a reward names stays in `info`, where that reward looks for it.
        self._kept = {*self.named, *(name.partition(".")[0] for name in (*self.named, *root.columns))}

        # If no other reward requires a reference, the column that one reward names serves them all.
        others = [node.traits for node in root.walk() if node.reference_column is None]
        is_required = any(traits.needs_reference and not traits.instead_of_reference for traits in others)
        declared = (node.reference_column for node in root.walk_declared())
        self._shared = [] if is_required else list(dict.fromkeys(filter(None, declared)))
        if all(traits.needs_reference is False or traits.keeps_columns for traits in others):
            self._shared = self._shared[:1]  # Only a log will show it, so there is nothing to choose.
        self._shares_if_ambiguous = not is_required

    def sample(
        self,
        prompt: Text,
        completion: Text,
        columns: Mapping[str, Any],
        source: str | None = None,
        **facts: Any,
    ) -> tuple[Sample, Missing]:
        """Return a row's sample and what the row lacks.

        `source` is the reference's column, if that is known. `facts` are the sample's keyword arguments.
        """
        candidates = [source] if source else self._candidates(columns)
        if len(candidates) == 1:
            source = candidates[0]
            reference, missing = column(columns, source, None), Missing(reference_source=source)
        else:
            reference, missing = None, _without_reference(candidates, columns)

        taken = set() if self.keeps_all else {"group", source} - self._kept
        info = {name: value for name, value in columns.items() if name not in taken}
        group = columns.get("group")
        if isinstance(group, float) and math.isnan(group):  # This is how pandas holds an empty cell.
            group = None
        return Sample(prompt, completion, reference, group, info, **facts), missing

    def _candidates(self, columns: Mapping[str, Any]) -> list[str]:
        """Return the columns that could be the reference."""
        shared = [name for name in self._shared if column(columns, name) is not ABSENT]
        if shared:
            return shared
        usual = [name for name in REFERENCE_COLUMNS if name in columns]
        if len(usual) > 1 and self._shares_if_ambiguous and len(self.named) == 1:
            return self.named if column(columns, self.named[0]) is not ABSENT else usual
        return usual or _trainers_reference(columns)


def _trainers_reference(columns: Mapping[str, Any]) -> list[str]:
    """Return the first column that the row has of those in which trainers keep the reference, if any."""
    for name in TRAINERS_REFERENCE_COLUMNS:
        outer, _, inner = name.partition(".")
        holder = columns.get(outer) if inner else columns
        if isinstance(holder, Mapping) and (inner or outer) in holder:
            return [name]
    return []


def _without_reference(candidates: Sequence[str], columns: Mapping[str, Any]) -> Missing:
    if candidates:
        cause = (
            f"several columns could be the reference: {', '.join(candidates)}. "
            "Choose with reference_column (--reference-column)."
        )
    else:
        cause = (
            f"no column is named {', '.join(REFERENCE_COLUMNS)}. "
            "Name yours with reference_column (--reference-column)."
        )
    return Missing(cause, is_reference_ambiguous=bool(candidates), reference_source="")


def apply_settings(node: Node, samples: Sequence[Sample]) -> Sequence[Sample]:
    """Return the samples with the reward's `reference_column`, `prefill` and `tags` applied."""
    name, prefill = node.reward.reference_column, node.reward.prefill
    tags = node.tags if node.reward.tags else NO_TAGS
    if name:
        samples = [replace(s, reference=column(s.info, name, s.reference)) for s in samples]
    if prefill is not None or tags is not NO_TAGS:
        samples = [with_markup(sample, prefill, tags) for sample in samples]
    return samples


def check_inputs(node: Node, samples: Sequence[Sample], missing: Missing) -> None:
    """Raise if the reward needs something that the caller has no column for, and a sample lacks it."""
    traits, named = node.traits, node.reward.reference_column
    if named and missing.reference_source not in (None, named):
        for sample in samples:
            if column(sample.info, named) is ABSENT:
                known = filter(None, [missing.reference_source, *map(str, sample.info)])
                raise UsageError(f"reference_column is '{named}', but no column is. {suggest(named, known)}")
    for name in traits.columns:
        for sample in samples:
            if column(sample.info, name) is ABSENT:
                raise UsageError(
                    f"{node.kind} needs the column '{name}'. {suggest(name, map(str, sample.info))}"
                )
    if missing.prompt and traits.needs_prompt and not all(sample.prompt for sample in samples):
        raise UsageError(f"'{node.name}' needs the prompt, but {missing.prompt}")
    if missing.reference and traits.needs_reference is not False:
        _check_reference(node, samples, missing)


def _check_reference(node: Node, samples: Sequence[Sample], missing: Missing) -> None:
    traits = node.traits
    if missing.is_reference_ambiguous:
        if traits.keeps_columns and not traits.needs_reference:
            return  # The reward gets every candidate under its own name.
        stand_ins: Sequence[str] = ()
    elif traits.needs_reference:
        stand_ins = traits.instead_of_reference
    else:
        return
    enough = [node.reference_column, *stand_ins] if node.reference_column else stand_ins

    for sample in samples:
        if sample.reference is not None or any(column(sample.info, name) is not ABSENT for name in enough):
            continue
        if not traits.needs_reference:
            raise UsageError(
                f"'{node.name}' may read the reference, but {missing.reference} "
                "If it reads none, give it needs_reference=False."
            )
        message = f"'{node.name}' needs a reference, but {missing.reference}"
        if stand_ins:
            message += f" It can also read one of these columns: {', '.join(stand_ins)}."
        if sample.info and not missing.is_reference_ambiguous:
            message += f" The data's other columns are: {', '.join(map(str, sample.info))}."
        raise UsageError(message)


def check_tree_inputs(node: Node, samples: Sequence[Sample], missing: Missing, routed: bool = False) -> None:
    """Check the inputs of every reward that is sure to get the caller's columns, before any is scored.

    Without this, a reward behind a `Gate` would first complain when the policy learns to pass it.
    """
    if node.reward.reference_column:
        samples = apply_settings(node, samples)
    # In a file of mixed tasks, a task's own columns may be on that task's rows only.
    if not (routed and (node.traits.instead_of_reference or node.traits.columns)):
        check_inputs(node, samples, missing)
    if node.declares_traits and not node.traits.makes_samples:
        for child in node.children:
            check_tree_inputs(child, samples, missing, routed or node.traits.divides == "batch")
