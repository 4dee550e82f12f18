"""A stand-in for vLLM that writes down what it is asked and fails on request.

It is for faults and for what needs a GPU. The real one is tested in tests/integration/vllm.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy


class LLM:
    def __init__(self, journal, label="", **arguments):
        self.journal, self.label = Path(journal), label
        self.asleep = False
        self.scheduler = SimpleNamespace(schedule=lambda n: SimpleNamespace(total_num_scheduled_tokens=n))
        self.llm_engine = SimpleNamespace(engine_core=SimpleNamespace(engine_core=self))
        self.width = json.loads(Path(arguments["model"], "config.json").read_text())["hidden_size"]
        worker = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
        print("vLLM writes its log to standard output")
        self.record("load", arguments=arguments, environment=dict(os.environ), worker=worker.pid)

    def encode(self, prompts, pooling_task, use_tqdm):
        assert not self.asleep
        self.record("score", count=len(prompts))
        self.scheduler.schedule(len(prompts))
        states = [numpy.sin(numpy.arange(self.width) * sum(p["prompt_token_ids"])) for p in prompts]
        return [SimpleNamespace(outputs=SimpleNamespace(data=Tensor(s)), num_cached_tokens=0) for s in states]

    def sleep(self, level):
        assert not self.asleep
        self.asleep = True
        self.record("sleep", level=level)

    def wake_up(self):
        assert self.asleep
        self.asleep = False
        self.record("wake")

    def record(self, event, **details):
        with self.journal.open("a") as file:
            entry = {"event": event, "label": self.label, "pid": os.getpid(), **details}
            file.write(json.dumps(entry) + "\n")
        for order in sorted(self.journal.parent.glob(f"{self.label}.{event}.*")):
            self.misbehave(order, order.read_text())
            break

    def misbehave(self, order, fault):
        if fault in ("block", "labour"):  # until the test removes the order
            while order.exists():
                time.sleep(0.02)
                if fault == "labour":
                    self.scheduler.schedule(1)
            return
        order.unlink()
        while fault == "spin":
            time.sleep(0.02)
            self.scheduler.schedule(0)
        if fault in ("crash", "hang"):
            os.kill(os.getpid(), signal.SIGKILL if fault == "crash" else signal.SIGSTOP)
        print("(Worker pid=1) ERROR torch.OutOfMemoryError: the root cause")
        raise RuntimeError("See the stack trace.")


class Tensor:
    def __init__(self, values):
        self.values = values

    def float(self):
        return self

    def numpy(self):
        return self.values.astype("float32")
