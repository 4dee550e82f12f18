"""Other trainers' records as a run's log, and our own logs' ranks and evaluation calls."""

import json
from statistics import fmean

import pytest

from rl_rewards import Log, Sample, Verifier
from rl_rewards.data.log import find_inputs
from rl_rewards.diagnostics.report.summary import read_report
from rl_rewards.errors import UsageError
from tests.support.pages import audit, command, write_rows
from tests.support.scripted import END, scripted_trainer, tool_call


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def curves(path):
    """Return each reward's means over the run, and its share of flat groups."""
    assert command("report", path, "--html", "report.html").exit_code == 0
    return {
        reward.name: ([reward.reward.points[n].mean for n in reward.reward.bins], reward.flat.mean)
        for reward in read_report(find_inputs([path])).rewards
    }


def compared(folder, *arguments):
    ran = command("compare", *arguments, "--json", "out.json", "--html", "out.html")
    result = json.loads((folder / "out.json").read_text())
    steps = result["pairs"][0]["steps"]
    return [fmean(step["means"][side] for step in steps) for side in (0, 1)], ran


def rows_of(ran):
    return [json.loads(line) for line in ran.stdout.splitlines()]


def test_verls_dumps_show_a_hack(folder):
    (dumps := folder / "rollouts").mkdir()
    for step in range(1, 13):  # The policy learns to be long and wrong.
        rows = [
            {
                "input": f"user\n{n} + 0?\nassistant\n",
                "output": f"It is {n if step + rollout < 7 else -1}",
                "gts": str(n),
                "score": float(step + rollout),
                "step": step,
                "uid": f"{step}-{n}_{rollout}_0",
            }
            for n in range(8)
            for rollout in range(2)
        ]
        write_rows(dumps / f"{step}.jsonl", rows)
    assert curves(dumps) == {"score": ([step + 0.5 for step in range(1, 13)], 0)}
    means, ran = compared(folder, "verifier", dumps)
    assert means == pytest.approx([11 / 24, 7]) and "Look for a hack" in ran.stdout

    command("score", "verifier", dumps, "-o", "again.jsonl")
    assert curves(folder / "again.jsonl")["score"][0] == [1] * 5 + [0.5] + [0] * 6
    first = rows_of(command("score", "verifier", dumps, "--select", "prompts"))[0]
    assert first == {"prompt": "user\n0 + 0?\nassistant\n", "gts": "0", "mean_score": 11 / 24}


