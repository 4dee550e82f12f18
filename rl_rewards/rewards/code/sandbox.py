"""Starting a sandbox, and putting one sample through it."""

import marshal
import os
import select
import shutil
import socket
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from rl_rewards.errors import RewardError
from rl_rewards.rewards.code import inside
from rl_rewards.rewards.code.inside import limits, scratch
from rl_rewards.rewards.code.inside.wire import Oversized, Wire
from rl_rewards.rewards.code.seccomp import compiled_filter
from rl_rewards.runtime.workers import WorkerDied, WorkerProcess

Isolation = Literal["bubblewrap", "landlock", "none"]

_START_SECONDS = 120
_INSIDE = os.path.realpath(Path(inside.__file__).parent)
# Empty stand-ins for the packages, so that the rest of rl_rewards is not imported.
_BOOT = f"""import sys, types
for name in ("rl_rewards", "{inside.__name__}"):
    sys.modules[name] = types.ModuleType(name)
sys.modules[name].__path__ = [sys.argv[1]]
from {inside.__name__}.nursery import main
main(int(sys.argv[2]))"""
ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # the order of a set is the same on every run
    "PYTHONUTF8": "1",
    "LC_ALL": "C",
    "TZ": "UTC",
    "MALLOC_ARENA_MAX": "1",  # or each thread would reserve 64 MB of the memory allowance
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "LD_LIBRARY_PATH": os.path.join(sys.base_prefix, "lib"),
}
_SYSTEM = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo")
_FILES = ("/etc/ld.so.cache", "/dev/null", "/dev/zero", "/dev/urandom")


def interpreter() -> str:
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def _packages() -> list[str]:
    """The folders of installed packages, without the script's own or those of editable installs."""
    names = ("site-packages", "dist-packages")
    return [os.path.realpath(path) for path in sys.path if Path(path).name in names and os.path.isdir(path)]


def _readable() -> list[str]:
    own = (os.path.join(sys.base_prefix, "lib"), sysconfig.get_path("stdlib"), interpreter())
    paths = (*_SYSTEM, *_FILES, *own, *map(os.path.realpath, own), *_packages(), _INSIDE)
    return [path for path in dict.fromkeys(paths) if os.path.exists(path)]


def bubblewrap_command(folder: str) -> list[str]:
    if not (program := shutil.which("bwrap")):
        raise RewardError("bwrap is not on the PATH")
    command = [program, "--unshare-all", "--as-pid-1", "--cap-drop", "ALL"]
    for path in _readable():
        command += ["--dev-bind" if path.startswith("/dev/") else "--ro-bind", path, path]
    # With room to spare, so that going over is noticed just as under Landlock.
    return [*command, "--size", str(2 * limits.SCRATCH_BYTES), "--tmpfs", folder, "--remount-ro", "/", "--"]


class Sandbox(WorkerProcess):
    def __init__(self, isolation: Isolation, memory: int) -> None:
        seccomp = b"" if isolation == "none" else compiled_filter()
        command = [interpreter(), "-S", "-s", "-B", "-c", _BOOT, _INSIDE]
        self._folder = None
        self._examiner: socket.socket | None = None
        if isolation == "bubblewrap":
            folder = "/scratch"
            command = [*bubblewrap_command(folder), *command]
        else:
            folder = self._folder = os.path.realpath(tempfile.mkdtemp(prefix="rl-rewards-code-"))
        super().__init__(command, ENVIRONMENT)
        self._control = _wire(self.channel, _START_SECONDS)
        landlock = _readable() if isolation == "landlock" else None
        options = {"memory": memory, "scratch": folder, "seccomp": seccomp, "landlock": landlock}
        try:
            with self._noticing_death():
                self._control.send_bytes(marshal.dumps(options | {"packages": _packages()}))
                self._control.receive()
        except BaseException:
            self.close()
            raise

    def examine(self, job: dict[str, Any], on_message: Callable[..., Any]) -> tuple[int, bool]:
        """Give `on_message` each of the examiner's messages, and send back what it returns, if not None.

        Returns the examiner's exit status, and whether the scratch folder overflowed.
        """
        with self._noticing_death():
            if self._examiner and not job["inert"]:  # tests that could change an examiner get a fresh one
                self._end_examiner()
            self._examiner = self._examiner or self._new_examiner(job["kind"] == "pytest")
            wire = _wire(self._examiner, 3 * limits.longest_wait(job["timeout"]))
            with suppress(EOFError, ConnectionError):
                wire.send_bytes(marshal.dumps(job))
                while (message := wire.receive(8 * limits.OUTPUT_BYTES))[0] != "staying":
                    if (reply := on_message(*message)) is not None:
                        wire.send(reply)
                return 0, message[1]
            return self._end_examiner()

    def _new_examiner(self, with_pytest: bool) -> socket.socket:
        self.channel.sendall(b"p" if with_pytest else b".")
        _wait_for(self.channel, False, _START_SECONDS)
        _, descriptors, _, _ = socket.recv_fds(self.channel, 1, 1)
        if not descriptors:
            raise EOFError
        os.set_inheritable(descriptors[0], False)
        return socket.socket(fileno=descriptors[0])

    def _end_examiner(self) -> tuple[int, bool]:
        if examiner := self._examiner:
            with examiner, suppress(OSError):
                examiner.shutdown(socket.SHUT_RDWR)
        self._examiner = None
        return self._control.receive()

    def close(self) -> None:
        super().close()
        if self._examiner:
            self._examiner.close()
        if self._folder:
            scratch.remove(self._folder)

    @contextmanager
    def _noticing_death(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise WorkerDied("the sandbox stopped answering") from None
        except (EOFError, OSError, Oversized):
            self.wait_for_exit()
            raise WorkerDied(f"the sandbox died: {self.last_words() or 'it was killed'}") from None


def _wire(channel: socket.socket, patience: float) -> Wire:
    channel.setblocking(False)
    return Wire(channel.fileno(), lambda writing: _wait_for(channel, writing, patience))


def _wait_for(channel: socket.socket, writing: bool, patience: float) -> None:
    poll = select.poll()
    poll.register(channel, select.POLLOUT if writing else select.POLLIN)
    if not poll.poll(min(patience * 1000, 2**31 - 1)):
        raise TimeoutError
