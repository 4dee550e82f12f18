"""Which of reasoning-gym's tasks can be trusted.

A task is trusted once its scorer has been read, and `inside.rules` mends whatever that gets wrong. The file
`reviewed.txt` lists those tasks, with a digest of the source that was read.
"""

import functools
import hashlib
import importlib.util
from pathlib import Path
from typing import NamedTuple

from rl_rewards.errors import UsageError, excerpt, require

REVIEWED_RELEASE = "0.1.25"
UNTRUSTED = {
    "propositional_logic": (
        "it asks for any conclusion that follows, so it pays a reply that only repeats a premise"
    ),
}


class Task(NamedTuple):
    name: str
    module: str  # This is its place in the library, such as "games.countdown".
    digest: str
    is_exact: bool  # Its scorer gives full marks only to the gold's very text, so it need not be called.


def library_folder() -> Path:
    """Return where reasoning-gym is installed, without importing it into the trainer."""
    spec = importlib.util.find_spec("reasoning_gym")
    origin = spec.origin if spec else require("reasoning_gym", "reasoning-gym").__file__
    return Path(str(origin)).parent


@functools.cache
def reviewed_tasks() -> dict[str, Task]:
    lines = Path(__file__).with_name("reviewed.txt").read_text().splitlines()
    entries = (line.split() for line in lines if not line.startswith("#"))
    return {name: Task(name, module, digest, kind == "exact") for name, module, digest, kind in entries}


def source_digest(library: Path, module: str) -> str:
    """Return the digest of a task's module, or "" if the library has no such module."""
    path = library.joinpath(*module.split(".")).with_suffix(".py")
    if not path.is_file():
        return ""
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:12]


@functools.cache
def trusted_task(name: str, library: Path) -> Task:
    """Return a task, or raise an error that says why it is refused."""
    refusal = f"ReasoningGym refuses the task {excerpt(name, 60)}"
    if name in UNTRUSTED:
        raise UsageError(f"{refusal}: {UNTRUSTED[name]}. Drop its rows.")
    task = reviewed_tasks().get(name)
    if task is None:
        raise UsageError(
            f"{refusal}: it is not in reasoning-gym {REVIEWED_RELEASE}, whose scorers have been reviewed. "
            "Drop its rows, or send them to another reward with a Route on 'metadata.source_dataset'."
        )
    if source_digest(library, task.module) != task.digest:
        raise UsageError(
            f"{refusal}: its source has changed since it was reviewed, so its scorer may run or pay a wrong "
            f"answer. Install reasoning-gym=={REVIEWED_RELEASE}, or drop its rows."
        )
    return task
