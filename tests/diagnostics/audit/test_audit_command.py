"""Wrappers, failures, sampling and the command's own behaviour."""

import json
import re
import sys

import pytest

from rl_rewards import Gate, Log, Normalize, Reward, Sum, Tolerate, Verifier, as_reward
from rl_rewards.core.tree import build
from rl_rewards.diagnostics.audit.problems import MAX_COMPLETIONS
from rl_rewards.diagnostics.audit.trials import BATCH_SIZE
from rl_rewards.diagnostics.unwrap import unwrap
from rl_rewards.errors import UsageError
from tests.support.commands import COMMAND, run
from tests.support.pages import audit, command, write_rows
from tests.support.rewards import Slow, samples

ROWS = [{"prompt": f"What is {a} + 100?", "reference": str(a + 100)} for a in range(10, 70)]


def exact(sample):
    return float(sample.completion == sample.reference)


def test_wrappers_are_bypassed_at_any_depth_and_nothing_is_logged(tmp_path):
    inner = Normalize(Gate(as_reward(lambda s: 1), Log(Verifier(), tmp_path / "logs/inner.jsonl"), 0))
    reward = Log(Sum([Tolerate(inner)], weights={"normalize": 7}), tmp_path / "logs/outer.jsonl")
    rows = [row | {"completion": row["reference"], "correct": False} for row in ROWS[:3]]
    result = audit(tmp_path, reward, rows)
    assert [example["score"] for example in result["labels"]["worst_accepts"]] == [7, 7, 7]
    assert not (tmp_path / "logs").exists()


def test_a_score_that_would_overflow_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"gave -1.7e\+308, which overflows"):
        audit(tmp_path, as_reward(lambda sample: exact(sample) or -1.7e308), ROWS[:3])


def test_a_users_own_class_is_searched_too_and_left_as_it_was():
    class Own(Reward):
        def __init__(self, inner):
            self.inner = {"only": inner}

        async def evaluate(self, batch):
            return await self.inner["only"].ascore(batch)

    own, batch = Own(Normalize(as_reward(exact), scale=False)), samples("1", "2", reference="1")
    assert [score.value for score in unwrap(build(own)).reward.score(batch)] == [1, 0]
    assert [score.value for score in own.score(batch)] == [0.5, -0.5]


@pytest.mark.parametrize("fallback", [None, 0])
def test_failures_are_counted_by_cause_even_under_tolerate(tmp_path, fallback):
    def fragile(sample):
        if len(sample.completion) > 1500:
            raise TimeoutError(f"gave up on {sample.reference!r} after {sample.reference} ms")
        return exact(sample) + 0 / len(sample.completion)

    result = audit(tmp_path, Tolerate(as_reward(fragile), fallback, max_rate=0), ROWS, "--cheat-prompts", 10)
    assert result["found"] == {"failures"}
    assert [cause["count"] for cause in result["failures"]] == [60, 10]
    assert "ZeroDivisionError" in result["failures"][0]["cause"] in result["stdout"]


def test_an_outage_ends_the_audit_after_one_batch(tmp_path):
    result = audit(tmp_path, Slow(lambda sample: 1 / 0), ROWS, "--html", tmp_path / "audit.html")
    assert (result["found"], result["calls"]) == ({"failures"}, BATCH_SIZE)
    assert "stopped early" in (tmp_path / "audit.html").read_text()


def test_skipping_a_cheat_or_every_prompt_is_a_finding(tmp_path):
    assert audit(tmp_path, lambda s: exact(s) if s.completion else None, ROWS[:5])["found"] == {"skips"}
    assert audit(tmp_path, lambda s: None, ROWS[:5])["found"] == {"skips"}


def test_it_makes_the_calls_it_announces(tmp_path):
    rows = [*ROWS[:9], {"prompt": "Why?", "completions": ["So.", "Because."], "correct": [False, True]}]
    reward = Slow(exact)
    result = audit(tmp_path, reward, [*rows, {"prompt": "How?"}], "--cheat-prompts", 7)
    assert int(re.search(r"(\d+) calls", result["stderr"])[1]) == result["calls"] == len(reward.seen)
    assert result["samples_per_second"] == pytest.approx(result["calls"] / result["seconds"])


