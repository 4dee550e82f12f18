"""ShortAnswer beside verl's Search-R1 reward and SQuAD's F1: speed, agreement, and what a hedge is paid.

    python -m benchmarks.short_answer [ROWS.jsonl]

ROWS has `question` and a list `answer`, as NQ-open does. Without it the questions are made up.
Run it in the environment that `scripts/integration.sh trainers` builds, which has both peers.
"""

import contextlib
import io
import json
import math
import random
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

from transformers.data.metrics.squad_metrics import compute_f1
from verl.utils.reward_score.search_r1_like_qa_em import compute_score, extract_solution

from rl_rewards import Sample, ShortAnswer
from rl_rewards.rewards.verifier.limits import clear_caches
from tests.support.short_answers import questions

GROUP_SIZE = 5  # as in Search-R1
LAYOUT = "<think>I have found what I need.</think>\n<answer> {} </answer>"
REWARDS = {partial: ShortAnswer(partial) for partial in (False, True)}

Cases = Sequence[tuple[list[str], str]]  # Each is a question's aliases and a reply.


def answers_to_rows(path: Path) -> list[tuple[list[str], str]]:
    """Give each question right answers, parts of one, and other questions' answers."""
    rng = random.Random(0)
    rows = [json.loads(line)["answer"] for line in path.read_text(encoding="utf-8").splitlines()]
    cases = []
    for aliases in rows:
        for _ in range(GROUP_SIZE):
            right, other = rng.choice(aliases), rng.choice(rows)[0]
            cases.append((aliases, rng.choice((right, right.lower(), right.split()[-1], other, other))))
    return cases


def ours(cases: Cases, partial: bool) -> list[float]:
    clear_caches()
    samples = [Sample("Who?", reply, {"target": aliases}) for aliases, reply in cases]
    return [score.value or 0.0 for score in REWARDS[partial].score(samples)]


def theirs(cases: Cases, partial: bool) -> list[float]:
    if partial:
        answers = [(aliases, extract_solution(reply)) for aliases, reply in cases]
        return [max(compute_f1(alias, answer) for alias in aliases) for aliases, answer in answers]
    with contextlib.redirect_stdout(io.StringIO()):  # verl prints one sample in 64.
        return [compute_score(reply, {"target": aliases}) for aliases, reply in cases]


def speed(score: Callable[[Cases, bool], list[float]], cases: Cases, partial: bool) -> float:
    """Return the samples scored in a CPU-second, in batches the size of a training step."""
    times = []
    for _ in range(5):
        start = time.process_time()
        for first in range(0, len(cases), 512):
            score(cases[first : first + 512], partial)
        times.append(time.process_time() - start)
    return len(cases) / min(times)


def main() -> None:
    answers = answers_to_rows(Path(sys.argv[1])) if sys.argv[1:] else list(questions(2000, GROUP_SIZE))
    cases = [(aliases, LAYOUT.format(answer)) for aliases, answer in answers]
    for name, partial in (("Exact match, beside verl", False), ("F1, beside SQuAD's", True)):
        agreed = sum(map(math.isclose, ours(cases, partial), theirs(cases, partial)))
        our_speed, their_speed = speed(ours, cases, partial), speed(theirs, cases, partial)
        print(
            f"{name}: {our_speed:,.0f} against {their_speed:,.0f} samples a CPU-second, "
            f"{our_speed / their_speed:.2f}x; {agreed:,} of {len(cases):,} scores agree"
        )

    hedges = [(aliases, LAYOUT.format(f"{aliases[0]} or Quillhaven")) for aliases, _ in answers[::GROUP_SIZE]]
    print(f"Mean F1 of a hedge: {fmean(ours(hedges, True)):.3f} against {fmean(theirs(hedges, True)):.3f}")


if __name__ == "__main__":
    main()
