"""The process that holds the tests, runs them against the program, and reports to the trainer.

The trainer sends a `Job` for each sample. The test runner replies with lists of these reports:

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
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import partial
from importlib import import_module
from os import _exit
from types import ModuleType
from typing import Any, NoReturn

from rl_rewards.rewards.code.inside import answers, limits
from rl_rewards.rewards.code.inside.bridge import proxies
from rl_rewards.rewards.code.inside.bridge.endpoint import ProgramStopped
from rl_rewards.rewards.code.inside.bridge.surroundings import TestSurroundings
from rl_rewards.rewards.code.inside.channel import Channel
from rl_rewards.rewards.code.inside.job import Job
from rl_rewards.rewards.code.inside.limits import shorten
from rl_rewards.rewards.code.inside.solution_client import SolutionClient

_ORIGINAL_BUILTINS = dict(vars(builtins))  # This copy is made before the preloaded names are added.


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
            _exit(0)
        runner = TestRunner(job, trainer, fork_server)
        with suppress(_JobFinished):
            runner.run()
        overflowed = runner.solution.close()
        runner.report("idle", overflowed)
        runner.send_reports()


class TestRunner:
    """Runs one job."""

    def __init__(self, job: Job, trainer: Channel, fork_server: socket.socket) -> None:
        self.job = job
        self.solution = SolutionClient(fork_server, job)
        self._trainer = trainer
        self._reports: list[Any] = []
        self._consecutive_timeouts = 0
        self._module_count = len(sys.modules)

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
        is_hopeless = self._consecutive_timeouts >= limits.MAX_CONSECUTIVE_TIMEOUTS
        if not self.job["partial"] or is_hopeless or self.solution.clock.is_spent():
            self._finish("done")

    def _failure_reason(self, error: BaseException) -> str:
        from_program = error is self.solution.last_remote_error or self.solution.translator.is_imported(error)
        if isinstance(error, ModuleNotFoundError) and not from_program and error.name:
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
        """Reports wait, to wake the trainer less often. Partial credit must survive a kill, though."""
        self._reports.append(message)
        if self.job["partial"]:
            self.send_reports()

    def send_reports(self) -> None:
        reports, self._reports = self._reports, []
        if reports:
            self._trainer.send(reports)

    def fail_and_finish(self, error: BaseException) -> NoReturn:
        """Fail the current test, and run no more."""
        self.report_outcome(error)
        self._finish("done")

    def reject_tests(self, reason: str) -> NoReturn:
        """End the job because the row's tests are at fault. The sample gets no score."""
        self._finish("bad tests", reason)

    def _finish(self, *message: Any) -> NoReturn:
        self.report(*message)
        # The program may have changed this process through a test's object, or by returning an array.
        is_unchanged = not self.solution.translator.has_exports and len(sys.modules) == self._module_count
        if self.job["side_effect_free"] and is_unchanged:
            raise _JobFinished
        self.send_reports()
        _exit(0)

    def _ask_checker(self, index: int, result: Any) -> bool:
        """Return the verdict of the user's checker, which the trainer runs."""
        self.solution.clock.stop()  # The checker has its own limit.
        asked = time.monotonic()
        self.report("check", index, result)
        self.send_reports()
        verdict = self._trainer.receive()
        self.solution.clock.add_to_total(time.monotonic() - asked)
        return verdict

    # Tests that call the program: asserts, pytest files and calls

    def begin_test(self) -> None:
        """Begin a test that calls the program. The program is loaded first, unless it is still running."""
        if not self.solution.running:
            self._start_program()
            self._load_program()
        self.solution.begin_test()

    def _start_program(self) -> None:
        self.solution.start()
        surroundings, self.solution.surroundings = self.solution.surroundings, None
        if surroundings:
            self.run_setup(partial(self.solution.request, "share surroundings", tuple(self.job["features"])))
            surroundings.restart()
            self.solution.surroundings = surroundings

    def _load_program(self) -> dict[str, Any]:
        """Return the program's value for each name that the tests take from it."""
        job = self.job
        names, twins = tuple(job.get("names", ())), tuple(job.get("twins", ()))

        def load() -> dict[str, Any]:
            code = (job["prelude"], job["source"], job["epilogue"])
            found = dict(self.solution.request("load", code, names, twins))
            return {name: found[name] for name in names if name in found}

        return self.run_setup(load)

    def create_test_module(self, module_name: str) -> ModuleType:
        """Return a module for the tests to run in, with their own helpers and the program's names."""
        module = ModuleType(module_name)
        namespace = vars(module)
        if self.job["side_effect_free"]:
            namespace["__builtins__"] = _ORIGINAL_BUILTINS
        else:
            self._prepare_process(module)
        self._start_program()
        try:
            exec(marshal.loads(self.job["helpers"]), namespace)
        except (Exception, ProgramStopped) as error:
            self.reject_tests(shorten(f"{type(error).__name__}: {error}"))
        self.solution.translator.twins = {name: namespace[name] for name in self.job["twins"]}

        self.solution.begin_test()
        from_program = self._load_program()
        for name in self.job["required"]:
            # The test would otherwise call the built-in, and might pass.
            if name not in from_program and hasattr(builtins, name):
                self.fail_and_finish(NameError(f"the program does not define '{name}'"))
        namespace.update(from_program)
        for name, value in from_program.items():
            self.solution.operators.note_name(name, value)
        self.solution.begin_test()
        return module

    def _prepare_process(self, module: ModuleType) -> None:
        """Make this process ready for tests that do more than compare a call's result."""
        solution, sleep = self.solution, time.sleep
        solution.surroundings = TestSurroundings(solution, module, self.job["features"])
        program = proxies.remote_module(solution, "solution")
        program.__all__ = []  # type: ignore[attr-defined]  # The tests already have its names.
        sys.modules.update({module.__name__: module, "__main__": module, "solution": program})
        module.__file__ = "test_solution.py"

        checkers = [import_module("unittest.case")] if "unittest" in self.job["features"] else []
        for checker in (module, *checkers):
            vars(checker).update(isinstance=proxies.is_instance, issubclass=proxies.is_subclass)

        for name in self.job["submodules"]:
            package, _, attribute = name.rpartition(".")
            with suppress(Exception):
                if package != "matplotlib.pyplot" and not hasattr(import_module(package), attribute):
                    import_module(name)

        def sleep_and_catch_up(seconds: float) -> None:
            sleep(seconds)
            solution.catch_up()

        time.sleep = sleep_and_catch_up  # type: ignore[assignment]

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
        value = self.solution.request("call", self.job["function"], marshal.dumps(arguments))
        if self.job["has_checker"]:
            correct = self._ask_checker(index, answers.to_data(value))
        else:
            correct = any(answers.same_value(value, expected, self.job["tolerance"]) for expected in accepted)
        if not correct:
            raise Mismatch(f"expected {shorten(repr(accepted[0]))}, got {shorten(repr(value))}")

    # Tests on standard input

    def _test_stdio(self, index: int, stdin: bytes, accepted: list[bytes]) -> None:
        """Run the program in a new process and an empty folder, and raise if its output is wrong."""
        input_file, output_file = self.job["files"]
        self.solution.start(empty_scratch=index > 0)
        self.solution.set_input(stdin)
        if input_file:
            with open(input_file, "wb") as file:
                file.write(stdin)
        try:
            self.solution.request("run", self.job["source"])
        except ProgramStopped:
            if self.solution.exit_status != 0:
                raise
            self.solution.stop_reason = None  # A script may end with os._exit(0).

        output = self.solution.read_new_output()
        if output_file and os.path.isfile(output_file):
            with open(output_file, "rb") as written:
                output = written.read(limits.MAX_OUTPUT_BYTES)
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
        return any(answers.same_output(output, expected, tolerance, ignore_case) for expected in accepted)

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
