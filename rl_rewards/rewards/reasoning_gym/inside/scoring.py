"""Calling a task's scorer on one row, and turning the mark that it gives into a score."""

import functools
import importlib
import json
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from rl_rewards.rewards.reasoning_gym.inside import rules
from rl_rewards.rewards.reasoning_gym.inside.rules import Entry

Scorer = Callable[[str, Entry], float]

# A row does not say which settings made it. By default this scorer knows only the words of four letters.
_WIDEST_SETTINGS = {"word_ladder": {"min_word_length": 3, "max_word_length": 5}}


class BadRow(Exception):
    """The row cannot be scored, whatever the reply. The message says why."""


@functools.cache
def load_scorer(task: str, module: str) -> Scorer:
    """Import one task alone. The whole library takes a second, and brings matplotlib into each worker."""
    category = module.partition(".")[0]
    package = ModuleType(f"reasoning_gym.{category}")
    package.__path__ = [os.path.join(sys.modules["reasoning_gym"].__path__[0], category)]
    sys.modules.setdefault(package.__name__, package)
    # `coaching` and `factory` import each other, which works only if `coaching` is imported first.
    importlib.import_module("reasoning_gym.coaching")
    importlib.import_module(f"reasoning_gym.{module}")
    factory = importlib.import_module("reasoning_gym.factory")
    dataset = factory.create_dataset(task, seed=0, **_WIDEST_SETTINGS.get(task, {}))
    return rules.REPLACED_SCORERS.get(task, dataset.score_answer)


class RowScorer:
    """Scores answers to one row. Building it raises `BadRow` unless the row's own answer earns 1."""

    def __init__(self, scorer: Scorer, task: str, gold: str | None, metadata_json: str) -> None:
        self._scorer, self._task, self._gold = scorer, task, gold
        self._metadata = _Metadata(json.loads(metadata_json, object_hook=_without_nulls, parse_float=_number))
        self._entry = {"answer": gold, "metadata": self._metadata}
        try:
            rules.prepare_row(task, self._entry)
            # A task with many right answers stores none. Any answer then shows if the row can be read.
            value, reason = self._verdict(rules.TRIAL_ANSWERS[task] if gold is None else gold)
        except Exception as error:
            self._check_metadata()
            raise BadRow(f"its scorer cannot read it ({type(error).__name__}: {error})") from None
        self._check_metadata()
        if gold is not None and value != 1:
            raise BadRow(f"its own answer does not earn 1 ({reason})")

    def score(self, answer: str) -> tuple[float, str]:
        """Return an answer's score, and the reason for it."""
        if answer == self._gold:
            return 1.0, "right"
        try:
            verdict = self._verdict(answer)
        except Exception as error:  # The row has been tried, so the answer is at fault.
            verdict = 0.0, f"wrong: it cannot be read ({type(error).__name__})"
        self._check_metadata()
        return verdict

    def _verdict(self, answer: str) -> tuple[float, str]:
        if not rules.has_form(self._task, answer, self._entry):
            return 0.0, "wrong: not in the form that the task asks for"
        check = rules.CHECKS.get(self._task)
        if check and not check(answer, self._entry):
            return 0.0, "wrong"
        mark = float(self._scorer(answer, self._entry))
        if mark >= rules.FULL_MARKS:
            return 1.0, "right"
        if mark > rules.RIGHT_ABOVE.get(self._task, 1):
            return mark, "right, but not in the best form"
        return 0.0, f"wrong, though reasoning-gym gives it {mark:.2g}" if mark else "wrong"

    def _check_metadata(self) -> None:
        if self._metadata.missing_key:
            raise BadRow(f"its metadata has no '{self._metadata.missing_key}'")


class _Metadata(dict[str, Any]):
    """Remembers a key that was missed. Most scorers would catch the error, and call the answer wrong."""

    missing_key = ""

    def __missing__(self, key: str) -> NoReturn:
        self.missing_key = key
        raise KeyError(key)


def _without_nulls(mapping: dict[str, Any]) -> dict[str, Any]:
    """Drop the nulls that Arrow puts under the keys of other rows. Pandas turns some of them into NaN."""
    return {key: value for key, value in mapping.items() if value is not None and value == value}


def _number(text: str) -> int | float:
    """Read 4.0 as 4. An integer becomes a float in a column that also holds floats or nulls."""
    value = float(text)
    return int(value) if value.is_integer() else value
