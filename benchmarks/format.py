"""The CPU time of `Format().score` in this checkout, as a multiple of the time in another one.

    python -m benchmarks.format OTHER_CHECKOUT

Each line of the table runs in two fresh processes, one for each checkout. The processes take turns, so both
meet the same load. Every call gets new samples, so no reading is cached.
"""

import argparse
import dataclasses
import gc
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

THIS_CHECKOUT = Path(__file__).resolve().parent.parent

BATCH_SIZES = {300: 512, 3_000: 256, 30_000: 64}  # The keys are the lengths of the replies in characters.
SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "answer": {"answer": True},
    "pattern": {"pattern": r"</think>.*<answer>.+</answer>\s*$"},
}
PREFILLS = (None, "", "<think>")
SHAPES = {
    "think": "<think>\n{thought}\n</think>\n\n{reply}",
    "answer": "<think>\n{thought}\n</think>\n\n{reply} <answer>42</answer>",
    "no tags": "{thought}\n\n{reply}",
}
PROSE = (
    "First we work out how many pens each of the {a} boxes holds.",
    "Wait, let me check that again, because the question asks for the total.",
    "That gives {a} times {b}, and then we take away the ones that were sold.",
    "Alternatively, maybe it is simpler to think of it as a rate.\n\n",
    "So the remaining amount is {b}, which agrees with the earlier estimate.",
)
MATHEMATICS = (
    "Since $0 < x_{{{a}}} < {b}$, the function is increasing on $[{a}, {b}]$.",
    "\\[\n\\frac{{{a}}}{{n + 1}} < \\sqrt[3]{{{b}}} \\leq \\left[ a_n \\right]\n\\]\n",
    "Let $f(x) = x^2 - {a}x + {b}$, so that $|f(x)| < \\epsilon$ for all $x > {a}$.",
    "Then \\( \\sum_{{k=1}}^{{{a}}} k = {b} \\), and we check the other case in the same way.\n\n",
)
TEXTS = {"prose": PROSE, "maths": MATHEMATICS}


class Case(NamedTuple):
    settings: str
    shape: str
    text: str
    length: int
    as_message: bool
    prefill: str | None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout", type=Path, help="the folder that holds the other rl_rewards package")
    parser.add_argument("--repeats", type=int, default=15, help="calls for each case; the fastest counts")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        time_calls(arguments.checkout)
        return
    if not (arguments.checkout / "rl_rewards").is_dir():
        parser.error(f"{arguments.checkout} has no rl_rewards folder")

    variants = list(itertools.product((False, True), PREFILLS))
    print(f"{'':33}{'string, with prefill':27}{'message, with prefill':27}other checkout")
    print(f"{'':33}" + "".join(f"{prefill!r:9}" for _, prefill in variants) + "µs a sample")
    for settings in arguments.settings:
        ratios = []
        for shape, text, length in itertools.product(SHAPES, TEXTS, BATCH_SIZES):
            cases = [Case(settings, shape, text, length, *variant) for variant in variants]
            times = compare(cases, arguments.checkout.resolve(), arguments.repeats)
            line_ratios = [this / other for this, other in times]
            cells = "".join(f"{ratio:<9.2f}" for ratio in line_ratios)
            _, other_seconds = times[0]
            print(f"{settings:9}{shape:9}{text:7}{length:<8}{cells}{other_seconds * 1e6:.1f}", flush=True)
            ratios += line_ratios
        print(f"{settings}: the median is {statistics.median(ratios):.2f}, the highest {max(ratios):.2f}\n")


def compare(cases: list[Case], other_checkout: Path, repeats: int) -> list[tuple[float, float]]:
    """Return each case's CPU seconds a sample, in this checkout and in the other one."""
    with ExitStack() as stack:
        this, other = (stack.enter_context(start_worker(path)) for path in (THIS_CHECKOUT, other_checkout))
        times = []
        for case in cases:
            this_times, other_times = [], []
            for _ in range(repeats):
                this_seconds, this_verdicts = ask(this, case)
                other_seconds, other_verdicts = ask(other, case)
                if this_verdicts != other_verdicts:
                    raise SystemExit(f"The checkouts disagree on {case}: {this_verdicts}, {other_verdicts}")
                this_times.append(this_seconds)
                other_times.append(other_seconds)
            times.append((min(this_times), min(other_times)))
        return times


def start_worker(checkout: Path) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, __file__, str(checkout), "--worker"],
        env={**os.environ, "PYTHONPATH": str(checkout)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def ask(worker: subprocess.Popen[str], case: Case) -> list[Any]:
    print(json.dumps(case), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def time_calls(checkout: Path) -> None:
    """For each case on standard input, print the CPU seconds a sample and the distinct verdicts."""
    import rl_rewards  # Only a worker has the right checkout on its path.

    if not Path(rl_rewards.__file__).is_relative_to(checkout):
        raise SystemExit(f"rl_rewards was imported from {rl_rewards.__file__}, not from {checkout}.")
    has_prefill = "prefill" in {field.name for field in dataclasses.fields(rl_rewards.Format)}
    for line, requests in itertools.groupby(sys.stdin):
        case = Case(*json.loads(line))
        settings = dict(SETTINGS[case.settings])
        if has_prefill:
            settings["prefill"] = case.prefill
        reward = rl_rewards.Format(**settings)
        completions = make_completions(case)
        for _ in requests:
            samples = [rl_rewards.Sample("What is 6 * 7?", completion) for completion in completions]
            gc.collect(1)
            started = time.process_time()
            scores = reward.score(samples)
            seconds = time.process_time() - started
            verdicts = sorted({(score.value, score.reason) for score in scores})
            print(json.dumps([seconds / len(samples), verdicts]), flush=True)


def make_completions(case: Case) -> list[Any]:
    choices = random.Random(0)
    sentences = [
        sentence.format(a=choices.randrange(1000), b=choices.randrange(1000))
        for sentence in TEXTS[case.text] * 50
    ]

    def write(length: int) -> str:
        return " ".join(choices.choices(sentences, k=length // 40))[:length]

    completions = []
    for _ in range(BATCH_SIZES[case.length]):
        text = SHAPES[case.shape].format(thought=write(case.length * 4 // 5), reply=write(case.length // 5))
        text = text.removeprefix(case.prefill or "")  # The template has written the opening tag.
        completions.append([{"role": "assistant", "content": text}] if case.as_message else text)
    return completions


if __name__ == "__main__":
    main()