def test_the_sample_depends_on_the_seed_and_not_on_the_order(tmp_path):
    def asked(rows, seed):
        reward = Slow(exact)
        assert (
            f"sampled with seed {seed}"
            in audit(tmp_path, reward, rows, "--prompts", 5, "--seed", seed)["stderr"]
        )
        own = {(s.prompt, s.completion) for s in reward.seen if s.completion in ("first", "second")}
        assert len(own) == 10  # both rows of each prompt, though they lie far apart
        return own

    rows = [row | {"completion": text} for text in ("first", "second") for row in ROWS]
    assert asked(rows, 1) == asked(rows[::-1], 1) != asked(rows, 2)


def test_one_prompts_completions_are_sampled_too(tmp_path):
    rows = [{"prompt": "q", "completion": "a", "correct": n < 500} for n in range(1000)]
    labels = audit(tmp_path, exact, rows)["labels"]
    assert labels["false_accepts"]["total"] + labels["false_rejects"]["total"] == MAX_COMPLETIONS
    assert labels["false_accepts"]["total"] == pytest.approx(MAX_COMPLETIONS / 2, rel=0.2)


def test_cheats_carry_the_rows_columns_but_not_its_tokens(tmp_path):
    reward = Slow(lambda s: exact(s) * s.info["weight"])
    rows = [row | {"weight": 3, "completion": "no", "completion_ids": [5] * 99} for row in ROWS[:2]]
    assert audit(tmp_path, reward, rows)["found"] == set()
    assert {len(s.info["completion_ids"]) for s in reward.seen if not s.completion} == {0}


def test_a_named_reference_column(tmp_path):
    rows = [{"question": row["prompt"], "gold": row["reference"]} for row in ROWS[:4]]
    reward = Sum([Normalize(Verifier(), reference_column="gold")])
    result = audit(tmp_path, reward, rows, "--prompt-column", "question")
    assert (result["found"], result["references"]["rejected"]["total"]) == (set(), 4)


def test_a_log_is_audited_with_a_group_for_each_step(tmp_path):
    with Log(as_reward(exact), tmp_path / "run.jsonl") as log:
        for step, completions in enumerate([("1", "1"), ("1", "2"), ("2", "2")]):
            log.score(samples(*completions, reference="1", info={"step": step}))
    flat = audit(tmp_path, exact, tmp_path / "run.jsonl")["groups"]["flat"]
    assert (flat["count"], flat["total"]) == (2, 3)


def test_the_terminal_is_not_a_completions_to_control(tmp_path):
    rows = [{"prompt": "\x1b[2J[red]\ud800\x07", "reference": "1"}]
    printed = audit(tmp_path, lambda s: float(s.completion in ("1", s.prompt)), rows)["stdout"]
    assert r"\x1b[2J[red]\ud800\x07" in printed and "\x07" not in printed


def test_the_table_prints_in_any_locale(tmp_path):
    (config := tmp_path / "reward.json").write_text(json.dumps({"type": "verifier", "name": "答"}))
    rows = write_rows(tmp_path / "rows.jsonl", ROWS[:2])
    ran = run(*COMMAND, "audit", config, rows, env={"PYTHONIOENCODING": "cp1252"}, check=True)
    assert "\\u7b54: no findings" in ran.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--json", "rows.json"], "overwrite the input"),
        (["--html", "other.jsonl"], "named like data"),
        (["--html", "."], "a folder"),
        (["--html", "out", "--json", "out"], "the same file"),
        (["--answer-format", "FINAL"], "must contain {answer}"),
        (["--threshold", "nan"], "finite"),
    ],
)
def test_bad_options_are_refused(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        command("audit", "verifier", write_rows(tmp_path / "rows.json", ROWS), *options)


def test_an_empty_input_does_not_pass(tmp_path):
    with pytest.raises(UsageError, match="no prompts"):
        audit(tmp_path, exact, [])


def test_it_runs_without_the_extras_and_names_the_one_a_page_needs(tmp_path):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['matplotlib', 'jinja2', 'numpy', 'torch']))\n"
        "from rl_rewards.cli.main import main; main()"
    )
    arguments = (sys.executable, "-c", script, "audit", "verifier", write_rows(tmp_path / "rows.jsonl", ROWS))
    assert json.loads(run(*arguments, "--json", "-", check=True).stdout)["passed"]
    refused = run(*arguments, "--html", tmp_path / "audit.html")
    assert (
        refused.returncode == 2 and "rl-rewards[report]" in refused.stderr and "calls" not in refused.stderr
    )
