"""`Code`: 1.0 if the reply's program passes the row's tests."""

import asyncio
import runpy
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import KW_ONLY
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ByteSize, Field, NonNegativeFloat, PositiveInt, TypeAdapter

from rl_rewards.core.audit_plan import AuditPlan
from rl_rewards.core.call import current_call
from rl_rewards.core.check import Check
from rl_rewards.core.column_names import REFERENCE_COLUMNS, TRAINERS_REFERENCE_COLUMNS
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import InputFile, settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import FatalError, RewardError, UsageError, require
from rl_rewards.rewards.code import diagnostics, formats
from rl_rewards.rewards.code.checker import Checker, CheckFunction
from rl_rewards.rewards.code.inside import limits
from rl_rewards.rewards.code.isolation import Isolation
from rl_rewards.rewards.code.problem import Problem, ProblemCache, Results, Submission, bad_row_error
from rl_rewards.rewards.code.sandbox import Worker, choose_isolation
from rl_rewards.rewards.code.sandbox_fusion import MAX_COMPILE_SECONDS, RemoteRunner, check_can_run_remotely
from rl_rewards.rewards.code.stored_tests import BadTests
from rl_rewards.runtime.http.client import Client
from rl_rewards.runtime.http.transport import Transport
from rl_rewards.runtime.http.urls import parse_urls, without_route
from rl_rewards.runtime.loop import in_thread, together
from rl_rewards.runtime.process import finalize
from rl_rewards.runtime.workers import WorkerPool, share_of_cores

MAX_PROGRAM_CHARACTERS = 1 << 20
MIN_MEMORY_BYTES = 64 << 20
DEFAULT_REMOTE_WORKERS = 64

# An integer is the position of an earlier sample with the same program.
_Prepare = Callable[[], Submission | Score | int]
_Outcome = Results | Score | int


