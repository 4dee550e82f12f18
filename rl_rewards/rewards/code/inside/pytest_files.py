"""Running a test file under pytest. It stays in memory: on disk, the program could read it."""

import marshal
import os
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import pytest

_OPTIONS = (
    *("--noconftest", "--assert=plain", "--capture=sys", "--tb=no", "--quiet", "-c", os.devnull),
    *("-pno:cacheprovider", "-pno:faulthandler", "-pno:logging", "-pno:warnings", "-pno:junitxml"),
)


def run_pytest(examiner: Any) -> None:
    module = examiner.test_module("test_solution")
    module.__file__ = "test_solution.py"
    ((code, _),) = marshal.loads(examiner.job["steps"])
    examiner.prepare(partial(exec, code, vars(module)))
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    # pytest wants a path, and is given this file's. The plugin puts the module in its place.
    here = os.path.dirname(__file__)
    places = (f"--rootdir={here}", f"--confcutdir={here}", f"--basetemp={os.getcwd()}/pytest", __file__)
    plugin = _Plugin(examiner, module)
    status = pytest.main([*_OPTIONS, *places], [plugin])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        if examiner.program.stopped or examiner.program.raised:  # while the tests were being collected
            examiner.abandon(examiner.program.raised)
        examiner.finish("unreadable", f"pytest ended with {pytest.ExitCode(status).name}")
    if not plugin.ran_any and examiner.program.was_called:  # else the row is at fault
        examiner.abandon(AssertionError("with what the program returned, every test is skipped"))


class _Plugin:
    def __init__(self, examiner: Any, module: ModuleType) -> None:
        self._examiner, self._module = examiner, module
        self._error: BaseException | None = None
        self._skipped = self.ran_any = False

    def pytest_pycollect_makemodule(self, module_path: Any, parent: Any) -> Any:
        collector = pytest.Module.from_parent(parent, path=module_path)
        collector.obj = self._module
        return collector

    def pytest_pycollect_makeitem(self, obj: object) -> list[Any] | None:
        """The program's own functions are not tests, whatever their names."""
        return [] if type(obj).__name__ == "Handle" else None

    def pytest_collection_finish(self, session: Any) -> None:
        self._examiner.tell("tests", [item.name for item in session.items])

    def pytest_runtest_logstart(self) -> None:
        self._error, self._skipped = None, False
        self._examiner.begin_calls()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Iterator[None]:
        item.repr_failure = item._repr_failure_py = lambda *_, **__: ""  # a traceback is slow to write
        report = (yield).get_result()  # type: ignore[attr-defined]
        if call.excinfo and isinstance(call.excinfo.value, pytest.FixtureLookupError):
            self._examiner.finish("unreadable", f"there is no fixture '{call.excinfo.value.argname}'")
        if report.skipped and (call.when == "setup" or hasattr(report, "wasxfail")):
            self._skipped = True
        elif not report.passed:  # a skip from within the test counts too: the program may have led it there
            self._error = self._error or (call.excinfo.value if call.excinfo else AssertionError())

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed and hasattr(report, "context"):  # a subtest
            self._error = self._error or AssertionError()

    def pytest_runtest_logfinish(self) -> None:
        if self._skipped and not self._error:
            self._examiner.tell("skipped")
        else:
            self.ran_any = True
            self._examiner.conclude(self._error)
