"""`score --select`, preference rows and resuming, run in this process."""

import json
import math
import random

import pytest

from rl_rewards import Score
from rl_rewards.errors import UsageError
from tests.support.pages import command, write_rows
from tests.support.policy import tiny_policy

scored = []


def number(sample):
    scored.append(text := sample.final_text.split()[-1])
    return Score(None, text, "as asked") if text in ("failed", "masked", "skipped") else float(text)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.yaml").write_text(f"{{type: python, path: '{__name__}:number'}}")
    scored.clear()
    return tmp_path


@pytest.fixture
def score(folder):
    def score(rows, *options, config="r.yaml"):
        ran = command("score", config, write_rows(folder / "in.jsonl", rows), "-o", "out.jsonl", *options)
        return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()], ran

    return score


def said(role, text):
    return [{"role": role, "content": text}]


def groups(**completions):
    return [{"prompt": prompt, "completions": texts.split()} for prompt, texts in completions.items()]


def test_preference_rows_lose_nothing_and_resume(score, folder):
    rows = [
        {"id": 1, "prompt": "p", "chosen": ["3", "4"], "rejected": ["1"]},
        {"chosen": "\n\nHuman: p\n\nAssistant: 7", "rejected": "\n\nHuman: p\n\nAssistant: 8"},
        {"instruction": "p", "completions": [{"response": f"{n}", "overall_score": n} for n in (5, 6)]},
    ]
    whole, _ = score(rows)
    assert [{key: out[key] for key in row} for row, out in zip(rows, whole, strict=True)] == rows
    assert [row["scores"] for row in whole] == [[3, 4, 1], [7, 8], [5, 6]]
    (folder / "out.jsonl").write_text((folder / "out.jsonl").read_text()[:-20])
    scored.clear()
    assert score(rows, "--resume")[0] == whole
    assert sorted(scored) == ["5", "6"]


def test_an_output_that_an_editor_saved_still_resumes(score, folder):
    whole, _ = score(rows := groups(a="1", b="2", c="3"))
    first, second, _ = (output := folder / "out.jsonl").read_text().splitlines()
    output.write_bytes(f"\ufeff{first}\r\n{second}\r\n\r\n".encode())
    command("score", "r.yaml", "in.jsonl", "-o", output, "--resume")
    assert list(map(json.loads, output.read_text("utf-8-sig").splitlines())) == whole
    assert scored[3:] == ["3"]
    output.write_text(first.replace("[1.0]", '["n/a"]') + "\n")
    with pytest.raises(UsageError, match="cannot resume: line 1"):
        score(rows, "--resume")


def test_a_row_that_the_reward_refuses_can_be_found(score):
    rows = [
        {"prompt": f"p{n}", "completion": "", "instruction_id_list": ["unheard:of"] * (n == 17)}
        for n in range(19)
    ]
    with pytest.raises(UsageError, match=r"(?s)unheard:of.*in\.jsonl, line 17, to line 19"):
        score(rows, config="instructions")


def test_pictures_are_not_turned_into_text(folder):
    import pandas

    pandas.DataFrame([groups(a="1 2")[0] | {"image": {"bytes": b"PNG"}}]).to_parquet("in.parquet")
    with pytest.raises(UsageError, match="cannot hold pictures"):
        command("score", "r.yaml", "in.parquet", "--select", "best")


MIXED = groups(a="1 3 2", b="2 2", c="9 failed 1", d="skipped skipped", e="0.3 0.1", f="4", g="5 masked 1")


