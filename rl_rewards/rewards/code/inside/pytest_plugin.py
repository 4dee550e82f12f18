"""Running a row's test file under pytest. The file stays in memory: on disk, the program could read it."""

import marshal
import os
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import pytest

from rl_rewards.rewards.code.inside.bridge.proxies import is_proxy, origin_of

_OPTIONS = (
    *("--noconftest", "--assert=plain", "--capture=sys", "--tb=no", "--quiet", "-c", os.devnull),
    *("-pno:cacheprovider", "-pno:faulthandler", "-pno:warnings", "-pno:junitxml"),
)


def run_pytest(runner: Any) -> None:
    """Run the test file of a `TestRunner`'s job, and report each outcome through that runner."""
    module = runner.create_test_module("test_solution")
    code, _ = marshal.loads(runner.job["steps"])[0]
    runner.run_setup(partial(exec, code, vars(module)))

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    # pytest needs a path to collect, so it is given this file. The plugin substitutes the test module.
    folder = os.path.dirname(__file__)
    paths = (f"--rootdir={folder}", f"--confcutdir={folder}", f"--basetemp={os.getcwd()}/pytest", __file__)
    plugin = _Plugin(runner, module)
    without_logs = [] if "logging" in runner.job["features"] else ["-pno:logging"]
    status = pytest.main([*_OPTIONS, *without_logs, *paths], [plugin])

    solution = runner.solution
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        if solution.stop_reason or solution.last_remote_error or solution.was_called:
            runner.fail_and_finish(
                solution.last_remote_error or AssertionError("pytest cannot collect the tests")
            )
        runner.reject_tests(f"pytest ended with {pytest.ExitCode(status).name}")
    # If no test ran and the program was never called, the trainer blames the row.
    if not plugin.ran_any_test and solution.was_called:
        runner.fail_and_finish(AssertionError("with what the program returned, every test is skipped"))


class _Plugin:
    def __init__(self, runner: Any, module: ModuleType) -> None:
        self._runner = runner
        self._module = module
        self._error: BaseException | None = None  # The current test's first failure.
        self._skipped = False
        self.ran_any_test = False

    @pytest.fixture
    def tmp_path(self, tmp_path_factory: Any) -> Any:
        """pytest's own is named after the test and its parameters, which may be the expected values."""
        return tmp_path_factory.mktemp("test")

    def pytest_pycollect_makemodule(self, module_path: Any, parent: Any) -> Any:
        collector = pytest.Module.from_parent(parent, path=module_path)
        collector.obj = self._module
        return collector

    def pytest_pycollect_makeitem(self, obj: Any) -> list[Any] | None:
        """Keep the program's own functions from being collected as tests, whatever their names."""
        return [] if is_proxy(obj) or origin_of(obj) else None

    def pytest_collection_finish(self, session: Any) -> None:
        self._runner.report("tests", [item.name for item in session.items])

    def pytest_runtest_logstart(self) -> None:
        self._error = None
        self._skipped = False
        self._runner.begin_test()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Iterator[None]:
        item.repr_failure = item._repr_failure_py = lambda *_, **__: ""  # Formatting a traceback is slow.
        report = (yield).get_result()  # type: ignore[attr-defined]
        if call.excinfo and isinstance(call.excinfo.value, pytest.FixtureLookupError):
            self._runner.reject_tests(f"there is no fixture '{call.excinfo.value.argname}'")
        if report.skipped and (call.when == "setup" or hasattr(report, "wasxfail")):
            self._skipped = True
        elif not report.passed and not self._error:
            # A skip from inside the test is a failure too, because the program may have caused it.
            self._error = call.excinfo.value if call.excinfo else AssertionError()

    def pytest_runtest_logreport(self, report: Any) -> None:
        is_subtest = hasattr(report, "context")
        if is_subtest and report.failed and not self._error:
            self._error = AssertionError()

    def pytest_runtest_logfinish(self) -> None:
        if self._skipped and not self._error:
            self._runner.report("skipped")
        else:
            self.ran_any_test = True
            self._runner.report_outcome(self._error)
