"""The threads behind `in_thread`."""

import asyncio
import threading

from rl_rewards.runtime import loop
from tests.support.server import asynchronous, until


@asynchronous
async def test_threads_end_after_a_burst_and_after_cancelled_work():
    most = threading.active_count() + loop._MAX_IDLE_THREADS
    barrier = threading.Barrier(100)
    await asyncio.gather(*(loop.in_thread(barrier.wait) for _ in range(100)))
    for _ in range(200):
        work = asyncio.create_task(loop.in_thread(int))
        await asyncio.sleep(0)
        work.cancel()
    await until(lambda: threading.active_count() <= most)
