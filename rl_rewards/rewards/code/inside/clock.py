"""The time that a program has used, in the current test and in the whole sample."""

from signal import ITIMER_PROF, ITIMER_REAL, setitimer
from time import clock_gettime, monotonic, process_time

from rl_rewards.rewards.code.inside import limits
from rl_rewards.rewards.code.inside.limits import POLL_SECONDS, TIME_LIMIT

# A program that gets a smaller share of a core is asleep, and not merely waiting for its turn.
_MIN_BUSY_SHARE = 0.01
# A message costs this much even if it holds no data. Such time counts, so that an endless generator ends.
_SECONDS_PER_MESSAGE = 1e-4
# The program's side of a copy costs up to this many times the tests' side, which alone can be measured.
_COPYING_FACTOR = 3


class Clock:
    def __init__(self, timeout: float, total_timeout: float) -> None:
        self._timeout, self._total_timeout = timeout, total_timeout
        self._own_cpu_at_start = process_time()
        self._cpu = self._earlier_cpu = 0.0  # These are the current process's, and its predecessors'.
        self._total_polls = self._total_idle_polls = 0

    def follow(self, pid: int) -> None:
        """Time a new solution process from now on."""
        # `clock_getcpuclockid` builds the same id. The clock counts the CPU time of all the threads.
        self._cpu_clock = ~pid << 3 | 2
        self._earlier_cpu += self._cpu
        self._cpu = 0.0

    def begin_test(self) -> None:
        self._cpu_at_start = self._cpu_at_last_poll = self._cpu
        self._last_poll = monotonic()
        self._polls = self._idle_polls = 0
        self.note_progress()

    def note_progress(self) -> None:
        """Restart the timers that kill the test runner if a value from the program keeps it waiting."""
        setitimer(ITIMER_PROF, 2 * self._timeout + 2)
        setitimer(ITIMER_REAL, 2 * limits.max_wall_seconds(self._timeout))

    def stop(self) -> None:
        setitimer(ITIMER_PROF, 0)
        setitimer(ITIMER_REAL, 0)

    def excuse_copying(self, seconds: float) -> None:
        """Do not charge the program for a message that took the test runner this long to write or read."""
        self._cpu_at_start += _COPYING_FACTOR * max(0.0, seconds - _SECONDS_PER_MESSAGE)

    def add_to_total(self, seconds: float) -> None:
        self._earlier_cpu += seconds

    def exceeded_limit(self) -> str | None:
        """Return the reason to stop the program, if there is one. Call it often while the program runs."""
        self._cpu = clock_gettime(self._cpu_clock)
        if self._cpu - self._cpu_at_start > self._timeout:
            return f"{TIME_LIMIT}: over {self._timeout:g} s of CPU"
        if self.is_poll_due():
            self._count_poll()
            if self._idle_polls * POLL_SECONDS > limits.max_idle_seconds(self._timeout):
                return f"{TIME_LIMIT}: asleep or blocked"
            if self._polls * POLL_SECONDS > limits.max_wall_seconds(self._timeout):
                return f"{TIME_LIMIT}: asleep or blocked"
        if self.is_spent():
            return f"{TIME_LIMIT}: over {self._total_timeout:g} s for all the tests"
        return None

    def is_poll_due(self) -> bool:
        return monotonic() - self._last_poll >= POLL_SECONDS

    def is_spent(self) -> bool:
        """Tell whether the whole sample has had its time. That includes sleep, copying and the tests' own."""
        cpu = self._earlier_cpu + self._cpu + process_time() - self._own_cpu_at_start
        return (
            cpu + self._total_idle_polls * POLL_SECONDS > self._total_timeout
            or self._total_polls * POLL_SECONDS > limits.max_total_wall_seconds(self._total_timeout)
        )

    def _count_poll(self) -> None:
        # Wall time is counted in polls, so that a pause of the whole machine is not held against the program.
        is_idle = self._cpu - self._cpu_at_last_poll < _MIN_BUSY_SHARE * POLL_SECONDS
        self._polls += 1
        self._total_polls += 1
        self._idle_polls += is_idle
        self._total_idle_polls += is_idle
        self._last_poll, self._cpu_at_last_poll = monotonic(), self._cpu
