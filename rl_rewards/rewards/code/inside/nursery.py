"""The warm process that forks the others. It never reads a program or a test, so they inherit none."""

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

from rl_rewards.rewards.code.inside import confine, limits, scratch
from rl_rewards.rewards.code.inside.candidate import Candidate
from rl_rewards.rewards.code.inside.examiner import serve_examinations
from rl_rewards.rewards.code.inside.preload import preload
from rl_rewards.rewards.code.inside.wire import Wire

_EXAMINER_EXTRA_BYTES = 2 << 30  # of memory, for the tests themselves
_EXIT_SECONDS = 2  # from closing its descriptors to being dead


class Nursery:
    def __init__(self, trainer: socket.socket, options: dict[str, Any]) -> None:
        self._trainer, self._memory, self._folder = trainer, options["memory"], options["scratch"]
        self._null = os.open(os.devnull, os.O_RDWR)
        self._examiner = self._candidate = 0
        self._overflowed = False
        confine.drop_privileges()
        confine.cap(resource.RLIMIT_CORE, 0)
        confine.cap(resource.RLIMIT_NOFILE, limits.OPEN_FILES)
        confine.cap(resource.RLIMIT_STACK, limits.STACK_BYTES, soft_only=True)
        rules = confine.landlock_rules(options["landlock"], self._folder) if options["landlock"] else None
        self._confinement = confine.Confinement(options["seccomp"], rules)

    def serve(self) -> None:
        try:
            while request := self._trainer.recv(1):
                if request == b"p":  # the tests need pytest
                    importlib.import_module("rl_rewards.rewards.code.inside.pytest_files")
                gc.freeze()  # or a child's collector would touch, and so copy, every page
                self._host_an_examiner()
        finally:
            self._end_children()

    def _host_an_examiner(self) -> None:
        theirs, reports = socket.socketpair()
        requests, asking = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with requests:
            with theirs, reports, asking:
                self._examiner = self._fork(
                    lambda: serve_examinations(reports.fileno(), asking),
                    [reports.fileno(), asking.fileno()],
                    self._memory + _EXAMINER_EXTRA_BYTES,
                    _EXAMINER_EXTRA_BYTES,
                )
                socket.send_fds(self._trainer, [b"."], [theirs.fileno()])
            with suppress(ConnectionError):
                while request := self._next_request(requests):
                    if request == b"start":
                        self._start_candidate(requests)
                    elif request == b"end":
                        self._report_ending(requests)
                    else:
                        requests.send(b"scratch" if self._clear() else b"clear")
        status = self._end_children()
        Wire(self._trainer.fileno()).send([status, self._clear()])

    def _clear(self) -> bool:
        """Leave nothing of the sample. Returns whether it overflowed the scratch folder."""
        self._end_candidate()
        overflowed, self._overflowed = self._overflowed or scratch.overflows(self._folder), False
        scratch.wipe(self._folder)
        return overflowed

    def _next_request(self, requests: socket.socket) -> bytes:
        tick = limits.TICK_SECONDS if self._candidate else None
        while not (ready := select.select([requests, self._trainer], [], [], tick)[0]):
            if scratch.overflows(self._folder, self._candidate):
                self._overflowed = True
                os.kill(self._candidate, signal.SIGKILL)
        if self._trainer in ready:  # while there is an examiner, it only ever hangs up
            raise SystemExit
        return requests.recv(32)

    def _start_candidate(self, requests: socket.socket) -> None:
        self._end_candidate()
        theirs, channel = socket.socketpair()
        files = [confine.memory_file("stdin"), confine.memory_file("stdout")]
        own = [channel.fileno(), *files, self._null]
        with theirs, channel:
            self._candidate = self._fork(lambda: _be_candidate(own), own, self._memory, limits.OUTPUT_BYTES)
            try:
                socket.send_fds(requests, [b"%d" % self._candidate], [theirs.fileno(), *files])
            finally:
                for file in files:
                    os.close(file)

    def _report_ending(self, requests: socket.socket) -> None:
        ending = b"alive"
        for _ in range(_EXIT_SECONDS * 1000):
            pid, status = os.waitpid(self._candidate, os.WNOHANG)
            if pid:
                self._candidate, ending = 0, b"%d" % os.waitstatus_to_exitcode(status)
                break
            select.select([], [], [], 0.001)
        requests.send(b"scratch" if self._overflowed else ending)

    def _fork(self, work: Callable[[], None], keep: list[int], memory: int, file_bytes: int) -> int:
        if pid := confine.bare_fork():
            return pid
        try:
            os.chdir(self._folder)
            self._confinement.enter(keep, memory, file_bytes)
            work()
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _end_candidate(self) -> None:
        _end(self._candidate)
        self._candidate = 0

    def _end_children(self) -> int:
        self._end_candidate()
        status, self._examiner = _end(self._examiner), 0
        return status


def _be_candidate(descriptors: list[int]) -> None:
    os.dup2(descriptors[-1], 2)  # the nursery's own goes to the trainer
    Candidate(*descriptors).serve()


def _end(pid: int) -> int:
    """Kill a child. One that was already dying keeps the status that it had."""
    if not pid:
        return 0
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main(descriptor: int) -> None:
    options = marshal.loads(Wire(descriptor).receive_bytes(math.inf))
    sys.path[:] = [*filter(None, sys.path), *options["packages"]]
    os.environ.update(HOME=options["scratch"], TMPDIR=options["scratch"])
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the trainer's choices are inherited
    for number in (signal.SIGALRM, signal.SIGPROF, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    warnings.simplefilter("ignore")
    if hasattr(sys, "set_int_max_str_digits"):  # from Python 3.10.7
        sys.set_int_max_str_digits(0)
    preload()
    random.seed(0)
    try:
        nursery = Nursery(socket.socket(fileno=descriptor), options)
        Wire(descriptor).send("ready")
        with suppress(ConnectionError):
            nursery.serve()
    finally:
        scratch.remove(options["scratch"])  # here too, since the trainer may have been killed
