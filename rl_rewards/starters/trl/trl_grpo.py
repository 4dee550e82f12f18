"""Train a model with TRL's GRPO on any reward, and measure it on held-out problems before and after.

With no arguments this is the demo: SmolLM2-135M-Instruct learns to add, on a CPU. For a real run:

    python trl_grpo.py --model Qwen/Qwen2.5-1.5B-Instruct --reward reward.yaml \\
        --dataset openai/gsm8k --dataset_config main --max_completion_length 512

Every other flag is TRL's `GRPOConfig`.
"""

import itertools
import random
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset, load_dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer, TrlParser
from trl.models import unwrap_model_for_generation

from rl_rewards import Log, Reward, Verifier, load

DEMO_SETTINGS = {
    "max_steps": 14,
    "per_device_train_batch_size": 16,
    "num_generations": 8,
    "max_completion_length": 16,
    "learning_rate": 2e-5,
    "lr_scheduler_type": "constant",
    "gradient_checkpointing": False,
    "logging_steps": 2,
    "save_strategy": "no",
}
FILE_TYPES = {".jsonl": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet"}


@dataclass
class Job:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reward: str = field(default="verifier", metadata={"help": "A reward config."})
    dataset: str | None = field(
        default=None, metadata={"help": "A name on the Hub, or a file. Default: sums."}
    )
    dataset_config: str | None = None
    prompt_column: str | None = field(
        default=None, metadata={"help": "Default: prompt, question or problem."}
    )
    held_out: int = field(default=16, metadata={"help": "Problems kept out of training; 0 measures nothing."})
    held_out_tries: int = field(default=4, metadata={"help": "Answers sampled for each of them."})
    held_out_measure: str = field(
        default="verifier",
        metadata={"choices": ["verifier", "reward"], "help": "Use reward if the references are not answers."},
    )


def sums(held_out: int) -> tuple[Dataset, Dataset]:
    """Training and held-out problems. If 3 + 4 is held out, so is 4 + 3."""
    pairs = list(itertools.combinations_with_replacement(range(2, 10), 2))
    random.Random(0).shuffle(pairs)
    problems = [(a, b) for pair in pairs for a, b in sorted({pair, pair[::-1]})]
    kept = problems[:held_out]
    rest = [(a, b) for a, b in problems[held_out:] if (b, a) not in kept]
    train, test = (
        [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in p] for p in (rest, kept)
    )
    return Dataset.from_list(train), Dataset.from_list(test)


def read_dataset(name: str, job: Job) -> tuple[Dataset, Dataset]:
    if file_type := FILE_TYPES.get(Path(name).suffix.lower()):
        rows = load_dataset(file_type, data_files=name, split="train")
    else:
        rows = load_dataset(name, job.dataset_config, split="train")
    candidates = [job.prompt_column] if job.prompt_column else ["prompt", "question", "problem"]
    column = next((column for column in candidates if column in rows.column_names), None)
    if column is None:
        raise SystemExit(f"Set --prompt_column to one of {rows.column_names}.")
    if job.held_out >= len(rows):
        raise SystemExit(f"{name} has {len(rows)} rows, so none is left to train on. Lower --held_out.")
    if "completions" in rows.column_names:  # replies kept for the audit would clash with the policy's own
        rows = rows.remove_columns(list({"completions", "correct"} & set(rows.column_names)))
    rows = rows.map(lambda row: {"prompt": row[column]}).shuffle(seed=0)
    return rows.select(range(job.held_out, len(rows))), rows.select(range(job.held_out))


def as_chat(row: dict[str, Any]) -> dict[str, Any]:
    prompt = row["prompt"]
    return {"prompt": [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt}


class HeldOut(TrainerCallback):
    """Samples answers as training does. By default the Verifier measures them, whatever the reward."""

    def __init__(self, trainer: GRPOTrainer, rows: Dataset, job: Job, reward: Reward) -> None:
        self.trainer, self.rows = trainer, rows.select(sorted([*range(len(rows))] * job.held_out_tries))
        references = {"reference", "solution", "answer", "label", "ground_truth"} & set(rows.column_names)
        if "reward_model.ground_truth" in rows.flatten().column_names:  # verl's layout
            references = references or {"reward_model.ground_truth"}
        self.label, self.measure = "mean reward", reward
        if references and job.held_out_measure == "verifier":
            self.label, self.measure = "accuracy", Verifier(reference_column=min(references))
        self.results: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        columns = self.rows.to_dict()
        prompts = columns.pop("prompt")
        size = self.trainer.args.per_device_train_batch_size
        completions = [
            text for i in range(0, len(prompts), size) for text in self.answer(prompts[i : i + size])
        ]
        values = self.measure(prompts=prompts, completions=completions, **columns)
        self.results.append(fmean([value for value in values if value is not None] or [float("nan")]))

    on_train_end = on_train_begin

    def answer(self, prompts: list[Any]) -> list[str]:
        trainer, tokenizer = self.trainer, self.trainer.processing_class
        inputs = tokenizer.apply_chat_template(
            prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(trainer.accelerator.device)
        with unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator) as model:
            ids = model.generate(**inputs, generation_config=trainer.generation_config)
        return tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def parse_arguments() -> tuple[Job, GRPOConfig]:
    job, _ = TrlParser(Job, add_help=False, allow_abbrev=False).parse_known_args()
    parser = TrlParser((Job, GRPOConfig), description=__doc__)
    parser.set_defaults(output_dir="runs/grpo", report_to="none", bf16=torch.cuda.is_available())
    if job.dataset is None:
        parser.set_defaults(**DEMO_SETTINGS)
    return parser.parse_args_and_config()


def main() -> None:
    job, config = parse_arguments()
    train, held_out = read_dataset(job.dataset, job) if job.dataset else sums(job.held_out)
    reward = load(job.reward)
    trainer = GRPOTrainer(
        job.model,
        reward_funcs=Log(reward, Path(config.output_dir) / "rewards.jsonl"),
        args=config,
        train_dataset=train.map(as_chat),
    )
    test = HeldOut(trainer, held_out.map(as_chat), job, reward)
    if job.held_out:
        trainer.add_callback(test)
    with reward:  # after the trainer has chosen this rank's GPU, and before any training time is spent
        trainer.train(resume_from_checkpoint=config.resume_from_checkpoint)
    if config.save_strategy != "no":
        trainer.save_model()
    if job.held_out and trainer.is_world_process_zero():
        before, after = test.results
        print(f"Held-out {test.label}: {before:.2f} before training, {after:.2f} after.")
    trainer.accelerator.end_training()  # a rank that exits with its process group open can abort


if __name__ == "__main__":
    main()
