"""Times RewardModel against TRL's padded batch and against length-sorted batches, from text to scores.

    python -m benchmarks.reward_model
    python -m benchmarks.reward_model --shape qwen3-8b    # for a GPU; downloads nothing
    python -m benchmarks.reward_model --shape qwen3-1.7b --layers 3 --workloads 1000/2000

It uses a GPU if there is one. Every scorer gets the same samples and dtype, and must give the same scores.
reward_model_vllm.py adds vLLM.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.reward_model_workloads import MODEL, SHAPES, WORKLOADS, make_samples, save_model, save_shape
from rl_rewards import RewardModel, Sample

Scorer = Callable[[Sequence[Sample]], list[float]]

SORTED_BATCH_SIZE = {"cpu": 2, "cuda": 16}


class TransformersBaseline:
    """Runs a sequence classifier in the usual ways."""

    def __init__(self, path: str, dtype: torch.dtype, device: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(path, dtype=dtype)
        self.model.to(device)

    def padded(self, samples: Sequence[Sample]) -> list[float]:
        """Run one batch that is padded on the right, as TRL's GRPOTrainer does."""
        return self._run(tokenize(self.tokenizer, samples)).tolist()

    def length_sorted(self, samples: Sequence[Sample]) -> list[float]:
        rows = tokenize(self.tokenizer, samples)
        order = torch.tensor([len(row) for row in rows]).argsort()
        batches = order.split(SORTED_BATCH_SIZE[self.model.device.type])
        scores = torch.cat([self._run([rows[i] for i in batch]) for batch in batches])
        return scores.cpu()[order.argsort()].tolist()

    def _run(self, rows: list[list[int]]) -> torch.Tensor:
        batch = self.tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt")
        with torch.inference_mode():
            return self.model(**batch.to(self.model.device), use_cache=False).logits[:, 0]


def tokenize(tokenizer: Any, samples: Sequence[Sample]) -> list[list[int]]:
    conversations = [[*sample.prompt, *sample.completion] for sample in samples]
    texts = [tokenizer.apply_chat_template(messages, tokenize=False) for messages in conversations]
    return tokenizer(texts, add_special_tokens=False)["input_ids"]


def as_scorer(reward: RewardModel) -> Scorer:
    return lambda samples: [float(score.value) for score in reward.score(samples)]  # type: ignore[arg-type]


def time_scorers(
    scorers: Mapping[str, Scorer], batches: Sequence[Sequence[Sample]], pause: float = 0
) -> tuple[dict[str, float], float]:
    """Return each scorer's median seconds for a batch, and the largest difference from the first's scores.

    `pause` is the wait after each call, for a scorer whose threads keep spinning once it has answered.
    """
    seconds: dict[str, list[float]] = {name: [] for name in scorers}
    max_difference = 0.0
    for samples in batches:
        scores = []
        for name, scorer in scorers.items():
            start = time.perf_counter()
            scores.append(scorer(samples))
            seconds[name].append(time.perf_counter() - start)
            time.sleep(pause)
        differences = torch.tensor(scores) - torch.tensor(scores[0])
        max_difference = max(max_difference, differences.abs().max().item())
    return {name: statistics.median(times) for name, times in seconds.items()}, max_difference


def matmul_rate(dtype: torch.dtype, device: str) -> float:
    """Return the machine's best FLOPs a second, measured on large square matrices."""
    size = 2048 if device == "cpu" else 8192
    a, b, product = torch.randn(3, size, size, dtype=dtype, device=device)
    times = []
    for _ in range(200):  # With this many tries, even a shared machine is quiet for one.
        start = time.perf_counter()
        torch.mm(a, b.T, out=product)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def useful_flops(model: Any, rows: Sequence[Sequence[int]]) -> int:
    """Return the FLOPs that the scores need, in linear layers and attention, with each distinct prefix once.

    In the last layer only the keys and values count, because the rest is needed at just one token a sample.
    """
    # This trie maps (length, parent node, token) to a node, so it has one entry for each distinct prefix.
    prefixes: dict[tuple[int, int, int], int] = {}
    for row in rows:
        node = -1
        for length, token in enumerate(row, 1):
            node = prefixes.setdefault((length, node, token), len(prefixes))
    *layers, last = model.base_model.layers
    needed = torch.nn.ModuleList([*layers, last.self_attn.k_proj, last.self_attn.v_proj])
    weights = sum(weight.numel() for weight in needed.parameters() if weight.ndim == 2)
    query_key_pairs = sum(length for length, _, _ in prefixes)
    linear_flops = 2 * len(prefixes) * weights
    attention_flops = 4 * query_key_pairs * len(layers) * last.self_attn.q_proj.out_features
    return linear_flops + attention_flops


def compare(path: str, arguments: argparse.Namespace) -> None:
    """Print a table with one row for each workload."""
    dtype = getattr(torch, arguments.dtype)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    baseline = TransformersBaseline(path, dtype, device)
    rate = matmul_rate(dtype, device)
    print(
        f"{device}, {arguments.dtype}, {torch.get_num_threads()} threads, matmul {rate / 1e9:.0f} GFLOP/s\n"
    )
    print(
        "| Workload | TRL's way | Length-sorted | RewardModel | vs TRL | vs sorted | Of matmul | Max diff |"
    )
    print("|---|---|---|---|---|---|---|---|")
    with RewardModel(path, dtype=arguments.dtype, device=device) as reward:
        scorers = {"trl": baseline.padded, "sorted": baseline.length_sorted, "ours": as_scorer(reward)}
        time_scorers(scorers, [make_samples("128/128", baseline.tokenizer, seed=-1)[:2]])  # Warm up.
        for name in arguments.workloads:
            batches = [
                make_samples(name, baseline.tokenizer, seed, arguments.groups)
                for seed in range(arguments.repeats)
            ]
            seconds, max_difference = time_scorers(scorers, batches)
            trl, by_length, ours = seconds.values()
            share = useful_flops(baseline.model, tokenize(baseline.tokenizer, batches[0])) / ours / rate
            print(
                f"| {name} | {trl:.2f} s | {by_length:.2f} s | {ours:.2f} s | {trl / ours:.1f}x "
                f"| {by_length / ours:.2f}x | {share:.0%} | {max_difference:.0e} |",
                flush=True,
            )
        print(f"\nAttention: {reward._engine_thread.engine.attention_path}")  # type: ignore[union-attr]


def run(benchmark: Callable[[str, argparse.Namespace], None], description: str) -> None:
    """Read the command line, save the model, and give both to `benchmark`."""
    on_gpu = torch.cuda.is_available()
    default_workloads = [name for name in WORKLOADS if on_gpu or name != "1000/2000"]
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--random-weights", action="store_true", help="fetch only the config and tokenizer")
    parser.add_argument("--shape", choices=SHAPES, help="random weights of this shape, in place of --model")
    parser.add_argument("--layers", type=int, help="keep only this many layers")
    parser.add_argument("--dtype", default="bfloat16" if on_gpu else "float32")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=default_workloads)
    parser.add_argument("--groups", type=int, default=4 if on_gpu else None)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.shape:
            path = save_shape(Path(folder), arguments.shape, arguments.layers)
        else:
            path = save_model(Path(folder), arguments.model, arguments.layers, arguments.random_weights)
        benchmark(path, arguments)


if __name__ == "__main__":
    run(compare, __doc__)
