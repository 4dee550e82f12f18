"""ReasoningGym beside the library's scorers called in process, in CPU time, the sandbox's included.

python -m benchmarks.reasoning_gym_speed

Each row has a group of eight replies: its own answer four times, and four other rows' answers. NeMo Gym
builds a task's scorer for each reply. A careful caller builds it once.
"""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import reasoning_gym
from reasoning_gym.utils import extract_answer

from rl_rewards import ReasoningGym, Sample
from rl_rewards.rewards.reasoning_gym.tasks import reviewed_tasks
from tests.support.puzzles import TASKS, right_answer, rows_of

ROWS_A_TASK = 5
WORKING = "Let me work through this step by step. " * 50


def cpu_seconds() -> float:
    children = psutil.Process().children(recursive=True)
    # This is the id of a process's CPU clock, which is far finer than the ticks that psutil reports.
    return time.process_time() + sum(time.clock_gettime(~child.pid << 3 | 2) for child in children)


def timed(
    score: Callable[[Sequence[Sample]], list[Any]], samples: Sequence[Sample]
) -> tuple[float, list[Any]]:
    """Return the microseconds a sample, and the scores."""
    start = cpu_seconds()
    overhead = cpu_seconds() - start
    start = cpu_seconds()
    scores = score(samples)
    return (cpu_seconds() - start - overhead) / len(samples) * 1e6, scores


def library_scores(scorer_for: Callable[[str], Any], samples: Sequence[Sample]) -> list[float]:
    scores = []
    for sample in samples:
        try:
            scorer = scorer_for(sample.info["metadata"]["source_dataset"])
            scores.append(scorer(extract_answer(sample.completion), sample.info))
        except Exception:
            scores.append(0.0)
    return scores


def samples_for(tasks: Sequence[str]) -> list[Sample]:
    samples = []
    for task in tasks:
        rows = rows_of(task, ROWS_A_TASK)
        answers = [right_answer(row) for row in rows]
        for row, right in zip(rows, answers, strict=True):
            for answer in (*answers, right, right, right):
                reply = f"{WORKING}<answer>{answer}</answer>"
                samples.append(Sample(row["question"], reply, row["answer"], info=row))
    return samples


def main() -> None:
    exact = [task for task in TASKS if reviewed_tasks()[task].is_exact]
    built_once = functools.cache(reasoning_gym.get_score_answer_fn)
    with ReasoningGym(workers=1) as reward:
        for name, tasks in (("all tasks", TASKS), ("tasks that compare text", exact)):
            # Both load their scorers, and fill SymPy's cache.
            reward.score(samples_for(tasks))
            library_scores(built_once, samples_for(tasks))

            samples = samples_for(tasks)
            ours, scores = timed(reward.score, samples)
            once, marks = timed(functools.partial(library_scores, built_once), samples)
            # One reply a task gives the mean cost, since every task has as many replies.
            each, _ = timed(
                functools.partial(library_scores, reasoning_gym.get_score_answer_fn),
                samples[:: 8 * ROWS_A_TASK],
            )
            pairs = zip(samples, scores, marks, strict=True)
            differing = [
                s.info["metadata"]["source_dataset"] for s, a, b in pairs if (a.value == 1) != (b == 1)
            ]
            print(
                f"{name} ({len(tasks)}): {ours:,.0f} µs a sample. "
                f"The library takes {once / ours:.2f}x that with scorers built once, "
                f"and {each / ours:.1f}x with one built for each reply. "
                f"{len(samples) - len(differing):,} of {len(samples):,} verdicts agree.",
                *sorted(set(differing)),
            )


if __name__ == "__main__":
    main()
