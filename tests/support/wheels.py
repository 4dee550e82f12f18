"""Building the package, and installing its wheel beside nothing but what it declares."""

import shutil
import sys
import venv
import zipfile
from importlib.metadata import PathDistribution, distribution

from packaging.requirements import Requirement

from tests.support.commands import run
from tests.support.docs import ROOT

# As in the Makefile: these also pin the tools that build the package.
PINS = dict.fromkeys(["PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"], str(ROOT / "constraints.txt"))


def build(folder):
    """Make `folder` a repository of the package, with an sdist and a wheel built from that in dist/."""
    for name in ("rl_rewards", "configs", "recipes"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        run("git", *command.split(), cwd=folder, check=True)
    run(sys.executable, "-m", "build", cwd=folder, env=PINS, check=True)
    return folder


def install(wheel, extras, folder):
    """A new environment. The libraries are links to those installed here, since torch takes minutes."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (metadata,) = [path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info")]
    for library in needed(PathDistribution(metadata), extras):
        for name in {file.parts[0] for file in library.files} - {"..", "__pycache__"}:
            if not (packages / name).is_symlink():
                (packages / name).symlink_to(library.locate_file(name))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "--no-index", f"{wheel}[{','.join(extras)}]", env={"PYTHONPATH": ""}, check=True)


def needed(ours, extras):
    found, waiting = {}, [(ours, extra) for extra in ["", *extras]]
    while waiting:
        library, extra = waiting.pop()
        if (library.name, extra) in found:
            continue
        found[library.name, extra] = library
        for wanted in map(Requirement, library.requires or ()):
            if not wanted.marker or wanted.marker.evaluate({"extra": extra}):
                other = ours if wanted.name == ours.name else distribution(wanted.name)
                waiting += [(other, extra) for extra in ["", *wanted.extras]]
    return [library for library in found.values() if library is not ours]
