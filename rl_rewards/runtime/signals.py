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
    """Return a list that collects the refused timer signals of this task and the threads that it calls."""
    _wrap_signal()
    refused: list[int] = []
    _refusals.set(refused)
    return refused


@functools.cache
def _wrap_signal() -> None:
    set_handler = _signal.signal

    def set_handler_or_note_refusal(number: int, handler: Any) -> Any:
        try:
            return set_handler(number, handler)
        except ValueError:
            refused = _refusals.get()
            if number in _TIMERS and refused is not None:
                refused.append(number)
            raise

    _signal.signal = set_handler_or_note_refusal
