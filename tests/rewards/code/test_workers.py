"""Workers over a long run: starting, dying, being abandoned, and leaving nothing behind."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

import psutil
import pytest

from rl_rewards import Code, RewardError, Sample
from rl_rewards.runtime.workers import share_of_cores
from tests.support.commands import environment, run
from tests.support.programs import ADDER, ADDING, ASSERTS, DOUBLER, DOUBLING, ISOLATIONS, judge
from tests.support.rewards import wait_until

ENDLESS = Sample("Loop.", "open('litter', 'w')\nwhile True: pass", DOUBLING)
# A run of 10,000 samples takes a few minutes.
LONG_RUN = int(os.environ.get("RL_REWARDS_CODE_SAMPLES", "300"))


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


@pytest.fixture
def new_processes():
    before = set(psutil.Process().children(recursive=True))
    return lambda: [p for p in psutil.Process().children(recursive=True) if p not in before]


def alive(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def busy(processes):
    """Return the processes that are running the endless program."""
    with suppress(psutil.NoSuchProcess):
        return [p for p in processes if not p.children() and p.cpu_times().user > 0.5]


@pytest.mark.parametrize("sandbox", ISOLATIONS)
def test_a_long_run_leaves_nothing(sandbox, temporary, new_processes):
    kinds = [
        (ADDER, ASSERTS, 1),
        (f"open('litter', 'w')\n{DOUBLER}", DOUBLING, 1),
        (ADDER, ADDING["calls"], 1),
        (ADDER, ["import os\nassert add(1, 2) == 3"], 1),
        ("def add(a, b): os._exit(0)", ASSERTS, 0),
        ("def add(", ASSERTS, 0),
        ("threading.Thread(target=time.sleep, args=[999], daemon=True).start()", DOUBLING, 0),
    ]
    rows = [kinds[n % 7] if n % 100 else (ENDLESS.completion, DOUBLING, 0) for n in range(LONG_RUN)]
    judge(warm := Code(sandbox=sandbox), ADDER, ASSERTS)  # the event loop keeps descriptors of its own
    warm.close()
    descriptors = psutil.Process().num_fds()
    with Code(sandbox=sandbox, timeout=0.2, workers=2) as reward:
        scores = reward.score(
            [Sample(f"Do {n}.", program, tests) for n, (program, tests, _) in enumerate(rows)]
        )
        assert [score.value for score in scores] == [value for *_, value in rows]
        assert len(new_processes()) <= 6 and all(p.num_fds() < 12 for p in new_processes())
        assert list(temporary.glob("*/*")) == []
    assert (new_processes(), list(temporary.iterdir())) == ([], [])
    assert psutil.Process().num_fds() <= descriptors


@pytest.mark.parametrize("sandbox", ISOLATIONS)
def test_workers_end_with_a_trainer_that_is_killed(sandbox, tmp_path):
    """The script has no main guard, and its forked child outlives it."""
    (script := tmp_path / "train.py").write_text(f"""
import os, sys
from rl_rewards import Code, Sample
reward = Code(sandbox={sandbox!r}, timeout=500)
assert reward(["Add."], [{ADDER!r}], tests=[{ASSERTS!r}]) == [1]
if not (child := os.fork()):
    os._exit(len(sys.stdin.read()))
print(child, flush=True)
reward(["Loop."], [{ENDLESS.completion!r}], tests=[{DOUBLING!r}])
""")
    (folder := tmp_path / "temporary").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], env=environment(TMPDIR=str(folder)), **pipes) as trainer:
        try:
            child = int(trainer.stdout.readline())
            family = psutil.Process(trainer.pid)
            wait_until(lambda: busy(family.children(recursive=True)))
            workers = [process for process in family.children(recursive=True) if process.pid != child]
        finally:
            trainer.send_signal(signal.SIGKILL)
        wait_until(lambda: not alive(workers))
        assert list(folder.iterdir()) == []


def test_a_scheduler_s_sigterm_to_every_process_leaves_no_folder(tmp_path):
    script = f"""from rl_rewards import Code
