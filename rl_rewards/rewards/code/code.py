"""`Code`: 1.0 if the reply's program passes the row's tests."""

import asyncio
import runpy
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import KW_ONLY
from functools import cached_property, partial
from typing import Annotated, Literal

from pydantic import ByteSize, Field, NonNegativeFloat, PositiveInt, TypeAdapter

from rl_rewards.core.audit_plan import AuditPlan
from rl_rewards.core.check import Check
from rl_rewards.core.columns import REFERENCE_COLUMNS
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import InputFile, settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import FatalError, RewardError, UsageError, require
from rl_rewards.rewards.code import diagnostics, formats
from rl_rewards.rewards.code.formats import BadTests
from rl_rewards.rewards.code.problem import Checker, ProblemCache, Results, Submission, bad_row_error
from rl_rewards.rewards.code.sandbox import Isolation, Sandbox, choose_isolation
from rl_rewards.rewards.code.sandbox_fusion import MAX_COMPILE_SECONDS, RemoteRunner
from rl_rewards.runtime.http.client import Client
from rl_rewards.runtime.http.transport import Transport
from rl_rewards.runtime.http.urls import parse_urls, without_route
from rl_rewards.runtime.loop import in_thread, together
from rl_rewards.runtime.process import finalize
from rl_rewards.runtime.workers import WorkerPool, share_of_cores

MAX_PROGRAM_CHARACTERS = 1 << 20
MIN_MEMORY_BYTES = 64 << 20
DEFAULT_REMOTE_WORKERS = 64


