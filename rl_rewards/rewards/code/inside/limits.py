"""The caps that are not settings, and how the two sides name a failure."""

OUTPUT_BYTES = 64 << 20  # for a test's output, a returned value, or any one file
SCRATCH_BYTES = 64 << 20
SCRATCH_ENTRIES = 1000
OPEN_FILES = 64
STACK_BYTES = 512 << 20
TIMEOUTS_IN_A_ROW = 3  # after which partial credit stops looking
TICK_SECONDS = 0.05  # between looks at a running program

WRONG, EXCEPTION, TIME, MEMORY = "wrong answer", "exception", "time limit", "memory limit"
OUTPUT, SCRATCH = "output limit", "scratch space limit"


def longest_wait(timeout: float) -> float:
    """The wall-clock backstop of a test, which a busy machine does not reach."""
    return 20 * timeout + 10


def brief(value: object, limit: int = 120) -> str:
    text = value if isinstance(value, str) else repr(value)
    text = text if len(text) <= limit else f"{text[:limit]}..."
    return text if text.isprintable() else repr(text)[1:-1]