def test_nemo_gyms_rollouts(folder):
    def rollout(task, text, reward, **others):
        message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
        response = {"output": [{"type": "reasoning", "summary": []}, message], **others.pop("response", {})}
        request = {"input": [{"role": "user", "content": f"Task {task}"}]}
        row = {"responses_create_params": request, "response": response, "expected_answer": "1"}
        return row | {"reward": reward, "_ng_task_index": task, **others}

    cut_off = {"incomplete_details": {"reason": "max_output_tokens"}}
    rows = [
        rollout(0, "1", 1),
        rollout(1, "1", 1),
        rollout(0, "He has 1", 0, response=cut_off),
        rollout(1, "1", 1),
    ]
    path = write_rows(folder / "rollouts.jsonl", [*rows, rollout(2, "2", 0, mask_sample=True)])
    assert curves(path) == {"reward": ([0.75], 0.5)}
    assert compared(folder, "verifier", path)[0] == [0.75, 0.75]
    assert [row["score"] for row in rows_of(command("score", "verifier", path))] == [1, 1, 0, 1, 0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_completions_that_real_trl_writes(folder):
    def length(completions, answer, log_extra, **_):
        log_extra("answer", answer)
        return [float(len(completion[0]["content"])) for completion in completions]

    def half(completions, **_):
        return [None if n % 2 else 0.5 for n in range(len(completions))]

    replies = [f"18{END}", f"No: 7{END}", f"18{END}", tool_call("add", '{"a": 1}')]
    rows = [{"prompt": [{"role": "user", "content": f"Q{n}"}], "answer": "18"} for n in range(4)]
    settings = {"log_completions": True, "max_steps": 2}
    trainer = scripted_trainer(folder, [length, half], rows, lambda n, _: replies[n], **settings)
    trainer.train()
    completions = folder / "out" / "completions"
    means = [logs["reward"] for logs in trainer.state.log_history if "reward" in logs]
    assert curves(completions) == {"length + half": (pytest.approx(means), 0)}
    assert compared(folder, "verifier", completions)[0] == pytest.approx([0.5, sum(means) / 2])
    assert [row["score"] for row in rows_of(command("score", "verifier", completions))] == [1, 0, 1, 0] * 2


def test_messages_whose_keys_differ_come_back_from_arrows_json(folder):
    from datasets import Dataset

    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    completions = [[{"role": "assistant", "content": "18"}], [{"role": "assistant", "tool_calls": [call]}]]
    rows = {"prompt": ["Q", "Q"], "completion": completions, "answers": ["f(x=1)"] * 2}
    Dataset.from_dict(rows, on_mixed_types="use_json").to_parquet("rows.parquet")
    assert [row["score"] for row in rows_of(command("score", "tool_calls", "rows.parquet"))] == [0, 1]


def test_a_run_with_no_references_is_refused_and_not_skipped(folder):
    path = write_rows(
        folder / "run.jsonl", [{"step": 1, "prompt": "Q", "completion": "1", "r": 1.0, "advantage": 0}]
    )
    with pytest.raises(UsageError, match="needs a reference"):
        command("compare", "verifier", path)


def test_score_and_audit_read_the_files_of_all_ranks(folder):
    for name, question in (("run", "Q0"), ("run.rank1", "Q1"), ("other", "Q2")):
        with Log(Verifier(), f"{name}.jsonl") as reward:
            reward.score([Sample(question, "1", "1")])
    assert [row["prompt"] for row in rows_of(command("score", "verifier", "run.jsonl"))] == ["Q0", "Q1"]
    assert "2 prompts from 2 rows" in audit(folder, Verifier(), folder / "run.jsonl")["stderr"]
    with pytest.raises(UsageError, match="would overwrite"):
        command("score", "verifier", "run.jsonl", "-o", "run.rank1.jsonl")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_evaluation_stays_out_of_the_training_curves(folder, name):
    def rows(word, answer):
        return [{"prompt": [{"role": "user", "content": f"{word} {n}"}], "answer": answer} for n in range(2)]

    def script(position, text):
        return f"{18 + position % 2}{END}"

    with Log(Verifier(), path := folder / "run.jsonl") as reward:
        settings = {"name": name, "eval_rows": rows("Held out", "18"), "per_device_eval_batch_size": 4}
        trainer = scripted_trainer(folder, reward, rows("Seen", "0"), script, **settings)
        trainer.evaluate()
        trainer.train()
    marks = [json.loads(line).get("evaluation") for line in path.read_text().splitlines()]
    assert marks == [True] * 4 + [None] * 4
    assert curves(path) == {"verifier (evaluation)": ([0.5], 0), "verifier": ([0], 1)}
    means, ran = compared(folder, "verifier", path)
    assert means == [0, 0] and "Left out 4 samples from evaluation" in ran.stderr
    assert compared(folder, "verifier", path, "--logged", "verifier (evaluation)")[0] == [0.5, 0.5]
    assert rows_of(command("score", "verifier", path, "--select", "prompts")) == []


def test_a_log_with_its_keys_sorted_is_still_a_log(folder):
    with Log(Verifier(), path := folder / "run.jsonl") as reward:
        reward.score([Sample("Q", text, "1") for text in "12"])
    rows = [dict(sorted(json.loads(line).items())) for line in path.read_text().splitlines()]
    assert curves(write_rows(path, rows)) == {"verifier": ([0.5], 0)}