@settings
class Code(Reward):
    """Runs the reply's program in a sandbox: 1.0 if it passes all of the row's tests, else 0.0.

    The tests come from the sample's reference, or else from the data set's own columns: asserts, inputs and
    outputs, HumanEval's `check` or a pytest file. The program never sees the expected values. A row with no
    tests is skipped, and tests that cannot be read are an error. It needs Linux, unless `url` is set.

    Args:
        partial: Give the share of the tests that passed.
        timeout: CPU seconds for one test.
        memory: The most memory for a program, in bytes or as in "512MB".
        sandbox: How programs are isolated. "auto" tries "bubblewrap" and then "landlock". With "none" they
            run with your own rights.
        url: One or several SandboxFusion servers, which then run the programs, in any language they have.
        tolerance: The error allowed in a float, absolute or relative: 1e-6, or 1e-5 on CodeContests rows.
        checker: For problems with several right answers, a function of a test's input, the expected answer
            and the program's, which returns whether it is right. Or a file that defines it as `check`.
        workers: How many programs run at once. The default is this rank's share of the cores, or 64 with
            `url`.
        retry_seconds: With `url`, how long to wait out an outage. None waits for ever.

    Example:
        >>> from rl_rewards import Code, Sample
        >>> tests = ["assert add(1, 2) == 3", "assert add(2, 5) == 7"]
        >>> with Code() as reward:
        ...     (score,) = reward.score([Sample("Write add.", "def add(a, b): return 3", reference=tests)])
        >>> score.value, score.reason
        (0.0, 'test 2 of 2 (assert add(2, 5) == 7): wrong answer')
    """

    scope = "sample"

    partial: bool = False
    timeout: Annotated[float, Field(gt=0, le=3600)] = 10
    memory: int | str = "2GiB"
    sandbox: Literal["auto", "bubblewrap", "landlock", "none"] = "auto"
    url: str | Sequence[str] | None = None
    _: KW_ONLY
    tolerance: Annotated[float, Field(ge=0, lt=1)] | None = None
    checker: InputFile | Checker | None = None
    workers: PositiveInt | None = None
    retry_seconds: NonNegativeFloat | None = 600

    def __post_init__(self) -> None:
        if self._memory_bytes < MIN_MEMORY_BYTES:
            raise UsageError("Code: memory must be at least 64MiB. Give it a unit, as in '2GiB'.")
        if self.url is not None:
            parse_urls(self.url)
            if self.sandbox != "auto":
                raise UsageError("Code: sandbox has no effect with url, since the server isolates programs")

    @property
    def traits(self) -> Traits:
        columns = [name for name in formats.COLUMNS if name not in REFERENCE_COLUMNS]
        return Traits(
            needs_reference=True,
            instead_of_reference=formats.TEST_COLUMNS,
            row_columns=columns,
            parts=(),
            audit=self._audit_plan,
            per_caller=True,
        )

    def setup(self) -> None:
        # Reading each cached property builds it now, so that an error shows at the start.
        _ = self._problems
        _ = self._checker
        _ = self._client if self.url else self._pool

    def teardown(self) -> None:
        for name in ("_problems", "_checker", "_isolation"):
            vars(self).pop(name, None)
        pool = vars(self).pop("_pool", None)
        if pool:
            pool.close()
        client = vars(self).pop("_client", None)
        if client:
            client.transport.close()

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        if self.url:
            # The semaphore limits how many rows' tests are unpacked in memory at once.
            semaphore = asyncio.Semaphore(self._worker_count())
            run = partial(self._run_remotely, self._client, time.monotonic(), semaphore)
        else:
            run = partial(self._run_locally, self._pool)
        return await together(self._score_sample(run, sample) for sample in samples)

    async def _score_sample(
        self, run: Callable[[Sample], Awaitable[Results | Score]], sample: Sample
    ) -> Score:
        try:
            outcome = await run(sample)
            return outcome if isinstance(outcome, Score) else outcome.score(self.partial)
        except BadTests as error:
            raise bad_row_error(sample, error) from None
        except FatalError:
            raise
        except RewardError as error:
            return Score.failed(error)

    async def _run_locally(self, pool: WorkerPool[Sandbox], sample: Sample) -> Results | Score:
        def run_in(sandbox: Sandbox) -> Results | Score:
            submission = self._prepare_submission(sample)
            if isinstance(submission, Score):
                return submission
            return sandbox.run_tests(submission)

        return await pool.run(run_in)

    async def _run_remotely(
        self, client: Client, start_time: float, semaphore: asyncio.Semaphore, sample: Sample
    ) -> Results | Score:
        async with semaphore:
            submission = await in_thread(self._prepare_submission, sample)
            if isinstance(submission, Score):
                return submission
            return await RemoteRunner(submission, client, start_time, self._memory_bytes).run_tests()

    def _prepare_submission(self, sample: Sample) -> Submission | Score:
        """Return the sample's program and tests, or its score if there is nothing to run."""
        problem = self._problems.get(sample)
        if problem is None:
            return Score(None, "skipped", "no tests")
        suite = problem.suite
        if suite.language != "python" and not self.url:
            raise BadTests(f"they are for {suite.language}, which needs url, a SandboxFusion server")
        if suite.kind == "pytest" and not self.url:
            require("pytest", "code")
        source = problem.find_program(sample)
        if not source.strip():
            return Score(0.0, reason="no program")
        if len(source) > MAX_PROGRAM_CHARACTERS:
            return Score(0.0, reason=f"the program is over {MAX_PROGRAM_CHARACTERS:,} characters long")
        tolerance = suite.tolerance if self.tolerance is None else self.tolerance
        return Submission(problem, source, self.timeout, tolerance, self.partial, self._checker)

    def self_check(self) -> Iterator[Check]:
        if self.url:
            yield Check("isolation", "up to the SandboxFusion server")
        else:
            isolated = self._isolation != "none"
            found = f"{self._isolation} and seccomp" if isolated else "none: programs run with your rights"
            yield Check("isolation", found, figures={"workers": self._worker_count()})
            yield from diagnostics.check_guards(self.score, self._memory_bytes, self.timeout, isolated)
        yield from diagnostics.check_verdicts(self.score, cheats_must_fail=not self.url)

    def _audit_plan(self, sample: Sample) -> AuditPlan | None:
        try:
            problem = self._problems.get(sample)
        except BadTests as error:
            raise bad_row_error(sample, error) from None
        return diagnostics.audit_plan(problem) if problem else None

    def _worker_count(self) -> int:
        if self.workers:
            return self.workers
        return DEFAULT_REMOTE_WORKERS if self.url else share_of_cores()

    @cached_property
    def _memory_bytes(self) -> int:
        try:
            return int(TypeAdapter(ByteSize).validate_python(self.memory))
        except ValueError:
            raise UsageError("Code: bad 'memory': give a size, such as '2GiB' or '512MB'") from None

    @cached_property
    def _problems(self) -> ProblemCache:
        return ProblemCache()

    @cached_property
    def _checker(self) -> Checker | None:
        if self.checker is None or callable(self.checker):
            return self.checker
        if not self.checker.is_file():
            raise UsageError(f"Code: the checker {self.checker} is not a file")
        check = runpy.run_path(str(self.checker)).get("check")
        if not callable(check):
            raise UsageError(f"Code: {self.checker} must define check(input, expected, output)")
        return check

    @cached_property
    def _isolation(self) -> Isolation:
        return choose_isolation(self.sandbox, self._memory_bytes)

    @cached_property
    def _pool(self) -> WorkerPool[Sandbox]:
        start_sandbox = partial(Sandbox, self._isolation, self._memory_bytes)
        pool = WorkerPool(start_sandbox, self._worker_count())
        finalize(self, WorkerPool.stop, pool)
        return pool

    @cached_property
    def _client(self) -> Client:
        urls = [without_route(url, "/run_code") for url in parse_urls(self.url or ())]
        request_timeout = MAX_COMPILE_SECONDS + self.timeout + 120
        transport = Transport(urls, "", self._worker_count(), request_timeout)
        return Client(urls, transport, self.retry_seconds, None)
