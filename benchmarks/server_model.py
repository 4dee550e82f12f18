"""A served reward model on the 512/64 workload, beside OpenRLHF's `serve_rm` and the same reward in process.

It needs OpenRLHF, so run it in the environment that `scripts/integration.sh trainers` builds:

    PYTHONPATH=$PWD ~/.cache/rl-rewards-envs/trainers/bin/python -m benchmarks.server_model

Both servers get one sample and one new connection a request, all at once, and must give the same scores.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.reward_model import Scorer, as_scorer, time_scorers
from benchmarks.reward_model_workloads import make_samples, save_model
from benchmarks.server import post_all
from rl_rewards import RewardModel, Sample
from tests.support.openrlhf import serve_rm
from tests.support.server import serve_command

# serve_rm offers only half precision, which a CPU may have to emulate. This gives it fp32, like ours.
IN_FP32 = """
import runpy, torch, openrlhf.utils.utils as utils
utils.convert_to_torch_dtype = lambda name: torch.float32
runpy.run_module("openrlhf.cli.serve_rm", run_name="__main__")
"""


def over_http(url: str, tokenizer: transformers.PreTrainedTokenizerBase) -> Scorer:
    def body(sample: Sample) -> dict[str, list[str]]:
        prompt = tokenizer.apply_chat_template(sample.prompt, tokenize=False, add_generation_prompt=True)
        query = tokenizer.apply_chat_template([*sample.prompt, *sample.completion], tokenize=False)
        return {"query": [query], "prompts": [prompt], "labels": [""]}

    return lambda samples: post_all(url, [body(sample) for sample in samples], len(samples))[0]


def compare(folder: Path, arguments: argparse.Namespace) -> None:
    path = save_model(folder / "model", layers=arguments.layers)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    on_gpu = torch.cuda.is_available()
    dtype, program = ("bfloat16", {}) if on_gpu else ("float32", {"program": ("-c", IN_FP32)})
    (folder / "reward.yaml").write_text(f"{{type: model, model: '{path}', dtype: {dtype}}}")
    with (
        serve_rm(path, folder, "--ds.attn_implementation", "sdpa", **program) as theirs,
        serve_command(folder, "reward.yaml") as ours,
        RewardModel(path, dtype=dtype) as reward,
    ):
        scorers = {
            "serve_rm": over_http(theirs, tokenizer),
            "served": over_http(f"{ours.url}/get_reward", tokenizer),
            "in process": as_scorer(reward),
        }
        time_scorers(scorers, [make_samples("512/64", tokenizer, seed=-1)[:1]])  # warm up
        batches = [
            make_samples("512/64", tokenizer, seed, arguments.groups) for seed in range(arguments.repeats)
        ]
        seconds, furthest = time_scorers(scorers, batches)
    print(f"{dtype}, {torch.get_num_threads()} threads, {len(batches[0])} samples, max diff {furthest:.0e}")
    for name, taken in seconds.items():
        print(f"{name}: {taken:.2f} s; served runs at {taken / seconds['served']:.2f}x its rate")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", type=int, help="keep only this many layers")
    parser.add_argument("--groups", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), parser.parse_args())


if __name__ == "__main__":
    main()
