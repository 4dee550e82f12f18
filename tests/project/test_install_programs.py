"""What `make test` installs first, on machines made of stand-ins that record their calls."""

import shutil

import pytest

from tests.support.commands import run
from tests.support.docs import ROOT

APT = ["apt-get update -qq", "apt-get install -y -qq chromium bubblewrap"]
CONDA = "conda create -y -q -p cache-{} --override-channels -c conda-forge {}"


@pytest.fixture
def install(tmp_path):
    def install(**programs):
        """Each program is a line of shell. Gives the calls that they recorded, and the warnings."""
        (tmp_path / "scripts").mkdir()
        script = shutil.copy(ROOT / "scripts/install_programs.sh", tmp_path / "scripts")
        (path := tmp_path / ".venv/bin").mkdir(parents=True)
        for name in ("bash", "env", "dirname", "head", "cp"):
            (path / name).symlink_to(shutil.which(name))
        for name, line in ({"python": "true", "sudo": 'shift; "$@"'} | programs).items():
            (program := path / name.replace("_", "-")).write_text(f"#!/usr/bin/env bash\n{line}\n")
            program.chmod(0o755)
        (calls := tmp_path / "calls").touch()
        ran = run(script, "cache", env={"PATH": str(path)}, check=True)
        return calls.read_text().splitlines(), ran.stderr

    return install


RECORD = 'echo "${0##*/} $*" >> calls'
LLAMA_CPP = CONDA.format("llama.cpp", "llama.cpp=9222=cpu*")


def test_nothing_is_installed_twice(install):
    assert install(google_chrome="", bwrap="", llama_server="", apt_get=RECORD, conda=RECORD) == ([], "")


def test_apt_is_asked_for_what_is_missing(install):
    apt = f'{RECORD}; cp "$0" .venv/bin/chromium; cp "$0" .venv/bin/bwrap'
    assert install(apt_get=apt, conda=RECORD) == ([*APT, LLAMA_CPP], "")


def test_without_apt_it_needs_no_root(install):
    calls, _ = install(apt_get="false", playwright=RECORD, conda=RECORD)
    assert calls == ["playwright install chromium", CONDA.format("bubblewrap", "bubblewrap"), LLAMA_CPP]


def test_what_cannot_be_installed_is_named(install):
    _, warnings = install(python="false", playwright="false")
    for name in ("Chromium", "bubblewrap", "llama.cpp", "libseccomp"):
        assert f"Could not install {name}," in warnings
