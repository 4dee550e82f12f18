"""The trainer's side of the local sandbox: starting it, and running a submission in it."""

import marshal
import os
import select
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rl_rewards.errors import UsageError, describe
from rl_rewards.rewards.code import inside
from rl_rewards.rewards.code.formats import Suite
from rl_rewards.rewards.code.inside import answers, limits
from rl_rewards.rewards.code.inside.channel import Channel, MessageTooLarge
from rl_rewards.rewards.code.inside.job import Job
from rl_rewards.rewards.code.inside.scratch import remove_scratch
from rl_rewards.rewards.code.isolation import (
    INSIDE_FOLDER,
    Isolation,
    bubblewrap_command,
    interpreter,
    package_folders,
    readable_paths,
    seccomp_filter,
)
from rl_rewards.rewards.code.problem import Results, Submission, prepare_problem
from rl_rewards.runtime.workers import WorkerDied, WorkerProcess

# These are the sandbox's only environment variables, until the fork server adds HOME and TMPDIR.
ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # The order of a set is then the same on every run.
    "PYTHONUTF8": "1",
    "LC_ALL": "C",
    "TZ": "UTC",
    "MPLBACKEND": "agg",
    "MALLOC_ARENA_MAX": "1",  # Each thread would otherwise reserve 64 MB of the memory allowance.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "LD_LIBRARY_PATH": os.path.join(sys.base_prefix, "lib"),
}
_MAX_START_SECONDS = 120
# This script starts the sandbox's first process. It registers empty packages, so that importing one module
# does not import the rest of its package.
_BOOTSTRAP = """import sys, types
for name, path in {packages!r}.items():
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = path
from {module} import main
main(int(sys.argv[1]))"""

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


class Worker:
    """One of `Code`'s workers. Rows that need pytest get a sandbox apart, since forks inherit imports."""

    def __init__(self, isolation: Isolation, max_memory: int) -> None:
        self._isolation, self._max_memory = isolation, max_memory
        self._sandboxes: dict[bool, Sandbox] = {}
        self._has_hung_up = False

    def run_tests(self, submission: Submission) -> Results:
        with_pytest = submission.problem.suite.kind == "pytest"
        if with_pytest not in self._sandboxes:
            self._sandboxes[with_pytest] = Sandbox(self._isolation, self._max_memory, with_pytest)
        if self._has_hung_up:
            raise WorkerDied("the sandbox was stopped")
        return self._sandboxes[with_pytest].run_tests(submission)

    def hang_up(self) -> None:
        self._has_hung_up = True
        for sandbox in list(self._sandboxes.values()):
            sandbox.hang_up()

    def close(self) -> None:
        for sandbox in self._sandboxes.values():
            sandbox.close()


class SandboxProcess(WorkerProcess):
    """A sandbox whose first process calls `main` in `module`, with the descriptor of its socket.

    That process is sent `options`, and answers with one message once it is ready. It must confine its
    children, with `inside.confine`. `packages` gives the folder of each further package that it may import.
    """

    def __init__(
        self, isolation: Isolation, module: str, packages: Mapping[str, str], options: Mapping[str, Any]
    ) -> None:
        seccomp = b"" if isolation == "none" else seccomp_filter(isolation)
        paths = {"rl_rewards": [], inside.__name__: [INSIDE_FOLDER]}
        paths |= {name: [folder] for name, folder in packages.items()}
        command = [interpreter(), "-S", "-s", "-B", "-c", _BOOTSTRAP.format(packages=paths, module=module)]
        self._scratch_on_disk = None
        if isolation == "bubblewrap":
            scratch = "/scratch"
            command = [*bubblewrap_command(scratch, packages.values()), *command]
        else:
            scratch = os.path.realpath(tempfile.mkdtemp(prefix="rl-rewards-code-"))
            self._scratch_on_disk = scratch
        super().__init__(command, ENVIRONMENT)
        self._fork_server = open_channel(self.channel, _MAX_START_SECONDS)
        options = {
            **options,
            "scratch": scratch,
            "seccomp": seccomp,
            "landlock": readable_paths(packages.values()) if isolation == "landlock" else None,
            "packages": package_folders(),
        }
        try:
            with self._detect_death():
                self._fork_server.send_bytes(marshal.dumps(options))
                self._fork_server.receive()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        super().close()
        if self._scratch_on_disk:
            remove_scratch(self._scratch_on_disk)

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


