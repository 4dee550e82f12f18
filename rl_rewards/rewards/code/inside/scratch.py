"""Measuring and emptying the scratch folder, which is the only one that a program may write to."""

import itertools
import os
from contextlib import suppress

from rl_rewards.rewards.code.inside.limits import MAX_SCRATCH_BYTES, MAX_SCRATCH_ENTRIES


def scratch_overflows(folder: str, pid: int | None = None) -> bool:
    """Return whether the scratch folder holds too many bytes or entries.

    Files that process `pid` has deleted but still holds open count too.
    """
    size = _deleted_file_bytes(folder, pid) if pid else 0
    entries = 0
    unvisited = [folder]
    while unvisited:
        try:
            with os.scandir(unvisited.pop()) as listing:
                for entry in listing:
                    entries += 1
                    if entries > MAX_SCRATCH_ENTRIES:
                        return True
                    if entry.is_dir(follow_symlinks=False):
                        unvisited.append(entry.path)
                    else:
                        with suppress(FileNotFoundError):
                            size += entry.stat(follow_symlinks=False).st_size
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            # A folder that cannot be measured may hold anything, unless the file system limits it.
            if not os.path.ismount(folder):
                return True
    return size > MAX_SCRATCH_BYTES


def _deleted_file_bytes(folder: str, pid: int) -> int:
    """Return the size of the files in `folder` that the process has deleted but still has open or mapped.

    Under bubblewrap there is no /proc, so the result is 0. The size of the folder's tmpfs is the cap there.
    """
    size_by_inode = {}
    with suppress(OSError):
        with open(f"/proc/{pid}/maps", errors="replace") as maps:
            # A mapping does not show its file's size, so the file counts as the whole allowance.
            inodes = (line.split()[4] for line in maps if folder in line and line.endswith("(deleted)\n"))
            size_by_inode = dict.fromkeys(map(int, inodes), MAX_SCRATCH_BYTES)
        for entry in list(os.scandir(f"/proc/{pid}/fd")):
            with suppress(OSError):
                if os.readlink(entry).startswith(folder):
                    status = entry.stat()
                    if status.st_nlink == 0:
                        size_by_inode[status.st_ino] = status.st_size
    return sum(size_by_inode.values())


def empty_scratch(folder: str) -> None:
    """Delete everything in the folder.

    Nested folders are first moved to the top, so that neither their depth nor their mode can prevent it.
    """
    numbered_paths = (os.path.join(folder, str(number)) for number in itertools.count())
    os.chmod(folder, 0o700)
    while entries := list(os.scandir(folder)):
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                os.unlink(entry)
                continue
            os.chmod(entry, 0o700)
            for child in list(os.scandir(entry)):
                if child.is_dir(follow_symlinks=False):
                    os.chmod(child, 0o700)
                    free_path = next(path for path in numbered_paths if not os.path.lexists(path))
                    os.rename(child, free_path)
                else:
                    os.unlink(child)
            os.rmdir(entry)


def remove_scratch(folder: str) -> None:
    with suppress(OSError):  # The folder may be gone already, or be a mount point.
        empty_scratch(folder)
        os.rmdir(folder)
