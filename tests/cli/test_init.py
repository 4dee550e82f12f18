"""`init`, and each starter that it writes, with tiny models in place of the published ones."""

import json
import os
import re
import runpy
import sys
from pathlib import Path

import pytest

from rl_rewards.cli.init import STARTERS, STARTERS_FOLDER
from rl_rewards.errors import UsageError
from tests.support.commands import run
from tests.support.docs import ROOT
from tests.support.openrlhf import launch, post
from tests.support.pages import command
from tests.support.policy import tiny_judge, tiny_policy
from tests.support.scripted import END, tool_call
from tests.support.server import rollouts

RULES = ["math", "code", "instructions", "tools", "sql"]
FILES = {"reward.yaml", "problems.jsonl", "train.sh", "trl_grpo.py"}


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def train(flags, monkeypatch):
    """Run what train.sh would start in this process, which has torch loaded, and return the log."""
    started = run("./train.sh", *flags.split(), env={"PYTHON": "echo"}, check=True).stdout.split()
    monkeypatch.setattr(sys, "argv", started)
    monkeypatch.syspath_prepend(Path.cwd())
    runpy.run_path(started[0], run_name="__main__")
    return rows_of("runs/first/rewards.jsonl")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_with_no_name_it_lists_the_starters_and_writes_nothing():
    listed = [line.split()[0] for line in command("init").stdout.splitlines()[1:]]
    assert listed == [*RULES, "agent", "search", "rubric", "reward-model"]
    assert os.listdir() == []


def test_it_makes_the_folder_and_keeps_what_else_is_there():
    command("init", "Math", "-o", "new folder/inside")
    assert set(os.listdir("new folder/inside")) == FILES
    command("init", "code")
    assert set(os.listdir()) == FILES | {"new folder"}


@pytest.mark.parametrize("make", [Path.touch, Path.mkdir, lambda path: path.symlink_to("absent")])
@pytest.mark.parametrize("name", sorted(FILES))
def test_it_writes_nothing_if_anything_is_in_the_way(name, make):
    make(Path(name))
    with pytest.raises(UsageError, match=f"nothing was written, to keep {name}"):
        command("init", "math")
    assert os.listdir() == [name]


def test_a_file_in_the_way_of_the_databases_folder_is_kept():
    Path("databases").touch()
    with pytest.raises(UsageError, match="databases is not a folder"):
        command("init", "sql")
    assert os.listdir() == ["databases"]


def test_a_full_disk_leaves_nothing_in_the_way_of_another_try(monkeypatch):
    def write(path, _):
        if path.name == "train.sh":
            raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write)
    with pytest.raises(OSError, match="No space"):
        command("init", "math")
    assert os.listdir() == []


def test_bad_usage():
    with pytest.raises(UsageError, match="Did you mean 'math'"):
        command("init", "maths")
    Path("file").touch()
    with pytest.raises(UsageError, match="file is not a folder"):
        command("init", "math", "-o", "file")


def test_the_repository_holds_one_copy_of_each_config_and_recipe():
    paths = [
        path
        for folder in (STARTERS_FOLDER, ROOT / "configs", ROOT / "recipes")
        for path in folder.rglob("*.*")
    ]
    files = {path.resolve(strict=True) for path in paths}
    assert len({file.read_bytes() for file in files}) == len(files)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    from tests.support.checkpoints import classifier

    folder = tmp_path_factory.mktemp("models")
    return {
        "MODEL": tiny_policy(folder / "policy"),
        "JUDGE_MODEL": tiny_judge(folder / "judge"),
        "REWARD_MODEL": classifier(folder / "reward", max_position_embeddings=2048).path,
    }


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in STARTERS if not STARTERS[name].environment])
def test_a_starter_passes_check_and_audit_scores_and_trains(name, models, monkeypatch):
    for variable, path in models.items():
        monkeypatch.setenv(variable, path)
    command("init", name)
    checked = command("check", "reward.yaml")
    assert checked.exit_code == 0, checked.stdout

    few = [] if name in RULES else ["--prompts", 1]  # a random model has flaws, which prove nothing
    command("audit", "reward.yaml", "problems.jsonl", "--json", "audit.json", *few)
    audit = json.loads(Path("audit.json").read_text())
    assert audit["failures"] == []
    assert audit["passed"] or name not in RULES

    command("score", "reward.yaml", "problems.jsonl", "-o", "scored.jsonl")
    for row in rows_of("scored.jsonl"):
        assert row["statuses"] == ["ok", "ok"]
        assert [score >= 1 for score in row["scores"]] == row["correct"] or name not in RULES

    flags = "--max_steps 1 --per_device_train_batch_size 8 --num_generations 2 --held_out_tries 1"
    log = train(flags, monkeypatch)
    assert [record["status"] for record in log] == ["ok"] * 8
    assert not any("correct" in record["info"] for record in log)
    assert Path("runs/first/model.safetensors").exists()