class Sandbox(SandboxProcess):
    """A fork server, which runs one submission at a time."""

    def __init__(self, isolation: Isolation, max_memory: int, with_pytest: bool = False) -> None:
        self._runner_socket: socket.socket | None = None
        options = {"memory": max_memory, "pytest": with_pytest}
        super().__init__(isolation, f"{inside.__name__}.fork_server", {}, options)

    def run_tests(self, submission: Submission) -> Results:
        job = submission.problem.job.copy()
        job["source"] = submission.source
        job["epilogue"] = submission.problem.imports_for(submission.source)
        job["timeout"] = submission.timeout
        job["total_timeout"] = submission.total_timeout
        job["partial"] = submission.partial
        job["tolerance"] = submission.tolerance
        job["has_checker"] = submission.checker is not None

        results = Results(submission.problem.labels)
        finished = self._has_too_many_threads = False
        self._next_thread_count = time.monotonic() + limits.POLL_SECONDS
        with self._detect_death():
            runner = self._connect_to_runner(job)
            try:
                runner.send_bytes(marshal.dumps(dict(job)))
                for report in _reports_from(runner):
                    match report:
                        case ["check", index, encoded] if submission.checker:
                            answer = answers.from_data(encoded)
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

        if overflowed or self._has_too_many_threads:
            results.outcomes = [limits.SCRATCH_LIMIT if overflowed else limits.THREAD_LIMIT]
            results.bad_tests = ""
        elif not finished:
            if status not in _REASON_BY_EXIT_STATUS:
                cause = self.last_words() or f"exit status {status}"
                raise WorkerDied(f"the sandbox broke: {cause}")
            if not submission.partial:  # Its reports are lost, so the failure is put after the last test.
                results.outcomes = [None] * len(results.labels)
            results.outcomes.append(_REASON_BY_EXIT_STATUS[status])
        return results

    def close(self) -> None:
        super().close()
        if self._runner_socket:
            self._runner_socket.close()

    def _connect_to_runner(self, job: Job) -> Channel:
        """Return a channel to a test runner. Tests that could change their runner get a new one."""
        if self._runner_socket and not job["side_effect_free"]:
            self._close_runner()
        if not self._runner_socket:
            self.channel.sendall(b".")
            _wait_until_ready(self.channel, writing=False, timeout=_MAX_START_SECONDS)
            _, descriptors, _, _ = socket.recv_fds(self.channel, 1, 1)
            if not descriptors:
                raise EOFError
            os.set_inheritable(descriptors[0], False)
            self._runner_socket = socket.socket(fileno=descriptors[0])
        silence = limits.max_total_wall_seconds(job["total_timeout"]) + 3 * limits.max_wall_seconds(
            job["timeout"]
        )
        return open_channel(self._runner_socket, silence, self._limit_threads)

    def _limit_threads(self) -> None:
        """Kill a process with too many threads. The kernel's own limit does not bind root."""
        if time.monotonic() < self._next_thread_count:
            return
        self._next_thread_count = time.monotonic() + limits.POLL_SECONDS
        for pid in _descendants(self._process.pid):
            with suppress(OSError):  # It may have ended.
                if len(os.listdir(f"/proc/{pid}/task")) > limits.MAX_THREADS:
                    self._has_too_many_threads = True
                    os.kill(pid, signal.SIGKILL)

    def _close_runner(self) -> tuple[int, bool]:
        """Hang up on the test runner. Return its exit status, and whether the scratch folder overflowed."""
        if self._runner_socket:
            with self._runner_socket, suppress(OSError):
                self._runner_socket.shutdown(socket.SHUT_RDWR)
        self._runner_socket = None
        return self._fork_server.receive()


def _reports_from(runner: Channel) -> Iterator[Any]:
    while True:
        yield from runner.receive(8 * limits.MAX_OUTPUT_BYTES)


def _descendants(pid: int) -> Iterator[int]:
    with suppress(OSError):
        for child in map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
            yield child
            yield from _descendants(child)


def open_channel(
    connection: socket.socket, timeout: float, meanwhile: Callable[[], None] = lambda: None
) -> Channel:
    connection.setblocking(False)
    return Channel(
        connection.fileno(), lambda writing: _wait_until_ready(connection, writing, timeout, meanwhile)
    )


def _wait_until_ready(
    connection: socket.socket, writing: bool, timeout: float, meanwhile: Callable[[], None] = lambda: None
) -> None:
    poll = select.poll()
    poll.register(connection, select.POLLOUT if writing else select.POLLIN)
    for _ in range(int(timeout / limits.POLL_SECONDS) + 1):
        meanwhile()
        if poll.poll(limits.POLL_SECONDS * 1000):
            return
    raise TimeoutError


def choose_isolation(setting: str, max_memory: int, reward: str, alternative: str = "") -> Isolation:
    """Return the first kind of isolation that `setting` allows and under which a program really runs.

    If there is none, the error names the `reward`, and ends with its own `alternative` to the sandbox.
    """
    if sys.platform != "linux":
        raise UsageError(f"{reward} runs programs only on Linux. {alternative}".strip())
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
        f"{reward} cannot run programs in isolation on this machine.\n{''.join(failures)}"
        f'sandbox="none" runs them with your own rights, unisolated. {alternative}'.strip()
    )


def _run_trial_program(isolation: Isolation, max_memory: int) -> None:
    """Raise unless a correct program passes its test under this isolation."""
    problem = prepare_problem(Suite(kind="stdio", cases=(("a", ["a"]),)), "")
    submission = Submission(problem, "print(input())", timeout=10, total_timeout=10, tolerance=0)
    sandbox = Sandbox(isolation, max_memory)
    try:
        score = sandbox.run_tests(submission).score(partial=False)
    finally:
        sandbox.close()
    if not score.value:
        raise WorkerDied(f"a correct program failed, with {score.reason}")
