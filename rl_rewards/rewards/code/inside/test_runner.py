"""The process that holds the tests, runs them against the program, and reports to the trainer.

The trainer sends a `Job` for each sample. The test runner replies with a series of messages:

- `["tests", names]`: pytest has collected these tests.
- `["passed"]`, `["failed", reason]` or `["skipped"]`: the outcome of the next test.
- `["check", index, result]`: the trainer is to run the user's checker and reply with its verdict.
- `["done"]` or `["bad tests", reason]`: the job is over.
- `["idle", overflowed]`: the runner has cleaned up and can take another job. Otherwise it exits.
"""

import builtins
import io
import marshal
import math
import os
import random
import socket
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import partial
from types import ModuleType
from typing import Any, NoReturn, TypedDict

from rl_rewards.rewards.code.inside import limits, values
from rl_rewards.rewards.code.inside.limits import shorten
from rl_rewards.rewards.code.inside.rpc import Channel
from rl_rewards.rewards.code.inside.solution_client import ProgramStopped, SolutionClient

_ORIGINAL_BUILTINS = dict(vars(builtins))  # This copy is made before the preloaded names are added.


class Job(TypedDict, total=False):
    """One sample's program, tests and settings."""

    kind: str  # One of "stdio", "calls", "asserts" and "pytest".
    side_effect_free: bool  # The tests cannot change the test runner, so it may be reused.
    source: str
    prelude: str  # The prompt's imports and helpers, which run before the program. A script has none.
    timeout: float
    partial: bool
    tolerance: float
    has_checker: bool  # The user's checker decides, in the trainer's process.

    # For stdio and calls:
    cases: Any  # Each test's input, and the answers that are accepted.
    function: str
    files: tuple[str, str]  # The files that stand in for standard input and output, if any.
    ignore_case: bool
    row_checker: bytes  # The row's own checker as marshalled code, or else empty.

    # For asserts and pytest:
    steps: bytes  # A marshalled list of pairs: code, and whether it is a test or only sets up later ones.
    helpers: bytes  # Marshalled code that defines the tests' own helpers.
    names: list[str]  # The tests take these names from the program, if it has them.
    required: list[str]  # The program must define these names.


class Mismatch(Exception):
    """The program's output or returned value is not an accepted one."""


class _JobFinished(BaseException):
    """Unwinds to `main`, which takes the next job."""


def main(trainer_descriptor: int, fork_server: socket.socket) -> None:
    """Run jobs for as long as no test can have changed this process. A fork is half of a sample's cost."""
    trainer = Channel(trainer_descriptor)
    random.seed(1)
    while True:
        try:
            job = marshal.loads(trainer.receive_bytes(math.inf))
        except EOFError:
            os._exit(0)
        runner = TestRunner(job, trainer, fork_server)
        with suppress(_JobFinished):
            runner.run()
        overflowed = runner.solution.close()
        trainer.send(["idle", overflowed])


