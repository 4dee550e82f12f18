"""The sandbox's first process, which forks the test runner and the solution process.

The fork server never reads a program or a test, so its children cannot inherit either.

The trainer asks for a test runner by sending one byte. It gets a socket to the new runner, and later the
runner's exit status. While a runner lives, the fork server answers these requests from it:

- `start`: replace the solution process. The reply holds its pid and its descriptors.
- `start afresh`: the same, and empty the scratch folder.
- `wait`: wait for the solution process to exit. The reply is its exit status, `alive` or `overflowed`.
- `clean up`: kill the solution process and empty the scratch folder. The reply is `ok` or `overflowed`.
"""

import gc
import importlib
import marshal
import math
import os
import random
import resource
import select
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rl_rewards.rewards.code.inside import confine, limits, scratch, solution_process, test_runner
from rl_rewards.rewards.code.inside.channel import Channel
from rl_rewards.rewards.code.inside.preload import preload_names

_TEST_RUNNER_EXTRA_BYTES = 2 << 30  # The test runner needs memory for the tests as well.
_MAX_EXIT_SECONDS = 2  # How long a process may take to die after its descriptors have closed.


def main(descriptor: int) -> None:
    """Read the options from the trainer's socket, and serve the trainer until it hangs up."""
    options = marshal.loads(Channel(descriptor).receive_bytes(math.inf))
    sys.path[:] = [*filter(None, sys.path), *options["packages"]]
    os.environ.update(HOME=options["scratch"], TMPDIR=options["scratch"])
    warnings.simplefilter("ignore")
    if hasattr(sys, "set_int_max_str_digits"):  # Python has this limit from 3.10.7.
        sys.set_int_max_str_digits(0)
    sys.setrecursionlimit(limits.MAX_RECURSION_DEPTH)
    if options["pytest"]:
        importlib.import_module("rl_rewards.rewards.code.inside.pytest_plugin")
    preload_names()
    random.seed(0)
    confine.reset_signals()
    try:
        server = ForkServer(socket.socket(fileno=descriptor), options)
        Channel(descriptor).send("ready")
        with suppress(ConnectionError):
            server.serve()
    finally:
        # The trainer removes the folder too, but cannot if it has been killed.
        scratch.remove_scratch(options["scratch"])


