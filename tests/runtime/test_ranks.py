"""Two real processes, joined by gloo as a trainer's ranks are. This file is also their script."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from rl_rewards import (
    Normalize,
    RemoteReward,
    Reward,
    RewardError,
    Sample,
    Score,
    Sum,
    Tolerate,
    Traits,
    Verifier,
    Watch,
    as_reward,
)
from tests.support.commands import environment, free_port
from tests.support.policy import Trainer
from tests.support.rewards import Best, Rank, Resource, Slow, number, samples, values, wait_until
from tests.support.server import serve_command
from tests.support.watch import HACK_STEP, Recorder, mentions, step_of_run

pytestmark = pytest.mark.slow

NUMBERS = ["1", "2", "4", "9", "0", "5", "5", "7"]


def two_parts(rank):
    """The parts finish in one order on rank 0 and in the other on rank 1."""
    plain = Slow(lambda sample: float(sample.completion), seconds=0.3 * rank)
    squared = Slow(lambda sample: float(sample.completion) ** 2, seconds=0.3 * (1 - rank))
    return Sum({"plain": Normalize(plain), "squared": Normalize(squared)}, {"squared": 10})


class OnlyPositive(Reward):
    """A user's filter that declares nothing."""

    def __init__(self, reward):
        self.reward = reward

    async def evaluate(self, batch):
        scores = iter(await self.reward.ascore([s for s in batch if float(s.completion) > 0]))
        return [next(scores) if float(s.completion) > 0 else -9 for s in batch]


class MeanOfFacts(Reward):
    scope = "group"

    async def evaluate(self, batch):
        return [np.mean([10 * sample.environment.size + sample.truncated for sample in batch])] * len(batch)


def deep_call():
    value = []
    for _ in range(500):
        value = [value]
    return [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": value}}]}]


def scenarios(rank):
    def call(reward, prompts, completions, cut, **columns):
        mine = slice(cut) if rank == 0 else slice(cut, None)
        try:
            return reward(prompts=list(prompts)[mine], completions=completions[mine], **columns)
        except RewardError as error:
            return str(error)

    if rank == 0:
        yield "alone", values(Normalize(number, scale=False), samples("1", "3"))
        yield "plain call alone", number(prompts=["p"], completions=["1"])
    yield "halves", call(Normalize(number), "aaaa", NUMBERS[:4], 2)
    yield "two parts", call(two_parts(rank), "aaaa", NUMBERS[:4], 2)
    yield "neighbours", call(Normalize(number, group_size=4), "a" * 8, NUMBERS, 3)
    yield "no samples", call(Normalize(number), "aaaa", NUMBERS[:4], 4)
    yield "failure", call(Normalize(number), "aa", ["1", "boom"], 1)
    strict = Sum([Normalize(number), Normalize(Tolerate(number, max_rate=0)), Normalize(number)])
    yield "early error", call(strict, "aa", ["1", "boom"], 1)
    yield "bad input", call(Normalize(number), "aa", ["1", None], 1)
    yield "user's two parts", call(Best(list(two_parts(rank).parts.values())), "aaaa", NUMBERS[:4], 2)
    ranked = Rank(number)
    locks = [threading.Lock()] * 4  # a column that cannot be sent
    yield "ranked", call(ranked, "abababab", NUMBERS, 4, environment=locks, answer=[{"x", "y", "z"}] * 4)
    yield "groups seen", ranked.groups
    yield "ranked failure", call(Rank(number), "aa", ["1", "boom"], 1)
    crossed = Sum({name: Rank(number) for name in ("ab", "ba")[rank]})
    yield "crossed", call(crossed, "aa", ["1", "2"], 1)
    yield "unsendable", call(Rank(number), "aa", ["1", "2"], 1, group=[0], answer=[threading.Lock()])
    declared = Rank(number)
    declared.traits = Traits(row_columns=["environment"])
    yield "declared column", call(declared, "aa", ["1", "2"], 1, environment=[threading.Lock()])
    yield "filtered on one rank", call(OnlyPositive(Normalize(number)), "aaaa", ["1", "2", "-3", "-4"], 2)
    yield (
        "filtered by group",
        call(OnlyPositive(Normalize(number, scale=False)), "abab", ["1", "-2", "3", "-4"], 2),
    )
    yield "no start", call(Sum([Normalize(number), Resource([], broken=rank == 1)]), "aa", ["1", "2"], 1)
    two_functions = Trainer(None, reward_funcs=[len, len]).log_metric
    yield "masked", call(Tolerate(number), "aaa", ["1", "3", "boom"], 2, log_metric=two_functions)
    in_pairs = Trainer(None, num_generations=2).log_metric
    yield (
        "trainer's groups",
        call(Normalize(number, scale=False), "abcdef", NUMBERS[:6], 3, log_metric=in_pairs),
    )
    in_sixes = Trainer(None, num_generations=6).log_metric
    room = SimpleNamespace(state_attributes=["size"], size=rank, lock=threading.Lock())
    columns = {"log_metric": in_sixes, "environments": [room] * 3, "truncated": [bool(rank)] * 3}
    yield "facts", call(MeanOfFacts(), "abcdef", [deep_call()] * 6, 3, **columns)
    metrics = {}
    mine = as_reward(lambda sample: Score(1, parts={f"of {sample.completion}": Score(2)}), name="mine")
    call(mine, "aa", ["0", "1"], 1, log_metric=metrics.__setitem__)
    yield "part keys", [key for key in metrics if "/parts/" in key]
    yield "half skipped", call(number, "aa", ["1", "skip"], 1, log_metric=metrics.__setitem__)
    call(number, "aabbbb", ["1", "1", "1", "1", "2", "2"], 4, log_metric=metrics.__setitem__)
    yield "flat groups", metrics["rewards/number/rate/flat_groups"]
    if rank == 0:
        yield "rank gone", call(Normalize(number), "aa", ["1", "2"], 1)


def launch(folder, mode, **variables):
    variables |= {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, __file__, mode]
    ranks = [subprocess.Popen(command, cwd=folder, env=environment(RANK=rank, **variables)) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("ranks"), "scenarios")


def test_the_trainers_groups_run_across_ranks_whatever_the_prompts(ranks):
    assert [rank["trainer's groups"] for rank in ranks] == [[-0.5, 0.5, -2.5], [2.5, -2.5, 2.5]]


def test_a_samples_facts_reach_the_rank_that_scores_its_group(ranks):
    assert [rank["facts"] for rank in ranks] == [[5.5] * 3] * 2


def standardized(numbers):
    numbers = np.array(numbers, dtype=float)
    return (numbers - numbers.mean()) / numbers.std(ddof=1)


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        ("halves", standardized(NUMBERS[:4])),
        ("no samples", standardized(NUMBERS[:4])),
        ("two parts", standardized([1, 2, 4, 9]) + 10 * standardized([1, 4, 16, 81])),
        ("user's two parts", np.maximum(standardized([1, 2, 4, 9]), standardized([1, 4, 16, 81]))),
        ("filtered by group", [-1, -9, 1, -9]),
        ("masked", [1, 3, 2]),
        ("ranked", [1, 0, 2, 3, 0, 1, 3, 2]),
        ("neighbours", [*standardized(NUMBERS[:4]), *standardized(NUMBERS[4:])]),
    ],
)
def test_split_groups_get_the_one_process_values(ranks, scenario, expected):
    assert ranks[0][scenario] + ranks[1][scenario] == pytest.approx(list(expected))