class TestRunner:
    """Runs one job."""

    def __init__(self, job: Job, trainer: Channel, fork_server: socket.socket) -> None:
        self.job = job
        self.solution = SolutionClient(fork_server, job["timeout"])
        self._trainer = trainer
        self._solution_names: list[str] = []
        self._consecutive_timeouts = 0
        self._can_reuse_process = True

    def run(self) -> NoReturn:
        match self.job["kind"]:
            case "asserts":
                self._run_asserts()
            case "pytest":
                # The import is here so that other rows neither need pytest nor pay for loading it.
                from rl_rewards.rewards.code.inside.pytest_plugin import run_pytest

                run_pytest(self)
            case "calls":
                for index, (arguments, accepted) in enumerate(self.job["cases"]):
                    self.begin_test()
                    self._run_test(partial(self._test_call, index, arguments, accepted))
            case "stdio":
                for index, (stdin, accepted) in enumerate(self.job["cases"]):
                    self._run_test(partial(self._test_stdio, index, stdin, accepted))
        self._finish("done")

    # Running a test, and reporting its outcome

    def _run_test(self, test: Callable[[], Any]) -> None:
        try:
            test()
        except BaseException as error:
            self.report_outcome(error)
        else:
            self.report_outcome(None)

    def run_setup(self, step: Callable[[], Any]) -> Any:
        """Run a step that the later tests depend on, and return its result. A failure ends the job."""
        try:
            result = step()
        except BaseException as error:
            self.fail_and_finish(error)
        if self.solution.stop_reason:  # The step may have caught the exception.
            self.fail_and_finish(ProgramStopped())
        return result

    def report_outcome(self, error: BaseException | None) -> None:
        """Report the current test's outcome, and end the job if the later tests are not to run."""
        reason = self.solution.stop_reason
        if error and not reason:
            reason = self._failure_reason(error)
        if reason and reason.startswith(limits.TIME_LIMIT):
            self._consecutive_timeouts += 1
        else:
            self._consecutive_timeouts = 0
        if not reason:
            self.report("passed")
            return
        self.report("failed", reason)
        if not self.job["partial"] or self._consecutive_timeouts >= limits.MAX_CONSECUTIVE_TIMEOUTS:
            self._finish("done")

    def _failure_reason(self, error: BaseException) -> str:
        from_program = error is self.solution.last_remote_error
        # A ModuleNotFoundError from the program arrives without its `name`, so this one is the tests' own.
        if isinstance(error, ModuleNotFoundError) and error.name:
            self.reject_tests(f"they import '{error.name}', which is not installed")
        if isinstance(error, MemoryError):
            return limits.MEMORY_LIMIT
        try:
            message = shorten(str(error), 300)
        except (Exception, ProgramStopped):
            message = ""
        # `pytest.fail` and `pytest.raises` raise a class that is named Failed.
        is_failed_check = isinstance(error, Mismatch | AssertionError) or type(error).__name__ == "Failed"
        if is_failed_check and not from_program:
            reason = limits.WRONG_ANSWER
        else:
            reason = f"{limits.EXCEPTION}: {type(error).__name__}"
        return f"{reason}: {message}" if message else reason

    def report(self, *message: Any) -> None:
        self._trainer.send(message)

    def fail_and_finish(self, error: BaseException) -> NoReturn:
        """Fail the current test, and run no more."""
        self.report_outcome(error)
        self._finish("done")

    def reject_tests(self, reason: str) -> NoReturn:
        """End the job because the row's tests are at fault. The sample gets no score."""
        self._finish("bad tests", reason)

    def _finish(self, *message: Any) -> NoReturn:
        self.report(*message)
        # Through an object that a test passed to it, the program could have changed this process.
        if self.job["side_effect_free"] and not self.solution.has_exports:
            raise _JobFinished
        os._exit(0)

    def _ask_checker(self, index: int, result: Any) -> bool:
        """Return the verdict of the user's checker, which runs in the trainer's process."""
        self.report("check", index, result)
        return self._trainer.receive()

    # Tests that call the program: asserts, pytest files and calls

    def begin_test(self) -> None:
        """Begin a test that calls the program. The program is loaded first, unless it is still running."""
        if not self.solution.running:
            self.solution.start()
            self._solution_names = self.run_setup(self._load_program)
        self.solution.begin_test()

    def _load_program(self) -> list[str]:
        names = self.solution.request("load", self.job["prelude"], self.job["source"])
        return [name for name in names if type(name) is str]

    def _get_from_program(self, name: str) -> Any:
        if name not in self._solution_names:
            raise AttributeError(f"the program does not define '{name}'")
        return self.solution.request("get", name)

    def create_test_module(self, module_name: str) -> ModuleType:
        """Return a module for the tests to run in, with their own helpers and the program's names."""
        module = ModuleType(module_name)
        namespace = vars(module)
        if self.job["side_effect_free"]:
            namespace["__builtins__"] = _ORIGINAL_BUILTINS
        try:
            exec(marshal.loads(self.job["helpers"]), namespace)
        except Exception as error:
            self.reject_tests(shorten(f"{type(error).__name__}: {error}"))

        self.begin_test()
        for name in self.job["names"]:
            if name in self._solution_names:
                namespace[name] = self.run_setup(partial(self.solution.request, "get", name))
            elif name in self.job["required"] and hasattr(builtins, name):
                # The test would otherwise call the built-in, and might pass.
                self.fail_and_finish(NameError(f"the program does not define '{name}'"))

        if not self.job["side_effect_free"]:
            solution_module = ModuleType("solution")
            vars(solution_module).update(__all__=[], __getattr__=self._get_from_program)
            sys.modules.update({module_name: module, "solution": solution_module})
        return module

    def _run_asserts(self) -> None:
        namespace = vars(self.create_test_module("__main__"))
        for code, is_test in marshal.loads(self.job["steps"]):
            self.begin_test()
            step = partial(exec, code, namespace)
            if is_test:
                self._run_test(step)
            else:
                self.run_setup(step)

    def _test_call(self, index: int, arguments: list[Any], accepted: list[Any]) -> None:
        name = self.job["function"]
        instance = None
        if "Solution" in self._solution_names:
            instance = self._get_from_program("Solution")()
        function = getattr(instance, name, None) or self._get_from_program(name)
        value = function(*arguments)
        if self.job["has_checker"]:
            encoded = values.encode(value, repr)
            correct = self._ask_checker(index, values.long_integers_to_hex(encoded))
        else:
            correct = any(values.same_value(value, expected, self.job["tolerance"]) for expected in accepted)
        if not correct:
            raise Mismatch(f"expected {shorten(repr(accepted[0]))}, got {shorten(repr(value))}")

    # Tests on standard input

    def _test_stdio(self, index: int, stdin: bytes, accepted: list[bytes]) -> None:
        """Run a test, in the same process as the previous test if possible.

        A failure in a reused process may come from state that an earlier run left behind. So the test is
        repeated in a new process. If it passes there, every later test gets a new process too.
        """
        reused = self._can_reuse_process and self.solution.running
        if reused:
            with suppress(Exception, SystemExit, ProgramStopped):
                self._run_script(index, stdin, accepted, source=None)
                return
        self.solution.start()
        self._run_script(index, stdin, accepted, self.job["source"])
        if reused:
            self._can_reuse_process = False

    def _run_script(self, index: int, stdin: bytes, accepted: list[bytes], source: str | None) -> None:
        """Run the program once, and raise if its output is wrong. None repeats the previous source."""
        input_file, output_file = self.job["files"]
        self.solution.begin_test()
        self.solution.set_input(stdin)
        if input_file:
            with open(input_file, "wb") as file:
                file.write(stdin)
        try:
            self.solution.request("run", source)
        except ProgramStopped:
            if self.solution.exit_status != 0:
                raise
            self.solution.stop_reason = None  # A script may end with os._exit(0).

        output = self.solution.read_new_output()
        if output_file and os.path.isfile(output_file):
            with open(output_file, "rb") as written:
                output = written.read(limits.MAX_OUTPUT_BYTES)
            os.unlink(output_file)
        if not self._is_correct_output(index, stdin, accepted, output):
            raise Mismatch(f"expected '{_excerpt(accepted[0])}', got '{_excerpt(output)}'")

    def _is_correct_output(self, index: int, stdin: bytes, accepted: list[bytes], output: bytes) -> bool:
        if self.job["has_checker"]:
            return self._ask_checker(index, output.decode(errors="replace"))
        if self.job["row_checker"]:
            with suppress(Exception):
                return self._run_row_checker(stdin, accepted[0], output)
            # A malformed output may make the checker raise. A broken checker raises on the expected one too.
            try:
                self._run_row_checker(stdin, accepted[0], accepted[0])
            except Exception as error:
                self.reject_tests(shorten(f"their checker raises {type(error).__name__}: {error}"))
            return False
        tolerance, ignore_case = self.job["tolerance"], self.job["ignore_case"]
        return any(values.same_output(output, expected, tolerance, ignore_case) for expected in accepted)

    def _run_row_checker(self, stdin: bytes, expected: bytes, output: bytes) -> bool:
        """Run a checker in open-r1's format, which reads three files and prints a score.

        The files exist only in memory, because the program could read them on disk.
        """
        files = {"input.txt": stdin, "correct_output.txt": expected, "solution_output.txt": output}

        def open_in_memory(name: str, mode: str = "r", *arguments: Any, **options: Any) -> Any:
            content = io.BytesIO(files[name])
            return content if "b" in mode else io.TextIOWrapper(content, "utf-8", "replace")

        sys.argv = ["checker.py", *files]
        with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
            exec(marshal.loads(self.job["row_checker"]), {"__name__": "__main__", "open": open_in_memory})
        score = float(printed.getvalue().split()[-1])
        return score in (1, 100)


def _excerpt(output: bytes) -> str:
    return shorten(output[:500].decode(errors="replace").strip())
