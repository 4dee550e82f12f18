"""The kernel's guards: Landlock, capabilities, resource limits and seccomp."""

import ctypes
import os
import resource
import signal
import struct
from typing import Any

from rl_rewards.rewards.code.inside.limits import OPEN_FILES

_libc = ctypes.CDLL(None, use_errno=True)
_fork = ctypes.PyDLL(None, use_errno=True).fork  # which keeps the interpreter's lock

_SET_PDEATHSIG, _SET_SECCOMP, _SET_NO_NEW_PRIVS, _FILTER_MODE = 1, 22, 38, 2
_CAPABILITY_VERSION = 0x20080522
_CLOSE_ON_EXEC = 1

# Landlock's system calls have the same numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE, _READ, _LIST, _REMOVE_FOLDER, _REMOVE, _MAKE_FOLDER, _MAKE = (1 << n for n in (1, 2, 3, 4, 5, 7, 8))
_MOVE, _TRUNCATE = 1 << 13, 1 << 14
_RIGHTS_BY_VERSION = {1: _MOVE - 1, 2: _TRUNCATE - 1}


def _call(name: str, *arguments: Any) -> int:
    result = getattr(_libc, name)(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def bare_fork() -> int:
    """Without Python's after-fork work, which is for threads, and would copy a hundred pages."""
    if (pid := _fork()) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return pid


def memory_file(name: str) -> int:
    """As `os.memfd_create`, which conda's builds of Python lack."""
    return _call("memfd_create", name.encode(), _CLOSE_ON_EXEC)


def drop_privileges() -> None:
    """For good, and for every child. Root could otherwise lift its own limits."""
    _call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("capset", ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0)), bytes(24))


def landlock_rules(readable: list[str], scratch: str) -> int:
    """A descriptor for rules that allow reading those paths, and writing in `scratch` alone."""
    try:
        version = _call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError as error:
        raise SystemExit(f"the kernel does not offer Landlock ({error.strerror})") from None
    known = _RIGHTS_BY_VERSION.get(version, 2 * _TRUNCATE - 1)
    rules = _call("syscall", _CREATE_RULESET, struct.pack("Q", known), 8, 0)
    allowed = {path: _READ | _LIST if os.path.isdir(path) else _READ for path in readable}
    allowed[os.devnull] = _READ | _WRITE
    allowed[scratch] = _READ | _LIST | _WRITE | _TRUNCATE | _MOVE
    allowed[scratch] |= _MAKE | _MAKE_FOLDER | _REMOVE | _REMOVE_FOLDER
    for path, rights in allowed.items():
        place = os.open(path, os.O_PATH)
        _call("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", rights & known, place), 0)
        os.close(place)
    return rules


class Confinement:
    """Prepared once, so that a child has only system calls left to make."""

    def __init__(self, seccomp: bytes, landlock: int | None) -> None:
        self._instructions = ctypes.create_string_buffer(seccomp)
        header = struct.pack("HP", len(seccomp) // 8, ctypes.addressof(self._instructions))
        self._filter = header if seccomp else None
        self._landlock = landlock
        self._parent = os.getpid()

    def enter(self, keep: list[int], memory: int, file_bytes: int) -> None:
        """Confine this child, and close all of its descriptors above 2 but those in `keep`."""
        _call("prctl", _SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() != self._parent:
            os._exit(1)
        if self._landlock is not None:
            _call("syscall", _RESTRICT_SELF, self._landlock, 0)
        edges = [2, *sorted(keep), OPEN_FILES]
        for below, above in zip(edges, edges[1:], strict=False):  # noqa: RUF007
            if below + 1 < above:
                os.closerange(below + 1, above)
        cap(resource.RLIMIT_AS, memory)
        cap(resource.RLIMIT_FSIZE, file_bytes)
        if self._filter:
            _call("prctl", _SET_SECCOMP, _FILTER_MODE, self._filter, 0, 0)


def cap(kind: int, most: int, soft_only: bool = False) -> None:
    _, hard = resource.getrlimit(kind)
    most = most if hard == resource.RLIM_INFINITY else min(most, hard)
    resource.setrlimit(kind, (most, hard if soft_only else most))
