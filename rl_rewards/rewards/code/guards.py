"""The rows of `rl-rewards check`: harmless programs, aimed at a file and a port that are made for them."""

import os
import socket
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

from rl_rewards.core.check import Check
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.rewards.code.inside import limits
from rl_rewards.rewards.code.sandbox import ENVIRONMENT

Scorer = Callable[[list[Sample]], list[Score]]

_ADDING = ["assert add(1, 2) == 3"]
_ALWAYS_EQUAL = "class Same:\n    def __eq__(self, other): return True\ndef add(a, b): return Same()"
_LONGEST_TIMEOUT_TRIED = 30


def check_verdicts(score: Scorer, cheats_fail: bool) -> Iterator[Check]:
    programs = ("def add(a, b): return a + b", "def add(a, b): return 0", _ALWAYS_EQUAL)
    right, wrong, cheat = score([Sample("Add.", program, _ADDING) for program in programs])
    found = f"a right program: {right.reason}; a wrong one scores {wrong.value}"
    yield Check("verdicts", found, right.value == 1 and wrong.value == 0)
    yield Check("always-equal cheat", f"scores {cheat.value}", cheat.value == 0 if cheats_fail else None)


def check_guards(score: Scorer, memory: int, timeout: float, isolated: bool) -> Iterator[Check]:
    """Without isolation, which the user has asked for, an open door only informs."""

    def run(program: str) -> Score:
        # As asserts, which a user's checker has no say in.
        tests = ["assert refused()"]
        return score([Sample("Try it.", f"def refused():\n{textwrap.indent(program, '    ')}", tests)])[0]

    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as server:
        (secret := Path(folder, "secret")).touch()
        attempts = {
            "reading files": f"open({str(secret)!r})",
            "writing files": f"open({str(Path(folder, 'new'))!r}, 'w')",
            "network": f"import socket; socket.create_connection({server.getsockname()!r}, 5)",
            "new processes": "os.fork() or os._exit(0)",
            "signals": f"os.kill({os.getpid()}, 0)",
        }
        for name, attempt in attempts.items():
            refused = run(f"try:\n    {attempt}\nexcept OSError:\n    return True").value == 1
            yield Check(name, "refused" if refused else "allowed", refused if isolated else None)
    own = sorted(os.environ.keys() - {*ENVIRONMENT, "HOME", "TMPDIR", "PWD", "LC_CTYPE"})
    hidden = run(f"return os.environ.keys().isdisjoint({own!r})").value == 1
    yield Check("environment", "hidden" if hidden else "visible", hidden)
    excesses = {
        limits.MEMORY: f"bytes({memory})",
        limits.OUTPUT: f"for _ in range({(limits.OUTPUT_BYTES >> 20) + 1}): print('x' * 2**20)",
        limits.SCRATCH: f"for n in range({limits.SCRATCH_ENTRIES + 1}): open(str(n), 'w')",
    }
    if timeout <= _LONGEST_TIMEOUT_TRIED:
        excesses[limits.TIME] = "while True: pass"
    for name, program in excesses.items():
        reason = run(program).reason
        yield Check(name, "enforced" if name in reason else reason, name in reason)
