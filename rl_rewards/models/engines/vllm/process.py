"""The engine's process, seen from ours.

vLLM allows one sleeping engine a process, and TRL's policy engine takes that place. It is started with
`subprocess`, which works in a daemon process and does not import the user's script again.
"""

import logging
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl_rewards.errors import RewardError
from rl_rewards.runtime.process import finalize

logger = logging.getLogger(__name__)

# How long the process may go without finishing a forward pass before it counts as hung.
STALL_SECONDS = 600.0

# Runs the worker with our import path, and without its own folder or the current one in front.
_PROGRAM = "import runpy, sys; sys.path[:] = sys.argv[4:]; runpy.run_path(sys.argv[3], run_name='__main__')"
_WORKER = Path(__file__).with_name("worker.py")
# With these, vLLM would wait for the trainer's ranks, take the trainer's port or use its allocator.
_TRAINER_VARIABLE = re.compile(
    r"((LOCAL|GROUP|ROLE|NODE|CROSS)_)?(RANK|WORLD_SIZE)|(LOCAL|CROSS)_SIZE|ROLE_NAME"
    r"|(MASTER|TORCHELASTIC|PET|ACCELERATE|OMPI|PMIX?|MV2_COMM|VLLM_DP|VLLM_RAY)_.*"
    r"|SLURM_(PROCID|LOCALID|NODEID|NTASKS)"
    r"|VLLM_(PORT|ENABLE_V1_MULTIPROCESSING)|PYTORCH_(CUDA_)?ALLOC_CONF"
)
_EXCEPTION = re.compile(r"\b\w*(?:Error|Exception): .+")


class EngineDied(RewardError):
    """The process raised, hung or was killed. It is gone, and a new one may do better."""


class EngineProcess:
    def __init__(self, variables: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [os.getpid(), theirs.fileno(), _WORKER, *sys.path]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, arguments)],
                env={**_environment(os.environ), **variables},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,  # so that its workers end with it, and Ctrl-C reaches only us
            )
        self._socket = ours
        self._stream = ours.makefile("rwb")
        self._output: deque[str] = deque(maxlen=300)
        self._reader = threading.Thread(target=_relay, args=(self._process.stdout, self._output), daemon=True)
        self._reader.start()
        self._end = finalize(self, _end, self._process, ours)
        self._end.atexit = False  # at exit the reward is closed, and an earlier kill would look like a crash

    def call(self, method: str, *arguments: Any, patience: float | None = None) -> Any:
        """Run a method of `worker.Vllm`. Anything but a result ends the process."""
        patience = patience or STALL_SECONDS
        try:
            kind, value = self._exchange((method, arguments), patience)
        except TimeoutError:
            kind, value = "error", f"it made no progress for {patience:g} s"
        except (EOFError, OSError, pickle.UnpicklingError):
            kind, value = "error", None
        except BaseException:
            self.kill()
            raise
        if kind == "result":
            return value
        self.kill()
        with suppress(OSError):
            self._stream.close()
        raise EngineDied(self._explain(value))

    def kill(self) -> None:
        """End it and its workers. From another thread, this interrupts `call`."""
        if pending := self._end.detach():  # calling a finalizer does nothing once Python is exiting
            pending[1]()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(30)  # its GPU memory is free only once it is gone

    def _exchange(self, request: Any, patience: float) -> tuple[str, Any]:
        self._socket.settimeout(patience)
        pickle.dump(request, self._stream)
        self._stream.flush()
        while (reply := pickle.load(self._stream))[0] == "progress":
            pass
        return reply

    def _explain(self, error: str | None) -> str:
        self._reader.join(2)
        lines = list(self._output)
        if error is None:
            status = self._process.returncode or 0
            ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            error = f"its process ended ({ending})" + "".join(f"\n  {line}" for line in lines[-3:])
        # A worker's exception reaches us only as output: vLLM raises "see stack trace" in its place.
        matches = (_EXCEPTION.search(line) for line in lines if "WARNING" not in line)
        logged = dict.fromkeys(match[0] for match in matches if match)
        return error + "".join(f"\n  after {cause}" for cause in list(logged)[-4:] if cause not in error)


def _environment(inherited: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in inherited.items() if not _TRAINER_VARIABLE.fullmatch(name)}
    return {
        "VLLM_NO_USAGE_STATS": "1",
        **kept,
        "VLLM_HOST_IP": "127.0.0.1",  # an engine never spans machines
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a fork would keep our socket open after a crash
        "PYTHONUNBUFFERED": "1",
    }


def _relay(pipe: Any, recent: deque[str]) -> None:
    with pipe:
        for line in pipe:
            recent.append(line.rstrip())
            logger.debug("%s", recent[-1])


def _end(process: "subprocess.Popen[str]", connection: socket.socket) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    connection.close()
