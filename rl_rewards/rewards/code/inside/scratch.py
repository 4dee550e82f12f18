"""The one folder that a program may write in."""

import itertools
import os
from contextlib import suppress

from rl_rewards.rewards.code.inside.limits import SCRATCH_BYTES, SCRATCH_ENTRIES


def overflows(folder: str, pid: int | None = None) -> bool:
    """Whether it holds too much, counting the files that process `pid` has deleted but still holds."""
    size, entries, folders = _deleted_bytes(folder, pid) if pid else 0, 0, [folder]
    while folders:
        try:
            with os.scandir(folders.pop()) as listing:
                for entry in listing:
                    entries += 1
                    if entries > SCRATCH_ENTRIES:
                        return True
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    else:
                        with suppress(FileNotFoundError):
                            size += entry.stat(follow_symlinks=False).st_size
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:  # a folder that cannot be measured may hold anything
            return True
    return size > SCRATCH_BYTES


def _deleted_bytes(folder: str, pid: int) -> int:
    """Under bubblewrap there is no /proc, and the folder's own file system is the cap."""
    sizes = {}
    with suppress(OSError):
        with open(f"/proc/{pid}/maps", errors="replace") as maps:  # a mapping does not tell its file's size
            mapped = (line.split()[4] for line in maps if folder in line and line.endswith("(deleted)\n"))
            sizes = dict.fromkeys(map(int, mapped), SCRATCH_BYTES)
        for entry in list(os.scandir(f"/proc/{pid}/fd")):
            with suppress(OSError):
                if os.readlink(entry).startswith(folder) and not (status := entry.stat()).st_nlink:
                    sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def wipe(folder: str) -> None:
    """Empty it. Folders inside are first moved to the top, so that no depth or mode can get in the way."""
    spare_names = (os.path.join(folder, str(number)) for number in itertools.count())
    while entries := list(os.scandir(folder)):
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                os.unlink(entry)
                continue
            os.chmod(entry, 0o700)
            for inner in list(os.scandir(entry)):
                if inner.is_dir(follow_symlinks=False):
                    os.chmod(inner, 0o700)
                    os.rename(inner, next(name for name in spare_names if not os.path.lexists(name)))
                else:
                    os.unlink(inner)
            os.rmdir(entry)


def remove(folder: str) -> None:
    with suppress(OSError):  # it is gone already, or is a mount point
        wipe(folder)
        os.rmdir(folder)
