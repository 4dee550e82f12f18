"""The trainer's side of the local sandbox: what it allows, starting it, and running a submission in it."""

import errno
import functools
import marshal
import os
import select
import shutil
import signal
import socket
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from rl_rewards.errors import RewardError, UsageError, describe
from rl_rewards.rewards.code import inside
from rl_rewards.rewards.code.formats import Suite
from rl_rewards.rewards.code.inside import limits, values
from rl_rewards.rewards.code.inside.rpc import Channel, MessageTooLarge
from rl_rewards.rewards.code.inside.test_runner import Job
from rl_rewards.rewards.code.problem import Results, Submission, prepare_problem
from rl_rewards.runtime.workers import WorkerDied, WorkerProcess

Isolation = Literal["bubblewrap", "landlock", "none"]

# These are the sandbox's only environment variables, until the fork server adds HOME and TMPDIR.
ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # The order of a set is then the same on every run.
    "PYTHONUTF8": "1",
    "LC_ALL": "C",
    "TZ": "UTC",
    "MALLOC_ARENA_MAX": "1",  # Each thread would otherwise reserve 64 MB of the memory allowance.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "LD_LIBRARY_PATH": os.path.join(sys.base_prefix, "lib"),
}
_MAX_START_SECONDS = 120
_INSIDE_FOLDER = os.path.realpath(Path(inside.__file__).parent)
# This script starts the fork server. It registers empty packages, so the rest of rl_rewards is not imported.
_BOOTSTRAP = f"""import sys, types
for name in ("rl_rewards", "{inside.__name__}"):
    sys.modules[name] = types.ModuleType(name)
sys.modules[name].__path__ = [sys.argv[1]]
from {inside.__name__}.fork_server import main
main(int(sys.argv[2]))"""

_HOW_TO_ENABLE = {
    "bubblewrap": "install it (apt install bubblewrap), where user namespaces are allowed",
    "landlock": "use Linux 5.13 or later with Landlock enabled, and in Docker version 23 or later",
}
# A test runner dies of one of these signals if a test cannot cope with a value from the program. That is the
# program's fault.
_REASON_BY_EXIT_STATUS = {
    -signal.SIGPROF: f"{limits.TIME_LIMIT}: checking what it returned took too long",
    -signal.SIGALRM: f"{limits.TIME_LIMIT}: asleep or blocked",
    -signal.SIGSEGV: f"{limits.MEMORY_LIMIT}: what it returned is nested too deeply",
}


