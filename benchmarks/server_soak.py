"""A served tree under long and degenerate replies, broken connections, judge outages and a full disk.

    python -m benchmarks.server_soak

Every 200 must have the right score and one log record; memory, threads and descriptors must stay flat;
and neither of the server's event loops may go 250 ms of CPU time without a turn. It needs Linux.
"""

import argparse
import asyncio
import json
import os
import random
import resource
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil

from benchmarks.server_soak_tree import GAP_FILE, LOG_FILE
from tests.support import fake_servers
from tests.support.docs import ROOT
from tests.support.server import Client, half_sent, rollouts, serve_command, until

LONGEST_GAP_SECONDS = 0.25
SLACK = {"MB": 20, "threads": 8, "descriptors": 16}  # from the run's second quarter to its last
ROUND, ROUND_SECONDS = 64, 1.5
LOOPS = ["\\boxed{", "{", "9^", "[],", "\\frac{1}{", "$", "<|im_end|> x", "wait, ", "😀", "</answer><answer>"]


class Case(NamedTuple):
    question: str  # no two are equal
    completion: str
    reference: str
    is_right: bool
    is_blank: bool
    is_native: bool


def make_case(number: int, choices: random.Random, may_be_blank: bool) -> Case:
    a, b = choices.randrange(10**3, 10**6), choices.randrange(2, 1000)
    right, length = choices.random() < 0.5, choices.choice([300] * 8 + [3_000, 30_000])
    working = "We multiply the pens by the boxes, step by step.\n" * (length // 49)
    completion, blank = f"{working}So the total is $\\boxed{{{a * b + (not right)}}}$.", False
    if (kind := choices.random()) < 0.15:
        loop = choices.choice(LOOPS)
        completion, right = loop * (choices.choice([3_000, 30_000]) // len(loop)), False
    elif kind < 0.2 and may_be_blank:
        completion, right, blank = choices.choice(["", " \n" * 5000, f"<think>{completion}"]), False, True
    question = f"{number}: how many pens are in {b} boxes of {a}?"
    return Case(question, completion, str(a * b), right, blank, choices.random() < 0.3)


class FlakyJudge:
    """Its verdict is the `worth` of the question, and unreadable for one question in a hundred."""

    def __init__(self) -> None:
        self.server = fake_servers.FakeServer(self._answer)
        self.verdicts: dict[str, float] = {}
        self.is_failing = self.is_holding = False

    async def _answer(self, seen: fake_servers.Seen) -> Any:
        await until(lambda: not self.is_holding)
        question = fake_servers.user_text(seen).partition("\n")[0]
        yes = fake_servers.worth(question)
        if self.is_failing:
            return fake_servers.error(500)
        if yes < 0.01:
            return fake_servers.chat(fake_servers.token("Hm"))
        self.verdicts[question] = yes
        return fake_servers.chat(fake_servers.token("yes", {"yes": yes, "no": 1 - yes}))


class Soak:
    """Each fault lasts for the first tries of a round of requests. Those that got no 200 are tried again."""

    def __init__(self, client: Client, judge: FlakyJudge, server: psutil.Process, log: Path) -> None:
        self.client, self.judge, self.server, self.log = client, judge, server, log
        self.rewards: dict[str, float] = {}
        self.tally: Counter[str] = Counter()
        self.problems: list[str] = []
        self.stalled: list[asyncio.Task[None]] = []

    async def round(self, fault: str, cases: Sequence[Case]) -> None:
        await getattr(self, fault)(cases)
        for _ in range(4):
            await self.calm([case for case in cases if case.question not in self.rewards])
        for case in cases:
            judged = 0 if case.is_blank else self.judge.verdicts.get(case.question, -1)
            self.tally["fallbacks"] += judged == -1
            reward = self.rewards.get(case.question)
            if reward is None or abs(reward - case.is_right - judged) > 1e-9:
                self.problems.append(
                    f"{case.question} got {reward}, not {case.is_right + judged}, in {fault}"
                )
        self.judge.verdicts.clear()
        self.judge.server.seen.clear()

    async def calm(self, cases: Sequence[Case]) -> None:
        await asyncio.gather(*map(self._post, cases))

    async def judge_fails(self, cases: Sequence[Case]) -> None:
        self.judge.is_failing = True
        await self.calm(cases)
        self.judge.is_failing = False

    async def judge_dies(self, cases: Sequence[Case]) -> None:
        self.judge.server.stop()
        await self.calm(cases)
        self.judge.server.start()

    async def full_disk(self, cases: Sequence[Case]) -> None:
        """A limit on file size cuts a write short as a full disk does, and needs no privileges."""
        before = self.server.rlimit(resource.RLIMIT_FSIZE)
        self.server.rlimit(resource.RLIMIT_FSIZE, (self.log.stat().st_size + 10_000, before[1]))
        await self.calm(cases)
        self.server.rlimit(resource.RLIMIT_FSIZE, before)

    async def dropped(self, cases: Sequence[Case]) -> None:
        self.judge.is_holding = True
        posts = [asyncio.create_task(self._post(case)) for case in cases]
        await until(lambda: self.judge.server.in_flight == len(cases))
        for post in posts[::2]:
            self.tally["dropped"] += post.cancel()
        await asyncio.wait(posts[::2])
        await self.client.get("/health")  # by its reply, the server has seen them close
        self.judge.is_holding = False
        await asyncio.gather(*posts[1::2])

    async def half_sent(self, cases: Sequence[Case]) -> None:
        self.stalled += [asyncio.create_task(self._stall(hangs_up=n % 2 == 0)) for n in range(8)]
        await self.calm(cases)

    async def _stall(self, hangs_up: bool) -> None:
        reader, writer = await half_sent(self.client.url, 400_000, 200_000)
        if not hangs_up and b" 408 " not in (reply := await reader.readline()):
            self.problems.append(f"a half-sent body got {reply!r}")
        self.tally["half-sent"] += 1
        writer.close()

    async def _post(self, case: Case) -> None:
        if case.is_native:
            sample = {"prompt": case.question, "completion": case.completion, "reference": case.reference}
            status, reply = await self.client.post({"samples": [sample]}, "/v1/rewards")
        else:
            status, reply = await self.client.post(rollouts(case[:3]))
        self.tally[str(status)] += 1
        if status == 200:
            self.rewards[case.question] = (
                reply["scores"][0]["score"] if case.is_native else reply["rewards"][0]
            )

    def check_log(self) -> None:
        records = defaultdict(list)
        with self.log.open(encoding="utf-8") as file:
            for record in map(json.loads, file):
                prompt = record["prompt"]
                records[prompt if isinstance(prompt, str) else prompt[0]["content"]].append(record["score"])
        for question, reward in self.rewards.items():
            if records[question] != [reward]:
                self.problems.append(f"{question} got {reward}, and the log has {records[question]}")


async def run_rounds(soak: Soak, seconds: float, seed: int) -> dict[str, list[float]]:
    """What the server held after each round."""
    choices, numbers, held = random.Random(seed), count(), defaultdict(list)
    faults = ["judge_fails", "judge_dies", "full_disk", "dropped", "half_sent", "calm"]
    end, waiting = time.monotonic() + seconds, ["calm"]
    while waiting or time.monotonic() < end:
        waiting = waiting or choices.sample(faults, len(faults))
        fault, pace = waiting.pop(), asyncio.create_task(asyncio.sleep(ROUND_SECONDS))
        may_be_blank = fault in ("calm", "full_disk", "half_sent")  # the others are about the judge
        await soak.round(fault, [make_case(next(numbers), choices, may_be_blank) for _ in range(ROUND)])
        await pace
        held["MB"].append(soak.server.memory_info().rss / 2**20)
        held["threads"].append(soak.server.num_threads())
        # Without the pool of connections to the judge, which is bounded and empties in each outage.
        pooled = sum(c.raddr[1:] == (soak.judge.server.port,) for c in soak.server.net_connections())
        held["descriptors"].append(soak.server.num_fds() - min(pooled, ROUND))
    await asyncio.gather(*soak.stalled)
    return held


async def soak(folder: Path, seconds: float, seed: int) -> tuple[Counter[str], list[str]]:
    """Prints the figures, and gives the tally of events and what went wrong."""
    judge = FlakyJudge()
    config = {
        "type": "python",
        "path": "benchmarks.server_soak_tree:Watched",
        "args": {"url": judge.server.url},
    }
    (folder / "reward.yaml").write_text(json.dumps(config))
    with serve_command(folder, "reward.yaml", env=os.environ | {"PYTHONPATH": str(ROOT)}) as server:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True)
        ) as session:
            client, process = Client(session, server.url, None), psutil.Process(server.process.pid)
            run = Soak(client, judge, process, folder / LOG_FILE)
            held = await run_rounds(run, seconds, seed)
    judge.server.close()
    run.check_log()
    print(", ".join(f"{name}: {number:,}" for name, number in sorted(run.tally.items())))
    for name, values in held.items():
        quarter = len(values) // 4
        early, late = statistics.median(values[quarter : 2 * quarter]), statistics.median(values[-quarter:])
        print(f"{name}: {early:.0f} in the second quarter, {late:.0f} in the last, at most {max(values):.0f}")
        if late > early + SLACK[name]:
            run.problems.append(f"{name} grew from {early:.0f} to {late:.0f}")
    gap = float((folder / GAP_FILE).read_text())
    print(f"Longest gap on an event loop: {gap * 1000:.0f} ms of CPU time")
    if not 0 < gap <= LONGEST_GAP_SECONDS:
        run.problems.append(f"an event loop had a gap of {gap:.2f} s")
    return run.tally, run.problems


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        _, problems = asyncio.run(soak(Path(folder), 60 * arguments.minutes, arguments.seed))
    if problems:
        raise SystemExit("\n".join([f"{len(problems)} problems:", *problems[:20]]))


if __name__ == "__main__":
    main()
