"""Running a submission on a SandboxFusion server, with one request for each test.

Expected values are never sent. Asserts and pytest files are refused, because they would run in the program's
own process, where it can forge the verdict. A `SandboxError` is retried, and then fails the sample.
"""

import base64
from dataclasses import dataclass, field
from typing import Any

from rl_rewards.rewards.code.formats import Suite
from rl_rewards.rewards.code.inside import limits, preload
from rl_rewards.rewards.code.inside.answers import same_output, same_value
from rl_rewards.rewards.code.inside.limits import shorten
from rl_rewards.rewards.code.problem import Results, Submission
from rl_rewards.rewards.code.stored_tests import BadTests, parse_json
from rl_rewards.runtime.http.client import Client, Request
from rl_rewards.runtime.loop import in_thread

MAX_COMPILE_SECONDS = 30
# The server reads a program's output only after it exits, so one that prints more than a pipe holds hangs.
_MAX_PIPED_BYTES = 64 << 10
_MAX_REPLY_BYTES = 3 * limits.MAX_OUTPUT_BYTES  # It has room for two files in base64.
_OUTPUT_FILE, _VALUE_FILE = "rl_rewards.out", "rl_rewards.json"

# This code goes before a Python program, and gives it the limits of our own sandbox. The server's own limit
# on memory is not used: it makes each thread's stack that large too, so that no thread can start.
_PYTHON_PREAMBLE = f"""import os, resource, sys
_errors = os.dup(2)
os.dup2(os.open({_OUTPUT_FILE!r}, os.O_WRONLY | os.O_CREAT), 1)
os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
def _report(kind, error, _, write=os.write):
    write(_errors, (kind.__name__ + ": " + str(error))[:500].encode(errors="replace"))
sys.excepthook = _report
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
_limits = dict(DATA={{memory}}, STACK={limits.MAX_STACK_BYTES}, FSIZE={limits.MAX_OUTPUT_BYTES})
for _kind, _limit in _limits.items():
    _kind = getattr(resource, "RLIMIT_" + _kind)
    _hard = resource.getrlimit(_kind)[1]
    resource.setrlimit(_kind, (_limit if _hard < 0 else min(_limit, _hard), _hard))
sys.setrecursionlimit({limits.MAX_RECURSION_DEPTH})
getattr(sys, "set_int_max_str_digits", int)(0)
"""
# This code follows a C++ program. It runs before `main`.
_CPP_EPILOGUE = f"""
#include <cstdio>
__attribute__((constructor(101))) static void rl_rewards_redirect() {{
    if (!std::freopen("{_OUTPUT_FILE}", "w", stdout) || !std::freopen("/dev/null", "w", stderr)) return;
}}
"""
# This code follows a Python program. It calls the tested function, and writes the result to a file.
_CALL_TEMPLATE = f"""
import builtins as _builtins, json as _json, sys as _sys
_function = getattr(Solution(), {{name!r}}, None) if "Solution" in globals() else None
_value = (_function or globals()[{{name!r}}])(*_builtins.eval(_sys.stdin.read()))
with _builtins.open({_VALUE_FILE!r}, "w") as _file:
    _json.dump(_value, _file, default=lambda value: value.tolist())
"""


def check_can_run_remotely(suite: Suite, has_checker: bool) -> None:
    if suite.kind != "stdio" and suite.language != "python":
        raise BadTests(f"in {suite.language}, only standard input and output can be tested")
    if suite.sources:
        raise BadTests(
            "they are source code, which SandboxFusion would run in the program's own process, where the "
            "program can forge the verdict. Send such rows to a Code with no url"
        )
    if suite.checker and not has_checker:
        raise BadTests("they have a checker of their own, which runs only without url")
    if suite.language not in ("python", "cpp") and not suite.files[1]:
        longest = max(
            len(output.encode(errors="replace")) for _, outputs in suite.cases for output in outputs
        )
        if longest > _MAX_PIPED_BYTES:
            raise BadTests(f"SandboxFusion cannot read an output of {longest:,} bytes in {suite.language}")


