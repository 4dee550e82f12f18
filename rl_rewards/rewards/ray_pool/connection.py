"""This process's connection to Ray, and the local Ray that is started when no cluster is named.

All of a job's ranks on one host share the local Ray. It runs in a keeper process, because a rank that
owned it would take the others down on exit. Each user holds a shared lock on a file, and the keeper
ends Ray when it can lock that file alone.
"""

import atexit
import fcntl
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from rl_rewards.core.groups import digest
from rl_rewards.core.tree import close_all
from rl_rewards.errors import FatalError, require
from rl_rewards.runtime.process import ProcessLock

_START_SECONDS = 180
_STOP_SECONDS = 15
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

_lock = ProcessLock()
_open_pools = 0
_opened = ExitStack()  # A connection that the user made is not in it, and stays open.


def connect(address: str | None) -> None:
    global _open_pools
    ray = require("ray", "ray")
    with _lock, ExitStack() as opening:
        if not ray.is_initialized():
            address = address or os.environ.get("RAY_ADDRESS") or opening.enter_context(local_ray())
            try:
                ray.init(address=address, logging_level=logging.WARNING)
            except ConnectionError as error:
                raise FatalError(f"RayPool cannot reach a Ray cluster at {address}: {error}") from None
            opening.callback(ray.shutdown)
        _opened.push(opening.pop_all())
        _open_pools += 1
    # Exit handlers run newest first, and pools must leave before Ray's own handler disconnects.
    atexit.unregister(close_all)
    atexit.register(close_all)


def disconnect() -> None:
    global _open_pools
    with _lock:
        _open_pools -= 1
        if not _open_pools:
            _opened.close()


@contextmanager
def local_ray() -> Iterator[str]:
    """Yield the address of a Ray that stays up for the length of the block."""
    folder = _folder()
    with (folder / "keeper").open("a") as keeper, (folder / "users").open("a") as users:
        with (folder / "starting").open("a") as starting:
            fcntl.flock(starting, fcntl.LOCK_EX)
            fcntl.flock(users, fcntl.LOCK_SH)  # This waits for a keeper that is ending.
            process = _start_keeper(folder) if _is_unlocked(keeper) else None
        try:
            yield (folder / "address").read_text()
        finally:
            fcntl.flock(users, fcntl.LOCK_UN)
            time.sleep(0.1)  # If this was the last user, the keeper takes the lock now.
            fcntl.flock(users, fcntl.LOCK_SH)
            if process and _is_unlocked(keeper):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_SECONDS)


def _folder() -> Path:
    job = os.environ.get("MASTER_PORT") or os.environ.get("CUDA_VISIBLE_DEVICES")
    folder = Path(tempfile.gettempdir()) / f"rl-rewards-ray-{digest([os.getuid(), sys.executable, job])}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise FatalError(f"{folder} belongs to another user. Set TMPDIR to a folder of your own.")
    return folder


def _is_unlocked(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    fcntl.flock(file, fcntl.LOCK_UN)
    return True


def _start_keeper(folder: Path) -> subprocess.Popen[bytes]:
    (folder / "address").unlink(missing_ok=True)
    environment = {key: value for key, value in os.environ.items() if key not in _RANK_VARIABLES}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    environment.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-m", __name__, str(folder)]
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    deadline = time.monotonic() + _START_SECONDS
    while not (folder / "address").exists():
        if process.poll() is not None or time.monotonic() > deadline:
            process.terminate()
            raise FatalError(f"a local Ray did not start:\n{(folder / 'log').read_text()[-2000:]}")
        time.sleep(0.1)
    return process


def _run_keeper(folder: Path) -> None:
    import ray

    with (folder / "users").open("a") as users, (folder / "keeper").open("a") as keeper:
        fcntl.flock(keeper, fcntl.LOCK_EX)
        # This joins a cluster from `ray start`, if there is one.
        ray.init(include_dashboard=False, log_to_driver=False)
        (folder / "address.part").write_text(ray.get_runtime_context().gcs_address)
        (folder / "address.part").rename(folder / "address")
        fcntl.flock(users, fcntl.LOCK_EX)
        ray.shutdown()


if __name__ == "__main__":
    _run_keeper(Path(sys.argv[1]))
