"""The sandbox's fixed limits, and the names of failures."""

MAX_OUTPUT_BYTES = 64 << 20  # Applies to a test's output, a returned value, and any one file.
MAX_SCRATCH_BYTES = 64 << 20
MAX_SCRATCH_ENTRIES = 1000
MAX_OPEN_FILES = 64
MAX_THREADS = 512
MAX_RECURSION_DEPTH = 50_000
MAX_STACK_BYTES = 512 << 20
MAX_CONSECUTIVE_TIMEOUTS = 3  # With partial credit, the remaining tests are then not run.
POLL_SECONDS = 0.05  # How often a running program is checked against the limits.

# The reason for a failed test starts with one of these.
WRONG_ANSWER = "wrong answer"
EXCEPTION = "exception"
TIME_LIMIT = "time limit"
MEMORY_LIMIT = "memory limit"
OUTPUT_LIMIT = "output limit"
THREAD_LIMIT = "thread limit"
SCRATCH_LIMIT = "scratch space limit"


def max_idle_seconds(timeout: float) -> float:
    return 2 * timeout + 2


def max_total_wall_seconds(total_timeout: float) -> float:
    return 4 * total_timeout + 10


def max_wall_seconds(timeout: float) -> float:
    """Return a test's wall-clock limit, which is high enough that a busy machine does not reach it."""
    return 20 * timeout + 10


def shorten(value: object, max_length: int = 120) -> str:
    """Return a value as one short, printable line, for use in a reason."""
    text = value if isinstance(value, str) else repr(value)
    if len(text) > max_length:
        text = f"{text[:max_length]}..."
    return text if text.isprintable() else repr(text)[1:-1]
