"""CPU time and peak memory that Verifier spends on replies built to stall it.

python -m benchmarks.verifier_limits
"""

import time
import tracemalloc

from rl_rewards import Sample, Verifier
from rl_rewards.rewards.verifier.limits import clear_caches
from tests.support.hostile import HOSTILE

QUESTION = "Which?\n(A) 5\n(B) 1201"
REFERENCES = ("1201", "x + 1", "B", "Paris", "yes")  # each kind of answer is looked for differently


def cost(reply: str, reference: str) -> tuple[float, float]:
    """Milliseconds and megabytes, from two runs: tracing slows the code down."""
    samples, verifier = [Sample(QUESTION, reply, reference)], Verifier()
    clear_caches()
    start = time.process_time()
    verifier.score(samples)
    seconds = time.process_time() - start
    clear_caches()
    tracemalloc.start()
    verifier.score(samples)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds * 1e3, peak / 1e6


def main() -> None:
    for name, reply in HOSTILE.items():
        times, peaks = zip(*(cost(reply, reference) for reference in REFERENCES), strict=True)
        print(f"{name:32} {max(times):6.1f} ms {max(peaks):6.1f} MB")


if __name__ == "__main__":
    main()
