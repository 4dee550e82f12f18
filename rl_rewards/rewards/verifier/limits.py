"""Limits on the verifier's work and memory.

The limits count characters and steps, never time, so a busy machine cannot change a verdict.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

MAX_REPLY = 32_000  # characters at the end of a reply that are searched for the answer
MAX_MARKERS = 24  # markers of one kind that are read, counted from the end
MAX_STATEMENT = 1_500  # characters of prose that are read at a time
MAX_VALUES = 16  # values of one sentence that are read, counted from the end
MAX_AFTERWORD = 100  # characters that may follow a closing statement
MAX_GAP = 120  # characters between two values that are offered together
MAX_ANSWER = 5_000  # characters
MAX_TOKENS = 1_000
MAX_DEPTH = 32  # levels of nesting
MAX_EXACT_BITS = 40_000  # Larger numbers are rounded to the working precision.
MAX_STEPS = 25_000  # The budget of one comparison. A step takes roughly a microsecond.
MAX_SHORT_TEXT = 160  # characters. Text up to this length is cheap to scan and to cache.

_caches: list[Any] = []


def cached(function: F) -> F:
    """Cache a function whose first one or two arguments are text of any length.

    The cache holds many calls with short text and only a few with long text, which bounds its memory.
    """
    short_cache = cached_small(function)
    long_cache = functools.lru_cache(8)(function)
    _caches.append(long_cache)

    @functools.wraps(function)
    def call(text: str, *others: Any) -> Any:
        length = len(text)
        if others and isinstance(others[0], str):
            length += len(others[0])
        if length <= MAX_SHORT_TEXT:
            return short_cache(text, *others)
        if length <= 2 * MAX_ANSWER:
            return long_cache(text, *others)
        return function(text, *others)

    return cast(F, call)


def cached_small(function: F) -> F:
    """Cache a function whose arguments are always short."""
    cache = functools.lru_cache(1024)(function)
    _caches.append(cache)
    return cast(F, cache)


def clear_caches() -> None:
    for cache in _caches:
        cache.cache_clear()
