"""If the suite runs as root, the isolation tests run again as the user `nobody`."""

import os
import pwd
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.docs import ROOT


def dependencies(names=("pytest", "numpy", "psutil", "pyseccomp", "rl-rewards")):
    """Yield the packages that the isolation tests need, and everything that those require."""
    for name in names:
        if name != "rl-rewards":
            yield name
        wanted = map(Requirement, distribution(name).requires or ())
        yield from dependencies([r.name for r in wanted if not r.marker or r.marker.evaluate({"extra": ""})])


@pytest.mark.slow
@pytest.mark.skipif(os.getuid() != 0, reason="the other tests already run as an ordinary user")
def test_isolation_holds_for_an_ordinary_user():
    nobody = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory() as name:
        # The interpreter, its packages and the checkout may be in root's home, so the user gets copies.
        folder = Path(name)
        unused = shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc")
        stdlib = Path(sysconfig.get_path("stdlib"))
        shutil.copytree(stdlib, folder / "lib" / stdlib.name, ignore=unused)
        for library in Path(sys.base_prefix, "lib").glob("libpython*.so*"):
            shutil.copy(library, folder / "lib")
        (folder / "bin").mkdir()
        python = shutil.copy(os.path.realpath(sys.executable), folder / "bin")
        for part in ("rl_rewards", "tests/rewards/code", "tests/support"):
            shutil.copytree(ROOT / part, folder / "project" / part)
        for file in {
            file for name in dependencies() for file in distribution(name).files if ".." not in file.parts
        }:
            copy = folder / "lib" / stdlib.name / "site-packages" / file
            if file.locate().exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file.locate(), copy)
        shutil.chown(folder, nobody.pw_uid)
        variables = {"PYTHONPATH": f"{folder}/project", "LD_LIBRARY_PATH": f"{folder}/lib"}
        variables |= {"PATH": os.defpath, "TMPDIR": name, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        variables |= {key: value for key, value in os.environ.items() if key.startswith("RL_REWARDS_")}
        tests = ["tests/rewards/code/test_isolation.py", "tests/rewards/code/test_workers.py"]
        result = subprocess.run(
            [
                python,
                "-m",
                "pytest",
                "-q",
                "--tb=short",
                "--import-mode=importlib",
                "-pno:cacheprovider",
                *tests,
            ],
            cwd=folder / "project",
            env=variables,
            user=nobody.pw_uid,
            group=nobody.pw_gid,
            extra_groups=[],
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
