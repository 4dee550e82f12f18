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
_inherited: list[Any] = []  # It is never freed: closing a loop or a session would hang up on the parent.


class PerProcess(Generic[T]):
    """Holds a `value` that a forked child makes anew.

    In the child, `disown` gets the parent's value first. Whatever it returns is kept from being freed.
    """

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
        return ProcessLock, ()  # A script's own class is sent to Ray with its properties' locks.


def fork_safe(cls: type[T]) -> type[T]:
    """Give a class's cached properties locks that are free in a forked child.

    Before Python 3.12, a `cached_property` has one lock for all instances, which a fork can leave held.
    """
    for base in cls.__mro__:
        for attribute in vars(base).values():
            if isinstance(attribute, cached_property) and isinstance(vars(attribute).get("lock"), _RLock):
                vars(attribute)["lock"] = ProcessLock()
    return cls


def finalize(owner: Any, close: Callable[..., Any], *resources: Any) -> "weakref.finalize[Any, Any]":
    """Do as `weakref.finalize` does, but a forked child leaves the resources to its parent."""
    creator = os.getpid()

    def close_in_creator() -> None:
        if os.getpid() == creator:
            close(*resources)
        else:
            _inherited.append(resources)

    return weakref.finalize(owner, close_in_creator)


def _after_fork() -> None:
    for held in list(_registered):
        held._renew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
