"""Running the vLLM engine against a stand-in, on pretend GPUs."""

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

STAND_IN = Path(__file__).with_name("stand_in")
GIB = 2**30
SAMPLES = [Sample("What is 1+1?", completion) for completion in ("2", "The answer is 3", "no", "2")]


class Rig:
    """Makes rewards whose engines all write to one journal."""

    def __init__(self, folder, model):
        self.folder, self.model = Path(folder), model
        self.journal = self.folder / "journal"
        self.journal.touch()
        self.rewards = []

    def settings(self, label="a", engine_args=(), **settings):
        engine_args = {"journal": str(self.journal), "label": label, **dict(engine_args)}
        return {"model": self.model, "engine": "vllm", "engine_args": engine_args, **settings}

    def reward(self, label="a", **settings):
        self.rewards.append(RewardModel(**self.settings(label, **settings)))
        return self.rewards[-1]

    def expected(self, samples):
        """The checkpoint's head on the stand-in's hidden state."""
        tokens = transformers.AutoTokenizer.from_pretrained(self.model)
        head = load_file(Path(self.model, "model.safetensors"))["score.weight"][0].double()
        sums = [sum(chat_ids(tokens, sample.prompt, sample.completion)) for sample in samples]
        return [(head @ (torch.arange(len(head)).double() * total).sin()).item() for total in sums]

    def order(self, event, fault, label="a", times=1):
        """Make the engine "crash", "hang", "spin", "raise", "block" or "labour" at its next such events."""
        for number in range(times):
            (path := self.folder / f"{label}.{event}.{number}").write_text(fault)
        return path

    def note(self, event, **details):
        with self.journal.open("a") as file:
            file.write(json.dumps({"event": event, **details}) + "\n")

    def entries(self, event=None):
        entries = map(json.loads, self.journal.read_text().split("\n")[:-1])
        return [entry for entry in entries if event in (None, entry["event"])]

    def events(self):
        return [entry["event"] for entry in self.entries()]

    def running(self):
        """The engines' processes, and their workers, that are still there."""
        return [pid for e in self.entries("load") for pid in (e["pid"], e["worker"]) if is_running(pid)]


def pretend_gpus(monkeypatch, rig, count=1, free=40 * GIB):
    """Returns the free bytes of each, which a test may change."""
    room = [free] * count
    pretend_cuda(monkeypatch, room.__getitem__, count, lambda: rig.note("free"))
    return room


def pretend_cuda(monkeypatch, free, count=1, empty_cache=lambda: None):
    """`free` gives the free bytes, of the GPU with that index."""
    for name, function in {
        "is_available": lambda: True,
        "device_count": lambda: count,
        "device": lambda device: contextlib.nullcontext(),
        "empty_cache": empty_cache,
        "synchronize": lambda device: None,
        "cudart": lambda: SimpleNamespace(cudaHostRegister=lambda *_: 0),
        "check_error": lambda status: None,
        "mem_get_info": lambda device: (free(device.index), 80 * GIB),
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)


def free_memory(gpu=0):
    """As the driver sees it, so other processes and torch's cached blocks count as used."""
    return torch.cuda.mem_get_info(gpu)[0]


def large_classifier(folder):
    """One with enough weights to see on a GPU, and their bytes."""
    sizes = {"hidden_size": 2048, "intermediate_size": 16384, "num_hidden_layers": 4, "head_dim": 64}
    tiny = classifier(folder, shard_size="5GB", initializer_range=0.01, **sizes)
    return tiny, Path(folder, "model.safetensors").stat().st_size


def values(scores):
    return [score.value for score in scores]


def is_running(pid):
    import psutil  # here, since the GPU tests do without it

    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
