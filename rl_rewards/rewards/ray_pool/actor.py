"""What runs in a replica's process."""

import math
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Sequence

from rl_rewards.core.call import Call, score_batch
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.runtime.loop import in_thread, run_async

LEASE_SECONDS = 60


class PoolActor:
    """One copy of a reward. It lives while some process holds a lease, so a killed job frees its GPUs."""

    _reward: Reward

    def __init__(self) -> None:
        self._leases = {"": time.monotonic()}  # This lease gives the first user time to arrive.
        self._joining = 0
        threading.Thread(target=self._exit_when_unused, daemon=True).start()

    async def join(self, client: str, pickled: bytes, module_paths: list[str]) -> None:
        self._leases.pop("", None)
        self._joining += 1  # Loading can take longer than a lease.
        try:
            if not hasattr(self, "_reward"):
                sys.path += [path for path in module_paths if path not in sys.path]
                self._reward = pickle.loads(pickled)
            await in_thread(self._reward.start)
        finally:
            await self.renew(client)
            self._joining -= 1

    async def renew(self, client: str) -> None:
        self._leases[client] = time.monotonic()

    async def leave(self, client: str) -> bool:
        """End a client's lease, and tell whether it was the last user."""
        self._leases.pop(client, None)
        if self._in_use():
            return False
        await in_thread(self._close)
        return True

    async def score(self, samples: Sequence[Sample], call: Call) -> tuple[list[Score], dict[int, str]]:
        """Return the scores and, by position, the tracebacks that pickling drops from them."""
        # The pool's caller checks the skips, since this may be only a part of a group.
        scores = await run_async(score_batch(self._reward, samples, call, allow_partial_skips=True))
        return scores, {
            i: "".join(traceback.format_exception(s.error)) for i, s in enumerate(scores) if s.error
        }

    def _in_use(self) -> bool:
        last_renewal = max(self._leases.values(), default=-math.inf)
        return self._joining > 0 or time.monotonic() - last_renewal < LEASE_SECONDS

    def _close(self) -> None:
        if hasattr(self, "_reward"):
            self._reward.close()

    def _exit_when_unused(self) -> None:
        # It takes two checks in a row, so that renewals held up behind a long native call get their turn.
        missed = 0
        while missed < 2:
            time.sleep(LEASE_SECONDS / 6)
            missed = 0 if self._in_use() else missed + 1
        try:
            self._close()
        finally:
            os._exit(0)
