"""Train an agent with TRL's GRPO. Every flag that is not in `Job` is TRL's `GRPOConfig`."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from datasets import load_dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer, TrlParser
from trl.chat_template_utils import qwen2_5_chat_template, supports_tool_calling

from rl_rewards import Log, load


@dataclass
class Job:
    model: str
    environment: str = field(metadata={"help": "The environment's class, as module:name."})
    dataset: str = "problems.jsonl"


def as_chat(row: dict[str, Any], example: Sequence[Any]) -> dict[str, Any]:
    prompt = row["prompt"]
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return {"prompt": [*example, *messages]}


def main() -> None:
    parser = TrlParser((Job, GRPOConfig), description=__doc__)
    parser.set_defaults(report_to="none", bf16=torch.cuda.is_available())
    job, config = parser.parse_args_and_config()

    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left")
    if not supports_tool_calling(tokenizer):
        if "<|im_start|>" not in tokenizer.get_vocab():
            raise SystemExit(f"The chat template of {job.model} has no tool calls. Choose another model.")
        tokenizer.chat_template = qwen2_5_chat_template  # It has the same markers, and tools too.

    environment = pkgutil.resolve_name(job.environment)
    example = getattr(environment, "example", ())  # These messages go before each prompt.
    rows = load_dataset("json", data_files=job.dataset, split="train")
    # Replies that are kept for the audit would clash with the policy's own.
    rows = rows.remove_columns([name for name in ("completions", "correct") if name in rows.column_names])

    reward = Log(load("reward.yaml"), Path(config.output_dir) / "rewards.jsonl")
    trainer = GRPOTrainer(
        job.model,
        reward_funcs=reward,
        args=config,
        train_dataset=rows.map(as_chat, fn_kwargs={"example": example}),
        processing_class=tokenizer,
        environment_factory=environment,
    )
    with reward:
        trainer.train(resume_from_checkpoint=config.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
