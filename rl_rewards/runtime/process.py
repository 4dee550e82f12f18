"""What belongs to one process. A forked child has its parent's locks and sockets, but none of its threads."""

import os
import threading
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_RLock = type(threading.RLock())
_registered: weakref.WeakSet["PerProcess[Any]"] = weakref.WeakSet()
_inherited: list[Any] = []  # never freed: closing a loop or a session would hang up on the parent


class PerProcess(Generic[T]):
    """A `value` that a forked child makes anew. `disown` is given the parent's, and returns what it drops."""

    def __init__(self, make: Callable[[], T], disown: Callable[[T], Any] = lambda value: None) -> None:
        self.value = make()
        self._make, self._disown = make, disown
        _registered.add(self)

    def _renew(self) -> None:
        _inherited.append((self.value, self._disown(self.value)))
        self.value = self._make()


class ProcessLock(PerProcess[threading.RLock]):
    """A re-entrant lock that is free in a forked child, whichever of the parent's threads held it."""

    def __init__(self) -> None:
        super().__init__(threading.RLock)

    def __enter__(self) -> None:
        self.value.acquire()

    def __exit__(self, *exception: object) -> None:
        self.value.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLock, ()  # a script's own class goes to Ray with its properties' locks


def fork_safe(cls: type[T]) -> type[T]:
    """Before Python 3.12, a `cached_property` has one lock for all instances, which a fork can leave held."""
    for base in cls.__mro__:
        for attribute in vars(base).values():
            if isinstance(attribute, cached_property) and isinstance(vars(attribute).get("lock"), _RLock):
                vars(attribute)["lock"] = ProcessLock()
    return cls


def finalize(owner: Any, close: Callable[..., Any], *resources: Any) -> "weakref.finalize[Any, Any]":
    """As `weakref.finalize`, but a forked child leaves the resources to its parent."""
    creator = os.getpid()
    return weakref.finalize(
        owner, lambda: close(*resources) if os.getpid() == creator else _inherited.append(resources)
    )


def _after_fork() -> None:
    for held in list(_registered):
        held._renew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
