"""The package as users install it: outside the checkout, with no torch."""

import json
import os
import shutil
import sys

import pytest

from tests.support.commands import run
from tests.support.docs import ROOT

pytestmark = pytest.mark.slow

OUTSIDE = {"PYTHONPATH": ""}
ROW = json.dumps({"prompt": "p", "completions": ["\\boxed{1/2}", "2"], "answer": "0.5"})


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "rl_rewards", folder / "rl_rewards")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        run("git", *command.split(), cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_scores_with_no_torch(repository, tmp_path, source):
    def installed(program, *arguments, **options):
        return run(tmp_path / "env/bin" / program, *arguments, cwd=tmp_path, env=OUTSIDE, **options)

    target = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, repository, check=True)
        (target,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", tmp_path / "env", check=True)
    installed("pip", "install", "--constraint", ROOT / "constraints.txt", target, check=True)

    assert json.loads(installed("rl-rewards", "score", "verifier", input=ROW, check=True).stdout)[
        "scores"
    ] == [1, 0]
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    assert (packages / "rl_rewards/py.typed").exists()
    assert not {"torch", "transformers", "numpy"} & set(os.listdir(packages))

    shipped = [path.relative_to(ROOT) for path in ROOT.glob("rl_rewards/**/*.*") if path.suffix != ".pyc"]
    assert [path for path in shipped if not (packages / path).exists()] == []

    (tmp_path / "model.yaml").write_text("{type: model, model: any}")
    missing = installed("rl-rewards", "score", "model.yaml", input=ROW)
    assert missing.returncode == 2
    assert "rl-rewards[models]" in missing.stderr