@pytest.mark.parametrize(
    ("options", "prompts", "left_out"),
    [
        ("best", "ae", "2 with no margin, 2 with a failure, 1 skipped"),
        ("best --min-margin 0", "abef", "2 with a failure, 1 skipped"),
        ("best --min-margin 0 --min-score 2", "abf", "2 with a failure, 1 skipped, 1 below --min-score"),
        ("pair --min-margin 0", "ae", "2 with no margin, 2 with a failure, 1 skipped"),
        ("pair --min-margin 0.2", "ae", "2 with no margin, 2 with a failure, 1 skipped"),
        (
            "pair --min-margin 0.21",
            "a",
            "2 with no margin, 2 with a failure, 1 skipped, 1 below --min-margin",
        ),
    ],
)
def test_groups_that_are_left_out_are_counted(score, options, prompts, left_out):
    rows, ran = score(MIXED, "--select", *options.split())
    assert "".join(row["prompt"] for row in rows) == prompts
    assert f"Selected {len(prompts)} of 7 groups. Left out: {left_out}." in ran.stderr
    assert ran.exit_code == 1


def test_a_groups_members_may_be_anywhere_in_the_file(score):
    rows = [{"prompt": f"p{n % 2}", "completion": str(n), "id": n} for n in range(100)]
    assert score(rows, "--select", "best")[0] == [
        {"prompt": "p0", "completion": "98", "score": 98},
        {"prompt": "p1", "completion": "99", "score": 99},
    ]
    assert score(rows, "--select", "pair")[0][1] == (
        {"prompt": "p1", "chosen": "99", "rejected": "1", "chosen_score": 99, "rejected_score": 1}
    )


