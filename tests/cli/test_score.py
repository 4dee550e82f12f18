import json
import os
import pty
import subprocess

import pytest

from tests.support.commands import COMMAND, environment, run
from tests.support.rewards import wait_until

REWARD = """
import os, pathlib, time

def number(sample):
    print("a stray print")
    if sample.completion == os.environ.get("STALL_AT"):
        pathlib.Path("stalled").touch()
        time.sleep(400)
    return float(sample.completion)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(REWARD)
    (tmp_path / "number.yaml").write_text("{type: python, path: 'mine:number'}")
    (tmp_path / "z.yaml").write_text(
        "{type: normalize, scale: false, reward: {type: python, path: 'mine:number'}}"
    )
    return tmp_path


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def numbered(count):
    return lines({"prompt": f"p{n % 2}", "completion": str(n)} for n in range(count))


def score(*arguments, **options):
    return run(*COMMAND, "score", *arguments, **options)


def test_rows_keep_their_columns_and_gain_results():
    rows = [
        {"id": 1, "prompt": "p", "completion": "2", "score": "mine"},
        {"prompt": "q", "completions": ["3", "5"]},
    ]
    result = score("number.yaml", "-", input=lines(rows), check=True)
    assert parsed(result.stdout) == [
        {"id": 1, "prompt": "p", "completion": "2", "input_score": "mine"}
        | {"score": 2, "status": "ok", "reason": "", "parts": {}},
        rows[1] | {"scores": [3, 5], "statuses": ["ok", "ok"], "reasons": ["", ""], "parts": [{}, {}]},
    ]
    assert "3 ok. Mean score: 3.333" in result.stderr


def test_a_failed_sample_has_no_score_and_shows_its_traceback():
    result = score("number.yaml", input=lines([{"prompt": "p", "completion": "\x1b[2J[red]"}]))
    assert (result.returncode, parsed(result.stdout)[0]["score"]) == (1, None)
    assert "return float(sample.completion)" in result.stderr
    assert "standard input, line 1" in result.stderr
    assert "\x1b" not in result.stderr


def test_the_first_failure_shows_while_the_run_goes_on(folder):
    (folder / "in.jsonl").write_text(lines([{"prompt": "p", "completion": "oops"}]) + numbered(300))
    command = [*COMMAND, "score", "number.yaml", "in.jsonl", "-o", "out.jsonl"]
    with (
        (folder / "messages").open("w") as messages,
        subprocess.Popen(command, env=environment(STALL_AT="200"), stderr=messages) as process,
    ):
        wait_until((folder / "stalled").exists)
        process.kill()
    assert "First failure, in.jsonl, line 1: ValueError" in (folder / "messages").read_text()


def test_rrhf_lines_become_one_array():
    given = [["p", ["1", "2"], "3", "4"], ["q", [], "5", "6"]]
    assert json.loads(score("number.yaml", "--format", "rrhf", input=lines(given), check=True).stdout) == [
        {"prompt": "p", "response": ["1", "2", "3", "4"], "scores": [1, 2, 3, 4]},
        {"prompt": "q", "response": ["5", "6"], "scores": [5, 6]},
    ]
    assert json.loads(score("number.yaml", "--format", "rrhf", check=True).stdout) == []
    assert (
        "line 2: expected [prompt"
        in score("number.yaml", "--format", "rrhf", input=lines([given[0], ["p"]])).stderr
    )


def test_normalize_sees_the_whole_file_also_when_resumed(folder):
    (folder / "in.jsonl").write_text(numbered(3000))
    score("z.yaml", "in.jsonl", "-o", "out.jsonl", check=True)
    whole = (folder / "out.jsonl").read_text()
    assert [row["score"] for row in parsed(whole)] == [n - 1499 - n % 2 for n in range(3000)]
    (folder / "out.jsonl").write_text(whole[:5000])
    score("z.yaml", "in.jsonl", "-o", "out.jsonl", "--resume", check=True)
    assert (folder / "out.jsonl").read_text() == whole


@pytest.mark.parametrize("layout", ["rows", "rrhf"])
def test_resuming_after_kill_9_loses_and_repeats_no_row(folder, layout):
    rrhf = lines(["p", [], str(n), "0"] for n in range(300))
    (folder / "in.jsonl").write_text(rrhf if layout == "rrhf" else numbered(300))
    arguments = ["number.yaml", "in.jsonl", "--format", layout]
    whole = score(*arguments, check=True).stdout
    command = [*COMMAND, "score", *arguments, "-o", "out.json"]
    with subprocess.Popen(command, env=environment(STALL_AT="200"), stderr=subprocess.DEVNULL) as process:
        wait_until((folder / "stalled").exists)
        process.kill()
    assert 0 < (folder / "out.json").stat().st_size < len(whole)
    os.truncate(folder / "out.json", (folder / "out.json").stat().st_size - 7)  # as if killed in mid-write
    for _ in range(2):
        score(*arguments, "-o", "out.json", "--resume", env={"STALL_AT": "1"}, check=True)
        assert (folder / "out.json").read_text() == whole


def test_a_bad_row_keeps_the_rows_before_it(folder):
    (folder / "in.jsonl").write_text(numbered(3) + "{oops\n")
    result = score("number.yaml", "in.jsonl", "-o", "out.jsonl")
    assert (result.returncode, len(parsed((folder / "out.jsonl").read_text()))) == (2, 3)
    assert "in.jsonl, line 4: not valid JSON" in result.stderr
    assert "Traceback" not in result.stderr


def test_an_output_of_other_rows_is_neither_resumed_nor_lost(folder):
    (folder / "out.jsonl").write_text(earlier := '{"prompt": "another input"}\n')
    refused = score("number.yaml", "-o", "out.jsonl", "--resume", input=numbered(2))
    assert (refused.returncode, (folder / "out.jsonl").read_text()) == (2, earlier)
    score("number.yaml", "-o", "out.jsonl", input=numbered(2), check=True)
    assert (folder / "out.jsonl.bak").read_text() == earlier


@pytest.mark.parametrize(
    "ending", ["in.jsonl -o link.jsonl", "-o in.jsonl < in.jsonl", "in.jsonl >> in.jsonl"]
)
def test_the_output_never_overwrites_the_input(folder, ending):
    (folder / "in.jsonl").write_text(numbered(2))
    (folder / "link.jsonl").symlink_to("in.jsonl")
    result = run("sh", "-c", f"python -m rl_rewards score number.yaml {ending}")
    assert (result.returncode, (folder / "in.jsonl").read_text()) == (2, numbered(2))
    assert "would overwrite" in result.stderr


def test_a_log_is_scored_again_under_another_config(folder):
    (folder / "logged.yaml").write_text("{type: log, path: run.jsonl, reward: format}")
    score("logged.yaml", input=lines([{"prompt": "p", "completion": "4", "solution": "4"}]), check=True)
    (row,) = parsed(score("verifier", "run.jsonl", check=True).stdout)
    assert (row["input_score"], row["score"]) == (0, 1)


def test_a_terminal_shows_a_progress_bar(folder):
    (folder / "in.jsonl").write_text(numbered(2))
    screen, terminal = pty.openpty()
    command = [*COMMAND, "score", "format", "in.jsonl", "-o", "out.jsonl"]
    subprocess.run(command, stderr=terminal, env=environment(TERM="xterm"), check=True)
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen), os.close(terminal)
    assert "━" in shown and "2 rows" in shown
    assert "━" not in score("format", "in.jsonl").stderr


def test_rows_and_the_bar_do_not_share_a_line_of_the_terminal(folder):
    (folder / "in.jsonl").write_text(numbered(2))
    screen, terminal = pty.openpty()
    command = [*COMMAND, "score", "format", "in.jsonl"]
    subprocess.run(command, stdout=terminal, stderr=terminal, env=environment(TERM="xterm"), check=True)
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen), os.close(terminal)
    left = [line.rpartition("\x1b[2K")[2] for line in shown.split("\n")]  # what follows "erase this line"
    assert "━" in shown
    assert [json.loads(line)["completion"] for line in left if "{" in line] == ["0", "1"]


def test_a_config_may_name_a_column_inside_an_object(folder):
    route = {
        "type": "route",
        "column": "extra_info.task",
        "routes": {"math": "verifier"},
        "default": "format",
    }
    (folder / "dots.json").write_text(json.dumps(route | {"reference_column": "reward_model.ground_truth"}))
    rows = [
        {
            "prompt": "a",
            "completion": "4",
            "extra_info": {"task": "math"},
            "Reward_Model": {"ground_truth": 4},
        },
        {"prompt": "b", "completion": "4", "extra_info": {"task": "chat"}},
    ]
    result = run(*COMMAND, "score", "dots.json", input=lines(rows), check=True)
    assert [(row["score"], *row["parts"]) for row in parsed(result.stdout)] == [(1, "math"), (0, "default")]


@pytest.mark.parametrize("now", [{"id": 42}, {}, {"id": 420, "more": 1}])
def test_resuming_compares_the_last_column_whole(folder, now):
    row, arguments = {"prompt": "p", "completion": "1"}, ["number.yaml", "-o", "out.jsonl", "--resume"]
    score(*arguments, input=lines([row | {"id": 420}]), check=True)
    refused = score(*arguments, input=lines([row | now]))
    assert refused.returncode == 2 and "line 1 of out.jsonl is not the scored form" in refused.stderr


def test_resuming_notices_a_changed_config(folder):
    def resume(text, *flags, pattern="0"):
        (folder / "c.yaml").write_text(text)
        arguments = ["c.yaml", "-o", "out.jsonl", "--resume", *flags]
        return score(*arguments, input=numbered(2), env={"PATTERN": pattern})

    config = "type: format\npattern: ${PATTERN}"
    assert resume(config).returncode == resume("{pattern: '0', type: format}  # the same").returncode == 0
    for refused in (resume(config, pattern="1"), resume(config, "--group-column", "prompt")):
        assert refused.returncode == 2 and "another config" in refused.stderr
    (folder / ".out.jsonl.config").unlink()
    assert resume(config, pattern="1").returncode == 0
    assert [row["score"] for row in parsed((folder / "out.jsonl").read_text())] == [1, 0]


def test_resuming_notices_that_the_rewards_code_has_changed(folder):
    def resume(value, rows):
        (folder / "constant.py").write_text(f"def constant(sample):\n    return {value}\n")
        return score("c.yaml", "-o", "out.jsonl", "--resume", input=numbered(rows))

    # The log is a file that the config names too, and it grows with every run.
    inner = "{type: python, path: 'constant:constant'}"
    (folder / "c.yaml").write_text(f"{{type: log, path: run.jsonl, reward: {inner}}}")
    assert resume(1, rows=1).returncode == resume(1, rows=2).returncode == 0
    refused = resume(100, rows=3)
    assert refused.returncode == 2 and "another version of a file" in refused.stderr
    assert [row["score"] for row in parsed((folder / "out.jsonl").read_text())] == [1, 1]


def test_a_second_run_leaves_the_output_of_a_running_one_alone(folder):
    (folder / "in.jsonl").write_text(numbered(300))
    arguments = ["number.yaml", "in.jsonl", "-o", "out.jsonl"]
    command = [*COMMAND, "score", *arguments, "--resume"]
    with subprocess.Popen(command, env=environment(STALL_AT="200"), stderr=subprocess.DEVNULL) as process:
        try:
            wait_until((folder / "stalled").exists)
            written = (folder / "out.jsonl").read_text()
            others = [score(*arguments, "--resume"), score(*arguments)]
        finally:
            process.kill()
    assert all(other.returncode == 2 and "another run is writing" in other.stderr for other in others)
    assert (folder / "out.jsonl").read_text() == written


@pytest.mark.parametrize(("config", "status"), [("tolerant.yaml", 0), ("number.yaml", 1)])
def test_resuming_rrhf_tells_a_masked_sample_from_a_failed_one(folder, config, status):
    inner = (folder / "number.yaml").read_text()
    (folder / "tolerant.yaml").write_text(f"{{type: tolerate, max_rate: 1, reward: {inner}}}")
    arguments = [config, "--format", "rrhf", "-o", "out.json", "--resume"]
    runs = [score(*arguments, input=lines([["p", ["oops"], "1", "2"]])) for _ in range(2)]
    assert [done.returncode for done in runs] == [status] * 2
    assert json.loads((folder / "out.json").read_text())[0]["scores"] == [None, 1, 2]


TRACED = """
import atexit, tracemalloc
from rl_rewards.cli.main import main

tracemalloc.start()
atexit.register(lambda: print(tracemalloc.get_traced_memory()[1]))
main()
"""


def test_large_rows_are_held_a_few_at_a_time(folder):
    with (folder / "in.jsonl").open("w") as file:
        for n in range(400):  # only the last row shows that the file has references
            row = {"prompt": str(n), "completion": "4", "page": "x" * 400_000}
            file.write(lines([row | {"answer": "4"} if n == 399 else row]))
    done = run("python", "-c", TRACED, "score", "verifier", "in.jsonl", "-o", os.devnull)
    assert "Rows: 400" in done.stderr and "1 ok" in done.stderr
    assert int(done.stdout) < (folder / "in.jsonl").stat().st_size / 3