@pytest.mark.parametrize(
    ("scenario", "cause"),
    [
        ("failure", "boom"),
        ("early error", "max_rate"),
        ("bad input", "must be a string"),
        ("unsendable", "cannot be sent"),
        ("declared column", "reads the column 'environment'"),
        ("no start", "no such model"),
    ],
)
def test_an_error_on_one_rank_stops_both_with_its_cause(ranks, scenario, cause):
    assert ranks[0][scenario].startswith("rank 1 stopped")
    assert all(cause in rank[scenario] for rank in ranks)


def test_a_filter_that_keeps_one_ranks_share_of_a_group_is_refused_on_both(ranks):
    assert all("passed on only some" in rank["filtered on one rank"] for rank in ranks)


def test_each_split_group_is_scored_once_and_the_ranks_share_the_work(ranks):
    assert [rank["groups seen"] for rank in ranks] == [[NUMBERS[::2]], [NUMBERS[1::2]]]
    assert all("failed on 1 of 1" in rank["ranked failure"] for rank in ranks)


def test_ranks_that_call_in_different_orders_do_not_swap_scores(ranks):
    assert all("out of step" in rank["crossed"] for rank in ranks)


def test_every_rank_logs_the_parts_that_any_rank_saw(ranks):
    assert [rank["part keys"] for rank in ranks] == [
        ["rewards/mine/parts/of 0", "rewards/mine/parts/of 1"]
    ] * 2


def test_scoring_on_rank_zero_alone_returns(ranks):
    assert (ranks[0]["alone"], ranks[0]["plain call alone"]) == ([-1, 1], [1])


def test_checks_and_metrics_see_whole_groups(ranks):
    assert all("skipped only part" in rank["half skipped"] for rank in ranks)
    assert [rank["flat groups"] for rank in ranks] == [0.5, 0.5]


def test_a_rank_that_has_died_is_an_error(ranks):
    assert "lost the other ranks" in ranks[0]["rank gone"]


