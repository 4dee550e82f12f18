"""Runs `rl-rewards check` on a colocated model that has a real model's layers and random weights.

    python -m scripts.check_shape --shape qwen3-8b

It downloads nothing.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.reward_model_workloads import SHAPES, save_shape


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, required=True)
    parser.add_argument("--layers", type=int, help="keep only this many layers")
    parser.add_argument("--max-length", type=int, default=16_384)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        model = save_shape(Path(folder), arguments.shape, arguments.layers)
        torch.cuda.empty_cache()  # The weights were made on the GPU, and the check needs that memory.
        config = Path(folder, "reward.json")
        settings = {"type": "model", "model": model, "colocate": True, "max_length": arguments.max_length}
        config.write_text(json.dumps(settings))
        return subprocess.call([sys.executable, "-m", "rl_rewards", "check", config])


if __name__ == "__main__":
    sys.exit(main())
