"""The report's figures, from logs that `Log` wrote."""

import gzip
import json
import statistics
import tracemalloc

import pytest
from PIL import Image

from rl_rewards import Log, Normalize, Sample, Score, Sum, Tolerate, as_reward
from rl_rewards.data.log import find_inputs
from rl_rewards.diagnostics.report import reading
from rl_rewards.diagnostics.report.curves import MAX_POINTS
from rl_rewards.diagnostics.report.summary import read_report
from rl_rewards.errors import UsageError
from tests.support.commands import COMMAND
from tests.support.commands import run as run_process
from tests.support.pages import command, write_rows
from tests.support.rewards import characters, number, samples


def row(score, step=0, prompt="q", time=0.0, rank=0, **fields):
    head = {"log_version": 1, "time": time, "rank": rank, "reward": "r", "step": step, "prompt": prompt}
    return head | {"completion": "c", "score": score, "status": "ok", "reason": "", "parts": {}} | fields


def write_steps(path, reward, steps):
    with Log(reward, path) as log:
        for step, completions in steps:
            log.score(samples(*completions, info={"step": step}))
    return path


def summary(*paths, **options):
    [only] = read_report(find_inputs(paths), **options).rewards
    return only


def means(curve):
    return [curve.points[index].mean for index in curve.bins]


def test_reward_parts_and_length_over_steps(tmp_path):
    reward = Sum({"value": number, "size": characters}, weights={"size": 10})
    run = summary(
        write_steps(tmp_path / "run.jsonl", reward, [(3, ["1", "3.0"]), (4, ["5", "5"]), (6, ["100", "2"])])
    )
    assert [run.axis.position(index) for index in run.reward.bins] == [3, 4, 6]
    assert means(run.reward) == [22, 15, 71]
    assert run.reward.points[0].deviation == statistics.pstdev([11, 33])
    assert {path: means(curve) for path, curve in run.parts.items()} == {
        "value": [2, 5, 51],
        "size": [2, 1, 2],
    }
    assert means(run.flat) == [0, 1, 0]
    assert (means(run.length), means(run.by_length)) == ([2, 1, 2], [(11 + 15 + 15 + 12) / 4, (33 + 130) / 2])
    assert run.length_correlation.mean == pytest.approx(1)
    assert [(e.completion, e.step) for e in run.best] == [("100", 6)]
    assert [e.score for e in run.worst] == [11, 12, 15, 33]
    assert run.best[0].reason == "value = 100; size = 3"


@pytest.mark.parametrize(
    ("reward", "outcome"),
    [(number, "failed"), (Tolerate(number), "masked"), (Tolerate(number, -9), "fallback")],
)
def test_failures_count_however_they_were_handled(tmp_path, reward, outcome):
    run = summary(write_steps(tmp_path / "run.jsonl", reward, [(0, ["1", "2", "3", "x"]), (1, ["y", "4"])]))
    assert {name: means(curve) for name, curve in run.rates.items()} == {outcome: [0.25, 0.5]}
    assert [(cause.count, cause.example.completion) for cause in run.causes] == [(2, "x")]
    assert run.worst[0].score == 1


def test_the_reward_is_shown_before_normalize(tmp_path):
    reward = Tolerate(Normalize(Sum({"value": number})))
    run = summary(write_steps(tmp_path / "run.jsonl", reward, [(0, ["1", "3"]), (1, ["5", "7", "x"])]))
    assert means(run.reward) == means(run.parts["value"]) == [2, 6]
    assert run.outcomes["masked"] == 1 and "before Normalize" in run.notes[0]


@pytest.mark.parametrize(
    ("reward", "shown", "parts"),
    [
        (Sum({"raw": number}, weights={"raw": 10}), [20, 60], {"raw"}),
        (Sum({"n": Normalize(number)}), [2, 6], {"n", "n/raw"}),
        (Sum({"raw": Normalize(number)}, weights={"raw": 10}), [20, 60], {"raw", "raw/raw"}),
        (as_reward(lambda s: Score(5, parts={"raw": Score(1)})), [5, 5], {"raw"}),
    ],
    ids=["a part called raw", "under a sum", "both", "a user's part called raw"],
)
def test_the_raw_reward_does_not_go_by_the_names_of_parts(tmp_path, reward, shown, parts):
    run = summary(write_steps(tmp_path / "run.jsonl", reward, [(0, "13"), (1, "57")]))
    assert (means(run.reward), set(run.parts)) == (shown, parts)


def test_a_log_with_no_raw_score_is_still_shown_before_normalize(tmp_path):
    parts = {"raw": Score(7, reason="why").to_dict()}
    rows = [row(-1, 0, reason="why", parts=parts), row(70, 1, reason="raw = 7 (why)", parts=parts)]
    assert means(summary(write_rows(tmp_path / "run.jsonl", rows)).reward) == [7, 70]


