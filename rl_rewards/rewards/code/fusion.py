"""Running samples on a SandboxFusion server."""

import ast
import base64
import json
import secrets
from dataclasses import dataclass
from typing import Any, NamedTuple

from rl_rewards.rewards.code.exercise import Exercise
from rl_rewards.rewards.code.inside import limits, preload
from rl_rewards.rewards.code.inside.limits import brief
from rl_rewards.rewards.code.inside.matching import same_output, same_value
from rl_rewards.rewards.code.suites import BadTests
from rl_rewards.rewards.code.verdict import Checker, Results, consult
from rl_rewards.runtime.http.client import Client, Request
from rl_rewards.runtime.loop import in_thread

COMPILE_SECONDS = 30
_REPLY_BYTES = 16 << 20

_CALL = """
import json as _json, sys as _sys
_function = getattr(Solution(), {name!r}, None) if "Solution" in globals() else None
_value = (_function or globals()[{name!r}])(*eval(_sys.stdin.read()))
_sys.stdout.write("\\n{mark}" + _json.dumps(_value, default=lambda value: value.tolist()))
"""


class _Run(NamedTuple):
    failure: str | None
    stdout: str = ""
    files: dict[str, str] = {}  # noqa: RUF012


@dataclass
class Submission:
    """One sample: a request for each test, in order."""

    client: Client
    began: float
    exercise: Exercise
    source: str
    timeout: float
    memory: int
    tolerance: float
    checker: Checker | None

    def __post_init__(self) -> None:
        self._mark = secrets.token_hex(8)  # printed after the tests, so that exiting early is not a pass

    async def examine(self, partial: bool) -> Results:
        suite = self.exercise.suite
        if suite.checker and not self.checker:
            raise BadTests("they have a checker of their own, which runs only without url")
        if suite.kind != "stdio" and suite.language != "python":
            raise BadTests(f"in {suite.language}, only standard input and output can be tested")
        results = Results(self.exercise.labels if suite.kind != "pytest" else ["the test file"])
        test = {
            "stdio": self._test_stdio,
            "calls": self._test_calls,
            "asserts": self._test_asserts,
            "pytest": self._test_pytest,
        }[suite.kind]
        for number in range(len(results.labels)):
            results.outcomes.append(await test(number))
            recent = results.outcomes[-limits.TIMEOUTS_IN_A_ROW :]
            slow = sum(str(why).startswith(limits.TIME) for why in recent) == limits.TIMEOUTS_IN_A_ROW
            if results.outcomes[-1] and (not partial or slow):
                break
        return results

    async def _test_stdio(self, number: int) -> str | None:
        suite = self.exercise.suite
        (given, accepted), (input_file, output_file) = suite.cases[number], suite.files
        files = {input_file: _base64(given)} if input_file else {}
        code = self._python("__main__") if suite.language == "python" else self.source
        fetch = [output_file] if output_file else []
        run = await self._run(code, suite.language, stdin=given, files=files, fetch_files=fetch)
        if run.failure:
            return run.failure
        output = run.files.get(output_file, run.stdout)
        if self.checker:
            right = await in_thread(consult, self.checker, suite, number, output)
        else:
            got, expected = output.encode(errors="replace"), self.exercise.job["cases"][number][1]
            right = any(same_output(got, one, self.tolerance, suite.ignore_case) for one in expected)
        wanted = brief(accepted[0].strip())
        return None if right else f"{limits.WRONG}: expected '{wanted}', got '{brief(output.strip())}'"

    async def _test_calls(self, number: int) -> str | None:
        arguments, accepted = self.exercise.suite.cases[number]
        code = self._python("solution") + _CALL.format(name=self.exercise.job["function"], mark=self._mark)
        run = await self._run(code, "python", stdin=repr(arguments))
        if run.failure:
            return run.failure
        try:
            value = json.loads(run.stdout.split(self._mark)[1])
        except (IndexError, ValueError, RecursionError):
            return f"{limits.EXCEPTION}: the program ended before it returned a value"
        if self.checker:
            right = await in_thread(consult, self.checker, self.exercise.suite, number, value)
        else:
            right = any(same_value(value, expected, self.tolerance) for expected in accepted)
        return None if right else f"{limits.WRONG}: expected {brief(accepted[:1])[1:-1]}, got {brief(value)}"

    async def _test_asserts(self, number: int) -> str | None:
        script = self.exercise.script
        assert script
        place = [place for place, step in enumerate(script.steps) if step.label][number]
        steps = [*(step for step in script.steps[:place] if not step.label), script.steps[place]]
        tests = _source([*script.helpers, *(s for step in steps for s in step.statements)])
        run = await self._run(f"{self._python('solution')}exec({tests!r})\nprint({self._mark!r})", "python")
        return self._unless_finished(run)

    async def _test_pytest(self, number: int) -> str | None:
        script = self.exercise.script
        assert script
        tests = _source([*script.helpers, *script.steps[0].statements])
        imports = "".join(f"from solution import {name}\n" for name in sorted(script.required))
        files = {"solution.py": _base64(self._python("solution")), "test_it.py": _base64(imports + tests)}
        code = (
            f"import pytest\nassert pytest.main(['-q', '--tb=no', 'test_it.py']) == 0\nprint({self._mark!r})"
        )
        return self._unless_finished(await self._run(code, "python", files=files))

    def _unless_finished(self, run: _Run) -> str | None:
        early = f"{limits.EXCEPTION}: the program ended before the test did"
        return run.failure or (None if self._mark in run.stdout else early)

    def _python(self, name: str) -> str:
        prelude = self.exercise.job.get("prelude", "")
        # As a module, it also answers to `from solution import ...`.
        start = f"{preload.AS_SOURCE}sys.modules[{name!r}] = sys.modules[__name__]\n__name__ = {name!r}\n"
        return f"{start}exec({prelude!r})\nexec({self.source!r})\n"

    async def _run(self, code: str, language: str, **more: Any) -> _Run:
        body = {"code": code, "language": language, "run_timeout": self.timeout, **more}
        body |= {"compile_timeout": COMPILE_SECONDS, "memory_limit_MB": self.memory >> 20}
        return await self.client.send(Request("/run_code", body, _read_reply, _REPLY_BYTES), self.began)


def _read_reply(reply: Any) -> _Run:
    """A ValueError makes it a bad reply, which is tried again and then fails the sample."""
    if reply["status"] not in ("Success", "Failed"):
        raise ValueError("the server's sandbox failed")
    for stage, name in (("compile_result", "the compiler"), ("run_result", "the program")):
        if (result := reply.get(stage)) is None:
            continue
        if result["status"] == "TimeLimitExceeded":
            return _Run(f"{limits.TIME}: {name} ran too long")
        if result["status"] != "Finished":
            raise ValueError(f"the server could not run {name}")
        if result["return_code"] != 0:
            last = (result.get("stderr") or "").strip().rpartition("\n")[2]
            kinds = {"AssertionError": limits.WRONG, "MemoryError": limits.MEMORY}
            detail = brief(last or f"exit status {result['return_code']}")
            return _Run(kinds.get(last.partition(":")[0], f"{limits.EXCEPTION} from {name}: {detail}"))
    files = {
        name: base64.b64decode(data).decode(errors="replace")
        for name, data in (reply.get("files") or {}).items()
    }
    return _Run(None, reply["run_result"]["stdout"] or "", files)


def _source(statements: list[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, statements))


def _base64(text: str) -> str:
    return base64.b64encode(text.encode(errors="replace")).decode()
