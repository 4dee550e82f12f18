"""Functions on the main thread of worker processes."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
import time
import traceback

import psutil
import pytest

from rl_rewards import RewardError, Sum, as_reward, load
from tests.support.commands import environment, run
from tests.support.rewards import samples, values, wait_until

LOCK = threading.Lock()  # a function that uses it can only be sent by its name


@as_reward(processes=2, timeout=2)
def worker(sample):
    with LOCK:
        assert threading.current_thread() is threading.main_thread()
    if sample.completion == "stall":
        re.fullmatch("(a+)+b", "a" * 99)  # it never lets go of the interpreter
    if sample.completion == "crash":
        os._exit(1)
    return os.getpid() / int(sample.completion)


def ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def both_workers():
    """One of them may take a whole batch before the other wakes."""
    pids = set()
    wait_until(lambda: pids.update(values(worker, samples(*"1111"))) or len(pids) >= 2)
    return pids


def test_a_stall_or_a_crash_fails_alone_and_the_worker_is_replaced():
    with worker:
        first = both_workers()
        stalled, crashed, raised, fine = worker.score(samples("stall", "crash", "0", "1"))
        later = both_workers()
    assert len(first) == len(later) == 2 and None not in first | later and fine.status == "ok"
    assert "no result within 2 s" in stalled.reason
    assert "died" in crashed.reason
    assert "os.getpid() / int(" in "".join(traceback.format_exception(raised.error))
    wait_until(lambda: all(map(ended, later)))


def test_on_timeout_makes_it_the_policys_doing():
    with as_reward(worker.function, processes=1, timeout=0.2, on_timeout=0) as reward:
        assert values(reward, samples("stall")) == [0]
        reward.timeout = 600
        assert reward.score(samples("crash"))[0].status == "failed"


GRADER = threading.Lock()  # as in TRL's accuracy_reward
RELEASE = threading.Event()


def graded_in_turn(solution_str, **_):
    with GRADER:
        return RELEASE.wait() if solution_str == "stall" else float(solution_str)


def all_graded_in_turn(completions, **_):
    return list(map(graded_in_turn, completions))


@pytest.mark.parametrize(
    ("function", "options"),
    [(graded_in_turn, {"style": "verl"}), (all_graded_in_turn, {"style": "trl", "shape": "text"})],
)
def test_a_stalled_call_that_holds_a_lock_gets_no_other_answer_on_timeout(function, options):
    with as_reward(function, timeout=2, on_timeout=-1, **options) as reward:
        assert values(reward, samples("1", "stall", "3")) == [1, -1, 3]


def test_a_runaway_pattern_gets_no_other_answer_on_timeout():
    reward = as_reward(lambda s: bool(re.fullmatch("(a+)+b", s.completion)), timeout=1, on_timeout=-1)
    with reward:
        assert values(reward, samples("ab", "a" * 99, "aab")) == [1, -1, 1]


def test_on_timeout_is_refused_where_the_culprit_cannot_be_told():
    lock = threading.Lock()
    with pytest.raises(RewardError, match=r"on_timeout.*cannot be sent.*top of a module"):
        as_reward(lambda sample: lock.locked(), on_timeout=0).start()
    with pytest.raises(RewardError, match="Set processes=4 in place of concurrency"):
        as_reward(len, on_timeout=0, concurrency=4)


def test_the_imports_of_a_new_worker_are_not_charged_to_its_first_sample(tmp_path, monkeypatch):
    for number in range(6):
        following = f"import slow_{number + 1}" if number < 5 else ""
        (tmp_path / f"slow_{number}.py").write_text(f"import time\ntime.sleep(0.4)\n{following}")
    monkeypatch.syspath_prepend(tmp_path)
    with as_reward(lambda _: bool(__import__("slow_0")), timeout=1.5, on_timeout=0) as reward:
        assert values(reward, samples("a")) == [1]


def test_an_async_function_that_blocks_the_loop_costs_no_other_sample_or_reward_its_score():
    async def waits(sample):
        for _ in range(3):
            await asyncio.sleep(0.01)
        return 1

    async def blocks(sample):
        if sample.completion == "block":
            time.sleep(2.5)
        await asyncio.sleep(600 if sample.completion == "stall" else 0.01)
        return await waits(sample)

    neighbours = [as_reward(waits, timeout=1, on_timeout=-10), as_reward(lambda _: 1, timeout=1)]
    reward = Sum([*neighbours, as_reward(blocks, timeout=1, on_timeout=-1)])
    scores = values(reward, samples("fine", "block", "stall", "fine"))
    assert (scores[0], scores[2], scores[3]) == (3, 1, 3)


def usual_math_verify(text, reference):
    from math_verify import parse, verify

    try:
        return float(verify(parse(reference), parse(text)))
    except Exception:
        return 0.0


@pytest.mark.slow
def test_the_usual_math_verify_function_just_works(recwarn):
    def for_trl(completions, answer, **_):
        return list(map(usual_math_verify, completions, answer))

    def for_verl(data_source, solution_str, ground_truth, extra_info=None):
        return usual_math_verify(solution_str, ground_truth)

    for function, options in ((for_trl, {"style": "trl", "shape": "text"}), (for_verl, {"style": "verl"})):
        with as_reward(function, **options) as reward:
            assert values(reward, samples("$\\frac12$", "$3$", reference="$0.5$")) == [1, 0]
    assert not [warning for warning in recwarn if "processes" in str(warning.message)]


def with_alarm(sample, held=None):
    try:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    except Exception:
        return 0
    return 1


def test_a_function_of_a_sample_that_uses_signal_is_told_the_fix():
    with as_reward(with_alarm) as reward, pytest.warns(UserWarning, match="processes=1"):
        assert values(reward, samples("a", "b")) == [1, 1]
    lock = threading.Lock()
    with pytest.raises(RewardError, match=r"uses `signal`.*cannot be sent.*processes=1"):
        as_reward(lambda sample: with_alarm(sample, lock)).score(samples("a"))


def test_a_file_named_in_a_config_is_found_by_the_workers(tmp_path):
    source = (
        "import threading\nLOCK = threading.Lock()\nasync def f(sample):\n    return len([LOCK, sample])\n"
    )
    (tmp_path / "my file.py").write_text(source)
    (tmp_path / "r.yaml").write_text("{type: python, path: 'my file.py:f', processes: 1, on_timeout: 0}")
    with load(tmp_path / "r.yaml") as reward:
        assert values(reward, samples("a")) == [2]


UNGUARDED = """
import multiprocessing, os
from rl_rewards import Sample, as_reward

