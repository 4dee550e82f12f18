"""SmolLM2-135M learns from Instructions, with the demo's settings: python -m benchmarks.instructions_demo"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

TOPICS = (
    "rain Paris bread cats winter chess trains coffee rivers music Rome apples "
    "bees maps sleep books fire Japan horses snow clocks tea Egypt gold"
)
REQUESTS = {
    "with no commas": ("punctuation:no_comma", {}),
    "in under 8 words": ("length_constraints:number_words", {"relation": "less than", "num_words": 8}),
}
FLAGS = (
    "--reward rl_rewards/starters/instructions/reward.yaml --max_steps 14 "
    "--per_device_train_batch_size 16 --num_generations 8 "
    "--max_completion_length 16 --learning_rate 2e-5 --lr_scheduler_type constant "
    "--gradient_checkpointing false --save_strategy no"
)


def row(topic: str, request: str) -> dict[str, Any]:
    name, arguments = REQUESTS[request]
    return {
        "prompt": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"Describe {topic} {request}."},
        ],
        "instruction_id_list": [name, "keywords:existence"],
        "kwargs": [arguments, {"keywords": [topic]}],
    }


def lines() -> str:
    return "".join(json.dumps(row(topic, request)) + "\n" for topic in TOPICS.split() for request in REQUESTS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        (rows := Path(folder, "rows.jsonl")).write_text(lines())
        command = [sys.executable, "recipes/trl_grpo.py", "--dataset", str(rows), "--output_dir", folder]
        subprocess.run([*command, *FLAGS.split()], check=True)
