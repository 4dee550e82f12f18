"""A record of every sample and score."""

import itertools
import os
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from rl_rewards.compose.base import Wrapper
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import FatalError, UsageError
from rl_rewards.plain import json_line
from rl_rewards.runtime.loop import in_thread
from rl_rewards.runtime.ranks import process_rank

LOG_VERSION = 1
LINE_START = '{"log_version"'

_writing = threading.Lock()  # two Logs in one process can share a file


@settings
class Log(Wrapper):
    """Appends every sample and score to JSON Lines, one file a process.

    For `run.jsonl`, rank 3 writes `run.rank3.jsonl`. A file that another process has open gets a number.
    """

    path: Path

    @property
    def traits(self) -> Traits:
        return Traits(parts={"": self.reward}, records=True, audited_as=self.reward)

    @cached_property
    def _files(self) -> dict[int, BinaryIO]:
        return {}  # by process id, so that a forked child opens its own

    def setup(self) -> None:
        try:
            self._base_path().parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Log cannot write to {self.path}: {error.strerror}") from error

    def teardown(self) -> None:
        with _writing:
            if file := self._files.pop(os.getpid(), None):
                file.close()

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        scores = await self.reward.ascore(samples)
        if samples:
            await in_thread(self._append, samples, scores)
        return scores

    def _append(self, samples: Sequence[Sample], scores: Sequence[Score]) -> None:
        head = {
            "log_version": LOG_VERSION,
            "time": time.time(),
            "rank": process_rank(),
            "reward": self.__name__,
        }
        lines = b"".join(json_line(head | _record(*pair)) for pair in zip(samples, scores, strict=True))
        try:
            with _writing:
                # Opened at the first write: `start` may come before the trainer has given out ranks.
                if os.getpid() not in self._files:
                    self._files[os.getpid()] = _open_own_file(self._base_path())
                self._files[os.getpid()].write(lines)
                self._files[os.getpid()].flush()
        except OSError as error:
            raise FatalError(f"Log cannot write to {self.path}: {error.strerror}") from error

    def _base_path(self) -> Path:
        path = self.path.expanduser()
        return path / "rewards.jsonl" if path.is_dir() else path


def check_log_version(record: Mapping[str, Any]) -> None:
    version = record["log_version"]
    if str(version) != str(LOG_VERSION):
        raise UsageError(f"the log has format version {version!r}. Upgrade rl-rewards to read it.")


def _record(sample: Sample, score: Score) -> dict[str, Any]:
    return {"step": sample.info.get("step"), **vars(sample), **score.to_dict()}


def _open_own_file(path: Path) -> BinaryIO:
    rank = process_rank()
    stem = f"{path.stem}.rank{rank}" if rank else path.stem
    for copy in itertools.count():
        file = path.with_name(f"{stem}.{copy}{path.suffix}" if copy else stem + path.suffix).open("a+b")
        try:
            import fcntl

            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except (BlockingIOError, PermissionError):
            file.close()
        except (ImportError, OSError):  # no locks on this file system, so take a name nobody else can have
            file.close()
            file = path.with_name(f"{stem}.{socket.gethostname()}-{os.getpid()}{path.suffix}").open("a+b")
            break
    if file.seek(0, os.SEEK_END):
        file.seek(-1, os.SEEK_END)
        if file.read(1) != b"\n":
            file.write(b"\n")  # a crash cut the last line short; keep it apart from the next
    return file
