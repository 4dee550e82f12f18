"""Keeping other processes from writing a file."""

import errno
import sys

# Not `filelock`: it is too slow to import up front, and a child forked during a later import would hang.
if sys.platform != "win32":
    import fcntl


def try_lock(descriptor: int, per_process: bool = False) -> bool:
    """False if another process has the lock. Raises `OSError` where the file system has none.

    A lock `per_process` does not pass to a forked child, but ends when any descriptor of the file is closed.
    """
    if sys.platform == "win32":
        raise OSError(errno.ENOLCK, "Windows' locks would shut out readers")
    try:
        (fcntl.lockf if per_process else fcntl.flock)(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
