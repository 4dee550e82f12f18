"""The main program of the vLLM process, which answers requests on a socket.

A request is a pickled (method, arguments). The worker replies with any number of ("progress", None), and
then ("result", value), ("refusal", message) or ("error", message). It runs as a file, and imports nothing
from this package.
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
# A prompt with pictures is a dictionary as vLLM takes it, plus the "expected_ids" that it must expand to.
Prompts = Sequence[Sequence[int] | dict[str, Any]]

_MAX_LOGPROB_TOKEN_IDS = 128  # vLLM gives log-probabilities for at most this many tokens in one request.


class Refusal(Exception):
    """vLLM is in good order, but it would give a wrong answer to this request."""


def main(parent_pid: int, socket_descriptor: int) -> None:
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()
    os.set_inheritable(socket_descriptor, False)
    stream = socket.socket(fileno=socket_descriptor).makefile("rwb")

    def reply(kind: str, value: Any = None) -> None:
        pickle.dump((kind, value), stream)
        stream.flush()

    worker = VllmWorker(on_progress=lambda: reply("progress"))
    with suppress(EOFError, OSError):  # These mean that the parent has closed the socket.
        while True:
            method, arguments = pickle.load(stream)
            try:
                reply("result", getattr(worker, method)(*arguments))
            except Refusal as refusal:
                reply("refusal", str(refusal))
            except Exception as error:
                traceback.print_exc()
                reply("error", f"{type(error).__name__}: {error}".removesuffix(": "))
    _kill_own_process_group()


class VllmWorker:
    """Makes every call that this package makes to vLLM."""

    def __init__(self, on_progress: Callable[[], None]) -> None:
        self._on_progress = on_progress

    def load(self, arguments: dict[str, Any]) -> None:
        # The engine has a process to itself already, and a second one would double the start-up time.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        from vllm import LLM
        from vllm.config import PoolerConfig

        is_pooling = arguments["runner"] == "pooling"
        if is_pooling:
            # Unlike vLLM's classify and reward tasks, embedding keeps the prefix cache on for every family.
            arguments["convert"] = "embed"
            arguments["pooler_config"] = PoolerConfig(task="embed", pooling_type="LAST", use_activation=False)
        self._llm = LLM(**arguments)

        scheduler = self._llm.llm_engine.engine_core.engine_core.scheduler
        if is_pooling:
            # Before 0.32, vLLM reserves a slot for a token that it never samples. An input of max_model_len
            # tokens that is split over several steps then waits for ever for its last token.
            scheduler.num_sampled_tokens_per_step = 0

        original_schedule = scheduler.schedule

        def schedule_and_report(*args: Any, **kwargs: Any) -> Any:
            step = original_schedule(*args, **kwargs)
            # A stuck engine keeps taking empty steps, so those do not count as progress.
            if step.total_num_scheduled_tokens:
                self._on_progress()
            return step

        scheduler.schedule = schedule_and_report

    def hidden_states(self, sequences: Sequences) -> tuple[Any, int]:
        """Return each sequence's last hidden state, and how many tokens the prefix cache supplied."""
        outputs = self._llm.encode(_as_prompts(sequences), pooling_task="embed", use_tqdm=False)
        hidden = numpy.stack([output.outputs.data.float().numpy() for output in outputs])
        return hidden, sum(output.num_cached_tokens for output in outputs)

    def logprobs(self, prompts: Prompts, token_ids: list[int]) -> list[list[float]]:
        rows: list[list[float]] = [[] for _ in prompts]
        for start in range(0, len(token_ids), _MAX_LOGPROB_TOKEN_IDS):
            chunk = token_ids[start : start + _MAX_LOGPROB_TOKEN_IDS]
            completions = self._complete(prompts, max_tokens=1, logprob_token_ids=list(set(chunk)))
            for row, completion in zip(rows, completions, strict=True):
                row += [completion.logprobs[0][token].logprob for token in chunk]
        return rows

    def generate(self, prompts: Prompts, max_new_tokens: int, stop_ids: list[int]) -> list[list[int]]:
        continuations = []
        for completion in self._complete(prompts, max_tokens=max_new_tokens, stop_token_ids=stop_ids):
            continuations.append([token for token in completion.token_ids if token not in stop_ids])
        return continuations

    def sleep(self) -> None:
        self._llm.sleep(level=1)  # Level 2 would discard the weights.

    def wake(self) -> None:
        self._llm.wake_up()

    def _complete(self, prompts: Prompts, **sampling: Any) -> list[Any]:
        """Return vLLM's greedy completion of each prompt."""
        from vllm import SamplingParams

        if any(isinstance(prompt, dict) for prompt in prompts):
            self._check_picture_attention()
        greedy = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **sampling)
        outputs = self._llm.generate(_as_prompts(prompts), greedy, use_tqdm=False)
        for prompt, output in zip(prompts, outputs, strict=True):
            if isinstance(prompt, dict) and tuple(output.prompt_token_ids) != prompt["expected_ids"]:
                raise Refusal("it gives a picture other tokens than the model's own processor does")
        return [output.outputs[0] for output in outputs]

    def _check_picture_attention(self) -> None:
        from vllm.platforms import current_platform

        # In Gemma 3, a picture's tokens attend to each other in both directions.
        if self._llm.llm_engine.model_config.is_mm_prefix_lm and current_platform.is_cpu():
            raise Refusal("on a CPU it lacks the two-way attention that this model has within a picture")


def _as_prompts(prompts: Prompts) -> list[dict[str, Any]]:
    converted = []
    for prompt in prompts:
        if isinstance(prompt, dict):
            converted.append({key: value for key, value in prompt.items() if key != "expected_ids"})
        else:
            converted.append({"prompt_token_ids": list(prompt)})
    return converted


def _exit_with_parent(parent_pid: int) -> None:
    # Only polling is reliable. The parent's forked children keep the socket open, and Linux's parent-death
    # signal fires when the starting thread ends, even if the parent process lives on.
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    _kill_own_process_group()


def _kill_own_process_group() -> None:
    # This process leads the group, which also holds vLLM's tensor-parallel workers.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
