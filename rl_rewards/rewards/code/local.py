"""Running samples on this machine."""

import signal
import sys
from typing import Any

from rl_rewards.errors import UsageError, describe
from rl_rewards.rewards.code.exercise import Exercise, prepare
from rl_rewards.rewards.code.inside import limits, values
from rl_rewards.rewards.code.sandbox import Isolation, Sandbox
from rl_rewards.rewards.code.suites import Suite
from rl_rewards.rewards.code.verdict import Checker, Results, consult
from rl_rewards.runtime.workers import WorkerDied

_FIXES = {
    "bubblewrap": "install it (apt install bubblewrap), where user namespaces are allowed",
    "landlock": "use Linux 5.13 or later with Landlock enabled, and in Docker version 23 or later",
}
# How an examiner ends when what the program returned is too much for a test to work through.
_OVERWHELMED = {
    -signal.SIGPROF: f"{limits.TIME}: checking what it returned took too long",
    -signal.SIGALRM: f"{limits.TIME}: asleep or blocked",
    -signal.SIGSEGV: f"{limits.MEMORY}: what it returned is nested too deeply",
}


def choose_isolation(setting: str, memory: int) -> Isolation:
    """The first kind under which a program really runs."""
    if sys.platform != "linux":
        raise UsageError("Code runs programs only on Linux. Elsewhere, set url to a SandboxFusion server.")
    kinds: Any = list(_FIXES) if setting == "auto" else [setting]
    obstacles = []
    for kind in kinds:
        try:
            _try_out(kind, memory)
        except Exception as error:
            fix = (
                "install libseccomp (apt install libseccomp2)"
                if "seccomp" in str(error)
                else _FIXES.get(kind)
            )
            obstacles.append(f"  {kind}: {describe(error)}. To fix it, {fix or 'raise memory'}.\n")
        else:
            return kind
    raise UsageError(
        f"Code cannot run programs in isolation on this machine.\n{''.join(obstacles)}"
        'Or set url to a SandboxFusion server. sandbox="none" runs them with your own rights, unisolated.'
    )


def _try_out(isolation: Isolation, memory: int) -> None:
    exercise = prepare(Suite(kind="stdio", cases=(("a", ["a"]),)), "")
    options = {"source": "print(input())", "timeout": 10, "partial": False, "tolerance": 0}
    sandbox = Sandbox(isolation, memory)
    try:
        score = examine(exercise, options, None, sandbox).score(partial=False)
    finally:
        sandbox.close()
    if not score.value:
        raise WorkerDied(f"a correct program failed, with {score.reason}")


def examine(
    exercise: Exercise, options: dict[str, Any], checker: Checker | None, sandbox: Sandbox
) -> Results:
    results, finished = Results(exercise.labels), False

    def on_message(kind: str, *details: Any) -> bool | None:
        nonlocal finished
        match kind:
            case "check" if checker:
                number, result = details
                return consult(checker, exercise.suite, number, values.decode(result, lambda *_: None))
            case "tests":  # the names of those that pytest has found
                results.labels = details[0]
            case "passed" | "failed":
                results.outcomes.append(details[0] if details else None)
            case "skipped":
                results.skip()
            case "done" | "unreadable":
                finished, results.unreadable = True, "".join(details)
        return None

    job = exercise.job | options | {"checked": checker is not None}
    status, overflowed = sandbox.examine(job, on_message)
    if overflowed:
        results.outcomes, results.unreadable = [limits.SCRATCH], ""
    elif not finished:
        if status not in _OVERWHELMED:
            raise WorkerDied(f"the sandbox broke: {sandbox.last_words() or f'exit status {status}'}")
        results.outcomes.append(_OVERWHELMED[status])
    return results
