"""Running a submission on a SandboxFusion server, with one request for each test."""

import ast
import base64
import json
import secrets
from dataclasses import dataclass, field
from typing import Any

from rl_rewards.rewards.code.formats import BadTests
from rl_rewards.rewards.code.inside import limits, preload
from rl_rewards.rewards.code.inside.limits import shorten
from rl_rewards.rewards.code.inside.values import same_output, same_value
from rl_rewards.rewards.code.problem import Results, Submission
from rl_rewards.runtime.http.client import Client, Request
from rl_rewards.runtime.loop import in_thread

MAX_COMPILE_SECONDS = 30
_MAX_REPLY_BYTES = 16 << 20

# This code follows the program. It calls the tested function and prints the result after the end marker.
_CALL_TEMPLATE = """
import json as _json, sys as _sys
_function = getattr(Solution(), {name!r}, None) if "Solution" in globals() else None
_value = (_function or globals()[{name!r}])(*eval(_sys.stdin.read()))
_sys.stdout.write("\\n{marker}" + _json.dumps(_value, default=lambda value: value.tolist()))
"""


@dataclass(frozen=True)
class _RunResult:
    failure: str | None = None  # Set if the code did not compile, or did not exit successfully.
    stdout: str = ""
    files: dict[str, str] = field(default_factory=dict)


class RemoteRunner:
    """Runs one submission's tests in order. A `_test` method returns the reason for a failure, or None."""

    def __init__(self, submission: Submission, client: Client, start_time: float, max_memory: int) -> None:
        self._submission = submission
        self._problem = submission.problem
        self._suite = submission.problem.suite
        self._client = client
        self._start_time = start_time
        self._max_memory = max_memory
        # The marker is printed after a test, so a program that exits early does not pass.
        self._end_marker = secrets.token_hex(8)

    async def run_tests(self) -> Results:
        suite = self._suite
        if suite.checker and not self._submission.checker:
            raise BadTests("they have a checker of their own, which runs only without url")
        if suite.kind != "stdio" and suite.language != "python":
            raise BadTests(f"in {suite.language}, only standard input and output can be tested")
        results = Results(["the test file"] if suite.kind == "pytest" else self._problem.labels)
        consecutive_timeouts = 0
        for index in range(len(results.labels)):
            match suite.kind:
                case "stdio":
                    failure = await self._test_stdio(index)
                case "calls":
                    failure = await self._test_call(index)
                case "asserts":
                    failure = await self._test_assert(index)
                case "pytest":
                    failure = await self._test_pytest_file()
            results.outcomes.append(failure)
            if failure and not self._submission.partial:
                break
            if failure and failure.startswith(limits.TIME_LIMIT):
                consecutive_timeouts += 1
            else:
                consecutive_timeouts = 0
            if consecutive_timeouts == limits.MAX_CONSECUTIVE_TIMEOUTS:
                break
        return results

    async def _test_stdio(self, index: int) -> str | None:
        suite, submission = self._suite, self._submission
        stdin, accepted = suite.cases[index]
        input_file, output_file = suite.files
        code = self._program_as("__main__") if suite.language == "python" else submission.source
        files = {input_file: _to_base64(stdin)} if input_file else {}
        fetch_files = [output_file] if output_file else []
        result = await self._run_code(code, suite.language, stdin=stdin, files=files, fetch_files=fetch_files)
        if result.failure:
            return result.failure

        output = result.files.get(output_file, result.stdout)
        if submission.checker:
            correct = await in_thread(submission.run_checker, index, output)
        else:
            output_bytes = output.encode(errors="replace")
            _, accepted_bytes = self._problem.job["cases"][index]
            correct = any(
                same_output(output_bytes, expected, submission.tolerance, suite.ignore_case)
                for expected in accepted_bytes
            )
        if correct:
            return None
        expected, got = shorten(accepted[0].strip()), shorten(output.strip())
        return f"{limits.WRONG_ANSWER}: expected '{expected}', got '{got}'"

    async def _test_call(self, index: int) -> str | None:
        arguments, accepted = self._suite.cases[index]
        call = _CALL_TEMPLATE.format(name=self._problem.job["function"], marker=self._end_marker)
        result = await self._run_code(self._program_as("solution") + call, "python", stdin=repr(arguments))
        if result.failure:
            return result.failure
        try:
            value = json.loads(result.stdout.split(self._end_marker)[1])
        except (IndexError, ValueError, RecursionError):
            return f"{limits.EXCEPTION}: the program ended before it returned a value"

        if self._submission.checker:
            correct = await in_thread(self._submission.run_checker, index, value)
        else:
            correct = any(same_value(value, expected, self._submission.tolerance) for expected in accepted)
        if correct:
            return None
        expected = shorten(accepted[:1])[1:-1]  # Inside a list, a string is shown with its quotes.
        return f"{limits.WRONG_ANSWER}: expected {expected}, got {shorten(value)}"

    async def _test_assert(self, index: int) -> str | None:
        """Run one test, after the helpers and the setup steps that come before it."""
        script = self._problem.script
        assert script
        test_positions = [position for position, step in enumerate(script.steps) if step.label]
        position = test_positions[index]
        statements = list(script.helpers)
        for step in script.steps[:position]:
            if not step.label:
                statements += step.statements
        statements += script.steps[position].statements
        return await self._run_to_end(f"{self._program_as('solution')}exec({_unparse(statements)!r})")

    async def _test_pytest_file(self) -> str | None:
        script = self._problem.script
        assert script
        imports = "".join(f"from solution import {name}\n" for name in sorted(script.required_names))
        tests = _unparse([*script.helpers, *script.steps[0].statements])
        files = {
            "solution.py": _to_base64(self._program_as("solution")),
            "test_it.py": _to_base64(imports + tests),
        }
        code = "import pytest\nassert pytest.main(['-q', '--tb=no', 'test_it.py']) == 0"
        return await self._run_to_end(code, files=files)

    def _program_as(self, module_name: str) -> str:
        """Return code that runs the preloaded imports, the prompt's helpers and the program as a module."""
        prelude = self._problem.job.get("prelude", "")
        return (
            f"{preload.IMPORTS_SOURCE}"
            # A test may then import from the module by that name.
            f"sys.modules[{module_name!r}] = sys.modules[__name__]\n"
            f"__name__ = {module_name!r}\n"
            f"exec({prelude!r})\n"
            f"exec({self._submission.source!r})\n"
        )

    async def _run_to_end(self, code: str, **fields: Any) -> str | None:
        """Run Python code that raises if its test fails. Return the reason for a failure, or None."""
        result = await self._run_code(f"{code}\nprint({self._end_marker!r})", "python", **fields)
        if result.failure:
            return result.failure
        if self._end_marker not in result.stdout:
            return f"{limits.EXCEPTION}: the program ended before the test did"
        return None

    async def _run_code(self, code: str, language: str, **fields: Any) -> _RunResult:
        body = {
            "code": code,
            "language": language,
            "run_timeout": self._submission.timeout,
            **fields,
            "compile_timeout": MAX_COMPILE_SECONDS,
            "memory_limit_MB": self._max_memory >> 20,
        }
        request = Request("/run_code", body, _read_reply, _MAX_REPLY_BYTES)
        return await self._client.send(request, self._start_time)


