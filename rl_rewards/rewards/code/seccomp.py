"""The system calls that a program may make. Any other fails with "Operation not permitted"."""

import errno
import functools
import os
import tempfile

_ALLOWED = """
read readv pread64 preadv write writev pwrite64 pwritev lseek close close_range dup dup2 dup3 pipe pipe2
sendfile fsync fdatasync ftruncate stat fstat lstat newfstatat statx access faccessat faccessat2 readlink
readlinkat getdents getdents64 getcwd chdir fchdir umask mkdir mkdirat rmdir unlink unlinkat rename renameat
renameat2 select pselect6 poll ppoll epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2
sendto recvfrom recvmsg getsockname getsockopt shutdown brk mmap munmap mremap mprotect madvise msync futex
rseq set_robust_list set_tid_address sched_yield sched_getaffinity getcpu rt_sigaction rt_sigprocmask
rt_sigreturn rt_sigtimedwait rt_sigsuspend rt_sigpending sigaltstack restart_syscall pause alarm setitimer
getitimer nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times getrusage getrlimit
getpid gettid getppid getuid geteuid getgid getegid getrandom uname sysinfo exit exit_group
"""
_CLONE_THREAD = 0x10000
_AF_UNIX, _SOCK_STREAM = 1, 1
_HARMLESS_FCNTL = (0, 1, 2, 3, 4, 1030)  # duplicating, and flags. F_SETOWN would send signals
_HARMLESS_IOCTL = (0x5401, 0x5413, 0x541B, 0x5421, 0x5450, 0x5451)  # terminal queries, and flags
_OWN_LIMITS = (2, 3, 9)  # data, stack and address space. A lower CPU limit would look like an outside kill


@functools.cache
def compiled_filter() -> bytes:
    import pyseccomp as seccomp  # here, since it needs libseccomp

    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))

    def allow(name: str, *conditions: object) -> None:
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:  # each architecture lacks some
            rules.add_rule(seccomp.ALLOW, name, *conditions)

    def equal(position: int, value: int, mask: int = 2**64 - 1) -> object:
        return seccomp.Arg(position, seccomp.MASKED_EQ, mask, value)

    for name in _ALLOWED.split():
        allow(name)
    allow("clone", equal(0, _CLONE_THREAD, _CLONE_THREAD))
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")  # its flags cannot be read; libc falls back
    allow("socketpair", equal(0, _AF_UNIX), equal(1, _SOCK_STREAM, 0xF))  # for asyncio; it leads nowhere
    for command in _HARMLESS_FCNTL:
        allow("fcntl", equal(1, command))
    for request in _HARMLESS_IOCTL:
        allow("ioctl", equal(1, request))
    allow("prlimit64", equal(0, 0), equal(2, 0))  # reading its own
    for limit in _OWN_LIMITS:
        allow("prlimit64", equal(0, 0), equal(1, limit))
    # Before Linux 6.2, Landlock lets a file that is opened only for reading be truncated.
    for name, flags in (("open", 1), ("openat", 2)):
        allow(name, equal(flags, 0, os.O_TRUNC))
        for mode in (os.O_WRONLY, os.O_RDWR):
            allow(name, equal(flags, mode, os.O_ACCMODE))
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
