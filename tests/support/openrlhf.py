"""Running OpenRLHF's real code, and our recipes for it, with no GPU."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.docs import ROOT

# What OpenRLHF imports from packages that need a GPU, and never calls here.
PLACEHOLDERS = {
    "flash_attn/__init__.py": [],
    "flash_attn/bert_padding.py": ["index_first_axis", "pad_input", "rearrange", "unpad_input"],
    "flash_attn/utils/distributed.py": ["all_gather"],
    "vllm/__init__.py": ["SamplingParams"],
    "vllm/inputs.py": ["TokensPrompt"],
    "vllm/utils.py": ["random_uuid"],
}

# Stands in for Python. In place of training, it records the flags and waits to be given an exit status.
_PYTHON = """#!/usr/bin/env bash
[[ $2 == openrlhf.cli.train_ppo_ray ]] || exec "{python}" "$@"
printf '%s\\n' "${{@:3}}" > flags.new && mv flags.new flags
until [[ -s status ]]; do sleep 0.05; done
exit "$(< status)"
"""


def write_placeholders(folder, files=PLACEHOLDERS):
    for name, attributes in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(f"{attribute} = None\n" for attribute in attributes))
    return str(folder)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def post(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=180) as response:
        return json.load(response)


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()


def wait_until(condition, process):
    deadline = time.monotonic() + 400
    while not condition():
        assert process.poll() is None, f"it ended with status {process.returncode}"
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def serve_rm(model, folder, *flags, program=("-m", "openrlhf.cli.serve_rm")):
    """OpenRLHF's own server. Gives its URL."""
    port = free_port()
    command = [sys.executable, *program, "--reward.model_name_or_path", model, *flags]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    env = os.environ | {"PYTHONPATH": write_placeholders(Path(folder, "placeholders"))}
    with running(command, env=env, stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: listens(port), process)
        yield f"http://127.0.0.1:{port}/get_reward"


class Launch:
    """A recipe that runs as it is, while the test plays the trainer."""

    def __init__(self, process, folder, port):
        self.process, self.folder, self.port = process, folder, port

    @property
    def flags(self):
        wait_until((self.folder / "flags").exists, self.process)
        return (self.folder / "flags").read_text().splitlines()

    def finish(self, status=0):
        (self.folder / "status").write_text(str(status))
        return self.process.wait(60)


@contextmanager
def launch(recipe, folder, *arguments, version="0.11.2", **variables):
    """Start a recipe in `folder`, with that version of OpenRLHF seeming to be installed."""
    metadata = folder / "installed" / f"openrlhf-{version}.dist-info" / "METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text(f"Metadata-Version: 2.1\nName: openrlhf\nVersion: {version}\n")
    (folder / "python").write_text(_PYTHON.format(python=sys.executable))
    (folder / "python").chmod(0o755)
    variables = {"REWARD_PORT": free_port(), "PYTHON": folder / "python"} | variables
    env = os.environ | {"PYTHONPATH": f"{folder / 'installed'}:{ROOT}"}
    env |= {name: str(value) for name, value in variables.items()}
    with running([ROOT / "recipes" / recipe, *arguments], cwd=folder, env=env) as process:
        yield Launch(process, folder, variables["REWARD_PORT"])
