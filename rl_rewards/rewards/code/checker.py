"""The user's checker. It runs in worker processes, because a program's answer may keep it busy for ever."""

import asyncio
from collections.abc import Callable
from typing import Any

from rl_rewards.errors import RewardError, describe
from rl_rewards.rewards.functions.processes import FunctionProcesses
from rl_rewards.runtime.loop import run_sync

# A user's function of a test's input, the expected answer and the program's answer.
CheckFunction = Callable[[Any, Any, Any], Any]


class Checker:
    def __init__(self, check: CheckFunction, process_count: int, timeout: float) -> None:
        self._processes = FunctionProcesses(lambda arguments: bool(check(*arguments)), process_count)
        self._timeout = timeout

    def accepts(self, test_input: Any, expected: Any, answer: Any) -> bool:
        """An answer on which the checker raises or stalls is wrong, if it copes with the expected one."""
        try:
            return self._ask(test_input, expected, answer)
        except RewardError:
            try:
                self._ask(test_input, expected, expected)
            except RewardError as error:
                raise RewardError(f"the checker fails on the expected answer: {describe(error)}") from error
            return False

    def close(self) -> None:
        self._processes.close()

    def _ask(self, *arguments: Any) -> bool:
        try:
            return run_sync(self._processes.call(arguments, self._timeout))
        except asyncio.TimeoutError:
            raise RewardError(f"it took over {self._timeout:g} s") from None
