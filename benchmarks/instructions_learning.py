"""A tiny policy with random weights learns by GRPO to follow instructions, from Instructions alone.

python -m benchmarks.instructions_learning

No one reply meets all four requests, so it has to read the prompt. The held-out prompts have new topics.
"""

import tempfile
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

from rl_rewards import Instructions

TOPICS = "rain bread cats chess trains coffee rivers music apples bees maps sleep".split()  # noqa: SIM905
REQUESTS = {
    "briefly": ("length_constraints:number_words", {"relation": "less than", "num_words": 3}),
    "politely": ("first_word:first_word_answer", {"first_word": "please"}),
    "gratefully": ("last_word:last_word_answer", {"last_word": "thanks"}),
    "insistently": ("keywords:frequency", {"keyword": "really", "relation": "at least", "frequency": 2}),
}
HELD_OUT, TRIES, LENGTH, STEPS = 4, 16, 6, 120


def rows(topics: list[str]) -> list[dict[str, Any]]:
    return [
        {"prompt": f"describe {topic} {request}", "instruction_id_list": [name], "kwargs": [arguments]}
        for topic in topics
        for request, (name, arguments) in REQUESTS.items()
    ]


def word_tokenizer() -> PreTrainedTokenizerFast:
    words = ["<end>", "describe", "please", "thanks", "really", *REQUESTS, *TOPICS]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>")


def accuracy(model: LlamaForCausalLM, tokenizer: PreTrainedTokenizerFast) -> float:
    held_out = Dataset.from_list(rows(TOPICS[:HELD_OUT]) * TRIES).to_dict()
    prompts = held_out.pop("prompt")
    ids = tokenizer(prompts, return_tensors="pt").input_ids
    generated = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=True, max_new_tokens=LENGTH
    )
    replies = tokenizer.batch_decode(generated[:, ids.shape[1] :], skip_special_tokens=True)
    print(*zip(prompts[:4], replies[:4], strict=True), sep="\n")
    return fmean(Instructions()(prompts=prompts, completions=replies, **held_out))


def main() -> None:
    torch.manual_seed(0)
    tokenizer = word_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes, **ends))
    before = accuracy(model, tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=64,
            num_generations=8,
            max_completion_length=LENGTH,
            learning_rate=5e-3,
            gradient_checkpointing=False,
            use_cpu=True,
            bf16=False,
            save_strategy="no",
        )
        train = Dataset.from_list(rows(TOPICS[HELD_OUT:]))
        GRPOTrainer(model, Instructions(), config, train, processing_class=tokenizer).train()
    print(f"Held-out accuracy: {before:.2f} before training, {accuracy(model, tokenizer):.2f} after.")


if __name__ == "__main__":
    main()