@dataclass(frozen=True)
class _RunResult:
    failure: str | None = None  # Set if the code did not compile, or did not exit successfully.
    seconds: float = 0.0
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
        self._seconds = 0.0  # The program has run for this long in all.

    async def run_tests(self) -> Results:
        results = Results(self._problem.labels)
        test = self._test_stdio if self._suite.kind == "stdio" else self._test_call
        consecutive_timeouts = 0
        for index in range(len(results.labels)):
            failure = await test(index)
            if self._seconds > self._submission.total_timeout:
                total = self._submission.total_timeout
                results.outcomes.append(f"{limits.TIME_LIMIT}: over {total:g} s for all the tests")
                break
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
        if suite.language == "python":
            code = self._program_as("__main__")
        else:
            code = submission.source + (_CPP_EPILOGUE if suite.language == "cpp" else "")
        files = {input_file: _to_base64(stdin)} if input_file else {}
        fetch_files = [_OUTPUT_FILE, output_file] if output_file else [_OUTPUT_FILE]
        result = await self._run_code(code, suite.language, stdin=stdin, files=files, fetch_files=fetch_files)
        if result.failure:
            return result.failure

        output = result.files.get(output_file, result.files.get(_OUTPUT_FILE, result.stdout))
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
        code = self._program_as("solution") + _CALL_TEMPLATE.format(name=self._problem.job["function"])
        result = await self._run_code(code, "python", stdin=_as_source(arguments), fetch_files=[_VALUE_FILE])
        if result.failure:
            return result.failure
        try:
            value = parse_json(result.files[_VALUE_FILE])
        except (KeyError, ValueError, RecursionError):
            return f"{limits.EXCEPTION}: the program ended before it returned a value"

        if self._submission.checker:
            correct = await in_thread(self._submission.run_checker, index, value)
        else:
            correct = any(same_value(value, expected, self._submission.tolerance) for expected in accepted)
        if correct:
            return None
        expected = shorten(accepted[:1])[1:-1]  # Inside a list, a string is shown with its quotes.
        return f"{limits.WRONG_ANSWER}: expected {expected}, got {shorten(value)}"

    def _program_as(self, module_name: str) -> str:
        """Return code that runs the preloaded imports, the prompt's helpers and the program as a module."""
        prelude = self._problem.job.get("prelude", "")
        return (
            f"{_PYTHON_PREAMBLE.format(memory=self._max_memory)}{preload.IMPORTS_SOURCE}"
            f"sys.modules[{module_name!r}] = sys.modules[__name__]\n"
            f"__name__ = {module_name!r}\n"
            f"exec({prelude!r})\n"
            f"exec({self._submission.source!r})\n"
        )

    async def _run_code(self, code: str, language: str, **fields: Any) -> _RunResult:
        body = {
            "code": code,
            "language": language,
            "run_timeout": self._submission.timeout,
            **fields,
            "compile_timeout": MAX_COMPILE_SECONDS,
        }
        request = Request("/run_code", body, _read_reply, _MAX_REPLY_BYTES)
        result = await self._client.send(request, self._start_time)
        self._seconds += result.seconds
        return result


def _read_reply(reply: Any) -> _RunResult:
    """Read the server's reply. On a ValueError, the client retries the request and then fails the sample."""
    if reply["status"] not in ("Success", "Failed"):
        raise ValueError("the server's sandbox failed")
    seconds = float((reply.get("run_result") or {}).get("execution_time") or 0)
    for key, stage in (("compile_result", "the compiler"), ("run_result", "the program")):
        result = reply.get(key)
        if result is None:
            continue
        if result["status"] == "TimeLimitExceeded":
            return _RunResult(f"{limits.TIME_LIMIT}: {stage} ran too long", seconds)
        if result["status"] != "Finished":
            raise ValueError(f"the server could not run {stage}")
        if result["return_code"] != 0:
            return _RunResult(_failure_reason(result, stage), seconds)
    files = {}
    for name, content in (reply.get("files") or {}).items():
        files[name] = base64.b64decode(content).decode(errors="replace")
    return _RunResult(None, seconds, reply["run_result"]["stdout"] or "", files)


def _failure_reason(result: dict[str, Any], stage: str) -> str:
    """Explain a non-zero exit status from the last line of standard error."""
    stderr = result.get("stderr") or ""
    last_line = stderr.strip().rpartition("\n")[2]
    exception_name = last_line.partition(":")[0]
    if exception_name == "MemoryError":
        return limits.MEMORY_LIMIT
    detail = shorten(last_line or f"exit status {result['return_code']}")
    return f"{limits.EXCEPTION} from {stage}: {detail}"


def _as_source(value: Any) -> str:
    """Do as `repr`, which refuses an integer with many digits."""
    if isinstance(value, list):
        return f"[{', '.join(map(_as_source, value))}]"
    return hex(value) if type(value) is int else repr(value)


def _to_base64(text: str) -> str:
    return base64.b64encode(text.encode(errors="replace")).decode()