def test_a_rank_that_never_calls_is_an_error_after_the_timeout(tmp_path):
    assert (
        "RL_REWARDS_RANK_TIMEOUT" in launch(tmp_path, "one_absent", RL_REWARDS_RANK_TIMEOUT="2")[0]["absent"]
    )


def one_absent(rank):
    if rank == 0:
        with pytest.raises(RewardError) as raised:
            Normalize(number)(prompts=["p"], completions=["1"])
        yield "absent", str(raised.value)
    while rank == 1 and not Path("0.json").exists():
        time.sleep(0.1)


def test_a_served_group_reward_gets_whole_groups_or_is_refused(tmp_path):
    (tmp_path / "reward.yaml").write_text("{type: normalize, reward: verifier, scale: false}")
    with (
        serve_command(tmp_path, "reward.yaml") as plain,
        serve_command(tmp_path, "reward.yaml", "--group-size=4") as gathering,
    ):
        ranks = launch(tmp_path, "served", PLAIN=plain.url, GATHERING=gathering.url)
    for rank in ranks:
        assert "trainer's 2 ranks" in rank["trainer"] and "--group-size" in rank["trainer"]
        assert "trainer's 2 ranks" in rank["plain call"]
    for scenario in ("gathered by the server", "gathered here"):
        assert [rank[scenario] for rank in ranks] == [[0.75, -0.25], [-0.25, -0.25]]
    assert [rank["alone"] for rank in ranks] == [[0.5, -0.5], [0, 0]]


class WholeGroups(Reward):
    scope = "group"

    def __init__(self, reward):
        self.reward = reward

    async def evaluate(self, batch):
        return await self.reward.ascore(batch)


def served(rank):
    replies = [["4", "5"], ["6", "7"]][rank]
    in_fours = Trainer(None, num_generations=4).log_metric

    def call(reward, **columns):
        try:
            return reward(prompts=["2 + 2?"] * 2, completions=replies, answer=["4"] * 2, **columns)
        except RewardError as error:
            return str(error)

    plain, gathering = (RemoteReward(os.environ[name], "native") for name in ("PLAIN", "GATHERING"))
    yield "trainer", call(Tolerate(plain, fallback=0), log_metric=in_fours)
    yield "plain call", call(plain)
    yield "gathered by the server", call(gathering, log_metric=in_fours)
    yield "gathered here", call(WholeGroups(plain), log_metric=in_fours)
    yield "alone", values(plain, [Sample("2 + 2?", reply, "4") for reply in replies])


def test_a_watch_raises_one_alarm_and_stops_every_rank_at_the_same_call(tmp_path):
    first, second = launch(tmp_path, "watched")
    assert first["stopped at"] == second["stopped at"] > HACK_STEP
    assert first["error"] == second["error"] and "began to part from its monitor at step" in first["error"]
    assert first["metrics"] == second["metrics"] and first["metrics"]["alarm"] == 1
    # Each split group counts once. One of the last step counts only if it was scored before the exchange.
    assert 8 * (first["stopped at"] - 1) <= first["metrics"]["groups"] <= 8 * first["stopped at"]
    assert (first["group sizes"], second["group sizes"]) == ([4] * 8, [])


def watched(rank):
    """Each rank holds half of every group."""

    def call(watch, step):
        logged = {}
        columns = {name: values[rank::2] for name, values in step_of_run(step).items() if name != "step"}
        watch(**columns, step=step, lock=[threading.Lock()] * 16, log_metric=logged.__setitem__)
        wait_until(lambda: not watch.metrics["waiting"])
        return {name: logged[f"rewards/mentions/watch/{name}"] for name in ("alarm", "groups", "agreement")}

    watch = Watch(mentions, Verifier(), share=1, stop=True)
    try:
        for step in range(60):
            yield "metrics", call(watch, step)
    except RewardError as error:
        yield from {"stopped at": step, "error": str(error)}.items()

    monitor = Recorder("group")
    call(Watch(mentions, monitor, share=1), step=0)
    yield "group sizes", [len(batch) for batch in monitor.batches]


def test_destroying_the_process_group_ends_the_threads_of_ours(tmp_path):
    for rank in launch(tmp_path, "destroyed"):
        assert rank["before"] and rank["after"] == []


def destroyed(rank):
    def gloo_threads():
        names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
        return [name for name in names if "gloo" in name]

    Normalize(number)(prompts=["p"], completions=[str(rank)])
    yield "before", gloo_threads()
    torch.distributed.destroy_process_group()
    for _ in range(300):  # the kernel lists a thread for a moment after it has ended
        time.sleep(0.1)
        if not gloo_threads():
            break
    yield "after", gloo_threads()


if __name__ == "__main__":
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    me = torch.distributed.get_rank()
    Path(f"{me}.json").write_text(json.dumps(dict(globals()[sys.argv[1]](me))))
    os._exit(0)
