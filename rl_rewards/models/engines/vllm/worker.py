"""The main program of the engine's process: a `vllm.LLM` that answers requests on a socket.

It is run as a file and imports nothing from this package.
"""

import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy

Sequences = Sequence[Sequence[int]]

_MAX_TOKEN_IDS = 128  # that vLLM gives log-probabilities for in one request


class Vllm:
    """Every call that this package makes to vLLM."""

    def __init__(self, on_progress: Callable[[], None]) -> None:
        self._on_progress = on_progress

    def load(self, arguments: dict[str, Any]) -> None:
        # This process is the engine's own already, and one more would double the time to start.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        from vllm import LLM
        from vllm.config import PoolerConfig

        if arguments["runner"] == "pooling":
            # Unlike the classify and reward paths, this one keeps the prefix cache on for every family.
            arguments["convert"] = "embed"
            arguments["pooler_config"] = PoolerConfig(task="embed", pooling_type="LAST", use_activation=False)
        self._llm = LLM(**arguments)
        scheduler = self._llm.llm_engine.engine_core.engine_core.scheduler
        if arguments["runner"] == "pooling":
            # Before 0.32, vLLM keeps a slot for a token that it never samples. An input of max_model_len
            # tokens that is split over steps then waits for ever for its last one.
            scheduler.num_sampled_tokens_per_step = 0
        schedule = scheduler.schedule

        def schedule_and_report(*arguments: Any, **options: Any) -> Any:
            step = schedule(*arguments, **options)
            if step.total_num_scheduled_tokens:  # a stuck engine goes on taking empty steps
                self._on_progress()
            return step

        scheduler.schedule = schedule_and_report

    def hidden_states(self, sequences: Sequences) -> tuple[Any, int]:
        """The final hidden state at the end of each, and how many tokens the prefix cache supplied."""
        outputs = self._llm.encode(_prompts(sequences), pooling_task="embed", use_tqdm=False)
        hidden = numpy.stack([output.outputs.data.float().numpy() for output in outputs])
        return hidden, sum(output.num_cached_tokens for output in outputs)

    def logprobs(self, prompts: Sequences, token_ids: list[int]) -> list[list[float]]:
        rows: list[list[float]] = [[] for _ in prompts]
        for start in range(0, len(token_ids), _MAX_TOKEN_IDS):
            wanted = token_ids[start : start + _MAX_TOKEN_IDS]
            completions = self._complete(prompts, max_tokens=1, logprob_token_ids=list(set(wanted)))
            for row, completion in zip(rows, completions, strict=True):
                row += [completion.logprobs[0][token].logprob for token in wanted]
        return rows

    def generate(self, prompts: Sequences, max_new_tokens: int, stop_ids: list[int]) -> list[list[int]]:
        completions = self._complete(prompts, max_tokens=max_new_tokens, stop_token_ids=stop_ids)
        return [[token for token in c.token_ids if token not in stop_ids] for c in completions]

    def sleep(self) -> None:
        self._llm.sleep(level=1)  # level 2 would discard the weights

    def wake(self) -> None:
        self._llm.wake_up()

    def _complete(self, prompts: Sequences, **sampling: Any) -> list[Any]:
        from vllm import SamplingParams

        greedy = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **sampling)
        return [output.outputs[0] for output in self._llm.generate(_prompts(prompts), greedy, use_tqdm=False)]


def _prompts(sequences: Sequences) -> list[dict[str, list[int]]]:
    return [{"prompt_token_ids": list(ids)} for ids in sequences]


def main(parent: int, descriptor: int) -> None:
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    os.set_inheritable(descriptor, False)
    stream = socket.socket(fileno=descriptor).makefile("rwb")

    def reply(kind: str, value: Any = None) -> None:
        pickle.dump((kind, value), stream)
        stream.flush()

    vllm = Vllm(on_progress=lambda: reply("progress"))
    with suppress(EOFError, OSError):
        while True:
            method, arguments = pickle.load(stream)
            try:
                reply("result", getattr(vllm, method)(*arguments))
            except Exception as error:
                traceback.print_exc()
                reply("error", f"{type(error).__name__}: {error}".removesuffix(": "))
    _end_process_group()


def _die_with(parent: int) -> None:
    # The parent's own forks keep the socket open, and Linux's death signal follows a thread, not a process.
    while os.getppid() == parent:
        time.sleep(0.2)
    _end_process_group()


def _end_process_group() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)  # this process leads it; tensor-parallel workers are in it


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
