"""A sample's facts come from each source, and travel with it."""

import asyncio
import copy
import json
import pickle
import threading

import pandas as pd
import pytest

from rl_rewards import Finished, Log, RemoteReward, RewardError, Sample, as_reward
from rl_rewards.data.log import read_sample
from rl_rewards.trainers import openrlhf_reward_func, verl_compute_score
from tests.support.commands import COMMAND, run
from tests.support.rewards import Slow, values
from tests.support.server import chatml, serving


class Room:
    state_attributes = ("lights",)

    def __init__(self, **others):
        vars(self).update(others, lights={"hall": [1, 0]})


def facts(sample):
    return sample.prefill, sample.truncated, sample.tags, sample.group, sample.environment.lights


FULL = Sample(
    "q", "a", group="g", prefill="", truncated=True, tags={"call": "search"}, environment=Room(key="secret")
)


def test_they_reach_a_log(tmp_path):
    with Log(Finished(), tmp_path / "log.jsonl") as reward:
        reward.score([FULL])
    line = (tmp_path / "log.jsonl").read_text()
    assert facts(read_sample(json.loads(line))) == facts(FULL)
    assert "secret" not in line


def test_they_reach_our_server():
    seen = Slow(lambda sample: 0)

    async def send():
        async with serving(seen) as client:
            with RemoteReward(str(client.url), "native") as remote:
                await remote.ascore([FULL])
            return await client.get("/metrics")

    metrics = asyncio.run(send())
    assert facts(seen.seen[0]) == facts(FULL)
    assert "rl_rewards_truncated_total 1.0" in str(metrics)


def test_a_pickle_has_the_environment_or_else_its_declared_state():
    assert pickle.loads(pickle.dumps(FULL)).environment.key == "secret"
    live = Sample("q", "a", environment=Room(lock=threading.Lock()))
    assert copy.copy(live).environment is live.environment
    sent = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(live)))).environment
    assert sent.lights == {"hall": [1, 0]}
    with pytest.raises(AttributeError, match=r"'lock' is not here.*state_attributes"):
        _ = sent.lock


@pytest.mark.parametrize("names", [("lights", "lamps"), ("absent",), "lights"])
def test_a_state_that_a_log_would_change_is_refused(names, tmp_path):
    sample = Sample("q", "a", truncated=False, environment=Room(state_attributes=names, lamps={1, 2}))
    with (
        Log(Finished(), tmp_path / "log.jsonl") as reward,
        pytest.raises(RewardError, match="state_attributes"),
    ):
        reward.score([sample])


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    "column",
    [{"truncated": [False, True]}, {"Is_Truncated": [0, 1]}, {"finish_reason": ["stop", "length"]}],
    ids=lambda column: next(iter(column)),
)
def test_a_file_says_which_replies_were_cut_off(column, suffix, tmp_path):
    rows, path = pd.DataFrame({"prompt": "q", "completion": "a", **column}), tmp_path / f"rows.{suffix}"
    writers = {"csv": rows.to_csv, "parquet": rows.to_parquet}
    writers.get(suffix, lambda path, index: rows.to_json(path, orient="records", lines=True))(
        path, index=False
    )
    printed = run(*COMMAND, "score", "finished", path, check=True).stdout
    assert [json.loads(line)["score"] for line in printed.splitlines()] == [1, 0]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"finish_reason": ["length", "stop"]}, '"scores": [0.0, 1.0]'),
        ({"truncated": False, "finish_reason": ["stop", {"type": "length"}]}, '"scores": [1.0, 0.0]'),
        ({"finish_reason": ["length"]}, "'finish_reason' has 1 entries for 2 completions"),
        ({"truncated": "maybe"}, "must be true, false or empty"),
        ({"finish_reason": "abort"}, "cannot tell whether a reply was cut off"),
    ],
)
def test_a_row_with_several_completions(cells, expected):
    row = json.dumps({"prompt": "q", "completions": ["a", "b"], **cells})
    result = run(*COMMAND, "score", "finished", input=row)
    assert expected in result.stdout + result.stderr


def test_a_call_and_verls_extra_info_say_it_as_a_row_does():
    assert Finished()(["q", "q"], ["a", "b"], is_truncated=[False, True]) == [1, 0]
    assert verl_compute_score(Finished())("d", "a", "1", {"finish_reason": "length"}) == {"score": 0}


@pytest.mark.parametrize(
    ("prompt", "generated", "truncated"),
    [
        (chatml("q"), "18<|im_end|>", False),
        (chatml("q"), "18<|im_end|>\n<|endoftext|><|endoftext|>", False),
        (chatml("q"), "<answer>18</answer>", False),
        (chatml("q"), "18 STOP", False),
        (chatml("q"), "18", True),
        (chatml("q"), "<answer>18</ans", True),
        (chatml("q"), "So 1 < 2 and 3 >", True),
        ("Q: q\nA:", " 18</s>", False),
        ("Q: q\nA:", " 18", None),
    ],
)
def test_openrlhf_shows_it_by_the_end_token(prompt, generated, truncated):
    seen = Slow(lambda sample: 0)
    seen.tags = {"call": ["GO", "STOP"]}
    openrlhf_reward_func(seen)([prompt + generated], [prompt], ["18"])
    assert seen.seen[0].truncated is truncated


@pytest.mark.parametrize("prompt", ["q", chatml("q"), [{"role": "user", "content": "q"}]])
def test_openrlhfs_protocol_carries_it_to_a_server(prompt):
    async def send():
        async with serving(as_reward(lambda sample: bool(sample.truncated))) as client:
            with RemoteReward(f"{client.url}/get_reward", "openrlhf") as remote:
                samples = [Sample(prompt, "18", truncated=cut) for cut in (None, False, True)]
                return await asyncio.to_thread(values, remote, samples)

    # A plain prompt cannot show it.
    assert asyncio.run(send()) == [0, 0, 0 if prompt == "q" else 1]