print("top of the script", flush=True)
OFFSET = 2

@as_reward(processes=1)
def reward(sample):
    print("a stray print")
    return len(sample.completion) + OFFSET

def use():
    print(reward.score([Sample("p", "abc")])[0].value, flush=True)

use()
daemon = multiprocessing.get_context("fork").Process(target=use, daemon=True)
daemon.start()
daemon.join()
use()
"""


@pytest.mark.parametrize("has_file", [True, False], ids=["script", "notebook"])
def test_it_works_with_no_main_guard_and_from_a_daemon(tmp_path, has_file):
    (tmp_path / "script.py").write_text(UNGUARDED)
    result = run(
        sys.executable, *(["script.py"] if has_file else ["-c", UNGUARDED]), cwd=tmp_path, check=True
    )
    assert result.stdout.splitlines() == ["top of the script", "5.0", "5.0", "5.0"]


STUCK = """
import os, pathlib, re
from rl_rewards import Sample, as_reward

@as_reward(processes=1)
def reward(sample):
    pathlib.Path(f"busy-{os.getpid()}").touch()
    re.fullmatch("(a+)+b", "a" * 99)

reward.score([Sample("p", "c")])
"""


def test_a_stuck_worker_dies_with_its_killed_parent(tmp_path):
    with subprocess.Popen([sys.executable, "-c", STUCK], cwd=tmp_path, env=environment()) as parent:
        wait_until(lambda: list(tmp_path.glob("busy-*")))
        children = [child.pid for child in psutil.Process(parent.pid).children(recursive=True)]
        parent.kill()
    assert children
    wait_until(lambda: all(map(ended, children)))
