"""The package as users install it, outside the checkout: with no torch, and as the README says."""

import json
import os
import re
import sys

import pytest

from rl_rewards.cli.init import STARTERS
from tests.support import wheels
from tests.support.commands import environment, free_port, run
from tests.support.console import check_transcript
from tests.support.docs import ROOT, examples
from tests.support.openrlhf import listens, post, running, wait_until
from tests.support.policy import tiny_policy
from tests.support.server import rollouts

pytestmark = pytest.mark.slow

OUTSIDE = {"PYTHONPATH": ""}
ROW = json.dumps({"prompt": "p", "completions": ["\\boxed{1/2}", "2"], "answer": "0.5"})
_, INSTALL, START, SERVE = (example.code for example in examples("README.md") if example.language == "bash")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return wheels.build(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="module")
def user(repository, tmp_path_factory):
    """The variables of someone who has the wheel with the README's extras. Their policy is a tiny one."""
    folder = tmp_path_factory.mktemp("user")
    extras = re.match(r"pip install '\.\[(.*)\]'", INSTALL)[1].split(",")
    wheels.install(next(repository.glob("dist/*.whl")), extras, folder / "env")
    return OUTSIDE | {"PATH": f"{folder}/env/bin:{os.defpath}", "MODEL": tiny_policy(folder / "policy")}


def test_the_readmes_commands_from_a_wheel(user, tmp_path):
    run("bash", "-e", "-c", START, cwd=tmp_path, env=user, check=True)
    assert "image/svg+xml" in (tmp_path / "report.html").read_text()

    serve, url = re.match(r"(.*) &\n.*--reward.remote_url (\S+)", SERVE).groups()
    port = free_port()
    with running([*serve.split(), f"--port={port}"], cwd=tmp_path, env=environment(**user)) as server:
        wait_until(lambda: listens(port), server)
        body = rollouts(("1 + 1?", "<think>Hm.</think>2", "2"), ("1 + 1?", "3", "2"))
        assert post(url.replace(":5000/", f":{port}/"), body)["rewards"] == [1.1, 0.0]


def test_the_tutorial_from_a_wheel(user, tmp_path):
    transcript = "".join(example.code for example in examples("tutorial.md") if example.language == "console")
    check_transcript(transcript, lambda command: run("bash", "-c", command, cwd=tmp_path, env=user))
    assert {path.name for path in tmp_path.glob("*.html")} >= {"audit.html", "report.html"}


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_an_install_works_with_no_torch(repository, tmp_path, source):
    def installed(program, *arguments, **options):
        return run(
            tmp_path / "env/bin" / program, *arguments, cwd=tmp_path, env=OUTSIDE | wheels.PINS, **options
        )

    (sdist,) = repository.glob("dist/*.tar.gz")
    target = sdist if source == "sdist" else f"git+{repository.as_uri()}"
    run(sys.executable, "-m", "venv", tmp_path / "env", check=True)
    installed("pip", "install", target, check=True)

    version = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    assert installed("rl-rewards", "--version", check=True).stdout == f"rl-rewards {version}\n"
    installed("rl-rewards", "init", "math", check=True)
    scored = installed("rl-rewards", "score", "reward.yaml", input=ROW, check=True)
    assert json.loads(scored.stdout)["scores"] == [1, 0]
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    assert (packages / "rl_rewards/py.typed").exists()
    assert not {"torch", "transformers", "numpy"} & set(os.listdir(packages))

    shipped = [path.relative_to(ROOT) for path in ROOT.glob("rl_rewards/**/*.*") if path.suffix != ".pyc"]
    assert [path for path in shipped if not (packages / path).exists()] == []

    (tmp_path / "model.yaml").write_text("{type: model, model: any}")
    missing = installed("rl-rewards", "score", "model.yaml", input=ROW)
    assert missing.returncode == 2
    assert "rl-rewards[models]" in missing.stderr

    activated = OUTSIDE | {"PATH": f"{tmp_path}/env/bin:{os.defpath}"}
    for name, starter in STARTERS.items():
        for trainer, extra in {"trl": "rl-rewards[trl]", "openrlhf": "openrlhf[vllm]"}.items():
            if starter.environment and trainer != "trl":
                continue
            folder = tmp_path / trainer / name
            written = installed("rl-rewards", "init", name, "--trainer", trainer, "-o", folder, check=True)
            assert extra in written.stderr
            stopped = run(folder / "train.sh", env=activated)
            (line,) = (stopped.stdout + stopped.stderr).splitlines()
            assert (stopped.returncode, extra in line) == (2, True), line
