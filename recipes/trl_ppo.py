"""Train a model with TRL's PPO on any reward. PPO last shipped in TRL 1.12.0: pip install trl==1.12.0

    python recipes/trl_ppo.py --model Qwen/Qwen2.5-0.5B-Instruct --reward verifier --dataset problems.jsonl

Each row has a question in `prompt` and, if the reward needs one, a reference. Every other flag is TRL's
`PPOConfig`.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from rl_rewards import Log, load
from rl_rewards.trainers import ppo_reward_model

try:
    from trl.experimental.ppo import PPOConfig, PPOTrainer
except ImportError:
    raise SystemExit(f"TRL {trl.__version__} has no PPO. Install trl==1.12.0.") from None

FILE_TYPES = {".jsonl": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet"}


@dataclass
class Job:
    dataset: str = field(metadata={"help": "A name on the Hub, or a file."})
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reward: str = field(default="verifier", metadata={"help": "A reward config."})


def main() -> None:
    parser = trl.TrlParser((Job, PPOConfig), description=__doc__)
    parser.set_defaults(output_dir="runs/ppo", report_to="none", bf16=torch.cuda.is_available())
    parser.set_defaults(stop_token="eos", response_length=256, num_sample_generations=0)
    job, config = parser.parse_args_and_config()

    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left")
    if tokenizer.pad_token in (None, tokenizer.eos_token):
        # PPO hides every pad token from the model, so it must not be the one that ends a turn.
        tokenizer.add_special_tokens({"pad_token": "[PAD]"})

    def tokenize(row: dict[str, Any]) -> dict[str, Any]:
        chat = (
            [{"role": "user", "content": row["prompt"]}] if isinstance(row["prompt"], str) else row["prompt"]
        )
        return {"input_ids": tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]}

    file_type = FILE_TYPES.get(Path(job.dataset).suffix.lower())
    rows = load_dataset(file_type or job.dataset, data_files=file_type and job.dataset, split="train")
    prompts = rows.map(tokenize, remove_columns=rows.column_names)
    reward = Log(load(job.reward), Path(config.output_dir) / "rewards.jsonl")
    reward_model = ppo_reward_model(reward, tokenizer, references=rows)

    policy, reference = (AutoModelForCausalLM.from_pretrained(job.model) for _ in range(2))
    value_model = AutoModelForSequenceClassification.from_pretrained(job.model, num_labels=1)
    for model in (policy, reference, value_model):
        if model.get_input_embeddings().num_embeddings < len(tokenizer):
            model.resize_token_embeddings(len(tokenizer))
    trainer = PPOTrainer(
        args=config,
        processing_class=tokenizer,
        model=policy,
        ref_model=reference,
        reward_model=reward_model,
        value_model=value_model,
        train_dataset=prompts,
        eval_dataset=prompts,
    )
    with reward:  # after the trainer has chosen this rank's GPU, and before any training time is spent
        trainer.train()
    trainer.save_model(config.output_dir)


if __name__ == "__main__":
    main()