def _read_reply(reply: Any) -> _RunResult:
    """Read the server's reply. On a ValueError, the client retries the request and then fails the sample."""
    if reply["status"] not in ("Success", "Failed"):
        raise ValueError("the server's sandbox failed")
    for key, stage in (("compile_result", "the compiler"), ("run_result", "the program")):
        result = reply.get(key)
        if result is None:
            continue
        if result["status"] == "TimeLimitExceeded":
            return _RunResult(failure=f"{limits.TIME_LIMIT}: {stage} ran too long")
        if result["status"] != "Finished":
            raise ValueError(f"the server could not run {stage}")
        if result["return_code"] != 0:
            return _RunResult(failure=_failure_reason(result, stage))
    files = {}
    for name, content in (reply.get("files") or {}).items():
        files[name] = base64.b64decode(content).decode(errors="replace")
    return _RunResult(stdout=reply["run_result"]["stdout"] or "", files=files)


def _failure_reason(result: dict[str, Any], stage: str) -> str:
    """Explain a non-zero exit status from the last line of standard error."""
    stderr = result.get("stderr") or ""
    last_line = stderr.strip().rpartition("\n")[2]
    exception_name = last_line.partition(":")[0]
    if exception_name == "AssertionError":
        return limits.WRONG_ANSWER
    if exception_name == "MemoryError":
        return limits.MEMORY_LIMIT
    detail = shorten(last_line or f"exit status {result['return_code']}")
    return f"{limits.EXCEPTION} from {stage}: {detail}"


def _unparse(statements: list[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, statements))


def _to_base64(text: str) -> str:
    return base64.b64encode(text.encode(errors="replace")).decode()
