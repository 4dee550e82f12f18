"""One Ray for all of a job's ranks on this host, when no cluster is named.

It runs in a keeper process, because a rank that owned it would take the others down on exit. Each user
holds a shared lock on a file, and the keeper ends Ray when it can lock that file alone.
"""

import fcntl
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from rl_rewards.core.groups import digest
from rl_rewards.errors import FatalError

_START_SECONDS = 180
_STOP_SECONDS = 15
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@contextmanager
def local_ray() -> Iterator[str]:
    """The address of a Ray that stays up for the length of the block."""
    folder = _folder()
    with (folder / "keeper").open("a") as keeper, (folder / "users").open("a") as users:
        with (folder / "starting").open("a") as starting:
            fcntl.flock(starting, fcntl.LOCK_EX)
            fcntl.flock(users, fcntl.LOCK_SH)  # waits out a keeper that is ending
            process = _start_keeper(folder) if _is_free(keeper) else None
        try:
            yield (folder / "address").read_text()
        finally:
            fcntl.flock(users, fcntl.LOCK_UN)
            time.sleep(0.1)  # if we were the last user, the keeper takes the lock now
            fcntl.flock(users, fcntl.LOCK_SH)
            if process and _is_free(keeper):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_SECONDS)


def _folder() -> Path:
    job = os.environ.get("MASTER_PORT") or os.environ.get("CUDA_VISIBLE_DEVICES")
    folder = Path(tempfile.gettempdir()) / f"rl-rewards-ray-{digest([os.getuid(), sys.executable, job])}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise FatalError(f"{folder} belongs to another user. Set TMPDIR to a folder of your own.")
    return folder


def _is_free(file: IO[str]) -> bool:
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


def _keep(folder: Path) -> None:
    import ray

    with (folder / "users").open("a") as users, (folder / "keeper").open("a") as keeper:
        fcntl.flock(keeper, fcntl.LOCK_EX)
        ray.init(include_dashboard=False, log_to_driver=False)  # joins a `ray start` cluster if there is one
        (folder / "address.part").write_text(ray.get_runtime_context().gcs_address)
        (folder / "address.part").rename(folder / "address")
        fcntl.flock(users, fcntl.LOCK_EX)
        ray.shutdown()


if __name__ == "__main__":
    _keep(Path(sys.argv[1]))
