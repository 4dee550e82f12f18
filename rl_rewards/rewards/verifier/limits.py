"""The bounds on work. They count characters and steps, never time, so load cannot change a verdict."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

MAX_REPLY = 32_000  # characters, from the end of a reply, in which the answer is looked for
MAX_MARKERS = 24  # the last ones
MAX_STATEMENT = 1_500  # characters of prose read at a time
MAX_VALUES = 16  # the last ones of a sentence
MAX_AFTERWORD = 100  # characters that may follow a closing statement
MAX_GAP = 120  # characters between values that are offered together
MAX_ANSWER = 5_000  # characters
MAX_TOKENS = 1_000
MAX_DEPTH = 32
MAX_EXACT_BITS = 40_000  # larger numbers are held to the working precision
MAX_STEPS = 25_000  # for one comparison; a step is roughly a microsecond

_caches: list[Any] = []


def cached_small(function: F) -> F:
    """For a function whose arguments are always short."""
    _caches.append(remembering := functools.lru_cache(1024)(function))
    return cast(F, remembering)


def cached(function: F) -> F:
    """Remember many calls with short text and a few with long text, so that the bytes held are bounded."""
    many, few = cached_small(function), functools.lru_cache(8)(function)
    _caches.append(few)

    @functools.wraps(function)
    def call(text: str, *others: Any) -> Any:
        length = len(text) + len(others[0]) if others and isinstance(others[0], str) else len(text)
        return (many if length <= 160 else few if length <= 2 * MAX_ANSWER else function)(text, *others)

    return cast(F, call)


def clear_caches() -> None:
    for cache in _caches:
        cache.cache_clear()
