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
from rl_rewards.rewards.code import cheats, formats, guards, local
from rl_rewards.rewards.code.exercise import Exercise, Exercises, unreadable_row
from rl_rewards.rewards.code.fusion import COMPILE_SECONDS, Submission
from rl_rewards.rewards.code.sandbox import Isolation, Sandbox
from rl_rewards.rewards.code.suites import BadTests
from rl_rewards.rewards.code.verdict import Checker, Results
from rl_rewards.runtime.http.client import Client
from rl_rewards.runtime.http.transport import Transport
from rl_rewards.runtime.http.urls import parse_urls, without_route
from rl_rewards.runtime.loop import in_thread, together
from rl_rewards.runtime.process import finalize
from rl_rewards.runtime.workers import WorkerPool, share_of_cores

PROGRAM_CHARACTERS = 1 << 20
MIN_MEMORY = 64 << 20
REMOTE_WORKERS = 64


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
        if self._memory_bytes < MIN_MEMORY:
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

    @cached_property
    def _memory_bytes(self) -> int:
        try:
            return int(TypeAdapter(ByteSize).validate_python(self.memory))
        except ValueError:
            raise UsageError("Code: bad 'memory': give a size, such as '2GiB' or '512MB'") from None

    @cached_property
    def _exercises(self) -> Exercises:
        return Exercises()

    @cached_property
    def _checker(self) -> Checker | None:
        if self.checker is None or callable(self.checker):
            return self.checker
        if not self.checker.is_file():
            raise UsageError(f"Code: the checker {self.checker} is not a file")
        if not callable(check := runpy.run_path(str(self.checker)).get("check")):
            raise UsageError(f"Code: {self.checker} must define check(input, expected, output)")
        return check

    @cached_property
    def _isolation(self) -> Isolation:
        return local.choose_isolation(self.sandbox, self._memory_bytes)

    @cached_property
    def _pool(self) -> WorkerPool[Sandbox]:
        start = partial(Sandbox, self._isolation, self._memory_bytes)
        pool = WorkerPool(start, self.workers or share_of_cores())
        finalize(self, WorkerPool.stop, pool)
        return pool

    @cached_property
    def _client(self) -> Client:
        urls = [without_route(url, "/run_code") for url in parse_urls(self.url or ())]
        patience = COMPILE_SECONDS + self.timeout + 120
        transport = Transport(urls, "", self.workers or REMOTE_WORKERS, patience)
        return Client(urls, transport, self.retry_seconds, None)

    def setup(self) -> None:
        _ = self._exercises, self._checker, self._client if self.url else self._pool

    def teardown(self) -> None:
        for name in ("_exercises", "_checker", "_isolation"):
            vars(self).pop(name, None)
        if pool := vars(self).pop("_pool", None):
            pool.close()
        if client := vars(self).pop("_client", None):
            client.transport.close()

    def self_check(self) -> Iterator[Check]:
        if self.url:
            yield Check("isolation", "up to the SandboxFusion server")
        else:
            found = "none: programs run with your rights" if self._isolation == "none" else "{} and seccomp"
            figures = {"workers": self.workers or share_of_cores()}
            yield Check("isolation", found.format(self._isolation), figures=figures)
            yield from guards.check_guards(
                self.score, self._memory_bytes, self.timeout, self._isolation != "none"
            )
        yield from guards.check_verdicts(self.score, cheats_fail=not self.url)

    def _audit_plan(self, sample: Sample) -> AuditPlan | None:
        try:
            exercise = self._exercises.of(sample)
        except BadTests as error:
            raise unreadable_row(sample, error) from None
        return cheats.plan(exercise) if exercise else None

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        if self.url:
            turns = asyncio.Semaphore(self.workers or REMOTE_WORKERS)  # few rows' tests are unpacked at once
            run = partial(self._run_remotely, self._client, time.monotonic(), turns)
        else:
            run = partial(self._run_locally, self._pool)
        return await together(self._score(run, sample) for sample in samples)

    async def _score(self, run: Callable[[Sample], Awaitable[Score]], sample: Sample) -> Score:
        try:
            return await run(sample)
        except BadTests as error:
            raise unreadable_row(sample, error) from None
        except FatalError:
            raise
        except RewardError as error:
            return Score.failed(error)

    def _read(self, sample: Sample) -> tuple[Exercise, str] | Score:
        """The tests and the program, or the score if there is nothing to run."""
        if (exercise := self._exercises.of(sample)) is None:
            return Score(None, "skipped", "no tests")
        if exercise.suite.language != "python" and not self.url:
            raise BadTests(f"they are for {exercise.suite.language}, which needs url, a SandboxFusion server")
        if exercise.suite.kind == "pytest" and not self.url:
            require("pytest", "code")
        if not (source := exercise.program_in(sample)).strip():
            return Score(0.0, reason="no program")
        if len(source) > PROGRAM_CHARACTERS:
            return Score(0.0, reason=f"the program is over {PROGRAM_CHARACTERS:,} characters long")
        return exercise, source

    async def _run_locally(self, pool: WorkerPool[Sandbox], sample: Sample) -> Score:
        def work(sandbox: Sandbox) -> Results | Score:
            if isinstance(read := self._read(sample), Score):
                return read
            exercise, source = read
            options = {"source": source, "timeout": self.timeout, "partial": self.partial}
            options["tolerance"] = exercise.tolerance(self.tolerance)
            return local.examine(exercise, options, self._checker, sandbox)

        outcome = await pool.run(work)
        return outcome if isinstance(outcome, Score) else outcome.score(self.partial)

    async def _run_remotely(
        self, client: Client, began: float, turns: asyncio.Semaphore, sample: Sample
    ) -> Score:
        async with turns:
            if isinstance(read := await in_thread(self._read, sample), Score):
                return read
            exercise, source = read
            limits = (self.timeout, self._memory_bytes, exercise.tolerance(self.tolerance))
            submission = Submission(client, began, exercise, source, *limits, self._checker)
            return (await submission.examine(self.partial)).score(self.partial)