class Sandbox(WorkerProcess):
    """A fork server, which runs one submission at a time."""

    def __init__(self, isolation: Isolation, max_memory: int) -> None:
        seccomp = b"" if isolation == "none" else seccomp_filter()
        command = [interpreter(), "-S", "-s", "-B", "-c", _BOOTSTRAP, _INSIDE_FOLDER]
        self._scratch_on_disk = None
        self._runner_socket: socket.socket | None = None
        if isolation == "bubblewrap":
            scratch = "/scratch"
            command = [*bubblewrap_command(scratch), *command]
        else:
            scratch = os.path.realpath(tempfile.mkdtemp(prefix="rl-rewards-code-"))
            self._scratch_on_disk = scratch
        super().__init__(command, ENVIRONMENT)
        self._fork_server = _open_channel(self.channel, _MAX_START_SECONDS)
        options = {
            "memory": max_memory,
            "scratch": scratch,
            "seccomp": seccomp,
            "landlock": _readable_paths() if isolation == "landlock" else None,
            "packages": _package_folders(),
        }
        try:
            with self._detect_death():
                self._fork_server.send_bytes(marshal.dumps(options))
                self._fork_server.receive()  # The fork server sends one message once it is ready.
        except BaseException:
            self.close()
            raise

    def run_tests(self, submission: Submission) -> Results:
        job = submission.problem.job.copy()
        job["source"] = submission.source
        job["timeout"] = submission.timeout
        job["partial"] = submission.partial
        job["tolerance"] = submission.tolerance
        job["has_checker"] = submission.checker is not None

        results = Results(submission.problem.labels)
        finished = False
        with self._detect_death():
            runner = self._connect_to_runner(job)
            try:
                runner.send_bytes(marshal.dumps(dict(job)))
                while True:
                    match runner.receive(8 * limits.MAX_OUTPUT_BYTES):
                        case ["check", index, encoded] if submission.checker:
                            answer = values.decode(encoded, lambda *_: None)
                            runner.send(submission.run_checker(index, answer))
                        case ["tests", names]:
                            results.labels = names
                        case ["passed"]:
                            results.outcomes.append(None)
                        case ["failed", reason]:
                            results.outcomes.append(reason)
                        case ["skipped"]:
                            results.skip_test()
                        case ["done"]:
                            finished = True
                        case ["bad tests", reason]:
                            finished = True
                            results.bad_tests = reason
                        case ["idle", overflowed]:
                            status = 0
                            break
            except (EOFError, ConnectionError):  # The test runner has exited.
                status, overflowed = self._close_runner()

        if overflowed:
            results.outcomes = [limits.SCRATCH_LIMIT]
            results.bad_tests = ""
        elif not finished:
            if status not in _REASON_BY_EXIT_STATUS:
                cause = self.last_words() or f"exit status {status}"
                raise WorkerDied(f"the sandbox broke: {cause}")
            results.outcomes.append(_REASON_BY_EXIT_STATUS[status])
        return results

    def close(self) -> None:
        super().close()
        if self._runner_socket:
            self._runner_socket.close()
        if self._scratch_on_disk:
            limits.remove_scratch(self._scratch_on_disk)

    def _connect_to_runner(self, job: Job) -> Channel:
        """Return a channel to a test runner. Tests that could change their runner get a new one."""
        if self._runner_socket and not job["side_effect_free"]:
            self._close_runner()
        if not self._runner_socket:
            self.channel.sendall(b"p" if job["kind"] == "pytest" else b".")
            _wait_until_ready(self.channel, writing=False, timeout=_MAX_START_SECONDS)
            _, descriptors, _, _ = socket.recv_fds(self.channel, 1, 1)
            if not descriptors:
                raise EOFError
            os.set_inheritable(descriptors[0], False)
            self._runner_socket = socket.socket(fileno=descriptors[0])
        return _open_channel(self._runner_socket, 3 * limits.max_wall_seconds(job["timeout"]))

    def _close_runner(self) -> tuple[int, bool]:
        """Hang up on the test runner. Return its exit status, and whether the scratch folder overflowed."""
        if self._runner_socket:
            with self._runner_socket, suppress(OSError):
                self._runner_socket.shutdown(socket.SHUT_RDWR)
        self._runner_socket = None
        return self._fork_server.receive()

    @contextmanager
    def _detect_death(self) -> Iterator[None]:
        """Turn a broken or silent connection into `WorkerDied`, so that the pool replaces this sandbox."""
        try:
            yield
        except TimeoutError:
            raise WorkerDied("the sandbox stopped answering") from None
        except (EOFError, OSError, MessageTooLarge):
            self.wait_for_exit()
            raise WorkerDied(f"the sandbox died: {self.last_words() or 'it was killed'}") from None


def _open_channel(connection: socket.socket, timeout: float) -> Channel:
    connection.setblocking(False)
    return Channel(connection.fileno(), lambda writing: _wait_until_ready(connection, writing, timeout))


def _wait_until_ready(connection: socket.socket, writing: bool, timeout: float) -> None:
    poll = select.poll()
    poll.register(connection, select.POLLOUT if writing else select.POLLIN)
    if not poll.poll(min(timeout * 1000, 2**31 - 1)):
        raise TimeoutError


def choose_isolation(setting: str, max_memory: int) -> Isolation:
    """Return the first kind of isolation that `setting` allows and under which a program really runs."""
    if sys.platform != "linux":
        raise UsageError("Code runs programs only on Linux. Elsewhere, set url to a SandboxFusion server.")
    kinds: Any = ["bubblewrap", "landlock"] if setting == "auto" else [setting]
    failures = []
    for kind in kinds:
        try:
            _run_trial_program(kind, max_memory)
        except Exception as error:
            if "seccomp" in str(error):
                fix = "install libseccomp (apt install libseccomp2)"
            else:
                fix = _HOW_TO_ENABLE.get(kind, "raise memory")
            failures.append(f"  {kind}: {describe(error)}. To fix it, {fix}.\n")
        else:
            return kind
    raise UsageError(
        f"Code cannot run programs in isolation on this machine.\n{''.join(failures)}"
        'Or set url to a SandboxFusion server. sandbox="none" runs them with your own rights, unisolated.'
    )


