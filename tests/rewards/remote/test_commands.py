"""The commands give a served reward that compares samples all that it compares, or refuse."""

import asyncio
import json
from statistics import fmean

import pytest
from typer.testing import CliRunner

from rl_rewards import Normalize, RemoteReward, Reward, Traits
from rl_rewards.cli.main import app
from rl_rewards.errors import UsageError
from rl_rewards.trainers import slime_reward
from tests.support.server import Echo, asynchronous, serving
from tests.support.slime import Arguments, SlimeSample

PROMPTS = 6
# Each prompt's rows are spread over the file, which is longer than the first batch.
ROWS = [
    {"prompt": f"q{n % PROMPTS}", "completion": str(n * n), "correct": n < 20} for n in range(PROMPTS * 8)
]


class Mates(Reward):
    """Notes how many samples it is given to compare at a time."""

    scope = "group"

    def __init__(self, group_size):
        self.traits = Traits(group_size=group_size)
        self.sizes = set()

    async def evaluate(self, samples):
        self.sizes.add(len(samples))
        return [len(sample.text) for sample in samples]


async def command(name, server, folder, *options):
    config, rows = folder / "served.json", folder / "rows.jsonl"
    remote = {"type": "remote", "url": server.url, "protocol": "native", "retry_seconds": 0}
    config.write_text(json.dumps({"type": "sum", "parts": [remote]}))
    rows.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return await asyncio.to_thread(CliRunner().invoke, app, [name, *map(str, (config, rows, *options))])


@pytest.mark.parametrize(("by", "group_size"), [("group", None), ("group", 8), ("batch", None)])
@asynchronous
async def test_score_sends_whole_groups_or_the_whole_file(tmp_path, by, group_size):
    reward = Normalize(Echo(), by=by, scale=False)
    async with serving(reward, group_size=group_size, group_timeout=2) as server:
        await command("score", server, tmp_path, "-o", tmp_path / "out.jsonl")
    values = [int(row["completion"]) for row in ROWS]
    step = PROMPTS if by == "group" else 1
    expected = [value - fmean(values[n % step :: step]) for n, value in enumerate(values)]
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["score"] for line in lines] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["score", "audit", "compare"])
@asynchronous
async def test_a_server_that_was_down_at_the_start_refuses_the_batches(tmp_path, monkeypatch, name):
    async def unknown(self):
        return None

    monkeypatch.setattr(RemoteReward, "ask_what_is_compared", unknown)
    async with serving(Normalize(Echo())) as server:
        result = await command(name, server, tmp_path)
    assert "split by the command's batches" in str(result.exception)


@pytest.mark.parametrize(("group_size", "mates"), [(None, 8), ("batch", len(ROWS))])
@asynchronous
async def test_compare_sends_whole_groups_or_the_whole_file(tmp_path, group_size, mates):
    async with serving(Mates(group_size)) as server:
        assert (await command("compare", server, tmp_path)).exit_code == 0
        assert server.service.reward.sizes == {mates}


@asynchronous
async def test_the_audit_refuses_scores_that_depend_on_its_other_replies(tmp_path):
    async with serving(Mates(None)) as server:
        result = await command("audit", server, tmp_path)
    assert "Audit the server's config" in str(result.exception)


@asynchronous
async def test_slime_refuses_a_served_reward_that_compares_a_batch():
    group = [SlimeSample("q", text, group_index=0) for text in "13"]
    async with serving(Normalize(Echo(), by="batch")) as server:
        with RemoteReward(server.url, "native") as reward, pytest.raises(UsageError, match="whole batch"):
            await slime_reward(reward)(Arguments(group_rm=True), group)
