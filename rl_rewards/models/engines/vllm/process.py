"""Starts, calls and kills the child process in which vLLM runs.

vLLM allows only one engine with sleep mode in a process, and TRL's policy engine takes that place. The child
is started with `subprocess`, which works in a daemon process and does not import the user's script again.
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

from rl_rewards.errors import RewardError, UsageError
from rl_rewards.runtime.process import finalize

logger = logging.getLogger(__name__)

# The process counts as hung if it goes this long without finishing a forward pass.
MAX_STALL_SECONDS = 600.0

# This program runs the worker with the parent's import path, so that neither the worker's folder nor the
# current one can shadow a module. Its arguments are: parent's pid, socket, worker's path, import path...
_LAUNCHER = "import runpy, sys; sys.path[:] = sys.argv[4:]; runpy.run_path(sys.argv[3], run_name='__main__')"
_WORKER_PATH = Path(__file__).with_name("worker.py")

# The child must not inherit these variables. With them, vLLM would wait for the trainer's ranks, take the
# trainer's port or use the trainer's allocator settings.
_TRAINER_VARIABLE = re.compile(
    r"""
    ((LOCAL|GROUP|ROLE|NODE|CROSS)_)?(RANK|WORLD_SIZE)  # RANK, LOCAL_WORLD_SIZE
    | (LOCAL|CROSS)_SIZE
    | ROLE_NAME
    | (MASTER|TORCHELASTIC|PET|ACCELERATE|OMPI|PMIX?|MV2_COMM|VLLM_DP|VLLM_RAY)_.*  # MASTER_PORT, PMI_RANK
    | SLURM_(PROCID|LOCALID|NODEID|NTASKS)
    | VLLM_(PORT|ENABLE_V1_MULTIPROCESSING)
    | PYTORCH_(CUDA_)?ALLOC_CONF
    """,
    re.VERBOSE,
)
# In "(Worker pid=1) ERROR torch.OutOfMemoryError: no room", this matches "OutOfMemoryError: no room".
_LOGGED_EXCEPTION = re.compile(r"\b\w*(?:Error|Exception): .+")


class EngineDied(RewardError):
    """The process raised an error, hung or was killed. It has ended, and a new one may succeed."""


class EngineProcess:
    """Runs `worker.py` with the extra environment `variables`, and exchanges pickles with it on a socket."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            arguments = [os.getpid(), child_socket.fileno(), _WORKER_PATH, *sys.path]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _LAUNCHER, *map(str, arguments)],
                env={**_child_environment(), **variables},
                pass_fds=[child_socket.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                # A new session lets one signal kill all of vLLM's workers, and keeps Ctrl-C away from them.
                start_new_session=True,
            )
        self._socket = parent_socket
        self._stream = parent_socket.makefile("rwb")

        self._recent_output: deque[str] = deque(maxlen=300)
        self._output_reader = threading.Thread(
            target=_log_output, args=(self._process.stdout, self._recent_output), daemon=True
        )
        self._output_reader.start()

        self._finalizer = finalize(self, _kill_process_group, self._process, parent_socket)
        # At exit the reward is closed anyway, and killing the process before that would look like a crash.
        self._finalizer.atexit = False

    def call(self, method: str, *arguments: Any, stall_seconds: float | None = None) -> Any:
        """Run a method of `VllmWorker` and return its result. Any failure but a refusal ends the process."""
        stall_seconds = stall_seconds or MAX_STALL_SECONDS
        try:
            self._socket.settimeout(stall_seconds)
            pickle.dump((method, arguments), self._stream)
            self._stream.flush()
            kind, value = pickle.load(self._stream)
            while kind == "progress":  # Each of these messages restarts the timeout.
                kind, value = pickle.load(self._stream)
            if kind == "result":
                return value
            error = value
        except TimeoutError:
            error = f"it made no progress for {stall_seconds:g} s"
        except (EOFError, OSError, pickle.UnpicklingError):
            error = None  # The process ended without a reply.
        except BaseException:
            self.kill()
            raise
        else:
            if kind == "refusal":
                raise UsageError(error)

        self.kill()
        with suppress(OSError):
            self._stream.close()
        raise EngineDied(self._describe_failure(error))

    def kill(self) -> None:
        """End the process and its workers. If another thread is in `call`, that call fails."""
        # Calling a finalizer does nothing once Python is exiting, so detach it and call its function.
        detached = self._finalizer.detach()
        if detached:
            _, kill_process_group, _, _ = detached
            kill_process_group()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(30)  # The GPU's memory is free only once the process is gone.

    def _describe_failure(self, error: str | None) -> str:
        """Return the error, or else how the process ended, followed by the exceptions that it logged."""
        self._output_reader.join(2)
        lines = list(self._recent_output)
        if error is None:
            status = self._process.returncode or 0
            ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            error = "\n  ".join([f"its process ended ({ending})", *lines[-3:]])

        # A vLLM worker's exception appears only in the output. vLLM itself raises "see stack trace".
        logged = []
        for line in lines:
            match = _LOGGED_EXCEPTION.search(line)
            if match and "WARNING" not in line and match[0] not in logged:
                logged.append(match[0])
        causes = [f"after {exception}" for exception in logged[-4:] if exception not in error]
        return "\n  ".join([error, *causes])


def _child_environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not _TRAINER_VARIABLE.fullmatch(name)}
    return {
        "VLLM_NO_USAGE_STATS": "1",
        **inherited,
        "VLLM_HOST_IP": "127.0.0.1",  # An engine never spans machines.
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # A forked worker would keep the socket open after a crash.
        "PYTHONUNBUFFERED": "1",
    }


def _log_output(pipe: Any, recent_lines: deque[str]) -> None:
    with pipe:
        for line in pipe:
            recent_lines.append(line.rstrip())
            logger.debug("%s", recent_lines[-1])


def _kill_process_group(process: "subprocess.Popen[str]", connection: socket.socket) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    connection.close()