def _run_trial_program(isolation: Isolation, max_memory: int) -> None:
    """Raise unless a correct program passes its test under this isolation."""
    problem = prepare_problem(Suite(kind="stdio", cases=(("a", ["a"]),)), "")
    submission = Submission(problem, "print(input())", timeout=10, tolerance=0)
    sandbox = Sandbox(isolation, max_memory)
    try:
        score = sandbox.run_tests(submission).score(partial=False)
    finally:
        sandbox.close()
    if not score.value:
        raise WorkerDied(f"a correct program failed, with {score.reason}")


# The files that the sandbox may read

_SYSTEM_FOLDERS = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo")
_SYSTEM_FILES = ("/etc/ld.so.cache", "/dev/null", "/dev/zero", "/dev/urandom")


def bubblewrap_command(scratch: str) -> list[str]:
    """Return the start of a command line that runs the rest of the line under bubblewrap."""
    bwrap = shutil.which("bwrap")
    if not bwrap:
        raise RewardError("bwrap is not on the PATH")
    command = [bwrap, "--unshare-all", "--as-pid-1", "--cap-drop", "ALL"]
    for path in _readable_paths():
        command += ["--dev-bind" if path.startswith("/dev/") else "--ro-bind", path, path]
    # The tmpfs is larger than the limit, so that an overflow is detected in the same way as under Landlock.
    command += ["--size", str(2 * limits.MAX_SCRATCH_BYTES), "--tmpfs", scratch]
    return [*command, "--remount-ro", "/", "--"]


def interpreter() -> str:
    """Return the path of the real Python executable, outside any virtual environment."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def _readable_paths() -> list[str]:
    python = (os.path.join(sys.base_prefix, "lib"), sysconfig.get_path("stdlib"), interpreter())
    paths = [*_SYSTEM_FOLDERS, *_SYSTEM_FILES, *python, *map(os.path.realpath, python)]
    paths += [*_package_folders(), _INSIDE_FOLDER]
    return [path for path in dict.fromkeys(paths) if os.path.exists(path)]


def _package_folders() -> list[str]:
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
getpid gettid getppid getuid geteuid getgid getegid getrandom uname sysinfo exit exit_group
"""
_CLONE_THREAD = 0x10000
_AF_UNIX = 1
_SOCK_STREAM = 1
_SOCK_TYPE_MASK = 0xF
# F_DUPFD, F_GETFD, F_SETFD, F_GETFL, F_SETFL and F_DUPFD_CLOEXEC. F_SETOWN would let a program send signals.
_ALLOWED_FCNTL_COMMANDS = (0, 1, 2, 3, 4, 1030)
# TCGETS, TIOCGWINSZ, FIONREAD, FIONBIO, FIONCLEX and FIOCLEX, which query a terminal or set flags.
_ALLOWED_IOCTL_REQUESTS = (0x5401, 0x5413, 0x541B, 0x5421, 0x5450, 0x5451)
# RLIMIT_DATA, RLIMIT_STACK and RLIMIT_AS. With RLIMIT_CPU, a program could fake being killed from outside.
_SETTABLE_LIMITS = (2, 3, 9)


@functools.cache
def seccomp_filter() -> bytes:
    """Return the compiled filter. A call that it does not allow fails with "Operation not permitted"."""
    import pyseccomp as seccomp  # The import needs libseccomp, which a machine may lack.

    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))

    def allow(name: str, *conditions: object) -> None:
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:  # Each architecture lacks some calls.
            rules.add_rule(seccomp.ALLOW, name, *conditions)

    def argument_is(position: int, value: int, mask: int = 2**64 - 1) -> object:
        return seccomp.Arg(position, seccomp.MASKED_EQ, mask, value)

    for name in _ALLOWED_SYSCALLS.split():
        allow(name)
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
