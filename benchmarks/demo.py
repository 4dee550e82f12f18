"""What the demos share: a short GRPO run of SmolLM2-135M on a CPU, measured on held-out rows."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FLAGS = (
    "--max_steps 14 --per_device_train_batch_size 16 --num_generations 8 "
    "--max_completion_length 16 --learning_rate 2e-5 --lr_scheduler_type constant "
    "--gradient_checkpointing false --save_strategy no"
)


def train(rows: Iterable[dict[str, Any]], reward: str, flags: str = "") -> None:
    """Run the TRL recipe on the rows. `flags` override the usual ones, and the command line both."""
    with tempfile.TemporaryDirectory() as folder:
        dataset = Path(folder, "rows.jsonl")
        dataset.write_text("".join(json.dumps(row) + "\n" for row in rows))
        command = [sys.executable, "recipes/trl_grpo.py", "--reward", reward, "--dataset", str(dataset)]
        command += ["--output_dir", folder, *FLAGS.split(), *flags.split(), *sys.argv[1:]]
        subprocess.run(command, check=True)
