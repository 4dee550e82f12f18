"""What the local sandbox allows: the files that it may read, and the system calls that it may make."""

import errno
import functools
import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal

from rl_rewards.errors import RewardError
from rl_rewards.rewards.code import inside
from rl_rewards.rewards.code.inside import limits

Isolation = Literal["bubblewrap", "landlock", "none"]

INSIDE_FOLDER = os.path.realpath(Path(inside.__file__).parent)


# The files that the sandbox may read

_SYSTEM_FOLDERS = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo")
_SYSTEM_FILES = ("/etc/ld.so.cache", "/dev/null", "/dev/zero", "/dev/urandom")


def bubblewrap_command(scratch: str, also_readable: Collection[str] = ()) -> list[str]:
    """Return the start of a command line that runs the rest of the line under bubblewrap."""
    bwrap = shutil.which("bwrap")
    if not bwrap:
        raise RewardError("bwrap is not on the PATH")
    command = [bwrap, "--unshare-all", "--as-pid-1", "--cap-drop", "ALL"]
    paths = readable_paths(also_readable)
    for path in paths:
        command += ["--dev-bind" if path.startswith("/dev/") else "--ro-bind", path, path]
    # The tmpfs is larger than the limit, so that an overflow is detected in the same way as under Landlock.
    command += ["--size", str(2 * limits.MAX_SCRATCH_BYTES), "--tmpfs", scratch]
    if not any(path.startswith("/tmp/") for path in paths):
        command += ["--symlink", scratch, "/tmp"]
    return [*command, "--remount-ro", "/", "--"]


def interpreter() -> str:
    """Return the path of the real Python executable, outside any virtual environment."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def readable_paths(also_readable: Collection[str] = ()) -> list[str]:
    python = (os.path.join(sys.base_prefix, "lib"), sysconfig.get_path("stdlib"), interpreter())
    paths = [*_SYSTEM_FOLDERS, *_SYSTEM_FILES, *python, *map(os.path.realpath, python)]
    paths += [*package_folders(), INSIDE_FOLDER, *also_readable]
    return [path for path in dict.fromkeys(paths) if os.path.exists(path)]


def package_folders() -> list[str]:
    """Return the folders of installed packages, without the script's folder or those of editable installs."""
    names = ("site-packages", "dist-packages")
    return [os.path.realpath(path) for path in sys.path if Path(path).name in names and os.path.isdir(path)]


# The system calls that the sandbox may make

_ALLOWED_SYSCALLS = """
read readv pread64 preadv write writev pwrite64 pwritev lseek close close_range dup dup2 dup3 pipe pipe2
sendfile fsync fdatasync ftruncate stat fstat lstat newfstatat statx access faccessat faccessat2 readlink
readlinkat getdents getdents64 getcwd chdir fchdir umask mkdir mkdirat rmdir unlink unlinkat rename renameat
renameat2 select pselect6 poll ppoll epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2
sendto recvfrom recvmsg getsockname getsockopt shutdown brk mmap munmap mremap mprotect madvise msync futex
rseq set_robust_list set_tid_address sched_yield sched_getaffinity getcpu rt_sigaction rt_sigprocmask
rt_sigreturn rt_sigtimedwait rt_sigsuspend rt_sigpending sigaltstack restart_syscall pause alarm setitimer
getitimer nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times getrusage getrlimit
getpid gettid getppid getuid geteuid getgid getegid getrandom uname sysinfo exit exit_group statfs fstatfs
"""
# Landlock cannot keep these calls to the scratch folder. Under bubblewrap, all else is read-only.
_METADATA_SYSCALLS = "chmod fchmod fchmodat fchmodat2 utime utimes utimensat"
_LINK_SYSCALLS = "link linkat symlink symlinkat"
_SCMP_FLTATR_CTL_OPTIMIZE, _AS_BINARY_TREE = 8, 2
_CLONE_THREAD = 0x10000
_AF_UNIX = 1
_SOCK_STREAM = 1
_SOCK_TYPE_MASK = 0xF
# F_DUPFD, F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_GETLK, F_SETLK and F_DUPFD_CLOEXEC. sqlite needs the locks.
# F_SETOWN would let a program send signals.
_ALLOWED_FCNTL_COMMANDS = (0, 1, 2, 3, 4, 5, 6, 1030)
# TCGETS, TIOCGWINSZ, FIONREAD, FIONBIO, FIONCLEX and FIOCLEX, which query a terminal or set flags.
_ALLOWED_IOCTL_REQUESTS = (0x5401, 0x5413, 0x541B, 0x5421, 0x5450, 0x5451)
# RLIMIT_DATA, RLIMIT_STACK and RLIMIT_AS. With RLIMIT_CPU, a program could fake being killed from outside.
_SETTABLE_LIMITS = (2, 3, 9)


@functools.cache
def seccomp_filter(isolation: Isolation) -> bytes:
    """Return the compiled filter. A call that it does not allow fails with "Operation not permitted"."""
    import pyseccomp as seccomp  # The import needs libseccomp, which a machine may lack.

    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))
    with suppress(OSError):  # The kernel loads a tree three times as fast as a list. It needs libseccomp 2.5.
        rules.set_attr(_SCMP_FLTATR_CTL_OPTIMIZE, _AS_BINARY_TREE)

    def allow(name: str, *conditions: object, action: int = seccomp.ALLOW) -> None:
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:  # Each architecture lacks some calls.
            rules.add_rule(action, name, *conditions)

    def argument_is(position: int, value: int, mask: int = 2**64 - 1) -> object:
        return seccomp.Arg(position, seccomp.MASKED_EQ, mask, value)

    for name in _ALLOWED_SYSCALLS.split():
        allow(name)
    for name in _METADATA_SYSCALLS.split():
        # Under Landlock they do nothing, but report success, because `shutil.copy` makes them.
        allow(name, action=seccomp.ALLOW if isolation == "bubblewrap" else seccomp.ERRNO(0))
    for name in _LINK_SYSCALLS.split() if isolation == "bubblewrap" else ():
        allow(name)
    for name in ("listxattr", "llistxattr", "flistxattr"):  # `shutil.copy2` accepts only this refusal.
        allow(name, action=seccomp.ERRNO(errno.ENOTSUP))
    # A program may start threads but not processes. A filter cannot read the flags of clone3, so that call
    # is reported as missing, and libc falls back to clone.
    allow("clone", argument_is(0, _CLONE_THREAD, mask=_CLONE_THREAD))
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
    # asyncio needs a pair of sockets, which are connected only to each other.
    allow("socketpair", argument_is(0, _AF_UNIX), argument_is(1, _SOCK_STREAM, mask=_SOCK_TYPE_MASK))
    for command in _ALLOWED_FCNTL_COMMANDS:
        allow("fcntl", argument_is(1, command))
    for request in _ALLOWED_IOCTL_REQUESTS:
        allow("ioctl", argument_is(1, request))
    # A process may read any of its own limits, and set a few. The pid 0 means the caller.
    allow("prlimit64", argument_is(0, 0), argument_is(2, 0))
    for limit in _SETTABLE_LIMITS:
        allow("prlimit64", argument_is(0, 0), argument_is(1, limit))
    # O_TRUNC is allowed only for writing. Before Linux 6.2, Landlock lets a read-only open truncate a file.
    for name, flags_position in (("open", 1), ("openat", 2)):
        allow(name, argument_is(flags_position, 0, mask=os.O_TRUNC))
        for mode in (os.O_WRONLY, os.O_RDWR):
            allow(name, argument_is(flags_position, mode, mask=os.O_ACCMODE))

    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
