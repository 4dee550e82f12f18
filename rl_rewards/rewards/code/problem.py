"""A row's tests prepared for running, a program submitted to them, and the score that results."""

import ast
import copy
import marshal
import re
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import RewardError, UsageError, excerpt
from rl_rewards.rewards.code import extract, formats, prompt_code, source_tests
from rl_rewards.rewards.code.checker import Checker
from rl_rewards.rewards.code.formats import Suite
from rl_rewards.rewards.code.inside.job import Job
from rl_rewards.rewards.code.inside.limits import shorten
from rl_rewards.rewards.code.stored_tests import BadTests, compile_statements, parse_statements

Label = str | ast.stmt  # A statement is written out only if its test fails.

_ID_COLUMNS = ("id", "task_id", "question_id", "problem_id", "uuid", "name")
_MAX_CACHED_PROBLEMS = 4  # A group's samples arrive together, and a row's tests can be large.


@dataclass(frozen=True)
class Problem:
    """A row's tests and prompt, prepared once for all of the row's samples."""

    suite: Suite
    labels: Sequence[Label]  # One for each test. A pytest file has none until pytest collects it.
    tested_names: frozenset[str]  # The names that the tests call. Tests on standard input call none.
    stub: str  # This is the prompt's code that a reply may continue.
    job: Job  # The part of the test runner's job that is the same for every sample.
    script: source_tests.Script | None = None  # Set if the tests are source code.
    identity: object = field(default_factory=object)  # It tells problems apart without holding their tests.

    def find_program(self, sample: Sample) -> str:
        return extract.find_program(sample, self.suite.language, self.tested_names, self.stub)

    def imports_for(self, source: str) -> tuple[tuple[str, str], ...]:
        """Return those of the tests' imports that a program may rely on, each with its name."""
        imports = self.script.imports if self.script else {}
        return tuple((name, statement) for name, statement in imports.items() if name in source)


def prepare_problem(suite: Suite, question: str) -> Problem:
    if suite.kind == "stdio":
        return Problem(suite, [""] * len(suite.cases), frozenset(), "", _stdio_job(suite))

    if suite.kind != "calls":
        suite = replace(suite, function=suite.function or source_tests.checked_name(suite))
    entry_names = re.findall(r"\w+", suite.function)  # "Solution().add" holds two names.
    given = prompt_code.read_prompt(question, entry_names)
    job: Job = {"kind": suite.kind}
    labels: Sequence[Label]
    if suite.kind == "calls":
        script = None
        labels = [""] * len(suite.cases)
        tested_names = frozenset(entry_names[-1:])
        job |= {"side_effect_free": True, "cases": suite.cases, "function": entry_names[-1]}
    else:
        script = source_tests.read_script(suite, given)
        labels = [step.check for step in script.steps if step.check]
        tested_names = script.required_names
        job |= _script_job(script)

    excluded = set(entry_names) or _to_be_rewritten(given, tested_names)
    job["prelude"] = "\n".join(map(ast.unparse, prompt_code.ignore_failures(given.helpers(excluded))))
    tested_names -= prompt_code.defined_names(given.helpers(excluded))

    if not tested_names:  # The tests only import the module, so the prompt must say what to look for.
        tested_names = frozenset(given.functions or {"Solution"})
    return Problem(suite, labels, tested_names, given.stub, job, script)


def _to_be_rewritten(given: prompt_code.PromptCode, tested_names: frozenset[str]) -> set[str]:
    """Return the prompt's finished definitions that must not stand in for the policy's own.

    If the tests call something that the prompt lacks, that is the task, and the finished ones are helpers.
    """
    helpers = given.helpers()
    if tested_names - {name for helper in helpers for name in source_tests.top_level_names(helper)}:
        return set()
    functions = [helper for helper in helpers if not isinstance(helper, ast.ClassDef)]
    return (prompt_code.defined_names(functions) & tested_names) or set(tested_names)


def _script_job(script: source_tests.Script) -> Job:
    steps = [(compile_statements(step.statements), step.check is not None) for step in script.steps]
    return {
        "side_effect_free": script.side_effect_free,
        "steps": marshal.dumps(steps),
        "helpers": marshal.dumps(compile_statements(script.helpers)),
        "names": sorted(script.program_names),
        "required": sorted(script.required_names),
        "twins": [statement.name for statement in script.helpers if isinstance(statement, ast.ClassDef)],
        "features": script.needs.features,
        "submodules": script.needs.submodules,
        "asserting_lines": script.needs.asserting_lines,
    }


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

    def get(self, sample: Sample, choice: formats.Choice = "all") -> Problem | None:
        """Return the sample's problem, or None if the row's tests are blank."""
        row = {name: sample.info[name] for name in formats.COLUMNS if name in sample.info}
        # LeetCodeDataset keeps the task in `query`, and the helpers that its tests call in `prompt`.
        question, helpers = sample.question, sample.info.get("prompt")
        if isinstance(helpers, str) and helpers != question and prompt_code.is_code(helpers):
            question = f"```python\n{helpers}\n```\n{question}"
        key = (question, sample.reference, row, choice)
        with self._lock:
            for cached_key, problem in self._recent:
                with suppress(ValueError):  # Comparing keys that hold numpy arrays raises this.
                    if cached_key == key:
                        return problem
            suite = formats.read_suite(sample.reference, row, choice)
            problem = prepare_problem(suite, question) if suite else None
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
    total_timeout: float
    tolerance: float
    partial: bool = False
    checker: Checker | None = None

    def run_checker(self, index: int, answer: Any) -> bool:
        assert self.checker
        test_input, accepted = self.problem.suite.cases[index]
        return self.checker.accepts(test_input, accepted[0], answer)


class Results:
    """The outcomes of a submission's tests, in order. A test that was never reached has not passed."""

    def __init__(self, labels: Sequence[Label]) -> None:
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
        if index >= total:  # The failure belongs to no one test.
            return Score(0.0, reason=reason)
        test = f"test {index + 1} of {total}"
        if label := self.labels[index]:
            text = label if isinstance(label, str) else ast.unparse(label).partition("\n")[0]
            test += f" ({shorten(text, 100)})"
        if partial:
            return Score(passed / total, reason=f"{test}: {reason}; {passed} passed")
        return Score(0.0, reason=f"{test}: {reason}")
