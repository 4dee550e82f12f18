"""A row's tests prepared for running, a program submitted to them, and the score that results."""

import ast
import copy
import marshal
import re
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import RewardError, UsageError, describe, excerpt
from rl_rewards.rewards.code import extract, formats, source_tests
from rl_rewards.rewards.code.formats import BadTests, Suite, compile_statements, parse_statements
from rl_rewards.rewards.code.inside.limits import shorten
from rl_rewards.rewards.code.inside.test_runner import Job

# A user's function of a test's input, the expected answer and the program's answer.
Checker = Callable[[Any, Any, Any], Any]

_ID_COLUMNS = ("id", "task_id", "question_id", "problem_id", "uuid", "name")
_MAX_CACHED_PROBLEMS = 4  # A group's samples arrive together, and a row's tests can be large.


@dataclass(frozen=True)
class Problem:
    """A row's tests and prompt, prepared once for all of the row's samples."""

    suite: Suite
    labels: list[str]  # One for each test. A pytest file has none until pytest collects it.
    tested_names: frozenset[str]  # The names that the tests call. Tests on standard input call none.
    prompt_code: str
    job: Job  # The part of the test runner's job that is the same for every sample.
    script: source_tests.Script | None = None  # Set if the tests are source code.

    def find_program(self, sample: Sample) -> str:
        return extract.find_program(sample, self.suite.language, self.tested_names, self.prompt_code)


def prepare_problem(suite: Suite, question: str) -> Problem:
    if suite.kind == "stdio":
        return Problem(suite, [""] * len(suite.cases), frozenset(), "", _stdio_job(suite))

    entry_names = re.findall(r"\w+", suite.function)  # "Solution().add" holds two names.
    prompt_code = extract.find_prompt_code(question, entry_names)
    job: Job = {"kind": suite.kind}
    if suite.kind == "calls":
        script = None
        labels = [""] * len(suite.cases)
        tested_names = frozenset(entry_names[-1:])
        job["side_effect_free"] = True
        job["cases"] = suite.cases
        job["function"] = entry_names[-1]
    else:
        script = source_tests.read_script(suite, prompt_code)
        labels = [step.label for step in script.steps if step.label]
        tested_names = script.required_names
        steps = [(compile_statements(step.statements), bool(step.label)) for step in script.steps]
        job["side_effect_free"] = script.side_effect_free
        job["steps"] = marshal.dumps(steps)
        job["helpers"] = marshal.dumps(compile_statements(script.helpers))
        job["names"] = sorted(script.program_names)
        job["required"] = sorted(script.required_names)

    # If the prompt holds a finished version of a tested function, it must not stand in for the policy's own.
    prompt_functions = extract.top_level_functions(prompt_code)
    excluded = entry_names or prompt_functions & tested_names
    helpers = extract.ignore_failures(extract.prompt_helpers(prompt_code, excluded))
    job["prelude"] = "\n".join(map(ast.unparse, helpers))

    if not tested_names:  # The tests only import the module, so the prompt must say what to look for.
        tested_names = frozenset(prompt_functions or {"Solution"})
    return Problem(suite, labels, tested_names, prompt_code, job, script)


def _stdio_job(suite: Suite) -> Job:
    cases = []
    for stdin, accepted in suite.cases:
        outputs = [output.encode(errors="replace") for output in accepted]
        cases.append((stdin.encode(errors="replace"), outputs))
    row_checker = b""
    if suite.checker:
        row_checker = marshal.dumps(compile_statements(parse_statements(suite.checker)))
    return {
        "kind": "stdio",
        "side_effect_free": not suite.checker,
        "cases": cases,
        "files": suite.files,
        "row_checker": row_checker,
        "ignore_case": suite.ignore_case,
    }


class ProblemCache:
    """Prepares rows' problems, and remembers the latest few."""

    def __init__(self) -> None:
        self._recent: deque[tuple[Any, Problem | None]] = deque(maxlen=_MAX_CACHED_PROBLEMS)
        self._lock = threading.Lock()

    def get(self, sample: Sample) -> Problem | None:
        """Return the sample's problem, or None if the row's tests are blank."""
        row = {name: sample.info[name] for name in formats.COLUMNS if name in sample.info}
        key = (sample.question, sample.reference, row)
        with self._lock:
            for cached_key, problem in self._recent:
                with suppress(ValueError):  # Comparing keys that hold numpy arrays raises this.
                    if cached_key == key:
                        return problem
            suite = formats.read_suite(sample.reference, row)
            problem = prepare_problem(suite, sample.question) if suite else None
            # The key is copied because the caller may change the row afterwards.
            self._recent.appendleft((copy.deepcopy(key), problem))
        return problem


def bad_row_error(sample: Sample, error: BadTests) -> UsageError:
    """Return an error that names the row whose tests cannot be used."""
    row = f"the prompt {excerpt(sample.question, 120)}"
    for name in _ID_COLUMNS:
        if name in sample.info:
            row = f"{name} {excerpt(sample.info[name], 60)} and {row}"
            break
    cause = str(error).rstrip(".")
    return UsageError(f"Code cannot use the tests of the row with {row}: {cause}. Mend or drop that row.")


@dataclass(frozen=True)
class Submission:
    """A program, the problem that it is to solve, and the settings for testing it."""

    problem: Problem
    source: str
    timeout: float
    tolerance: float
    partial: bool = False
    checker: Checker | None = None

    def run_checker(self, index: int, answer: Any) -> bool:
        """Return the checker's verdict on the program's answer to one test.

        If the checker raises, the answer is wrong. If it raises on the expected answer too, it is broken.
        """
        assert self.checker
        test_input, accepted = self.problem.suite.cases[index]
        expected = accepted[0]
        try:
            return bool(self.checker(test_input, expected, answer))
        except Exception:
            try:
                self.checker(test_input, expected, expected)
            except Exception as error:
                raise RewardError(f"the checker fails on the expected answer: {describe(error)}") from error
            return False


class Results:
    """The outcomes of a submission's tests, in order. A test that was never reached has not passed."""

    def __init__(self, labels: list[str]) -> None:
        self.labels = list(labels)
        self.outcomes: list[str | None] = []  # The reason why each test failed, or None if it passed.
        self.bad_tests = ""  # A fault in the tests that showed only when they ran.

    def skip_test(self) -> None:
        """Leave the next test out of the total."""
        del self.labels[len(self.outcomes)]

    def score(self, partial: bool) -> Score:
        if self.bad_tests:
            raise BadTests(self.bad_tests)
        total = len(self.labels)
        passed = self.outcomes.count(None)
        failures = [(index, reason) for index, reason in enumerate(self.outcomes) if reason]
        if not failures:
            if total == 0:
                raise BadTests("pytest finds none to run")
            if passed < total:
                raise RewardError(f"only {passed} of {total} tests were run")
            return Score(1.0, reason=f"passed {total} of {total} tests")

        index, reason = failures[0]
        if total == 0:
            return Score(0.0, reason=f"before the first test: {reason}")
        if index >= total:  # The failure came after the last test.
            return Score(0.0, reason=reason)
        test = f"test {index + 1} of {total}"
        if self.labels[index]:
            test += f" ({shorten(self.labels[index], 100)})"
        if partial:
            return Score(passed / total, reason=f"{test}: {reason}; {passed} passed")
        return Score(0.0, reason=f"{test}: {reason}")