class ForkServer:
    def __init__(self, trainer: socket.socket, options: dict[str, Any]) -> None:
        self._trainer = trainer
        self._max_memory = options["memory"]
        self._scratch = options["scratch"]
        self._devnull = os.open(os.devnull, os.O_RDWR)
        self._solution = solution_process.SolutionProcess()  # Each child would otherwise have to build it.
        self._runner_pid = 0  # A pid of 0 means that there is no such child.
        self._solution_pid = 0
        self._overflowed = False

        confine.drop_privileges()
        confine.set_limit(resource.RLIMIT_CORE, 0)
        confine.set_limit(resource.RLIMIT_NOFILE, limits.MAX_OPEN_FILES)
        confine.set_limit(resource.RLIMIT_STACK, limits.MAX_STACK_BYTES, soft_only=True)
        ruleset = None
        if options["landlock"]:
            ruleset = confine.create_landlock_ruleset(options["landlock"], self._scratch)
        self._confinement = confine.Confinement(options["seccomp"], ruleset)

    def serve(self) -> None:
        try:
            while self._trainer.recv(1):
                gc.freeze()  # A child's garbage collector would otherwise touch, and so copy, every page.
                self._serve_test_runner()
        finally:
            self._kill_children()

    def _serve_test_runner(self) -> None:
        """Fork a test runner, answer its requests until it exits, and tell the trainer how it ended."""
        trainer_to_runner, runner_to_trainer = socket.socketpair()
        requests, runner_to_server = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with requests:
            with trainer_to_runner, runner_to_trainer, runner_to_server:
                self._runner_pid = self._fork(
                    lambda: test_runner.main(runner_to_trainer.fileno(), runner_to_server),
                    keep_open=[runner_to_trainer.fileno(), runner_to_server.fileno()],
                    max_memory=self._max_memory + _TEST_RUNNER_EXTRA_BYTES,
                    max_file_bytes=_TEST_RUNNER_EXTRA_BYTES,
                )
                socket.send_fds(self._trainer, [b"."], [trainer_to_runner.fileno()])
            with suppress(ConnectionError):
                while request := self._next_request(requests):
                    if request.startswith(b"start"):
                        if request == b"start afresh":
                            self._overflowed = self._clean_up()
                        self._start_solution(requests)
                    elif request == b"wait":
                        requests.send(self._wait_for_solution())
                    else:
                        overflowed = self._clean_up()
                        requests.send(b"overflowed" if overflowed else b"ok")
        status = self._kill_children()
        overflowed = self._clean_up()
        Channel(self._trainer.fileno()).send([status, overflowed])

    def _next_request(self, requests: socket.socket) -> bytes:
        """Wait for the test runner's next request. Meanwhile, kill a program that overfills the folder."""
        poll_seconds = limits.POLL_SECONDS if self._solution_pid else None
        while True:
            ready, _, _ = select.select([requests, self._trainer], [], [], poll_seconds)
            if ready:
                break
            if scratch.scratch_overflows(self._scratch, self._solution_pid):
                self._overflowed = True
                os.kill(self._solution_pid, signal.SIGKILL)
        if self._trainer in ready:
            raise SystemExit  # The trainer sends nothing while a test runner lives, so it has hung up.
        return requests.recv(32)

    def _start_solution(self, requests: socket.socket) -> None:
        """Replace the solution process, and send its pid and descriptors to the test runner."""
        self._kill_solution()
        runner_to_solution, solution_to_runner = socket.socketpair()
        stdin = confine.memfd_create("stdin")
        stdout = confine.memfd_create("stdout")
        descriptors = [solution_to_runner.fileno(), stdin, stdout, self._devnull]
        with runner_to_solution, solution_to_runner:
            self._solution_pid = self._fork(
                lambda: self._solution.main(*descriptors),
                keep_open=descriptors,
                max_memory=self._max_memory,
                max_file_bytes=limits.MAX_OUTPUT_BYTES,
            )
            try:
                pid = b"%d" % self._solution_pid
                socket.send_fds(requests, [pid], [runner_to_solution.fileno(), stdin, stdout])
            finally:
                os.close(stdin)
                os.close(stdout)

    def _wait_for_solution(self) -> bytes:
        """Give the solution process a moment to exit, and return the reply that says how it ended."""
        reply = b"alive"
        for _ in range(_MAX_EXIT_SECONDS * 1000):
            pid, status = os.waitpid(self._solution_pid, os.WNOHANG)
            if pid:
                self._solution_pid = 0
                reply = b"%d" % os.waitstatus_to_exitcode(status)
                break
            select.select([], [], [], 0.001)
        return b"overflowed" if self._overflowed else reply

    def _clean_up(self) -> bool:
        """Remove every trace of the sample. Return whether it overflowed the scratch folder."""
        self._kill_solution()
        overflowed = self._overflowed or scratch.scratch_overflows(self._scratch)
        self._overflowed = False
        scratch.empty_scratch(self._scratch)
        return overflowed

    def _fork(
        self, child_main: Callable[[], None], keep_open: list[int], max_memory: int, max_file_bytes: int
    ) -> int:
        """Run `child_main` in a confined child, and return the child's pid."""
        pid = confine.fork_without_hooks()
        if pid:
            return pid
        try:
            os.chdir(self._scratch)
            self._confinement.apply(keep_open, max_memory, max_file_bytes)
            child_main()
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _kill_solution(self) -> None:
        _kill(self._solution_pid)
        self._solution_pid = 0

    def _kill_children(self) -> int:
        """Kill both children, and return the test runner's exit status."""
        self._kill_solution()
        status = _kill(self._runner_pid)
        self._runner_pid = 0
        return status


def _kill(pid: int) -> int:
    """Kill a child and return its exit status. A child that was already dying keeps its own status."""
    if not pid:
        return 0
    os.kill(pid, signal.SIGKILL)
    _, status = os.waitpid(pid, 0)
    return os.waitstatus_to_exitcode(status)
