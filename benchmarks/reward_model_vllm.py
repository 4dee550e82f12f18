"""Both engines beside bare vLLM with its prefix cache, from text to scores. It needs vLLM installed.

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

from benchmarks.reward_model import race, run, values
from benchmarks.reward_model_workloads import make_samples
from rl_rewards import RewardModel, Sample

MAX_LENGTH = 4096
CACHE_BYTES = 2**30


class BareVllm:
    """vLLM's own classifier, in the processes that it starts by default."""

    def __init__(self, path: str, dtype: str) -> None:
        from vllm import LLM
        from vllm.config import PoolerConfig

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        # On a CPU, blocks of 32 share more of a prompt than the default of 128 does.
        placement: dict[str, Any] = (
            {"gpu_memory_utilization": 0.3} if torch.cuda.is_available() else {"block_size": 32}
        )
        self.llm = LLM(
            path,
            runner="pooling",
            pooler_config=PoolerConfig(use_activation=False),
            dtype=dtype,
            max_model_len=MAX_LENGTH,
            kv_cache_memory_bytes=CACHE_BYTES,
            enable_prefix_caching=True,
            enforce_eager=True,
            **placement,
        )

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        texts = [
            self.tokenizer.apply_chat_template([*s.prompt, *s.completion], tokenize=False) for s in samples
        ]
        rows = self.tokenizer(texts, add_special_tokens=False)["input_ids"]
        outputs = self.llm.classify([{"prompt_token_ids": row} for row in rows], use_tqdm=False)
        return [output.outputs.probs[0] for output in outputs]


def compare(path: str, arguments: argparse.Namespace) -> None:
    settings = {"dtype": arguments.dtype, "max_length": MAX_LENGTH}
    # Left alone, vLLM on a CPU keeps one core back.
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", f"0-{torch.get_num_threads() - 1}")
    engines = {
        "vllm": RewardModel(path, engine="vllm", cache_bytes=CACHE_BYTES, **settings),
        "transformers": RewardModel(path, **settings),
    }
    with ExitStack() as stack:
        ours = {name: values(stack.enter_context(reward)) for name, reward in engines.items()}
        bare = BareVllm(path, arguments.dtype)  # last, since it edits the environment that children inherit
        scorers = {"bare": bare, **ours}
        race(scorers, [make_samples("128/128", bare.tokenizer, seed=-1)[:4]])  # warm up
        print(f"{arguments.dtype}, {torch.get_num_threads()} threads. Ratios are speeds against bare vLLM.\n")
        print("| Workload | Bare vLLM", *(f"| `{name}` engine | Ratio" for name in ours), "| Max diff |")
        print("|---" * (3 + 2 * len(ours)) + "|")
        for name in arguments.workloads:
            batches = [
                make_samples(name, bare.tokenizer, seed, arguments.groups)
                for seed in range(arguments.repeats)
            ]
            # vLLM's idle worker spins for a second.
            seconds, furthest = race(scorers, batches, pause=1.1)
            peer, *times = seconds.values()
            cells = "".join(f"| {time:.2f} s | {peer / time:.2f}x " for time in times)
            print(f"| {name} | {peer:.2f} s {cells}| {furthest:.0e} |", flush=True)


if __name__ == "__main__":
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")
    run(compare, __doc__)
