"""From a data set's columns to samples."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from rl_rewards.core.sample import Sample, Text
from rl_rewards.errors import UsageError, suggest

REFERENCE_COLUMNS = ("reference", "solution", "answer", "label", "ground_truth")


@dataclass(frozen=True)
class ColumnReader:
    """Builds the samples for one tree of rewards."""

    named: Collection[str] = ()  # the `reference_column` settings in the tree
    required: bool = False  # some reward needs a reference and names no column
    routed: Collection[str] = ()  # the columns that a Route reads

    def sample(
        self, prompt: Text, completion: Text, columns: Mapping[str, Any], source: str | None = None
    ) -> Sample:
        """`source` is the reference's column, if the caller knows it."""
        source = source or self._reference_column(columns)
        # A column that a reward names also stays in `info`, where that reward looks.
        taken = [key for key in ("group", source) if key not in self.named and key not in self.routed]
        info = {key: value for key, value in columns.items() if key not in taken}
        return Sample(prompt, completion, columns[source] if source else None, columns.get("group"), info)

    def _reference_column(self, columns: Collection[str]) -> str | None:
        for name in self.named:
            if name not in columns:
                raise UsageError(f"reference_column is '{name}', but no column is. {suggest(name, columns)}")
        if self.named and not self.required:
            return next(iter(self.named))
        found = [name for name in REFERENCE_COLUMNS if name in columns]
        if len(found) == 1:
            return found[0]
        if found:
            problem = (
                f"several columns could be the reference: {', '.join(found)}. "
                "Choose with reference_column (--reference-column)."
            )
            if self.required:
                raise UsageError(problem)
            warnings.warn(f"Samples get no reference, since {problem}", stacklevel=1)
        elif self.required:
            raise UsageError(
                f"the reward needs a reference, but no column is named {', '.join(REFERENCE_COLUMNS)}. "
                "Name yours with reference_column (--reference-column). "
                f"The other columns are: {', '.join(columns) or 'none'}."
            )
        return None
