"""RewardModel beside TRL's padded batch and length-sorted batches, from text to scores.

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


class Transformers:
    """The usual ways to run a sequence classifier."""

    def __init__(self, path: str, dtype: torch.dtype, device: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(path, dtype=dtype).to(
            device
        )

    def padded(self, samples: Sequence[Sample]) -> list[float]:
        """One batch, padded on the right, as TRL's GRPOTrainer runs a reward model."""
        return self._run(self.encode(samples)).tolist()

    def length_sorted(self, samples: Sequence[Sample]) -> list[float]:
        rows = self.encode(samples)
        order = torch.tensor([len(row) for row in rows]).argsort()
        batches = order.split(SORTED_BATCH_SIZE[self.model.device.type])
        scores = torch.cat([self._run([rows[i] for i in batch]) for batch in batches])
        return scores.cpu()[order.argsort()].tolist()

    def encode(self, samples: Sequence[Sample]) -> list[list[int]]:
        texts = [
            self.tokenizer.apply_chat_template([*s.prompt, *s.completion], tokenize=False) for s in samples
        ]
        return self.tokenizer(texts, add_special_tokens=False)["input_ids"]

    def _run(self, rows: list[list[int]]) -> torch.Tensor:
        batch = self.tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt")
        with torch.inference_mode():
            return self.model(**batch.to(self.model.device), use_cache=False).logits[:, 0]


def values(reward: RewardModel) -> Scorer:
    return lambda samples: [float(score.value) for score in reward.score(samples)]  # type: ignore[arg-type]


def race(
    scorers: Mapping[str, Scorer], batches: Sequence[Sequence[Sample]], pause: float = 0
) -> tuple[dict[str, float], float]:
    """Each scorer's median seconds a batch, and the furthest that any score is from the first scorer's."""
    seconds: dict[str, list[float]] = {name: [] for name in scorers}
    furthest = 0.0
    for samples in batches:
        scores = []
        for name, scorer in scorers.items():
            start = time.perf_counter()
            scores.append(scorer(samples))
            seconds[name].append(time.perf_counter() - start)
            time.sleep(pause)  # for a scorer whose threads spin on after it has answered
        furthest = max(furthest, (torch.tensor(scores) - torch.tensor(scores[0])).abs().max().item())
    return {name: statistics.median(times) for name, times in seconds.items()}, furthest


def matmul_rate(dtype: torch.dtype, device: str) -> float:
    """The machine's best FLOPs a second, on large square matrices."""
    size = 2048 if device == "cpu" else 8192
    a, b, product = torch.randn(3, size, size, dtype=dtype, device=device)
    times = []
    for _ in range(200):  # so many that a shared machine is quiet for one of them
        start = time.perf_counter()
        torch.mm(a, b.T, out=product)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def useful_flops(model: Any, rows: Sequence[Sequence[int]]) -> int:
    """The FLOPs that the scores need, in the weights and in attention, with each distinct prefix once.

    Of the last layer only the keys and values count, since the rest of it is needed at one token a sample.
    """
    prefixes: dict[tuple[int, int, int], int] = {}
    for row in rows:
        node = -1
        for length, token in enumerate(row, 1):
            node = prefixes.setdefault((length, node, token), len(prefixes))
    *layers, last = model.base_model.layers
    needed = torch.nn.ModuleList([*layers, last.self_attn.k_proj, last.self_attn.v_proj])
    weights = sum(weight.numel() for weight in needed.parameters() if weight.ndim == 2)
    pairs = sum(length for length, _, _ in prefixes)  # of a query and a key
    return 2 * len(prefixes) * weights + 4 * pairs * len(layers) * last.self_attn.q_proj.out_features


def compare(path: str, arguments: argparse.Namespace) -> None:
    dtype, device = getattr(torch, arguments.dtype), "cuda" if torch.cuda.is_available() else "cpu"
    peer = Transformers(path, dtype, device)
    rate = matmul_rate(dtype, device)
    print(
        f"{device}, {arguments.dtype}, {torch.get_num_threads()} threads, matmul {rate / 1e9:.0f} GFLOP/s\n"
    )
    print(
        "| Workload | TRL's way | Length-sorted | RewardModel | vs TRL | vs sorted | Of matmul | Max diff |"
    )
    print("|---|---|---|---|---|---|---|---|")
    with RewardModel(path, dtype=arguments.dtype, device=device) as reward:
        scorers = {"trl": peer.padded, "sorted": peer.length_sorted, "ours": values(reward)}
        race(scorers, [make_samples("128/128", peer.tokenizer, seed=-1)[:2]])  # warm up
        for name in arguments.workloads:
            batches = [
                make_samples(name, peer.tokenizer, seed, arguments.groups)
                for seed in range(arguments.repeats)
            ]
            seconds, furthest = race(scorers, batches)
            trl, by_length, ours = seconds.values()
            share = useful_flops(peer.model, peer.encode(batches[0])) / ours / rate
            print(
                f"| {name} | {trl:.2f} s | {by_length:.2f} s | {ours:.2f} s | {trl / ours:.1f}x "
                f"| {by_length / ours:.2f}x | {share:.0%} | {furthest:.0e} |",
                flush=True,
            )
        print(f"\nAttention: {reward._engine_thread.engine.attention_path}")  # type: ignore[union-attr]


def run(benchmark: Callable[[str, argparse.Namespace], None], description: str) -> None:
    """Read the command line, save the model, and give both to `benchmark`."""
    on_gpu = torch.cuda.is_available()
    usual_workloads = [name for name in WORKLOADS if on_gpu or name != "1000/2000"]
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--random-weights", action="store_true", help="fetch only the config and tokenizer")
    parser.add_argument("--shape", choices=SHAPES, help="random weights of this shape, in place of --model")
    parser.add_argument("--layers", type=int, help="keep only this many layers")
    parser.add_argument("--dtype", default="bfloat16" if on_gpu else "float32")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=usual_workloads)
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
