"""What `server_soak` serves: its tree, and a watch on the event loops of the server's process."""

import asyncio
import gc
import time
from pathlib import Path

from rl_rewards import Judge, Log, Sum, Tolerate, Verifier
from rl_rewards.rewards.combine.base import PassThrough
from rl_rewards.runtime.loop import run_sync

LOG_FILE, GAP_FILE = "rewards.jsonl", "gap.txt"


class Watched(PassThrough):
    def __init__(self, url: str) -> None:
        super().__init__()
        judge = Judge("judge", url, "{question}\n{response}", retry_seconds=0.3)
        self.reward = Log(Sum([Verifier(), Tolerate(judge, fallback=-1)]), Path(LOG_FILE))
        self.longest_gap = 0.0

    def setup(self) -> None:
        run_sync(asyncio.sleep(0))  # This starts the rewards' loop.
        loops = [item for item in gc.get_objects() if issubclass(type(item), asyncio.AbstractEventLoop)]
        assert len(loops) >= 2
        for loop in loops:
            loop.call_soon_threadsafe(self._tick, time.process_time())

    def teardown(self) -> None:
        Path(GAP_FILE).write_text(str(self.longest_gap))

    def _tick(self, last: float) -> None:
        """The time is that of all threads, since one that holds the interpreter's lock stalls a loop too."""
        now = time.process_time()
        self.longest_gap = max(self.longest_gap, now - last)
        asyncio.get_running_loop().call_later(0.01, self._tick, now)
