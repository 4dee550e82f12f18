"""Running the monitor beside training, with a bounded backlog."""

import asyncio
import concurrent.futures
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence

from rl_rewards.core.call import Call, score_batch
from rl_rewards.core.reward import Reward
from rl_rewards.core.score import Score
from rl_rewards.core.tree import start, started_tree
from rl_rewards.data.log import MAX_PAUSE_SECONDS
from rl_rewards.errors import RewardError
from rl_rewards.rewards.watch.parting import MAX_OPEN_GROUPS
from rl_rewards.rewards.watch.picking import Piece
from rl_rewards.runtime.loop import as_ordinary, cancels_this_task, in_thread, run_in_background

MAX_BACKLOG = 1024  # With this many samples waiting, a call's new groups are left out.
MAX_CONCURRENT_CALLS = 128
SECONDS_BETWEEN_STARTS = 30  # A monitor that could not start is tried again after this long.
CLOSING_SECONDS = 5  # At the end of a run, the monitor gets this long to finish.

Job = concurrent.futures.Future[None]


class Backlog:
    """Has the monitor score pieces of groups, on an event loop that training never waits for.

    Args:
        monitor: It is started with its first piece, so a server that is down cannot stop a run's start.
        needs_groups: The monitor compares a group's replies, so a lone sample is held for its siblings.
        group_size: How many samples make such a group whole. Without it, a long pause does.
        on_scored: Gets each piece with the monitor's scores, on the background thread and in order.
    """

    def __init__(
        self,
        monitor: Reward,
        needs_groups: bool,
        group_size: int | None,
        on_scored: Callable[[Piece, Sequence[Score]], None],
    ) -> None:
        self._monitor, self._on_scored = monitor, on_scored
        self._needs_groups, self._group_size = needs_groups, group_size
        self._lock = threading.RLock()
        self._size = 0  # This counts the samples that are held or being scored.
        # Each job has a flag that is set once the monitor has answered. They are in the order of their start.
        self._jobs: dict[Job, threading.Event] = {}
        self._failed_start: tuple[float, str] | None = None  # These are its time and its cause.
        self._held: dict[str, tuple[Piece, Call, float]] = {}  # The last is when the latest sample came.
        self._was_taken: OrderedDict[str, bool] = OrderedDict()
        self._starting, self._slots = asyncio.Lock(), asyncio.Semaphore(MAX_CONCURRENT_CALLS)

    @property
    def size(self) -> int:
        return self._size

    def offer(self, pieces: Sequence[Piece], call: Call) -> list[Piece]:
        """Take on one call's pieces, and return those for which there is no room."""
        left_out = []
        with self._lock:
            # The room is judged once, so that a single large step does not count as falling behind.
            size = self._size
            for piece in pieces:
                # A group that was begun is finished, unless such groups alone fill the backlog once more.
                is_taken = self._was_taken.setdefault(piece.group, size < MAX_BACKLOG)
                if len(self._was_taken) > MAX_OPEN_GROUPS:
                    self._was_taken.popitem(last=False)
                if not is_taken or size >= 2 * MAX_BACKLOG:
                    left_out.append(piece)
                    continue
                self._size += len(piece.samples)
                if self._needs_groups:
                    self._hold_until_whole(piece, call)
                else:
                    self._submit(piece, call)
            self._release_held(older_than=time.monotonic() - MAX_PAUSE_SECONDS)
        return left_out

    def close(self) -> None:
        with self._lock:
            self._release_held(older_than=time.monotonic())
            jobs = dict(self._jobs)
        concurrent.futures.wait(jobs, CLOSING_SECONDS)
        for job, has_answer in jobs.items():
            if not has_answer.is_set():
                job.cancel()
        concurrent.futures.wait([job for job in jobs if not job.done()], 1)  # These only waited their turn.
        self._monitor.close()

    def _hold_until_whole(self, piece: Piece, call: Call) -> None:
        is_whole = len(piece.samples) > 1  # A caller sends either whole groups or single samples.
        if piece.group in self._held:
            piece = self._held.pop(piece.group)[0].joined(piece)
        if self._group_size:
            is_whole = len(piece.samples) >= self._group_size
        if is_whole:
            self._submit(piece, call)
        else:
            self._held[piece.group] = piece, call, time.monotonic()

    def _release_held(self, older_than: float) -> None:
        while self._held:
            piece, call, last_seen = next(iter(self._held.values()))
            if last_seen > older_than:
                return
            del self._held[piece.group]
            self._submit(piece, call)

    def _submit(self, piece: Piece, call: Call) -> None:
        def forget(job: Job) -> None:
            with self._lock:
                del self._jobs[job]
                self._size -= len(piece.samples)

        has_answer = threading.Event()
        job = run_in_background(self._run_job(piece, call, has_answer, next(reversed(self._jobs), None)))
        self._jobs[job] = has_answer
        job.add_done_callback(forget)

    async def _run_job(
        self, piece: Piece, call: Call, has_answer: threading.Event, earlier: Job | None
    ) -> None:
        try:
            async with self._slots:
                await self._start_monitor()
                scores = await score_batch(self._monitor, piece.samples, call, allow_partial_skips=True)
        except (Exception, asyncio.CancelledError) as error:
            if cancels_this_task(error):
                raise
            # Even an error that would end a call stays here, since the monitor must never stop a run.
            scores = [Score.failed(as_ordinary(error))] * len(piece.samples)
        has_answer.set()
        # A monitor is often slower on bad replies, as when tests time out. In the order of its answers, every
        # step would look like a run that goes from good to bad.
        if earlier:
            await asyncio.wait([asyncio.wrap_future(earlier)], timeout=MAX_PAUSE_SECONDS)
        self._on_scored(piece, scores)

    async def _start_monitor(self) -> None:
        async with self._starting:
            if started_tree(self._monitor):
                return
            if self._failed_start and time.monotonic() - self._failed_start[0] < SECONDS_BETWEEN_STARTS:
                raise RewardError(self._failed_start[1])
            try:
                await in_thread(start, self._monitor)
            except RewardError as error:
                self._failed_start = time.monotonic(), str(error)
                raise
