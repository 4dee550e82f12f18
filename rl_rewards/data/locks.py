"""Keeping other processes from writing a file."""

import errno
import sys

# Not `filelock`: it is too slow to import up front, and a child forked during a later import would hang.
if sys.platform != "win32":
    import fcntl


def try_lock(descriptor: int) -> bool:
    """False if another process has the lock. Raises `OSError` where the file system has none."""
    if sys.platform == "win32":
        raise OSError(errno.ENOLCK, "Windows' locks would shut out readers")
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
