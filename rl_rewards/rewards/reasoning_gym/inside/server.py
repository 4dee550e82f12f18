"""The sandbox's first process, which keeps one confined scoring process alive.

The trainer sends a row and its answers. The scoring process replies with one message for the row, and then,
if that was `["ready"]`, with one for each answer:

- `["bad row", reason]`: the row is at fault. Nothing follows.
- `["failed", reason]`: the task's scorer cannot be loaded. Nothing follows.
- `["score", value, reason]`: the verdict on the next answer.
- `["stopped"]`: the row or the next answer used up its time. This process sends it, and forks a new scoring
  process, which knows nothing of the row.
"""

import marshal
import math
import os
import resource
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

from rl_rewards.rewards.code.inside import confine, limits, scratch
from rl_rewards.rewards.code.inside.channel import Channel
from rl_rewards.rewards.reasoning_gym.inside.scoring import BadRow, RowScorer, load_scorer

# SIGPROF is the limit on CPU time. SIGSEGV is the stack's, which a deeply nested answer may reach.
_STOPPED_BY_A_LIMIT = (-signal.SIGPROF, -signal.SIGSEGV)


def main(descriptor: int) -> None:
    """Read the options from the trainer's socket, and serve the trainer until it hangs up."""
    trainer = Channel(descriptor)
    options = marshal.loads(trainer.receive_bytes(math.inf))
    sys.path[:] = [*filter(None, sys.path), *options["packages"]]
    os.environ.update(HOME=options["scratch"], TMPDIR=options["scratch"])
    warnings.simplefilter("ignore")
    confine.reset_signals()
    confine.drop_privileges()
    confine.set_limit(resource.RLIMIT_CORE, 0)
    confine.set_limit(resource.RLIMIT_NOFILE, limits.MAX_OPEN_FILES)
    ruleset = None
    if options["landlock"]:
        ruleset = confine.create_landlock_ruleset(options["landlock"], options["scratch"])
    confinement = confine.Confinement(options["seccomp"], ruleset)

    try:
        trainer.send("ready")
        while True:
            pid = os.fork()
            if not pid:
                _serve(trainer, confinement, options)
            _, status = os.waitpid(pid, 0)
            if os.waitstatus_to_exitcode(status) not in _STOPPED_BY_A_LIMIT:
                break
            trainer.send(["stopped"])
    finally:
        # The trainer removes the folder too, but cannot if it has been killed.
        scratch.remove_scratch(options["scratch"])


def _serve(trainer: Channel, confinement: confine.Confinement, options: dict[str, Any]) -> NoReturn:
    """Confine this child, and answer the trainer's requests in it."""
    try:
        os.chdir(options["scratch"])
        confinement.apply([trainer.descriptor], options["memory"], limits.MAX_OUTPUT_BYTES)
        with suppress(EOFError, ConnectionError):
            while True:
                request = marshal.loads(trainer.receive_bytes(math.inf))
                for message in _replies_to(request, options["row_timeout"], options["timeout"]):
                    signal.setitimer(signal.ITIMER_PROF, 0)  # The limit must not cut a message short.
                    trainer.send(message)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _replies_to(request: dict[str, Any], row_timeout: float, timeout: float) -> Iterator[list[Any]]:
    """Yield the messages for one row, each worked out within a limit on CPU time."""
    try:
        scorer = load_scorer(request["task"], request["module"])
    except Exception as error:
        yield ["failed", limits.shorten(f"{type(error).__name__}: {error}", 300)]
        return
    try:
        signal.setitimer(signal.ITIMER_PROF, row_timeout)
        row = RowScorer(scorer, request["task"], request["gold"], request["metadata"])
        yield ["ready"]
        for answer in request["answers"]:
            signal.setitimer(signal.ITIMER_PROF, timeout)
            yield ["score", *row.score(answer)]
    except BadRow as error:
        yield ["bad row", limits.shorten(str(error), 300)]
