"""Keeping other processes from writing a file."""

import errno
import sys

# `filelock` is too slow to import at the start, and a child forked during a later import would hang.
if sys.platform != "win32":
    import fcntl


def try_lock(descriptor: int, per_process: bool = False) -> bool:
    """Lock a file, or return False if another process has. Raise `OSError` if the file system has no locks.

    A `per_process` lock does not pass to a forked child, but ends when any descriptor of the file is closed.
    """
    if sys.platform == "win32":
        raise OSError(errno.ENOLCK, "Windows' locks would shut out readers")
    lock = fcntl.lockf if per_process else fcntl.flock
    try:
        lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
