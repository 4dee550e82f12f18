"""What Verifier must not pay for in reasoning traces: a cut-off thought, or another problem's answer.

    python -m benchmarks.verifier_traces TRACES.jsonl

A row has `prompt`, `reference`, and a `completion` whose opening <think> came from the chat template.
"""

import random
import sys
from pathlib import Path

from benchmarks.verifier import read_rows
from rl_rewards import Sample, Verifier

TRIES = 5  # of each kind, for each row


def main() -> None:
    rows, rng = read_rows(Path(sys.argv[1])), random.Random(0)
    references = [row["reference"] for row in rows]
    cut, swapped = [], []
    for row in rows:
        prompt, trace, reference = row["prompt"], row["completion"], row["reference"]
        prefill = "<think>" if (end := trace.find("</think>")) >= TRIES else ""
        ends = [end, *rng.sample(range(end), TRIES - 1)] if prefill else []
        cut += [Sample(prompt, trace[:at], reference, prefill=prefill) for at in ends]
        others = rng.sample([other for other in references if other != reference], TRIES)
        swapped += [Sample(prompt, trace, other, prefill=prefill) for other in others]
    for name, samples in (("Cut inside the thinking", cut), ("Against another row's reference", swapped)):
        paid = [score.reason for score in Verifier().score(samples) if score.value]
        print(f"{name}: {len(paid)} of {len(samples):,} paid", *paid, sep="\n  ")


if __name__ == "__main__":
    main()
