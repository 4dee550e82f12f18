"""A row's tests and prompt, made ready once for all of its samples."""

import ast
import copy
import marshal
import re
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.rewards.code import extract, formats, scripts
from rl_rewards.rewards.code.suites import BadTests, Suite

_ID_COLUMNS = ("id", "task_id", "question_id", "problem_id", "uuid", "name")
_KEPT = 4  # a group's samples come together, and a row's tests can be large


@dataclass(frozen=True)
class Exercise:
    suite: Suite
    labels: list[str]  # one a test. pytest finds its own
    names: frozenset[str]  # what the tests call
    stub: str  # the prompt's code
    job: dict[str, Any]  # the examiner's instructions
    script: scripts.Script | None = None  # if the tests are source code

    def program_in(self, sample: Sample) -> str:
        return extract.find_program(sample, self.suite.language, self.names, self.stub)

    def tolerance(self, chosen: float | None) -> float:
        return self.suite.tolerance if chosen is None else chosen


class Exercises:
    """Remembers the last few."""

    def __init__(self) -> None:
        self._recent: deque[tuple[Any, Exercise | None]] = deque(maxlen=_KEPT)
        self._lock = threading.Lock()

    def of(self, sample: Sample) -> Exercise | None:
        """None if the row's tests are blank."""
        row = {name: sample.info[name] for name in formats.COLUMNS if name in sample.info}
        key = (sample.question, sample.reference, row)
        with self._lock:
            for known, exercise in self._recent:
                with suppress(ValueError):  # numpy's arrays do not say whether they are equal
                    if known == key:
                        return exercise
            suite = formats.read_suite(sample.reference, row)
            exercise = prepare(suite, sample.question) if suite else None
            self._recent.appendleft((copy.deepcopy(key), exercise))  # the caller may change its own
        return exercise


def unreadable_row(sample: Sample, error: BadTests) -> UsageError:
    ids = (f"{name} {excerpt(sample.info[name], 60)} and " for name in _ID_COLUMNS if name in sample.info)
    row = f"the row with {next(ids, '')}the prompt {excerpt(sample.question, 120)}"
    return UsageError(f"Code cannot use the tests of {row}: {str(error).rstrip('.')}. Mend or drop that row.")


def prepare(suite: Suite, question: str) -> Exercise:
    job: dict[str, Any] = {"kind": suite.kind, "inert": not suite.checker}
    labels = [""] * len(suite.cases)
    if suite.kind == "stdio":
        cases = [(_bytes(given), list(map(_bytes, accepted))) for given, accepted in suite.cases]
        checker = suite.checker and marshal.dumps(scripts.compiled(scripts.parse(suite.checker)))
        job |= {
            "cases": cases,
            "files": suite.files,
            "row_checker": checker,
            "ignore_case": suite.ignore_case,
        }
        return Exercise(suite, labels, frozenset(), "", job)
    entry = re.findall(r"\w+", suite.function)
    stub = extract.prompt_code(question, entry)
    if suite.kind == "calls":
        script, names = None, frozenset(entry[-1:])
        job |= {"cases": suite.cases, "function": entry[-1]}
    else:
        script = scripts.read_script(suite, stub)
        steps = [(scripts.compiled(step.statements), bool(step.label)) for step in script.steps]
        labels, names = [step.label for step in script.steps if step.label], script.required
        job |= {"steps": marshal.dumps(steps), "helpers": marshal.dumps(scripts.compiled(script.helpers))}
        job |= {"names": sorted(script.names), "required": sorted(names), "inert": script.inert}
    # A finished function in the prompt that the tests call must not stand in for the policy's own.
    helpers = scripts.prompt_definitions(stub, entry or _functions(stub) & names)
    job["prelude"] = "\n".join(map(ast.unparse, scripts.ignore_failures(helpers)))
    return Exercise(
        suite, labels, names or frozenset(_functions(stub)) or frozenset({"Solution"}), stub, job, script
    )


def _functions(code: str) -> set[str]:
    return set(re.findall(r"^def (\w+)", code, re.MULTILINE))


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")
