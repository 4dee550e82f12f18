"""Restricting a process through the kernel: capabilities, Landlock, resource limits and seccomp."""

import ctypes
import itertools
import os
import resource
import signal
import struct
from typing import Any

from rl_rewards.rewards.code.inside.limits import MAX_OPEN_FILES

_libc = ctypes.CDLL(None, use_errno=True)
_fork = ctypes.PyDLL(None, use_errno=True).fork  # PyDLL holds the GIL during the call.

# The constants below have the names that they have in the kernel's headers.
_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_LINUX_CAPABILITY_VERSION_3 = 0x20080522
_MFD_CLOEXEC = 1

# Landlock's system calls have the same numbers on every architecture.
_SYS_LANDLOCK_CREATE_RULESET = 444
_SYS_LANDLOCK_ADD_RULE = 445
_SYS_LANDLOCK_RESTRICT_SELF = 446
_LANDLOCK_CREATE_RULESET_VERSION = 1
_LANDLOCK_RULE_PATH_BENEATH = 1

# Landlock's access rights, without the prefix LANDLOCK_ACCESS_FS.
_WRITE_FILE = 1 << 1
_READ_FILE = 1 << 2
_READ_DIR = 1 << 3
_REMOVE_DIR = 1 << 4
_REMOVE_FILE = 1 << 5
_MAKE_DIR = 1 << 7
_MAKE_REG = 1 << 8
_REFER = 1 << 13  # Allows moving a file to another folder. Landlock has it from version 2.
_TRUNCATE = 1 << 14  # Landlock has it from version 3.

# Each mask holds every right that a version can restrict, including the rights that are never granted.
_ALL_RIGHTS_BY_VERSION = {1: _REFER - 1, 2: _TRUNCATE - 1}
_ALL_RIGHTS_FROM_VERSION_3 = 2 * _TRUNCATE - 1


class Confinement:
    """The restrictions for forked children. The parent prepares them, so a child only makes system calls."""

    def __init__(self, seccomp_filter: bytes, landlock_ruleset: int | None) -> None:
        # The kernel's `struct sock_fprog` holds the number of 8-byte instructions and their address.
        self._instructions = ctypes.create_string_buffer(seccomp_filter)
        sock_fprog = struct.pack("HP", len(seccomp_filter) // 8, ctypes.addressof(self._instructions))
        self._sock_fprog = sock_fprog if seccomp_filter else None
        self._landlock_ruleset = landlock_ruleset
        self._parent_pid = os.getpid()

    def apply(self, keep_open: list[int], max_memory: int, max_file_bytes: int) -> None:
        """Confine the calling child, and close its descriptors above 2 that are not in `keep_open`."""
        _call_libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() != self._parent_pid:
            os._exit(1)  # The parent died before the signal was set up.
        if self._landlock_ruleset is not None:
            _call_libc("syscall", _SYS_LANDLOCK_RESTRICT_SELF, self._landlock_ruleset, 0)
        for below, above in itertools.pairwise([2, *sorted(keep_open), MAX_OPEN_FILES]):
            if below + 1 < above:
                os.closerange(below + 1, above)
        set_limit(resource.RLIMIT_AS, max_memory)
        set_limit(resource.RLIMIT_FSIZE, max_file_bytes)
        if self._sock_fprog:
            _call_libc("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, self._sock_fprog, 0, 0)


def reset_signals() -> None:
    """Set how the sandbox's first process, and so each of its children, takes signals."""
    # Signals that the trainer blocks or ignores are inherited, and the sandbox depends on these.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in (signal.SIGALRM, signal.SIGPROF, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    # A scheduler sends these to every process of a job. The sandbox ends with the trainer, and cleans up.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)


def drop_privileges() -> None:
    """Drop all capabilities for good, here and in every child. Root could otherwise lift its own limits."""
    _call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    header = ctypes.create_string_buffer(struct.pack("Ii", _LINUX_CAPABILITY_VERSION_3, 0))
    no_capabilities = bytes(24)
    _call_libc("capset", header, no_capabilities)


def create_landlock_ruleset(readable: list[str], scratch: str) -> int:
    """Return the descriptor of a ruleset that allows reading `readable`, and writing only in `scratch`."""
    try:
        version = _call_libc(
            "syscall", _SYS_LANDLOCK_CREATE_RULESET, None, 0, _LANDLOCK_CREATE_RULESET_VERSION
        )
    except OSError as error:
        raise SystemExit(f"the kernel does not offer Landlock ({error.strerror})") from None
    all_rights = _ALL_RIGHTS_BY_VERSION.get(version, _ALL_RIGHTS_FROM_VERSION_3)
    ruleset = _call_libc("syscall", _SYS_LANDLOCK_CREATE_RULESET, struct.pack("Q", all_rights), 8, 0)

    allowed = {path: _READ_FILE | _READ_DIR if os.path.isdir(path) else _READ_FILE for path in readable}
    allowed[os.devnull] = _READ_FILE | _WRITE_FILE
    allowed[scratch] = _READ_FILE | _READ_DIR | _WRITE_FILE | _TRUNCATE | _REFER
    allowed[scratch] |= _MAKE_REG | _MAKE_DIR | _REMOVE_FILE | _REMOVE_DIR
    for path, rights in allowed.items():
        descriptor = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", rights & all_rights, descriptor)
        _call_libc("syscall", _SYS_LANDLOCK_ADD_RULE, ruleset, _LANDLOCK_RULE_PATH_BENEATH, rule, 0)
        os.close(descriptor)
    return ruleset


def set_limit(kind: int, limit: int, soft_only: bool = False) -> None:
    """Set a resource limit, or keep to the current hard limit if that is lower."""
    _, hard = resource.getrlimit(kind)
    if hard != resource.RLIM_INFINITY:
        limit = min(limit, hard)
    resource.setrlimit(kind, (limit, hard if soft_only else limit))


def fork_without_hooks() -> int:
    """Fork without Python's after-fork work, which is meant for threads and would copy a hundred pages."""
    pid = _fork()
    if pid < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return pid


def memfd_create(name: str) -> int:
    """Create a file in memory, like `os.memfd_create`, which conda's builds of Python lack."""
    return _call_libc("memfd_create", name.encode(), _MFD_CLOEXEC)


def _call_libc(name: str, *arguments: Any) -> int:
    converted = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result = getattr(_libc, name)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
