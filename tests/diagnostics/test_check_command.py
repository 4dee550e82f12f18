"""The command, with rewards of a user's own."""

import json

from tests.support.commands import COMMAND, run

OWN = """
import time
from rl_rewards import Check, Reward

class Own(Reward):
    def __init__(self, does):
        self.does, self.ready = does, False

    def setup(self):
        if self.does == "not_start":
            raise OSError("no licence file")
        self.ready = True

    def teardown(self):
        print("closed", self.does)

    async def evaluate(self, samples):
        return [1.0] * len(samples)

    def self_check(self):
        print("noise")
        yield Check("ready", "\\x1b[2J[red]yes", self.ready, figures={"size": 3, "odd": float("nan")})
        yield Check("note", "only informs")
        if self.does == "fail":
            yield Check("ranking", "the wrong way round", 0)
        if self.does == "raise":
            raise KeyError("lost")
        if self.does == "hang":
            time.sleep(500)
        if self.does == "other":
            yield "fine"
"""


def check(tmp_path, *does, flags=()):
    (tmp_path / "own.py").write_text(OWN)
    parts = {name: {"type": "python", "path": "own.py:Own", "args": {"does": name}} for name in does}
    (tmp_path / "reward.json").write_text(json.dumps({"type": "sum", "parts": parts}))
    return run(*COMMAND, "check", tmp_path / "reward.json", *flags)


def test_a_reward_inside_another_adds_its_rows(tmp_path):
    result = check(tmp_path, "well", flags=["--json", tmp_path / "out/check.json"])
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[2:] == [
        "own",
        "  ok     ready               \\x1b[2J[red]yes",
        "         note                only informs",
        "No faults.",
    ]
    assert "closed well" in result.stderr
    written = json.loads((tmp_path / "out/check.json").read_text())
    assert written["passed"] is True
    assert written["checks"][1]["figures"] == {"size": 3, "odd": None}


def test_each_fault_is_reported_and_the_rest_are_still_checked(tmp_path):
    result = check(tmp_path, "fail", "raise", "hang", "other", "well", flags=["--json", "-", "--timeout", 2])
    written = json.loads(result.stdout)
    faults = {row["reward"]: row["found"] for row in written["checks"] if row["passed"] is False}
    assert (result.returncode, written["passed"]) == (1, False)
    assert list(faults) == ["own", "own 2", "own 3", "own 4"]
    for found, cause in zip(faults.values(), ("wrong way", "KeyError", "in 2 s", "not a Check"), strict=True):
        assert cause in found
    assert written["checks"][-1]["reward"] == "own 5"
    assert "4 faults." in result.stderr


def test_a_reward_that_does_not_start_is_a_fault(tmp_path):
    result = check(tmp_path, "well", "not_start")
    assert result.returncode == 1
    assert "FAULT  start" in result.stdout and "no licence file" in result.stdout
    assert "closed well" in result.stderr


def test_bad_usage_is_no_fault(tmp_path):
    assert run(*COMMAND, "check", tmp_path / "missing.yaml").returncode == 2
    result = check(tmp_path, "well", flags=["--json", tmp_path / "reward.json"])
    assert result.returncode == 2 and "would overwrite" in result.stderr