def test_groups_are_those_that_the_reward_sees(score, folder):
    inner = (folder / "r.yaml").read_text()
    (folder / "z.yaml").write_text(f"{{type: normalize, group_size: 2, reward: {inner}}}")
    rows, _ = score(groups(a="1 2 8 7"), "--select", "pair", config="z.yaml")
    assert [(row["chosen"], row["rejected"]) for row in rows] == [("2", "1"), ("8", "7")]
    steps = [{"prompt": "p", "completion": str(n), "group": 0, "step": n // 2} for n in range(4)]
    assert [row["completion"] for row in score(steps, "--select", "best")[0]] == ["1", "3"]
    named = [{"prompt": f"p{n}", "completion": str(n), "group": 0} for n in range(2)]
    assert "1 with different prompts" in score(named, "--select", "pair")[1].stderr


def test_one_chat_row_makes_all_of_them_chat_with_the_prompt_said_once(score):
    whole = [said("user", "b") + said("assistant", text) for text in "12"]
    opened = said("user", "c") + said("assistant", "It is ")
    tools = [{"name": "look"}]
    rows = [*groups(a="1 2"), {"prompt": "b", "completions": whole, "tools": tools}]
    rows, _ = score([*rows, {"prompt": opened, "completions": ["1", "2"]}], "--select", "best")
    assert rows == [
        {"prompt": said("user", prompt), "completion": said("assistant", text), "score": 2, "tools": given}
        for prompt, text, given in (("a", "2", None), ("b", "2", tools), ("c", "It is 2", None))
    ]


def test_resume_scores_only_what_is_missing_and_may_select_anew(score, folder):
    rows = [{"prompt": "p", "completion": text} for text in "193"]
    with pytest.raises(UsageError, match="line 3"):
        score([*rows[:2], {"prompt": "p"}], "--select", "best")
    assert score(rows, "--select", "best", "--resume")[0][0]["completion"] == "9"
    assert score(rows, "--select", "pair", "--resume")[0][0]["rejected"] == "1"
    assert sorted(scored) == ["1", "3", "9"]
    assert len((folder / "out.jsonl.scores").read_text().splitlines()) == 3


def test_with_no_output_only_the_selected_rows_are_printed(folder):
    ran = command("score", "r.yaml", write_rows(folder / "in.jsonl", groups(a="1 2")), "--select", "best")
    assert json.loads(ran.stdout) == {"prompt": "a", "completion": "2", "score": 2}


@pytest.mark.parametrize("options", ["--min-score 1", "--min-margin 1", "--select best --min-score nan"])
def test_a_limit_that_could_do_nothing_is_refused(score, options):
    with pytest.raises(UsageError, match="--min-"):
        score(groups(a="1 2"), *options.split())


@pytest.mark.slow
@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("select", ["best", "pair"])
def test_trl_trains_on_the_output(score, folder, select, chat):
    import datasets
    import trl

    prompts = [said("user", f"Count {n}") if chat else f"Count {n}" for n in range(2)]
    rows = [{"prompt": p, "completions": [" good 2", " bad 1"], "text": "x", "messages": []} for p in prompts]
    score(rows, "--select", select)
    data = datasets.Dataset.from_json("out.jsonl", cache_dir=str(folder / "cache"))
    kind, config = (trl.SFTTrainer, trl.SFTConfig) if select == "best" else (trl.DPOTrainer, trl.DPOConfig)
    options = {"max_steps": 1, "use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
    trainer = kind(tiny_policy(folder / "policy"), args=config("run", **options), train_dataset=data)

    batch = trainer.data_collator([trainer.train_dataset[0]])
    learnt = batch["labels"] != -100 if select == "best" else batch["completion_mask"].bool()
    texts = [
        trainer.processing_class.decode(ids[mask])
        for ids, mask in zip(batch["input_ids"], learnt, strict=True)
    ]
    assert [text.partition("<|im_end|>")[0] for text in texts] == [" good 2", " bad 1"][
        : 1 + (select == "pair")
    ]
    result = trainer.train()
    assert result.global_step == 1 and 0 < result.training_loss < math.inf


@pytest.mark.parametrize("config", ["r.yaml", "normalized.yaml"])
def test_prompts_are_kept_once_with_their_columns_and_raw_mean(score, folder, config):
    (folder / "normalized.yaml").write_text(f"{{type: normalize, reward: {(folder / 'r.yaml').read_text()}}}")
    replies = {"never": "0 0 0", "mixed": "1 0 0", "always": "1 1 1", "skipped": "skipped skipped skipped"}
    rows = [
        {
            "prompt": prompt,
            "completion": texts.split()[n],
            "answer": "a",
            "meta": {"id": 7},
            "correct": n == 0,
        }
        for n in range(3)
        for prompt, texts in replies.items()
    ]
    selected, ran = score(rows, "--select", "prompts", config=config)
    assert selected == [{"prompt": "mixed", "answer": "a", "meta": {"id": 7}, "mean_score": 1 / 3}]
    assert "Selected 1 of 4 prompts. Left out: 2 with no margin, 1 skipped." in ran.stderr


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_trl_trains_on_selected_prompts(score, folder):
    from rl_rewards import Verifier
    from tests.support.scripted import END, scripted_trainer

    rows = [
        {"messages": [*said("user", f"Q{n}"), *said("assistant", text)], "answer": "1"}
        for n in (0, 1)
        for text in "12"
    ]
    selected, _ = score(rows, "--select", "prompts", config="verifier")
    trainer = scripted_trainer(folder, Verifier(), selected, lambda position, _: f"{position % 2}{END}")
    trainer.train()
    assert trainer.state.log_history[0]["reward"] == 0.5


@pytest.mark.parametrize("by", ["group", "batch"])
def test_a_group_reward_gets_whole_groups_from_anywhere_in_a_long_file(score, folder, by):
    inner = (folder / "r.yaml").read_text()
    (folder / "n.yaml").write_text(f"{{type: normalize, by: {by}, scale: false, reward: {inner}}}")
    rng = random.Random(0)
    rows = [
        {"prompt": f"p{rng.randrange(90) if n % 3 else n // 9}", "completion": str(n)} for n in range(600)
    ]
    expected = []
    for row in rows:
        mates = [
            int(other["completion"]) for other in rows if by == "batch" or other["prompt"] == row["prompt"]
        ]
        expected.append(int(row["completion"]) - sum(mates) / len(mates))
    whole, _ = score(rows, config="n.yaml")
    assert [row["score"] for row in whole] == pytest.approx(expected)
    assert len(scored) == len(rows)

    lines = (folder / "out.jsonl").read_text().splitlines(keepends=True)
    (folder / "out.jsonl").write_text("".join(lines[:597]))
    scored.clear()
    assert score(rows, "--resume", config="n.yaml")[0] == whole
    assert (len(scored) < 60) == (by == "group")
