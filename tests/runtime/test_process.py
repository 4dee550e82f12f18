"""A forked child gets locks, files and resources of its own, and leaves its parent's alone."""

import json
import multiprocessing
import pickle
import threading
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from pathlib import Path

import cloudpickle
import pytest

import rl_rewards
from rl_rewards import Log, Reward, Sample, Verifier
from rl_rewards.data.log import _write_lock
from rl_rewards.models import colocate
from rl_rewards.models.engine_reward import LOADING
from rl_rewards.rewards.verifier.compare.arithmetic import Calculator
from rl_rewards.runtime.process import PerProcess, ProcessLock, finalize
from tests.support.rewards import number, samples, values

fork = multiprocessing.get_context("fork")


def in_child(function):
    results = fork.Queue()
    child = fork.Process(target=lambda: results.put(function()))
    child.start()
    try:
        return results.get(timeout=60)
    finally:
        child.kill()
        child.join()


@contextmanager
def held_by_another_thread(lock):
    taken, done = threading.Event(), threading.Event()

    def hold():
        with lock:
            taken.set()
            done.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    taken.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


def completions(folder):
    lines = {path.name: path.read_text().splitlines() for path in folder.iterdir()}
    return {name: [json.loads(line)["completion"] for line in lines[name]] for name in lines}


def test_a_child_makes_the_value_anew():
    held = PerProcess(list)
    held.value.append("the parent's")
    assert (in_child(lambda: held.value), held.value) == ([], ["the parent's"])


def test_only_the_parent_closes_a_resource(tmp_path):
    owner = threading.Event()
    close = finalize(owner, (tmp_path / "closed").touch)
    in_child(close)
    assert not (tmp_path / "closed").exists()
    close()
    assert (tmp_path / "closed").exists()


@pytest.mark.parametrize(
    "lock",
    [lambda: LOADING, lambda: colocate._gpu_lock.value, lambda: _write_lock],
    ids=["loading", "gpu", "log"],
)
def test_a_lock_that_a_thread_of_the_parent_holds_is_free(lock):
    def take():
        with lock():
            return "taken"

    with held_by_another_thread(lock()):
        assert in_child(take) == "taken"


def test_a_child_loads_a_users_reward_while_its_parent_is_loading():
    loading, loaded = threading.Event(), threading.Event()

    class Slow(Reward):
        @cached_property
        def model(self):
            if not loading.is_set():
                loading.set()
                loaded.wait()
            return 7

        def setup(self):
            assert self.model

        async def evaluate(self, batch):
            return [self.model] * len(batch)

    threading.Thread(target=(reward := Slow()).start).start()
    loading.wait()
    try:
        assert in_child(lambda: values(reward, samples("a"))) == [7]
    finally:
        loaded.set()


def test_no_cached_property_of_ours_has_a_lock_that_a_fork_can_leave_held():
    package = Path(rl_rewards.__file__).parent
    modules = [
        import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
        for path in package.rglob("*.py")
        if "@cached_property" in path.read_text()
    ]
    properties = {
        f"{cls.__name__}.{name}": attribute
        for module in modules
        for cls in vars(module).values()
        if isinstance(cls, type) and cls.__module__ == module.__name__
        for name, attribute in vars(cls).items()
        if isinstance(attribute, cached_property)
    }
    locks = {name: getattr(attribute, "lock", None) for name, attribute in properties.items()}
    assert "Log._file" in locks
    assert [name for name, lock in locks.items() if not isinstance(lock, ProcessLock | None)] == []


def test_a_class_with_a_cached_property_can_be_sent_by_its_code():
    class Own(Reward):
        model = cached_property(lambda self: 7)

        async def evaluate(self, batch):
            return [self.model] * len(batch)

    assert values(pickle.loads(cloudpickle.dumps(Own())), samples("a")) == [7]


def test_a_child_verifies_while_its_parent_calculates():
    with held_by_another_thread(Calculator()):
        assert (
            in_child(lambda: Verifier().score([Sample("p", "\\boxed{\\sqrt{8}}", "2\\sqrt{2}")])[0].value)
            == 1
        )


def test_a_child_logs_to_a_file_of_its_own(tmp_path):
    with Log(number, tmp_path / "run.jsonl") as log:
        log.score(samples("1"))
        in_child(lambda: (log.score(samples("2")), log.close()))
        in_child(lambda: log.score(samples("3")))
        log.score(samples("4"))
    assert completions(tmp_path) == {"run.jsonl": ["1", "4"], "run.1.jsonl": ["2", "3"]}


def test_a_child_does_not_keep_its_parents_log_locked(tmp_path):
    ready, done = fork.Event(), fork.Event()
    with Log(number, tmp_path / "run.jsonl") as log:
        log.score(samples("1"))
        data_loader = fork.Process(target=lambda: (ready.set(), done.wait()), daemon=True)
        data_loader.start()
        ready.wait()
    in_child(lambda: Log(number, tmp_path / "run.jsonl").score(samples("2")))
    done.set()
    data_loader.join()
    assert completions(tmp_path) == {"run.jsonl": ["1", "2"]}
