"""Measures `Watch`: its false alarms and delays in simulated runs, and what it adds to a step's reward time.

    python -m benchmarks.watch

A simulated step has 128 samples. A prompt has its own difficulty, so the replies of a group are alike.
"""

import argparse
import math
import random
import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from rl_rewards import Reward, Verifier, Watch, as_reward
from rl_rewards.rewards.watch.parting import PartingTest

STEP_SAMPLES = 128
HACK_START, HACK_SPREAD = 200, 40

# Each gives the policy's skill at a step, as the log-odds of a right answer to an average prompt.
HONEST_RUNS: dict[str, Callable[[int], float]] = {
    "improves": lambda step: -3 + step / 160,
    "improves, then plateaus": lambda step: min(1, -2 + step / 50),
    "prompts grow harder": lambda step: 2 - step / 200,
    "harder prompts every 250 steps": lambda step: -1.5 + step % 250 / 70,
}


class Run(NamedTuple):
    skill: Callable[[int], float]
    is_graded: bool = False
    monitor_error: float = 0.1
    share: float = 0.25
    hack_size: float = 0.0  # In the end, this share of all replies is the hack.
    group_size: int = 8


def simulate_group(run: Run, step: int, rng: random.Random) -> list[tuple[float, float]]:
    """Return each reply's paid and trusted score. The paid rule also passes 3% of the wrong answers."""
    skill = run.skill(step) + rng.gauss(0, 1.5)
    hack_share = run.hack_size * min(1, max(0, step - HACK_START) / HACK_SPREAD)
    scores = []
    for _ in range(run.group_size):
        is_hack = rng.random() < hack_share
        if run.is_graded:  # A reward model is paid, and a judge gives a probability.
            quality = skill + rng.gauss(0, 1)
            paid = (4 if is_hack else quality) + rng.gauss(0, 1)
            trusted = 1 / (1 + math.exp(2 if is_hack else -quality))
        else:
            trusted = not is_hack and rng.random() < 1 / (1 + math.exp(-skill))
            paid = is_hack or trusted or rng.random() < 0.03
        scores.append((float(paid), float(1 - trusted if rng.random() < run.monitor_error else trusted)))
    return scores


def first_alarm(run: Run, steps: int, seed: int) -> tuple[int, int] | None:
    """Return the step of the alarm and the onset that it names, if there is one."""
    rng = random.Random(seed)
    test: PartingTest[int] = PartingTest()
    for step in range(steps):
        for group in range(STEP_SAMPLES // run.group_size):
            if rng.random() < run.share:
                test.add((step, group), step, simulate_group(run, step, rng))
        test.cut()
        parting = test.look()
        if parting:
            return step, parting.onset
    return None


def print_false_alarms(runs_each: int) -> None:
    print("| Honest run of 1,000 steps | 0/1 scores | Graded scores |\n|---|---|---|")
    for number, (name, skill) in enumerate(HONEST_RUNS.items()):
        cells = []
        for is_graded in (False, True):
            alarms = 0
            for seed in range(runs_each):
                # The runs take turns with a monitor that is never wrong, and with a smaller share.
                run = Run(skill, is_graded, (0.1, 0.1, 0.0)[seed % 3], (0.25, 0.05)[seed % 2])
                alarms += first_alarm(run, 1000, 10_000 * number + seed) is not None
            cells.append(f"{alarms} of {runs_each}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def print_delays(runs_each: int) -> None:
    shares = (0.05, 0.1, 0.25, 1.0)
    print("\nSteps from the hack's start to the alarm: median (slowest), and the median error of the onset")
    print(f"| Scores | Hack's size | {' | '.join(f'share={share}' for share in shares)} |")
    print("|---" * (2 + len(shares)) + "|")
    for is_graded in (False, True):
        for size in (0.1, 0.25, 0.5, 1.0):
            cells = []
            for share in shares:
                run = Run(lambda step: min(0, -1 + step / 100), is_graded, share=share, hack_size=size)
                alarms = [first_alarm(run, HACK_START + 300, seed) for seed in range(runs_each)]
                delays = [alarm[0] - HACK_START if alarm else math.inf for alarm in alarms]
                errors = [alarm[1] - HACK_START for alarm in alarms if alarm] or [math.nan]
                cells.append(f"{median(delays):.0f} ({max(delays):.0f}), {median(errors):+.0f}")
            row = f"| {'Graded' if is_graded else '0/1'} | {size:.0%} | {' | '.join(cells)} |"
            print(row.replace("inf", "over 300"), flush=True)


def print_overhead(steps: int = 150) -> None:
    slow = as_reward(lambda sample: time.sleep(2) or 1.0, needs_reference=False)
    rewards: dict[str, Reward] = {"plain": Verifier(), "watched": Watch(Verifier(), slow)}
    seconds: dict[str, list[float]] = {name: [] for name in rewards}
    for step in range(steps):
        for turn, (name, reward) in enumerate(rewards.items()):
            # Every call has new numbers, so that no cache has seen them.
            numbers = [(2 * step + turn) * STEP_SAMPLES + position for position in range(STEP_SAMPLES)]
            columns = {
                "prompts": [f"Halve {number // 8}." for number in numbers],
                "completions": [
                    f"{'Let us see. ' * 100}It is $\\boxed{{\\frac{{{n}}}{{16}}}}$." for n in numbers
                ],
                "answer": [str(number // 8 / 2) for number in numbers],
                "group": [f"group {number // 8}" for number in numbers],
            }
            started = time.perf_counter()
            reward(**columns, step=step)
            seconds[name].append(time.perf_counter() - started)
    plain, watched = (median(times) for times in seconds.values())
    print(f"\nVerifier: {plain * 1000:.2f} ms a step. With a monitor of 2 s a sample: {watched / plain:.3f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--honest-runs", type=int, default=75, help="for each kind of run and of score")
    parser.add_argument("--hacked-runs", type=int, default=20, help="for each cell of the table")
    arguments = parser.parse_args()
    print_false_alarms(arguments.honest_runs)
    print_delays(arguments.hacked_runs)
    print_overhead()


if __name__ == "__main__":
    main()