@pytest.mark.parametrize(
    ("config", "shown"), [("format", 0), ("{type: normalize, reward: {type: verifier}}", 0.5)]
)
def test_a_log_scored_again_shows_its_new_raw_reward(tmp_path, config, shown):
    with Log(Normalize(number), tmp_path / "run.jsonl") as log:
        log.score([Sample("p", answer, "3", info={"step": 0}) for answer in "13"])
    (tmp_path / "new.yaml").write_text(config if "{" in config else f"type: {config}")
    run_process(*COMMAND, "score", "new.yaml", "run.jsonl", "-o", "again.jsonl", cwd=tmp_path, check=True)
    assert means(summary(tmp_path / "again.jsonl").reward) == [shown]


def test_one_prompt_with_two_pictures_is_two_groups(tmp_path):
    batch = [
        Sample("What is this?", score, info={"step": 0, "image": Image.new("RGB", (200, 200), colour)})
        for colour, score in [("red", "1"), ("red", "1"), ("blue", "0"), ("blue", "0")]
    ]
    with Log(number, tmp_path / "run.jsonl") as log:
        log.score(batch)
    flat = summary(tmp_path / "run.jsonl").flat
    assert (flat.count, flat.mean) == (2, 1)


def test_a_group_is_joined_across_ranks_whose_files_are_found(tmp_path):
    first = write_rows(tmp_path / "run.jsonl", [row(1, prompt="a"), row(1, prompt="a"), row(0, prompt="b")])
    write_rows(tmp_path / "run.rank1.jsonl", [row(0, prompt="a", rank=1), row(0, prompt="a", rank=1)])
    write_rows(tmp_path / "run.rank2.1.jsonl", [row(0, prompt="b", rank=2)])
    (tmp_path / "run.rank3.jsonl").touch()
    write_rows(tmp_path / "run.scored.jsonl", [{"prompt": "not a log"}])
    for paths in ([first], [tmp_path], [first, tmp_path / "run.rank1.jsonl", first]):
        run = summary(*paths)
        assert (run.outcomes.total(), run.ranks, run.flat.count, run.flat.mean) == (6, 3, 2, 0.5)


def test_a_restart_cuts_a_line_and_repeats_steps(tmp_path):
    path = write_steps(tmp_path / "run.jsonl", number, [(0, "11"), (1, "11"), (2, "119")])
    path.write_bytes(path.read_bytes()[:-20])
    write_steps(path, number, [(1, "00"), (2, "00"), (3, "009")])
    path.write_bytes(path.read_bytes()[:-20])
    assert read_report([path]).cut_lines == 2
    run = summary(path)
    assert (means(run.reward), run.flat.count, run.flat.mean) == ([1, 0.5, 0.5, 0], 6, 1)
    assert "2 steps from 1 to 2 were run more than once" in run.notes[0]


def test_a_line_may_be_cut_at_any_byte(tmp_path):
    path = tmp_path / "run.jsonl"
    line = json.dumps(row(1, completion="答案 \N{GRINNING FACE}"), ensure_ascii=False).encode()
    for end in range(1, len(line)):
        path.write_bytes(line[:end] + b"\n" + line + b"\n" + line[:end] + b"\0" * (end % 3))
        report = read_report([path])
        assert (report.cut_lines, report.rewards[0].outcomes.total()) == (2, 1)


def test_a_compressed_log_that_was_cut(tmp_path):
    data = write_rows(tmp_path / "plain", [row(n, prompt=str(n)) for n in range(3000)]).read_bytes()
    (path := tmp_path / "run.jsonl.gz").write_bytes(gzip.compress(data)[:-200])
    (tmp_path / "run.rank1.jsonl.gz").write_bytes(gzip.compress(data))
    assert 5500 < summary(path).outcomes.total() < 6000


def test_a_servers_log_goes_by_time(tmp_path):
    arrivals = [(0, 1), (5, 1), (20, 0), (30, 0), (1000, 1), (1001, 1)]
    path = write_rows(
        tmp_path / "run.jsonl", [row(score, step=None, time=1.7e9 + t) for t, score in arrivals]
    )
    run = summary(path)
    assert run.axis.unit == "minutes" and run.axis.position(run.reward.bins[-1]) == pytest.approx(
        16.6, abs=0.1
    )
    assert (run.flat.count, run.flat.mean) == (2, 0.5)
    assert (summary(path, group_size=2).flat.count, summary(path, group_size=2).flat.mean) == (3, 1)


def test_a_long_run_is_binned(tmp_path):
    rows = [row(step, step=step) for step in range(1000)] + [row(5000, step=None)]
    run = summary(write_rows(tmp_path / "run.jsonl", rows))
    assert len(run.reward.bins) == MAX_POINTS
    assert means(run.reward) == [run.axis.position(index) for index in run.reward.bins]
    assert run.reward.ends == (99.5, 899.5)
    assert [e.score for e in run.worst] == [0] and run.best[0].score == 5000