@pytest.mark.parametrize("name", RULES)
def test_a_starter_serves_its_rows_to_openrlhf(name, tmp_path):
    command("init", name, "--trainer", "openrlhf")
    with launch(tmp_path / "train.sh", tmp_path) as started:
        flags = dict(zip(started.flags, started.flags[1:], strict=False))  # a later one overrides
        rows = rows_of(flags["--data.prompt_dataset"])
        assert int(flags["--rollout.batch_size"]) <= len(rows)
        row = rows[0]
        asked = row["prompt"] if isinstance(row["prompt"], str) else row["prompt"][-1]["content"]
        body = rollouts(*[(asked, reply, row[flags["--data.label_key"]]) for reply in row["completions"]])
        assert post(flags["--reward.remote_url"], body)["rewards"] == [1, 0]
        assert started.finish() == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_agent_takes_a_step_and_its_log_is_scored_again(models, monkeypatch):
    monkeypatch.setenv("MODEL", models["MODEL"])
    command("init", "agent")
    assert command("check", "reward.yaml").exit_code == 0

    flags = "--max_steps 1 --per_device_train_batch_size 2 --num_generations 2 --max_completion_length 8"
    log = train(flags, monkeypatch)
    assert [record["environment"] for record in log] == [{"degrees": log[0]["info"]["start"]}] * 2

    log[0]["environment"]["degrees"] = log[0]["reference"]
    Path("edited.jsonl").write_text("".join(json.dumps(record) + "\n" for record in log))
    command("score", "reward.yaml", "edited.jsonl", "-o", "scored.jsonl")
    assert [row["score"] for row in rows_of("scored.jsonl")] == [log[0]["score"] + 1, log[1]["score"]]


def test_the_search_tool_finds_each_answer_and_the_reward_passes_check_and_audit():
    command("init", "search")
    assert command("check", "reward.yaml").exit_code == 0
    assert command("audit", "reward.yaml", "problems.jsonl").exit_code == 0

    library = runpy.run_path("library.py")["Library"]()
    library.reset()
    for row in rows_of("problems.jsonl"):
        assert f" {row['reference'][0]}." in library.search(row["prompt"])
    assert library.search("the moon") == "Nothing was found."


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_search_agent_is_paid_for_its_answer_and_not_for_what_the_tool_returned(models, monkeypatch):
    import trl

    def write_turns(trainer, prompt_ids, *_, **__):
        """Both rollouts search. The first then answers from the result, and the second gives up."""
        turns = []
        for position, text in enumerate(trainer.processing_class.batch_decode(prompt_ids)):
            result = re.search(r"(\w+)\.\nNow answer", text)
            if result:
                turns.append([result[1], "I give up."][position] + END)
            else:
                question = re.findall(r"user\n(.*)<\|im_end\|>", text)[-1]
                turns.append(tool_call("search", json.dumps({"query": question})))
        ids = [trainer.processing_class.encode(turn) for turn in turns]
        return (ids, None) if trl.__version__ == "1.6.0" else (ids, None, None)

    monkeypatch.setattr(trl.GRPOTrainer, "_generate_single_turn", write_turns)
    monkeypatch.setenv("MODEL", models["MODEL"])
    command("init", "search")
    flags = "--max_steps 1 --per_device_train_batch_size 2 --num_generations 2 --max_completion_length 400"
    log = train(flags, monkeypatch)
    assert [record["score"] for record in log] == [1, 0]
    for record in log:
        assert [turn["role"] for turn in record["completion"]] == ["assistant", "tool", "assistant"]
        assert record["environment"] == {"queries": [record["prompt"][-1]["content"]]}
        assert "correct" not in record["info"]


@pytest.mark.parametrize(
    ("name", "trainer", "said"),
    [
        ("math", "trl", ["train.sh needs the 'trl' extra"]),
        ("agent", "trl", ["train.sh needs the 'trl' extra"]),
        ("rubric", "openrlhf", ["The reward needs the 'models' extra", "train.sh needs a GPU and OpenRLHF"]),
    ],
)
def test_it_says_what_to_install(name, trainer, said):
    output = command("init", name, "--trainer", trainer).output
    assert [sentence for sentence in said if sentence not in output] == []


@pytest.mark.parametrize("name", ["agent", "search"])
def test_only_trl_runs_an_agent(name):
    with pytest.raises(UsageError, match="only TRL runs"):
        command("init", name, "--trainer", "openrlhf")