@settings
class Code(Reward):
    """Runs the reply's program in a sandbox: 1.0 if it passes all of the row's tests, else 0.0.

    The tests come from the sample's reference and the data set's own columns: asserts, inputs and outputs,
    HumanEval's `check` or a pytest file. The program never sees the expected values. A row with no tests is
    skipped, and tests that cannot be read or run are an error. It needs Linux, unless `url` is set.

    A wrong answer, an exception and an exceeded limit are the program's fault, and score low. If the sandbox
    itself dies, the sample runs again in a new one, and fails the second time.

    Args:
        partial: Give the share of the tests that passed. After three timeouts in a row, the remaining tests
            count as not passed.
        timeout: CPU seconds for one test. A row's own limits on time and memory are not used.
        memory: The program's address space, the interpreter included, in bytes or as in "512MB".
        sandbox: How programs are isolated. "auto" tries "bubblewrap" and then "landlock". With "none" they
            run with your own rights.
        url: One or several SandboxFusion servers, which then run the programs instead. Their `timeout` is
            time on the clock, and `memory` applies only to Python.
        total_timeout: Seconds for all of a sample's tests together, sleep included. The default is 30 times
            `timeout`, and at least 60.
        tolerance: The error allowed in a float, absolute or relative: 1e-6, or 1e-5 on CodeContests rows.
            Unless you set it lower, a float stored to five decimals also matches any that rounds to it.
        checker: For problems with several right answers, a function of a test's input, the expected answer
            and the program's, which returns whether it is right. In a config, give a file that defines it as
            `check`. It must pickle, and runs outside the sandbox. If it raises or stalls, the answer is
            wrong.
        workers: How many programs run at once. The default is this rank's share of the cores, or 64 with
            `url`. Ranks are counted under torchrun, MPI and Slurm, so set it yourself under Ray, as in verl.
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
    total_timeout: Annotated[float, Field(gt=0)] | None = None
    tolerance: Annotated[float, Field(ge=0, lt=1)] | None = None
    checker: InputFile | CheckFunction | None = None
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
        for name in ("_problems", "_isolation"):
            vars(self).pop(name, None)
        for name in ("_pool", "_checker"):
            if processes := vars(self).pop(name, None):
                processes.close()
        client = vars(self).pop("_client", None)
        if client:
            client.transport.close()

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        choice = self._choice_of_tests()
        first_positions: dict[tuple[object, str], int] = {}

        def prepare(position: int) -> Submission | Score | int:
            """Equal programs for one problem run once. The others get the position of the first."""
            submission = self._prepare_submission(samples[position], choice)
            if isinstance(submission, Score):
                return submission
            first = first_positions.setdefault((submission.problem.identity, submission.source), position)
            return submission if first == position else first

        if self.url:
            # The semaphore limits how many rows' tests are unpacked in memory at once.
            semaphore = asyncio.Semaphore(self._worker_count())
            run = partial(self._run_remotely, self._client, time.monotonic(), semaphore)
        else:
            run = partial(self._run_locally, self._pool)
        runs = (self._score_sample(sample, run, partial(prepare, n)) for n, sample in enumerate(samples))
        outcomes: list[Any] = await together(runs)
        return [outcomes[outcome] if isinstance(outcome, int) else outcome for outcome in outcomes]

    def _choice_of_tests(self) -> formats.Choice:
        """A column that the user has named is the only one that runs."""
        if self.reference_column:
            return "reference"
        # A name that was given to a parent, or to a command, may be meant for another reward.
        call = current_call.get()
        is_inherited = call.node is not None and call.node.reference_column is not None
        is_usual = call.missing.reference_source in (
            None,
            "",
            *REFERENCE_COLUMNS,
            *TRAINERS_REFERENCE_COLUMNS,
        )
        return "all" if is_usual and not is_inherited else "reference first"

    async def _score_sample(
        self, sample: Sample, run: Callable[[_Prepare], Awaitable[_Outcome]], prepare: _Prepare
    ) -> Score | int:
        try:
            outcome = await run(prepare)
            return outcome.score(self.partial) if isinstance(outcome, Results) else outcome
        except BadTests as error:
            raise bad_row_error(sample, error) from None
        except FatalError:
            raise
        except RewardError as error:
            return Score.failed(error)

    async def _run_locally(self, pool: WorkerPool[Worker], prepare: _Prepare) -> _Outcome:
        def run_in(worker: Worker) -> _Outcome:
            prepared = prepare()
            return worker.run_tests(prepared) if isinstance(prepared, Submission) else prepared

        return await pool.run(run_in)

    async def _run_remotely(
        self, client: Client, start_time: float, semaphore: asyncio.Semaphore, prepare: _Prepare
    ) -> _Outcome:
        async with semaphore:
            prepared = await in_thread(prepare)
            if not isinstance(prepared, Submission):
                return prepared
            return await RemoteRunner(prepared, client, start_time, self._memory_bytes).run_tests()

    def _prepare_submission(self, sample: Sample, choice: formats.Choice) -> Submission | Score:
        """Return the sample's program and tests, or its score if there is nothing to run."""
        problem = self._problems.get(sample, choice)
        if problem is None:
            return Score(None, "skipped", "no tests")
        suite = problem.suite
        self._check_it_can_run(problem)
        source = problem.find_program(sample)
        if not source.strip():
            return Score(0.0, reason="no program")
        if len(source) > MAX_PROGRAM_CHARACTERS:
            return Score(0.0, reason=f"the program is over {MAX_PROGRAM_CHARACTERS:,} characters long")
        tolerance = suite.tolerance if self.tolerance is None else self.tolerance
        total_timeout = self.total_timeout or max(30 * self.timeout, 60)
        return Submission(
            problem, source, self.timeout, total_timeout, tolerance, self.partial, self._checker
        )

    def _check_it_can_run(self, problem: Problem) -> None:
        if self.url:
            check_can_run_remotely(problem.suite, has_checker=self.checker is not None)
            return
        if problem.suite.language != "python":
            raise BadTests(f"they are for {problem.suite.language}, which needs url, a SandboxFusion server")
        if problem.suite.kind == "pytest":
            require("pytest", "code")
        if problem.script and problem.script.needs.bubblewrap_for and self._isolation == "landlock":
            raise BadTests(f"they use {problem.script.needs.bubblewrap_for}, which needs bubblewrap")

    def self_check(self) -> Iterator[Check]:
        if self.url:
            yield Check("isolation", "up to the SandboxFusion server")
        else:
            isolated = self._isolation != "none"
            found = f"{self._isolation} and seccomp" if isolated else "none: programs run with your rights"
            yield Check("isolation", found, figures={"workers": self._worker_count()})
            yield from diagnostics.check_guards(self.score, self._memory_bytes, self.timeout, isolated)
        yield from diagnostics.check_verdicts(self.score, is_remote=bool(self.url))

    def _audit_plan(self, sample: Sample) -> AuditPlan | None:
        try:
            problem = self._problems.get(sample, self._choice_of_tests())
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
        if self.checker is None:
            return None
        check = self.checker if callable(self.checker) else _load_checker(self.checker)
        return Checker(
            check, min(self._worker_count(), share_of_cores()), limits.max_idle_seconds(self.timeout)
        )

    @cached_property
    def _isolation(self) -> Isolation:
        alternative = "To run them elsewhere, set url to a SandboxFusion server."
        return choose_isolation(self.sandbox, self._memory_bytes, "Code", alternative)

    @cached_property
    def _pool(self) -> WorkerPool[Worker]:
        pool = WorkerPool(partial(Worker, self._isolation, self._memory_bytes), self._worker_count())
        finalize(self, WorkerPool.stop, pool)
        return pool

    @cached_property
    def _client(self) -> Client:
        urls = [without_route(url, "/run_code") for url in parse_urls(self.url or ())]
        request_timeout = MAX_COMPILE_SECONDS + self.timeout + 120
        transport = Transport(urls, "", self._worker_count(), request_timeout)
        return Client(urls, transport, self.retry_seconds, None)


def _load_checker(path: Path) -> CheckFunction:
    if not path.is_file():
        raise UsageError(f"Code: the checker {path} is not a file")
    check = runpy.run_path(str(path)).get("check")
    if not callable(check):
        raise UsageError(f"Code: {path} must define check(input, expected, output)")
    return check
