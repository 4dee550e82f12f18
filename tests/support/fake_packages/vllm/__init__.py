"""A fake vLLM that logs what it is asked to do, and fails on request.

It tests faults, and code that would need a GPU. tests/integration/vllm tests the real vLLM.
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
    def __init__(self, event_log, label="", **arguments):
        self.event_log = Path(event_log)
        self.label = label
        self.asleep = False
        self.scheduler = SimpleNamespace(schedule=lambda n: SimpleNamespace(total_num_scheduled_tokens=n))
        self.llm_engine = SimpleNamespace(engine_core=SimpleNamespace(engine_core=self))
        self.hidden_size = json.loads(Path(arguments["model"], "config.json").read_text())["hidden_size"]
        # This child plays a tensor-parallel worker, which has to end with the engine.
        worker = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
        print("vLLM writes its log to standard output")
        self.record("load", arguments=arguments, environment=dict(os.environ), worker=worker.pid)

    def encode(self, prompts, pooling_task, use_tqdm):
        assert not self.asleep
        self.record("score", count=len(prompts))
        self.scheduler.schedule(len(prompts))
        outputs = []
        for prompt in prompts:
            hidden = numpy.sin(numpy.arange(self.hidden_size) * sum(prompt["prompt_token_ids"]))
            outputs.append(SimpleNamespace(outputs=SimpleNamespace(data=Tensor(hidden)), num_cached_tokens=0))
        return outputs

    def sleep(self, level):
        assert not self.asleep
        self.asleep = True
        self.record("sleep", level=level)

    def wake_up(self):
        assert self.asleep
        self.asleep = False
        self.record("wake")

    def record(self, event, **details):
        """Log the event, then act out the first fault that a test has injected for it."""
        with self.event_log.open("a") as file:
            entry = {"event": event, "label": self.label, "pid": os.getpid(), **details}
            file.write(json.dumps(entry) + "\n")
        fault_files = sorted(self.event_log.parent.glob(f"{self.label}.{event}.*"))
        if fault_files:
            self.misbehave(fault_files[0])

    def misbehave(self, fault_file):
        fault = fault_file.read_text()
        # These two last until the test removes the file. Only "slow" reports progress meanwhile.
        if fault in ("block", "slow"):
            while fault_file.exists():
                time.sleep(0.02)
                if fault == "slow":
                    self.scheduler.schedule(1)
            return

        fault_file.unlink()
        if fault == "spin":
            while True:
                time.sleep(0.02)
                self.scheduler.schedule(0)
        elif fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "hang":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif fault == "raise":
            print("(Worker pid=1) ERROR torch.OutOfMemoryError: the root cause")
            raise RuntimeError("See the stack trace.")


class Tensor:
    """Imitates a torch tensor, so that the fake starts without importing torch."""

    def __init__(self, values):
        self.values = values

    def float(self):
        return self

    def numpy(self):
        return self.values.astype("float32")
