"""From each test's outcome to a score, wherever the tests ran."""

from collections.abc import Callable
from typing import Any

from rl_rewards.core.score import Score
from rl_rewards.errors import RewardError, describe
from rl_rewards.rewards.code.inside.limits import brief
from rl_rewards.rewards.code.suites import BadTests, Suite

Checker = Callable[[Any, Any, Any], Any]


class Results:
    """A test with no outcome was not reached, and has not passed."""

    def __init__(self, labels: list[str]) -> None:
        self.labels = list(labels)
        self.outcomes: list[str | None] = []  # why each failed, or None
        self.unreadable = ""  # a fault in the tests that showed only when they ran

    def skip(self) -> None:
        del self.labels[len(self.outcomes)]

    def score(self, partial: bool) -> Score:
        if self.unreadable:
            raise BadTests(self.unreadable)
        total, passed = len(self.labels), self.outcomes.count(None)
        failures = [(number, why) for number, why in enumerate(self.outcomes) if why]
        if not failures:
            if not total:
                raise BadTests("pytest finds none to run")
            if passed < total:
                raise RewardError(f"only {passed} of {total} tests were run")
            return Score(1.0, reason=f"passed {total} of {total} tests")
        number, why = failures[0]
        if number >= total:
            return Score(0.0, reason=f"before the first test: {why}" if not total else why)
        label = f" ({brief(self.labels[number], 100)})" if self.labels[number] else ""
        reason = f"test {number + 1} of {total}{label}: {why}"
        return (
            Score(passed / total, reason=f"{reason}; {passed} passed")
            if partial
            else Score(0.0, reason=reason)
        )


def consult(checker: Checker, suite: Suite, number: int, result: Any) -> bool:
    """An exception is a wrong answer, unless the checker also raises on the expected one."""
    given, (expected, *_) = suite.cases[number]
    try:
        return bool(checker(given, expected, result))
    except Exception:
        try:
            checker(given, expected, expected)
        except Exception as error:
            raise RewardError(f"the checker fails on the expected answer: {describe(error)}") from error
        return False
