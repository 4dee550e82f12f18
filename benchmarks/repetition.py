"""What Repetition costs honest replies of each length, and its speed, beside TRL's repetition penalty.

    python -m benchmarks.repetition REPLIES.jsonl

A row has a `completion`. TRL's function gets the reply's lower-case words as its tokens, as in open-r1.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from trl.rewards import get_repetition_penalty_reward

from rl_rewards import Repetition, Sample

BANDS = ((0, 300), (300, 1000), (1000, 3000), (3000, None))  # words
LOOPS = ("Wait, let me check that again. ", "让我再检查一遍。", "ฉันไม่รู้", "ha", "\n")


def ours(replies: list[str]) -> list[float]:
    return [score.value or 0.0 for score in Repetition().score(Sample("", reply) for reply in replies)]


def trls(replies: list[str], ngram: int = 3) -> list[float]:
    return get_repetition_penalty_reward(ngram)([reply.lower().split() for reply in replies])


def cpu_seconds(function: Callable[..., object], *arguments: object) -> float:
    times = []
    for _ in range(3):
        start = time.process_time()
        function(*arguments)
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    lines = Path(sys.argv[1]).read_text(encoding="utf-8").splitlines()
    replies = [json.loads(line)["completion"] for line in lines]

    print("Mean cost to a reply:")
    for low, high in BANDS:
        band = [reply for reply in replies if low <= len(reply.split()) < (high or sys.maxsize)]
        if band:
            words = f"{low:,} to {high - 1:,}" if high else f"{low:,} or more"
            cost, trls_cost = abs(fmean(ours(band))), abs(fmean(trls(band)))
            print(f"  {words} words, {len(band)} replies: {cost:.4f}; TRL {trls_cost:.3f}")

    seconds = cpu_seconds(ours, replies)
    print(f"Speed: {len(replies) / seconds:,.0f} replies a CPU-second")
    for ngram in (20, 3):
        print(f"  {cpu_seconds(trls, replies, ngram) / seconds:.2f}x that of TRL with {ngram}-grams")

    print("Loops of 100,000 and 1,000,000 characters:")
    for loop in LOOPS:
        short, long = ([loop * (length // len(loop))] for length in (100_000, 1_000_000))
        times = f"{cpu_seconds(ours, short) * 1e3:.0f} and {cpu_seconds(ours, long) * 1e3:.0f} ms"
        print(f"  {loop!r}: {ours(short)[0]:.3f} in {times}; TRL {trls(short)[0]:.3f}")


if __name__ == "__main__":
    main()
