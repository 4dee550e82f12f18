"""Opening the output of `score`, which one run writes at a time, and with one config."""

import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rl_rewards.cli.common import say
from rl_rewards.data.locks import try_lock
from rl_rewards.errors import UsageError


def is_stream(path: Path) -> bool:
    """A pipe or a device."""
    return path.exists() and not path.is_file()


@contextmanager
def open_output(path: Path, resume: bool = False, settings: str | None = None) -> Iterator[BinaryIO]:
    """`settings` is a hash of all that decides the scores, besides the rows, for a later run that resumes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if is_stream(path):
            yield stack.enter_context(path.open("wb"))
            return
        file = stack.enter_context(_held_alone(path))
        if path.stat().st_size and not resume:
            if path.is_symlink():
                file.truncate(0)
            else:
                names = (path.with_name(f"{path.name}.bak{n or ''}") for n in itertools.count())
                if os.name == "nt":  # where an open file cannot be moved
                    file.close()
                backup = path.rename(next(name for name in names if not name.exists()))
                say(f"Moved the earlier {path} to {backup}.")
                file = stack.enter_context(_held_alone(path))
        if settings:
            _keep_settings(path, settings)
        yield file


@contextmanager
def _held_alone(path: Path) -> Iterator[BinaryIO]:
    with path.open("a+b") as file:
        with suppress(OSError):  # this file system has no locks
            is_ours = try_lock(file.fileno(), per_process=True)
            if not (is_ours and os.path.samestat(os.fstat(file.fileno()), path.stat())):
                raise UsageError(f"another run is writing {path}. Wait for it, or choose another output.")
        yield file


def _keep_settings(path: Path, settings: str) -> None:
    """They stand in a hidden file beside the output, whose rows are the user's own."""
    output = path.resolve()
    note = output.with_name(f".{output.name}.config")
    with suppress(OSError):  # in a folder that takes no new file
        if (
            output.stat().st_size
            and note.exists()
            and note.read_bytes().strip() not in (settings.encode(), b"")
        ):
            raise UsageError(
                f"cannot resume: {path} was scored with another config or other column options. Use those, "
                f"or leave out --resume. If the change alters no score, delete {note} and resume."
            )
        note.write_text(settings + "\n")