Code(sandbox="landlock", timeout=500)([""], [{ENDLESS.completion!r}], tests=[{DOUBLING!r}])"""
    with subprocess.Popen([sys.executable, "-c", script], env=environment(TMPDIR=str(tmp_path))) as trainer:
        family = psutil.Process(trainer.pid)
        wait_until(lambda: busy(family.children(recursive=True)) and list(tmp_path.glob("*/litter")))
        processes = [family, *family.children(recursive=True)]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        wait_until(lambda: not alive(processes))
    assert list(tmp_path.iterdir()) == []


def test_equal_programs_for_one_problem_run_once():
    program, tests = "print(os.urandom(8).hex())", [{"input": "", "output": "x"}]
    samples = [Sample(prompt, reply, tests) for prompt in "ab" for reply in (program, f"```\n{program}```")]
    with Code(workers=2) as reward:
        a, same_a, b, same_b = [score.reason for score in reward.score(samples)]
    assert a == same_a != b == same_b


def test_it_starts_from_a_daemon_and_after_a_fork():
    script = f"""
import multiprocessing
from rl_rewards import Code
def score(_):
    return reward(["Add."], [{ADDER!r}], tests=[{ASSERTS!r}])
reward = Code()
first = score(0)
with multiprocessing.get_context("fork").Pool(1) as daemons:
    print(first, *daemons.map(score, [0]), score(0))
"""
    assert run(sys.executable, "-c", script, check=True).stdout == "[1.0] [1.0] [1.0]\n"


@pytest.mark.parametrize("sandbox", ISOLATIONS)
def test_a_dead_worker_is_replaced(sandbox, temporary, new_processes):
    with Code(sandbox=sandbox, workers=1) as reward:
        for victims in (slice(None), slice(-1, None)):
            assert judge(reward, ADDER, ASSERTS).value == 1
            kill(new_processes()[victims])
        assert judge(reward, ADDER, ASSERTS).value == 1
    assert list(temporary.iterdir()) == []


def test_a_sandbox_that_keeps_breaking_is_a_failure_and_not_a_score(new_processes):
    async def main(reward):
        scoring = asyncio.ensure_future(reward.ascore([ENDLESS]))
        while not scoring.done():
            kill(busy(new_processes()) or [])
            await asyncio.sleep(0.05)
        return scoring.result()

    with Code(timeout=500, workers=1) as reward:
        (score,) = asyncio.run(main(reward))
        assert score.status == "failed" and "killed from outside" in score.reason
        assert judge(reward, ADDER, ASSERTS).value == 1


def test_a_cancelled_call_frees_its_worker(new_processes):
    async def main(reward):
        scoring = asyncio.ensure_future(reward.ascore([ENDLESS] * 3))
        while not (running := busy(new_processes())):
            await asyncio.sleep(0.05)
        scoring.cancel()
        return running

    with Code(timeout=3000, workers=1) as reward:
        running = asyncio.run(main(reward))
        assert judge(reward, ADDER, ASSERTS).value == 1
        assert not alive(running)


def test_verdicts_are_the_same_on_cores_that_are_four_times_oversubscribed():
    work = "start = time.process_time()\nwhile time.process_time() - start < {}: pass\nprint('ok')"
    cores, tests = min(len(os.sched_getaffinity(0)), 4), [{"input": "", "output": "ok"}]
    samples = [Sample(f"Work {n}.", work.format(s), tests) for n in range(4 * cores) for s in (0.15, 0.6)]
    with Code(timeout=0.4, workers=4 * cores) as reward:
        assert [score.value for score in reward.score(samples)] == [1, 0] * 4 * cores


def test_ranks_share_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    alone = share_of_cores()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert share_of_cores() == max(1, alone // 8) <= 8


def test_without_bubblewrap_it_uses_landlock_or_refuses_with_the_fix(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with Code() as reward:
        assert next(iter(reward.self_check())).found == "landlock and seccomp"
    with pytest.raises(RewardError, match=r'(?s)apt install bubblewrap.*sandbox="none"'):
        Code(sandbox="bubblewrap").start()


@pytest.mark.parametrize(
    ("denied", "printed"), [([], "landlock and seccomp"), ([444], "cannot run programs")]
)
def test_under_a_filter_like_docker_s(denied, printed):
    """The child process denies itself namespaces, and then Landlock's first system call as well."""
    script = f"""
import errno, pyseccomp as s
rules = s.SyscallFilter(s.ALLOW)
for call in ["unshare", "mount", "clone3", *{denied}]:
    rules.add_rule(s.ERRNO(errno.ENOSYS), call)
rules.add_rule(s.ERRNO(errno.EPERM), "clone", s.Arg(0, s.MASKED_EQ, 0x20000, 0x20000))
rules.load()
from rl_rewards import Code
print(next(Code().self_check()).found)
"""
    result = run(sys.executable, "-c", script)
    assert printed in result.stdout + result.stderr
