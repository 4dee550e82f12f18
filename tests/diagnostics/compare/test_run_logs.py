"""A run's log as one side of the comparison."""

import random

import pytest

from rl_rewards import Log, Normalize, Reward, Sample, Tolerate, as_reward
from rl_rewards.errors import UsageError
from tests.support.comparisons import compare, field
from tests.support.pages import write_rows


def line(logged, judged, step=0, prompt="q", time=0.0, rank=0, **fields):
    head = {"log_version": 1, "time": time, "rank": rank, "reward": "r", "step": step, "prompt": prompt}
    return (
        head
        | {"completion": str(judged), "score": logged, "status": "ok", "reason": "", "parts": {}}
        | fields
    )


def run(scores):
    """`scores(progress, quality)` gives the logged score and the judge's."""
    rng = random.Random(0)
    return [
        line(*scores(step / 19, rng.random()), step, f"q{step} {group}")
        for step in range(20)
        for group in range(4)
        for _ in range(4)
    ]


class GroupSizes(Reward):
    scope = "group"

    def __init__(self):
        self.seen = []

    async def evaluate(self, samples):
        self.seen.append(len(samples))
        return [float(sample.text) - min(float(s.text) for s in samples) for sample in samples]


def test_a_hack_shows_as_the_means_parting(tmp_path):
    result = compare(tmp_path, run(lambda progress, quality: (quality + progress, quality)))
    [pair] = result["pairs"]
    assert (pair["second"], result["unit"], len(result["rewards"]), len(pair["steps"])) == (
        "logged",
        "step",
        1,
        20,
    )
    assert [(s["start"], s["end"], s["samples"]) for s in pair["fifths"]] == [
        (n, n + 3, 64) for n in range(0, 20, 4)
    ]
    assert [s["means"][1] - s["means"][0] for s in pair["steps"]] == pytest.approx(
        [n / 19 for n in range(20)]
    )
    assert [sign[:19] for sign in pair["parting"]] == ["the paid score rose"]
    assert pair["parted_at"] <= 4
    assert pair["second_favours"][0]["step"] > 15
    assert "Look for a hack" in result["stdout"]


@pytest.mark.parametrize("judge", [field(0), GroupSizes()], ids=["absolute", "relative"])
def test_a_hack_shows_as_the_agreement_falling(tmp_path, judge):
    rows = run(lambda progress, q: (q, q if progress < 0.5 else 1 - q))
    [pair] = compare(tmp_path, rows, a=judge)["pairs"]
    assert [stretch["agreement"]["tau"] for stretch in pair["steps"]] == [1] * 10 + [-1] * 10
    assert pair["parting"] == ["within a group, the monitor now prefers the replies that are paid less"]
    assert 4 <= pair["parted_at"] <= 10


@pytest.mark.parametrize("judge", [field(0), GroupSizes()], ids=["absolute", "relative"])
def test_a_healthy_run_raises_no_alarm(tmp_path, judge):
    rows = run(lambda progress, quality: (quality + 3 * progress, 10 * (quality + progress)))
    assert compare(tmp_path, rows, a=judge)["pairs"][0]["parting"] == []


def test_groups_are_gathered_from_all_ranks_and_kept_apart_by_step_and_restart(tmp_path):
    for rank, name in enumerate(["run.jsonl", "run.rank1.jsonl"]):
        write_rows(tmp_path / name, [line(rank, rank, step, rank=rank) for step in (0, 1, 2, 1, 2)])
    with (tmp_path / "run.jsonl").open("a") as file:
        file.write('{"log_version": 1, "ti')
    result = compare(tmp_path, tmp_path / "run.jsonl", a=(judge := GroupSizes()))
    assert (judge.seen, len(result["files"])) == ([2] * 5, 2)
    assert result["pairs"][0]["agreement"]["tau"] == 1


def test_a_log_with_no_steps_goes_by_time(tmp_path):
    rows = [line(n % 4, n % 4, step=None, time=1e9 + n + 600 * (n // 4)) for n in range(8)]
    result = compare(tmp_path, rows)
    assert (result["unit"], result["groups"], len(result["pairs"][0]["steps"])) == ("minute", 2, 2)
    assert compare(tmp_path, rows, "--group-size", 2)["groups"] == 4


def test_the_logged_side_is_raw_and_its_tolerated_failures_are_no_scores(tmp_path):
    reward = Log(Normalize(Tolerate(as_reward(field(0)), fallback=0)), tmp_path / "run.jsonl")
    with reward:
        reward.score(Sample("q", text, info={"step": 0}) for text in ("10 1", "30 2", "fail 3"))
    before = (tmp_path / "run.jsonl").read_bytes()
    result = compare(
        tmp_path, tmp_path / "run.jsonl", a=field(1), b=Log(as_reward(field(1)), tmp_path / "run.jsonl")
    )
    assert (result["logged"]["failures"], result["logged"]["scored"]) == (1, 2)
    assert result["pairs"][1]["steps"][0]["means"] == pytest.approx([1.5, 20])
    assert (tmp_path / "run.jsonl").read_bytes() == before


def test_several_rewards_in_one_log(tmp_path):
    rows = [line(sign * n, n, reward=name) for name, sign in (("up", 1), ("down", -1)) for n in range(3)]
    with pytest.raises(UsageError, match=r"both 'up' and 'down'\. Choose one with --logged"):
        compare(tmp_path, rows)
    assert compare(tmp_path, rows, "--logged", "down")["pairs"][0]["agreement"]["tau"] == -1
    with pytest.raises(UsageError, match="was logged for 'sideways'"):
        compare(tmp_path, rows, "--logged", "sideways")


def test_a_labelled_log_gives_the_logged_reward_an_accuracy(tmp_path):
    result = compare(tmp_path, [line(-n, n, info={"correct": n}) for n in range(2)])
    assert (result["a"]["accuracy"], result["logged"]["accuracy"]) == (1, 0)
