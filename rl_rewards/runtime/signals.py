"""Noticing code that sets a timer's signal off the main thread.

Python refuses that with a ValueError, which the usual `except Exception: return 0` turns into a score.
Nothing else shows that it happened, so the function under `signal.signal` is wrapped, once.
"""

import _signal  # type: ignore[import-not-found,unused-ignore]
import functools
import signal
from contextvars import ContextVar
from typing import Any

_TIMERS = {getattr(signal, name, None) for name in ("SIGALRM", "SIGVTALRM", "SIGPROF")}

_refusals: ContextVar[list[int] | None] = ContextVar("refusals", default=None)


def watch_timers() -> list[int]:
    """A list that gets each timer's signal refused from now on, in this task and the threads it calls."""
    _wrap()
    refused: list[int] = []
    _refusals.set(refused)
    return refused


@functools.cache
def _wrap() -> None:
    set_handler = _signal.signal

    def noting(number: int, handler: Any) -> Any:
        try:
            return set_handler(number, handler)
        except ValueError:
            if number in _TIMERS and (refused := _refusals.get()) is not None:
                refused.append(number)
            raise

    _signal.signal = noting
