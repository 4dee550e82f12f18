"""The child that holds the tests. It alone tells the trainer how each went."""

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
from typing import Any, NoReturn

from rl_rewards.rewards.code.inside import limits, values
from rl_rewards.rewards.code.inside.limits import OUTPUT_BYTES, brief
from rl_rewards.rewards.code.inside.matching import same_output, same_value
from rl_rewards.rewards.code.inside.program import Program, Stopped
from rl_rewards.rewards.code.inside.wire import Wire

_PLAIN_BUILTINS = dict(vars(builtins))  # before the usual modules' names join them


class Mismatch(Exception):
    pass


class _Finished(BaseException):
    pass


def serve_examinations(reports: int, nursery: socket.socket) -> None:
    """A fork is half of a sample's cost, so this process stays while no test can have changed it."""
    trainer = Wire(reports)
    random.seed(1)
    while True:
        examiner = Examiner(trainer, nursery)
        with suppress(_Finished):
            examiner.examine()
        trainer.send(["staying", examiner.program.dismiss()])


class Examiner:
    def __init__(self, trainer: Wire, nursery: socket.socket) -> None:
        self._trainer = trainer
        try:
            self.job: dict[str, Any] = marshal.loads(trainer.receive_bytes(math.inf))
        except EOFError:
            os._exit(0)
        self.program = Program(nursery, self.job["timeout"])
        self._names: list[str] = []
        self._timeouts = 0
        self._reuse = True

    def examine(self) -> NoReturn:
        {
            "asserts": self._examine_asserts,
            "pytest": self._examine_pytest,
            "calls": self._examine_calls,
            "stdio": self._examine_stdio,
        }[self.job["kind"]]()
        self.finish()

    def tell(self, *message: Any) -> None:
        self._trainer.send(message)

    def finish(self, *message: Any) -> NoReturn:
        self.tell(*message or ["done"])
        if self.job["inert"] and not self.program.has_lent:
            raise _Finished
        os._exit(0)

    def conclude(self, error: BaseException | None) -> None:
        """End the test in progress, and the examination too if its outcome is settled."""
        why = self.program.stopped or (self._explain(error) if error else None)
        self._timeouts = self._timeouts + 1 if why and why.startswith(limits.TIME) else 0
        self.tell(*("failed", why) if why else ("passed",))
        if why and (not self.job["partial"] or self._timeouts >= limits.TIMEOUTS_IN_A_ROW):
            self.finish()

    def prepare(self, step: Callable[[], Any]) -> Any:
        """Do what the tests after it depend on."""
        try:
            result = step()
        except BaseException as error:
            self.abandon(error)
        if self.program.stopped:
            self.abandon(Stopped())
        return result

    def abandon(self, error: BaseException) -> NoReturn:
        self.conclude(error)
        self.finish()

    def begin_calls(self) -> None:
        """Begin a test that calls the program, loading it again if the last test ended it."""
        if not self.program.running:
            self.program.start()
            load = partial(self.program.ask, "load", self.job["prelude"], self.job["source"])
            self._names = self.prepare(lambda: [name for name in load() if type(name) is str])
        self.program.begin_test()

    def test_module(self, name: str) -> ModuleType:
        """Where the tests run: with their own helpers, and the program's names for the rest."""
        module, solution = ModuleType(name), ModuleType("solution")
        names = vars(module)
        if self.job["inert"]:
            names["__builtins__"] = _PLAIN_BUILTINS
        try:
            exec(marshal.loads(self.job["helpers"]), names)
        except Exception as error:
            self.finish("unreadable", brief(f"{type(error).__name__}: {error}"))
        self.begin_calls()
        for wanted in self.job["names"]:
            if wanted in self._names:
                names[wanted] = self.prepare(partial(self.program.ask, "get", wanted))
            elif wanted in self.job["required"] and hasattr(builtins, wanted):
                self.abandon(NameError(f"the program does not define '{wanted}'"))
        vars(solution).update(__all__=[], __getattr__=self._import)
        if not self.job["inert"]:
            sys.modules.update({name: module, "solution": solution})
        return module

    def _import(self, name: str) -> Any:
        if name not in self._names:
            raise AttributeError(f"the program does not define '{name}'")
        return self.program.ask("get", name)

    def _explain(self, error: BaseException) -> str:
        from_program = error is self.program.raised
        if isinstance(error, ModuleNotFoundError) and error.name:  # one that the program sent has no name
            self.finish("unreadable", f"they import '{error.name}', which is not installed")
        if isinstance(error, MemoryError):
            return limits.MEMORY
        try:
            text = brief(str(error), 300)
        except (Exception, Stopped):
            text = ""
        wrong = isinstance(error, Mismatch | AssertionError) or type(error).__name__ == "Failed"
        why = limits.WRONG if wrong and not from_program else f"{limits.EXCEPTION}: {type(error).__name__}"
        return f"{why}: {text}" if text else why

    def _attempt(self, test: Callable[[], Any]) -> None:
        try:
            test()
        except BaseException as error:
            self.conclude(error)
        else:
            self.conclude(None)

    def _examine_asserts(self) -> None:
        names = vars(self.test_module("__main__"))
        for code, is_test in marshal.loads(self.job["steps"]):
            self.begin_calls()
            (self._attempt if is_test else self.prepare)(partial(exec, code, names))

    def _examine_pytest(self) -> None:
        from rl_rewards.rewards.code.inside.pytest_files import run_pytest

        run_pytest(self)

    def _examine_calls(self) -> None:
        for number, (arguments, accepted) in enumerate(self.job["cases"]):
            self.begin_calls()
            self._attempt(partial(self._call, number, arguments, accepted))

    def _call(self, number: int, arguments: list[Any], accepted: list[Any]) -> None:
        name = self.job["function"]
        owner = self._import("Solution")() if "Solution" in self._names else None
        value = (getattr(owner, name, None) or self._import(name))(*arguments)
        if self.job["checked"]:
            right = self._ask_checker(number, values.long_integers_in_hex(values.encode(value, repr)))
        else:
            right = any(same_value(value, expected, self.job["tolerance"]) for expected in accepted)
        if not right:
            raise Mismatch(f"expected {brief(repr(accepted[0]))}, got {brief(repr(value))}")

    def _examine_stdio(self) -> None:
        for number, (given, accepted) in enumerate(self.job["cases"]):
            self._attempt(partial(self._run_and_confirm, number, given, accepted))

    def _run_and_confirm(self, number: int, given: bytes, accepted: list[bytes]) -> None:
        """One process runs test after test. A failure may be due to what the last left behind."""
        if self._reuse and self.program.running:
            with suppress(Exception, SystemExit, Stopped):
                return self._run(number, given, accepted, None)
            self.program.start()
            self._run(number, given, accepted, self.job["source"])
            self._reuse = False
        else:
            self.program.start()
            self._run(number, given, accepted, self.job["source"])

    def _run(self, number: int, given: bytes, accepted: list[bytes], source: str | None) -> None:
        program, (input_file, output_file) = self.program, self.job["files"]
        program.begin_test()
        program.set_input(given)
        if input_file:
            with open(input_file, "wb") as file:
                file.write(given)
        try:
            program.ask("run", source)
        except Stopped:
            if program.status != 0:
                raise
            program.stopped = None  # os._exit(0) is a fair way to end
        output = program.new_output()
        if output_file and os.path.isfile(output_file):
            with open(output_file, "rb") as written:
                output = written.read(OUTPUT_BYTES)
            os.unlink(output_file)
        if not self._accepts(number, given, accepted, output):
            wanted, got = (
                brief(text[:500].decode(errors="replace").strip()) for text in (accepted[0], output)
            )
            raise Mismatch(f"expected '{wanted}', got '{got}'")

    def _accepts(self, number: int, given: bytes, accepted: list[bytes], output: bytes) -> bool:
        if self.job["checked"]:
            return self._ask_checker(number, output.decode(errors="replace"))
        if self.job["row_checker"]:
            with suppress(Exception):  # a checker may trip over a malformed output
                return self._run_row_checker(given, accepted[0], output)
            try:
                self._run_row_checker(given, accepted[0], accepted[0])
            except Exception as error:
                self.finish("unreadable", brief(f"their checker raises {type(error).__name__}: {error}"))
            return False
        tolerance, ignore_case = self.job["tolerance"], self.job["ignore_case"]
        return any(same_output(output, expected, tolerance, ignore_case) for expected in accepted)

    def _ask_checker(self, number: int, result: Any) -> bool:
        self.tell("check", number, result)
        return self._trainer.receive()

    def _run_row_checker(self, given: bytes, expected: bytes, output: bytes) -> bool:
        """open-r1's script takes three files and prints a score. On disk, the program could read them."""
        files = {"input.txt": given, "correct_output.txt": expected, "solution_output.txt": output}

        def open_in_memory(name: str, mode: str = "r", *rest: Any, **options: Any) -> Any:
            content = io.BytesIO(files[name])
            return content if "b" in mode else io.TextIOWrapper(content, "utf-8", "replace")

        sys.argv = ["checker.py", *files]
        with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
            exec(marshal.loads(self.job["row_checker"]), {"__name__": "__main__", "open": open_in_memory})
        return float(printed.getvalue().split()[-1]) in (1, 100)
