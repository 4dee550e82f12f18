"""Running the command line and scripts in processes of their own."""

import os
import socket
import subprocess
import sys

from tests.support.docs import ROOT

COMMAND = [sys.executable, "-m", "rl_rewards"]


def environment(**extra):
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    return {**os.environ, "PYTHONPATH": str(ROOT), "PATH": path, "OMP_NUM_THREADS": "1", **extra}


def run(*arguments, check=False, env=None, timeout=500, **options):
    options.setdefault("input", "")
    arguments = [str(argument) for argument in arguments]
    result = subprocess.run(
        arguments, capture_output=True, text=True, env=environment(**env or {}), timeout=timeout, **options
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
