"""Times both engines against bare vLLM with its prefix cache, from text to scores. It needs vLLM.

    python -m benchmarks.reward_model_vllm

Every scorer gets the same samples, dtype and threads, and must give the same scores.
"""

import argparse
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import transformers

from benchmarks.reward_model import as_scorer, run, time_scorers, tokenize
from benchmarks.reward_model_workloads import make_samples
from rl_rewards import RewardModel, Sample

MAX_LENGTH = 4096
CACHE_BYTES = 2**30


class BareVllm:
    """Runs vLLM's own classifier, in the processes that vLLM starts by default."""

    def __init__(self, path: str, dtype: str) -> None:
        from vllm import LLM
        from vllm.config import PoolerConfig

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        device_arguments: dict[str, Any] = {}
        if torch.cuda.is_available():
            device_arguments["gpu_memory_utilization"] = 0.3
        else:
            device_arguments["block_size"] = 32  # This shares more of a prompt than the default of 128.
        self.llm = LLM(
            path,
            runner="pooling",
            pooler_config=PoolerConfig(use_activation=False),
            dtype=dtype,
            max_model_len=MAX_LENGTH,
            kv_cache_memory_bytes=CACHE_BYTES,
            enable_prefix_caching=True,
            enforce_eager=True,
            **device_arguments,
        )

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        rows = tokenize(self.tokenizer, samples)
        outputs = self.llm.classify([{"prompt_token_ids": row} for row in rows], use_tqdm=False)
        return [output.outputs.probs[0] for output in outputs]


def compare(path: str, arguments: argparse.Namespace) -> None:
    settings = {"dtype": arguments.dtype, "max_length": MAX_LENGTH}
    # By default, vLLM on a CPU leaves one core unused.
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", f"0-{torch.get_num_threads() - 1}")
    engines = {
        "vllm": RewardModel(path, engine="vllm", cache_bytes=CACHE_BYTES, **settings),
        "transformers": RewardModel(path, **settings),
    }
    with ExitStack() as stack:
        ours = {name: as_scorer(stack.enter_context(reward)) for name, reward in engines.items()}
        # Bare vLLM starts last, because it edits the environment that child processes inherit.
        bare = BareVllm(path, arguments.dtype)
        scorers = {"bare": bare, **ours}
        time_scorers(scorers, [make_samples("128/128", bare.tokenizer, seed=-1)[:4]])  # Warm up.
        print(f"{arguments.dtype}, {torch.get_num_threads()} threads. Ratios are speeds against bare vLLM.\n")
        print("| Workload | Bare vLLM", *(f"| `{name}` engine | Ratio" for name in ours), "| Max diff |")
        print("|---" * (3 + 2 * len(ours)) + "|")
        for name in arguments.workloads:
            batches = [
                make_samples(name, bare.tokenizer, seed, arguments.groups)
                for seed in range(arguments.repeats)
            ]
            # vLLM's idle worker spins for a second.
            seconds, max_difference = time_scorers(scorers, batches, pause=1.1)
            bare_seconds, *engine_seconds = seconds.values()
            cells = "".join(f"| {time:.2f} s | {bare_seconds / time:.2f}x " for time in engine_seconds)
            print(f"| {name} | {bare_seconds:.2f} s {cells}| {max_difference:.0e} |", flush=True)


if __name__ == "__main__":
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")
    run(compare, __doc__)
