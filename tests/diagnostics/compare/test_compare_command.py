"""The command: its input, its sampling, its memory and its errors."""

import json
import random
import tracemalloc

import pytest

from rl_rewards import Reward, Verifier
from rl_rewards.errors import UsageError
from tests.support.commands import COMMAND, run
from tests.support.comparisons import compare, config_for, field, preferences
from tests.support.pages import command, write_rows

ROWS = preferences(("2", "1"), ("1", "2"))


class Watched(Reward):
    def __init__(self, events, starts=True):
        self.events, self.starts, self.samples = events, starts, []

    def setup(self):
        assert self.starts, "out of memory"
        self.events.append("load")

    def teardown(self):
        self.events.append("free")

    async def evaluate(self, samples):
        self.samples += [(sample.prompt, sample.text) for sample in samples]
        return [float(sample.text) for sample in samples]


def test_a_limit_draws_whole_groups_by_the_seed_in_any_order_of_the_rows(tmp_path):
    rows = [{"prompt": f"q{n}", "completion": str(k), "correct": k > 0} for k in range(3) for n in range(100)]

    def drawn(rows, seed):
        first, second = Watched([]), Watched([])
        result = compare(tmp_path, rows, "--limit", 10, "--seed", seed, a=first, b=second)
        assert (result["rows"], result["groups"], result["samples"]) == (300, 10, 30)
        assert first.samples == second.samples
        return set(first.samples)

    assert len({prompt for prompt, _ in drawn(rows, 1)}) == 10
    assert drawn(rows, 1) == drawn(random.Random(0).sample(rows, 300), 1) != drawn(rows, 2)


def test_one_reward_is_loaded_at_a_time(tmp_path):
    events = []
    compare(tmp_path, ROWS, a=Watched(events), b=Watched(events))
    assert events == ["load", "free", "load", "free"]


def test_a_reward_that_cannot_start_loses_no_earlier_work(tmp_path):
    result = compare(tmp_path, ROWS, a=field(0), b=Watched([], starts=False), c=field(0))
    assert [(r["accuracy"], r["failures"]) for r in result["rewards"]] == [(0.5, 0), (0, 4), (0.5, 0)]
    assert "out of memory" in result["b"]["causes"][0]["cause"]


def test_input_that_a_later_config_cannot_read_shows_before_anything_loads(tmp_path):
    events = []
    with pytest.raises(UsageError, match="line 1: 'verifier' needs a reference"):
        compare(tmp_path, ROWS, a=Watched(events), b=Verifier())
    assert events == []


def test_each_config_reads_its_own_columns_from_a_pipe(tmp_path):
    other = tmp_path / "other.yaml"
    other.write_text("{type: verifier, reference_column: second}")
    table = "prompt;Chosen;Rejected;answer;second\ncafé;7;8;7;8\n"
    arguments = ("compare", "verifier", other, "-", "--json", "-", "--encoding", "cp1252")
    result = json.loads(
        run(*COMMAND, *arguments, input=table, encoding="cp1252", errors="replace", check=True).stdout
    )
    assert [(r["name"], r["accuracy"]) for r in result["rewards"]] == [("verifier", 1), ("other", 0)]
    assert (result["compare_version"], result["pairs"][0]["first_favours"][0]["prompt"]) == (1, "café")


def test_configs_with_one_file_name_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = ["old/judge.yaml", "new/judge.yaml", "new/judge.yaml", "logged.yaml"]
    for path in paths:
        config_for(tmp_path / path, field(0))
    result = json.loads(
        command("compare", *paths, write_rows(tmp_path / "r.jsonl", ROWS), "--json", "-").stdout
    )
    names = [reward["name"] for reward in result["rewards"]]
    assert names == ["old/judge.yaml", "new/judge.yaml", "new/judge.yaml_2", "logged.yaml"]


def test_the_input_stays_text_on_a_terminal(tmp_path):
    awkward = "\x1b[2J[red]\ud800\nNo faults"
    rows = preferences((f"2 1 {awkward}", "1 2"), (f"{awkward} 1", "1 0"), kind=awkward)
    printed = compare(tmp_path, rows, "--by", "kind", a=field(0), b=field(1))
    assert "\x1b" not in printed["stdout"] + printed["stderr"]
    assert r"  \x1b[2J[red]\ud800 No faults  2 rows" in printed["stdout"]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], [], "no completions"),
        ([{"prompt": "q", "completion": "1"}], [], "nothing to compare one config with"),
        ([{"prompt": "q", "completion": "1", "correct": "maybe"}], [], "line 1: 'correct' must be true"),
        (preferences(("2", "1"), subset="x"), ["--by", "subest"], "Did you mean 'subset'"),
        (preferences(*[("2", "1")] * 201), ["--by", "prompt"], "over 200 values"),
        ([*ROWS, {"log_version": 1, "prompt": "q", "completion": "1"}], [], "line 3: the input mixes"),
        (
            [{"log_version": 1, "prompt": "q", "completion": "1"}],
            [],
            "line 1: this is not a line that Log wrote",
        ),
        (
            [{"log_version": 1, "prompt": "q", "completion": "1", "reward": "r", "time": float("inf")}],
            [],
            "line 1: .* its 'time' is inf",
        ),
    ],
)
def test_bad_input(tmp_path, rows, options, message):
    with pytest.raises(UsageError, match=message):
        compare(tmp_path, rows, *options)


def test_a_rewards_code_is_never_overwritten(tmp_path):
    rows, code = write_rows(tmp_path / "rows.json", ROWS), tmp_path / "reward.py"
    code.write_text("kept")
    with pytest.raises(UsageError, match="will not be written"):
        command("compare", "verifier", rows, "--json", code)
    assert code.read_text() == "kept"


def test_arguments_in_the_wrong_place(tmp_path):
    rows = write_rows(tmp_path / "rows.json", ROWS)
    with pytest.raises(UsageError, match=r"run\.jsonl is not a config"):
        command("compare", "verifier", "run.jsonl", "run.rank1.jsonl")
    with pytest.raises(UsageError, match=r"b\.yaml is a config"):
        command("compare", "a.yaml", "b.yaml")
    with pytest.raises(UsageError, match="would overwrite the input"):
        command("compare", "verifier", rows, "--json", rows)


def test_a_huge_group_is_cut(tmp_path):
    result = compare(tmp_path, [{"prompt": "q", "completion": str(n), "correct": n % 2} for n in range(300)])
    assert result["groups"] == 2 and "over 256 completions" in result["stdout"]


def test_memory_does_not_grow_with_the_input(tmp_path, monkeypatch):
    monkeypatch.setattr("rl_rewards.data.samples._LOOKAHEAD", 5)
    monkeypatch.setattr("rl_rewards.diagnostics.compare.scoring._MAX_BATCH_SIZE", 16)

    def peak(count):
        source = write_rows(tmp_path / "big.jsonl", preferences(*[("2 1 " + "x" * 20_000, "1 2")] * count))
        tracemalloc.start()
        compare(tmp_path, source, a=field(0), b=field(1))
        _, highest = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return highest

    peak(1)  # for the imports
    assert peak(50) * 1.25 > peak(200)
