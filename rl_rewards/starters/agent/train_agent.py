"""Train an agent with TRL's GRPO. Every flag but --model and --dataset is TRL's `GRPOConfig`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import load_dataset
from thermostat import Thermostat
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer, TrlParser
from trl.chat_template_utils import qwen2_5_chat_template, supports_tool_calling

from rl_rewards import Log, load

# A very small model calls a tool only if it is shown how. If shown a result too, it copies that instead.
EXAMPLE = [
    {"role": "user", "content": "Set the thermostat to 12 degrees. It is at 30 degrees now."},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {"type": "function", "function": {"name": "set_temperature", "arguments": {"degrees": 12}}}
        ],
    },
]


@dataclass
class Job:
    model: str
    dataset: str = "problems.jsonl"


def as_chat(row: dict[str, Any]) -> dict[str, Any]:
    return {"prompt": [*EXAMPLE, {"role": "user", "content": row["prompt"]}]}


def main() -> None:
    parser = TrlParser((Job, GRPOConfig), description=__doc__)
    parser.set_defaults(report_to="none", bf16=torch.cuda.is_available())
    job, config = parser.parse_args_and_config()

    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left")
    if not supports_tool_calling(tokenizer):
        if "<|im_start|>" not in tokenizer.get_vocab():
            raise SystemExit(f"The chat template of {job.model} has no tool calls. Choose another model.")
        tokenizer.chat_template = qwen2_5_chat_template  # It has the same markers, and tools too.

    reward = Log(load("reward.yaml"), Path(config.output_dir) / "rewards.jsonl")
    trainer = GRPOTrainer(
        job.model,
        reward_funcs=reward,
        args=config,
        train_dataset=load_dataset("json", data_files=job.dataset, split="train").map(as_chat),
        processing_class=tokenizer,
        environment_factory=Thermostat,
    )
    with reward:
        trainer.train(resume_from_checkpoint=config.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