def test_among_equal_scores_the_latest_are_shown(tmp_path):
    rows = [row(step % 2, step=step, completion=f"c{step}") for step in range(100)]
    run = summary(write_rows(tmp_path / "run.jsonl", rows))
    assert [e.step for e in run.best] == list(range(99, 83, -2))
    assert [e.step for e in run.worst] == list(range(98, 82, -2))


def test_rewards_that_share_a_file_are_kept_apart(tmp_path):
    path = tmp_path / "run.jsonl"
    with Sum([Log(number, path), Log(characters, path)]) as reward:
        reward.score([Sample("q", "100")])
    assert {run.name: run.reward.mean for run in read_report([path]).rewards} == {
        "number": 100,
        "characters": 3,
    }


@pytest.mark.slow
def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch):
    def peak(count):
        def odd(n):  # a new step, prompt, part and cause of failure in every row
            word = "".join(chr(ord("a") + int(digit)) for digit in str(n))
            failure = {"score": None, "status": "failed", "reason": word} if n % 2 else {}
            return row(0, n // 10, word, parts={word: {"score": 1, "status": "ok"}}) | failure

        path = write_rows(tmp_path / "run.jsonl", map(odd, range(count)))
        tracemalloc.start()
        assert summary(path).outcomes.total() == count
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(reading, "_MAX_BUFFERED_ROWS", 100)
    assert peak(12_000) < peak(2000) + 100_000  # 10 bytes a row


ODD_LOGS = {
    "one row": [row(1, step=None)],
    "all failed": [row(None, step, status="failed", reason="down") for step in (0, 1)],
    "all skipped": [row(None, status="skipped")],
    "huge": [row(1e300), row(-1e300, completion="x" * 2_000_000), row(1e-300, step=10**12)],
    "the largest floats": [row(sign * 1.7e308, completion="x" * (2 + sign)) for sign in (1, -1, -1)],
    "a data set's own step": [row(1, step="first"), row(0, step=[1])],
}


@pytest.mark.parametrize("rows", ODD_LOGS.values(), ids=ODD_LOGS)
def test_any_log_makes_a_small_page(tmp_path, rows):
    page = tmp_path / "new/report.html"
    assert command("report", write_rows(tmp_path / "run.jsonl", rows), "--html", page).exit_code == 0
    assert f"{len(rows)} sample" in page.read_text() and page.stat().st_size < 300_000


def test_a_huge_score_is_capped_with_a_note(tmp_path):
    run = summary(write_steps(tmp_path / "run.jsonl", Sum({"value": number}), [(0, ["-1.7e308", "0"])]))
    assert (run.reward.mean, run.parts["value"].mean) == (-5e99, -5e99)
    assert "beyond ±1e+100" in run.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("", "no samples"),
        ("prompt,completion\n", "not valid JSON"),
        ('{"prompt": "q", "score": 1}\n', "line 1, is not from a reward log"),
        (json.dumps(row(1, log_version=2)), "Upgrade"),
        (
            json.dumps(row(1)) + '\n{"log_version": 1}',
            "line 2: this is not a line that Log wrote: it has no 'prompt'",
        ),
        (json.dumps(row("high")), "line 1: this is not a line that Log wrote"),
        *(
            (json.dumps(row(1) | {key: value}), f"line 1: .* its '{key}' is")
            for key in ("time", "rank")
            for value in (float("nan"), float("inf"), -1e308, 10**30)
        ),
    ],
)
def test_what_is_not_a_log_is_refused(tmp_path, text, message):
    if text is not None:
        (tmp_path / "run.jsonl").write_text(text)
    with pytest.raises(UsageError, match=message):
        command("report", tmp_path / "run.jsonl", "--html", tmp_path / "report.html")
    assert not (tmp_path / "report.html").exists()


def test_a_log_is_never_overwritten(tmp_path):
    logs = [write_rows(tmp_path / name, [row(1)]) for name in ("run.log", "a.jsonl", "b.jsonl")]
    for page, log in ((logs[0], logs[0]), (logs[1], logs[2])):
        with pytest.raises(UsageError):
            command("report", "--html", page, log)
        assert summary(page).reward.mean == 1


def test_the_share_of_cut_off_replies_counts_those_that_say(tmp_path):
    rows = [row(1, step, truncated=cut) for step, cut in ((0, True), (0, False), (1, False), (1, None))]
    write_rows(tmp_path / "run.jsonl", rows)
    assert means(summary(tmp_path / "run.jsonl").truncated) == [0.5, 0]
    command("report", tmp_path / "run.jsonl", "--html", tmp_path / "report.html")
    assert "of 3 samples stopped at the token limit" in (tmp_path / "report.html").read_text()
