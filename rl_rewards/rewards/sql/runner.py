"""Runs queries in worker processes, within limits, and remembers what the references returned."""

import asyncio
import marshal
import os
import signal
import sys
from pathlib import Path
from typing import Any, NamedTuple

from rl_rewards.errors import RewardError
from rl_rewards.rewards.sql.rows import Database, Problem
from rl_rewards.runtime.loop import together
from rl_rewards.runtime.process import finalize
from rl_rewards.runtime.workers import WorkerDied, WorkerPool, WorkerProcess, share_of_cores

# Work is counted in steps of SQLite's virtual machine, which are the same under any load. A right query may
# scan what the reference finds in an index, so a reply's allowance also grows with the database.
BASE_STEPS = 100_000_000
STEPS_PER_BYTE = 5
STEPS_PER_REFERENCE_STEP = 10
MAX_REFERENCE_STEPS = 1_000_000_000
MAX_STEPS = 2 * MAX_REFERENCE_STEPS
# One step can take very long on a huge string. This rate, far below the usual one, gives a limit on CPU time.
MIN_STEPS_PER_SECOND = 10_000_000

BASE_MEMORY = 512 << 20
MEMORY_PER_BYTE = 4
MAX_MEMORY = 4 << 30
_MEMORY_PER_EXPECTED_BYTE = 32  # The comparison's own memory is not charged to the reply.

_MAX_CACHED_REFERENCES = 4096
_MAX_CACHED_BYTES = 128 << 20
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS)


class QueryFailed(RewardError):
    """A query gave no result. The message completes a sentence that starts with "the query"."""


class Result(NamedTuple):
    """What a reference returned on one database. Only a worker unpacks the rows."""

    rows: bytes
    steps: int


class QueryRunner:
    """A pool of workers. Its methods must all be awaited on one event loop."""

    def __init__(self) -> None:
        self._pool = WorkerPool(_Worker, share_of_cores())
        # Some trainers send a group's samples one by one, so the results are kept between calls.
        self._references: dict[Problem, asyncio.Future[list[Result]]] = {}
        self._sizes: dict[Problem, int] = {}  # These are the finished references, with the oldest first.
        self._cached_bytes = 0
        finalize(self, self._pool.stop)

    async def expected(self, problem: Problem) -> list[Result]:
        """Return the reference's result on each database, or raise `QueryFailed`."""
        if problem not in self._references:
            self._references[problem] = asyncio.ensure_future(self._run_reference(problem))
            # All callers may have gone by the time it fails, and asyncio would then log the error.
            self._references[problem].add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._references[problem])

    async def difference(self, query: str, problem: Problem, expected: list[Result]) -> str:
        """Say how a reply's query falls short of the reference, or return "" if it does not."""
        for database, result in zip(problem.databases, expected, strict=True):
            allowance = BASE_STEPS + STEPS_PER_BYTE * database.size + STEPS_PER_REFERENCE_STEP * result.steps
            try:
                difference, _ = await self._run(
                    query, database, min(allowance, MAX_STEPS), result.rows, problem.comparison
                )
            except QueryFailed as error:
                difference = str(error)
            if difference:
                return f"{difference} (on {Path(database.path).name})" if len(expected) > 1 else difference
        return ""

    def close(self) -> None:
        self._pool.close()

    async def _run_reference(self, problem: Problem) -> list[Result]:
        runs = (self._run(problem.reference, database, MAX_REFERENCE_STEPS) for database in problem.databases)
        try:
            results = [Result(*answer) for answer in await together(runs)]
        except BaseException:
            del self._references[problem]
            raise
        self._sizes[problem] = sum(len(result.rows) for result in results)
        self._cached_bytes += self._sizes[problem]
        while len(self._sizes) > _MAX_CACHED_REFERENCES or self._cached_bytes > _MAX_CACHED_BYTES:
            oldest = next(iter(self._sizes))
            self._cached_bytes -= self._sizes.pop(oldest)
            del self._references[oldest]
        return results

    async def _run(
        self,
        query: str,
        database: Database,
        max_steps: int,
        expected: bytes | None = None,
        comparison: str | None = None,
    ) -> tuple[Any, int]:
        memory = min(BASE_MEMORY + MEMORY_PER_BYTE * database.size, MAX_MEMORY)
        request = {
            "query": query,
            "path": database.path,
            "version": (database.size, database.modified),
            "expected": expected,
            "comparison": comparison,
            "max_steps": max_steps,
            "max_cpu_seconds": max_steps / MIN_STEPS_PER_SECOND,
            "max_bytes": memory + _MEMORY_PER_EXPECTED_BYTE * len(expected or b""),
        }
        answer = await self._pool.run(lambda worker: worker.ask(request))
        if isinstance(answer, str):  # This is raised only here, because the pool drops a worker that raises.
            raise QueryFailed(answer)
        return answer


class _Worker(WorkerProcess):
    def __init__(self) -> None:
        script = str(Path(__file__).with_name("worker.py"))
        environment = {"TZ": "UTC", "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
        super().__init__([sys.executable, "-I", "-S", script], environment)

    def ask(self, request: dict[str, Any]) -> Any:
        try:
            self.channel.sendall(marshal.dumps(request))
            # A file that stayed open would keep the socket open in a forked child.
            with self.channel.makefile("rb") as answers:
                return marshal.load(answers)
        except (EOFError, OSError):
            self.wait_for_exit()
        if self._process.returncode == -signal.SIGPROF:
            raise QueryFailed(f"takes over {request['max_cpu_seconds']:.0f} s of CPU time")
        if -self._process.returncode in _CRASHES:
            raise QueryFailed("crashes SQLite")
        raise WorkerDied(f"the process that runs queries died. {self.last_words()}".strip())
