"""Train a model with TRL's GRPO to write programs that pass their tests.

    rl-rewards check configs/code.yaml
    python recipes/trl_grpo_code.py --model Qwen/Qwen2.5-Coder-1.5B-Instruct --max_completion_length 1024

The data is MBPP, unless `--dataset` names another on the Hub, or a file. Its tests may be in any of the
columns that docs/reference/code.md lists. Every other flag is TRL's `GRPOConfig`.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer, TrlParser

from rl_rewards import Log, load

STATEMENT_COLUMNS = ("prompt", "question", "question_content", "problem", "description", "text")
FILE_TYPES = {".jsonl": "json", ".json": "json", ".parquet": "parquet"}


@dataclass
class Job:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reward: str = field(default=str(Path(__file__).parent.parent / "configs/code.yaml"))
    dataset: str = "google-research-datasets/mbpp"
    dataset_config: str | None = None
    split: str = "train"


def as_chat(row: dict[str, Any]) -> dict[str, Any]:
    statement = next((row[column] for column in STATEMENT_COLUMNS if row.get(column)), None)
    if statement is None:
        raise SystemExit(f"A row has no statement. Put it in one of: {', '.join(STATEMENT_COLUMNS)}.")
    if not isinstance(statement, str):
        return {"prompt": statement}
    parts = [statement]
    if row.get("starter_code"):
        parts.append(f"Start from this:\n```python\n{row['starter_code']}\n```")
    if row.get("test_list"):  # in MBPP, only the tests tell the function's name
        parts.append(f"For example: {row['test_list'][0]}")
    parts.append("Answer with the whole Python program in one code block.")
    return {"prompt": [{"role": "user", "content": "\n\n".join(parts)}]}


def main() -> None:
    parser = TrlParser((Job, GRPOConfig), description=__doc__)
    parser.set_defaults(output_dir="runs/grpo-code", report_to="none", bf16=torch.cuda.is_available())
    job, config = parser.parse_args_and_config()
    if file_type := FILE_TYPES.get(Path(job.dataset).suffix.lower()):
        rows = load_dataset(file_type, data_files=job.dataset, split="train")
    else:
        rows = load_dataset(job.dataset, job.dataset_config, split=job.split)
    with load(job.reward) as reward:  # a machine with no sandbox is refused before the model loads
        trainer = GRPOTrainer(
            job.model,
            reward_funcs=Log(reward, Path(config.output_dir) / "rewards.jsonl"),
            args=config,
            train_dataset=rows.map(as_chat),
        )
        trainer.train(resume_from_checkpoint=config.resume_from_checkpoint)
    if config.save_strategy != "no":
        trainer.save_model()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
