"""Runs the vLLM engine against a fake vLLM, on fake GPUs."""

import contextlib
import json
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file

from rl_rewards import RewardModel, Sample
from tests.support.checkpoints import chat_ids, classifier

FAKE_PACKAGES = Path(__file__).with_name("fake_packages")  # With this on the path, `vllm` is the fake.
GIB = 2**30
SAMPLES = [Sample("What is 1+1?", completion) for completion in ("2", "The answer is 3", "no", "2")]


class FakeVllm:
    """Makes rewards whose engines all write to one event log. A `label` tells the engines apart."""

    def __init__(self, folder, model):
        self.folder = Path(folder)
        self.model = model
        self.event_log = self.folder / "events.jsonl"
        self.event_log.touch()
        self.rewards = []

    def settings(self, label="a", engine_args=(), **settings):
        engine_args = {"event_log": str(self.event_log), "label": label, **dict(engine_args)}
        return {"model": self.model, "engine": "vllm", "engine_args": engine_args, **settings}

    def reward(self, label="a", **settings):
        reward = RewardModel(**self.settings(label, **settings))
        self.rewards.append(reward)
        return reward

    def expected(self, samples):
        """Return the scores that the checkpoint's head gives the fake's hidden states."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        head = load_file(Path(self.model, "model.safetensors"))["score.weight"][0].double()
        scores = []
        for sample in samples:
            id_sum = sum(chat_ids(tokenizer, sample.prompt, sample.completion))
            hidden = (torch.arange(len(head)).double() * id_sum).sin()
            scores.append((head @ hidden).item())
        return scores

    def inject_fault(self, event, fault, label="a", times=1):
        """Make an engine misbehave at its next such events, and return the last fault's file.

        The fake's `misbehave` method lists the faults.
        """
        for number in range(times):
            path = self.folder / f"{label}.{event}.{number}"
            path.write_text(fault)
        return path

    def record(self, event, **details):
        with self.event_log.open("a") as file:
            file.write(json.dumps({"event": event, **details}) + "\n")

    def entries(self, event=None):
        """Return the log's entries for one kind of event, or all of them."""
        complete_lines = self.event_log.read_text().split("\n")[:-1]
        entries = [json.loads(line) for line in complete_lines]
        return [entry for entry in entries if event is None or entry["event"] == event]

    def events(self):
        return [entry["event"] for entry in self.entries()]

    def running(self):
        """Return the ids of the engines' processes and workers that are still alive."""
        pids = []
        for load in self.entries("load"):
            pids += [load["pid"], load["worker"]]
        return [pid for pid in pids if is_running(pid)]


def fake_gpus(monkeypatch, fake_vllm, count=1, free=40 * GIB):
    """Return a list of each fake GPU's free bytes, which a test may change."""
    free_bytes = [free] * count
    fake_cuda(monkeypatch, lambda index: free_bytes[index], count, lambda: fake_vllm.record("free"))
    return free_bytes


def fake_cuda(monkeypatch, free, count=1, empty_cache=lambda: None):
    """Patch `torch.cuda`. `free` takes a GPU's index and returns its free bytes."""
    functions = {
        "is_available": lambda: True,
        "device_count": lambda: count,
        "device": lambda device: contextlib.nullcontext(),
        "empty_cache": empty_cache,
        "synchronize": lambda device: None,
        "cudart": lambda: SimpleNamespace(cudaHostRegister=lambda *_: 0),
        "check_error": lambda status: None,
        "mem_get_info": lambda device: (free(device.index), 80 * GIB),
    }
    for name, function in functions.items():
        monkeypatch.setattr(torch.cuda, name, function)


def free_memory(gpu=0):
    """Ask the driver, so that other processes and torch's cached blocks count as used."""
    return torch.cuda.mem_get_info(gpu)[0]


def large_classifier(folder):
    """Return a classifier that is large enough to show in a GPU's memory, and its size in bytes."""
    sizes = {"hidden_size": 2048, "intermediate_size": 16384, "num_hidden_layers": 4, "head_dim": 64}
    checkpoint = classifier(folder, shard_size="5GB", initializer_range=0.01, **sizes)
    return checkpoint, Path(folder, "model.safetensors").stat().st_size


def values(scores):
    return [score.value for score in scores]


def is_running(pid):
    import psutil  # The GPU tests import this module, and must run without psutil.

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.02)
