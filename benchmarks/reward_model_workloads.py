"""The reward-model workloads: GRPO groups of made-up text, and a model to score them."""

import math
import random
from pathlib import Path
from typing import Any

from rl_rewards import Sample

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The tokens in a prompt, and the median of those in a completion.
WORKLOADS = {"512/64": (512, 64), "128/128": (128, 128), "48/256": (48, 256)}
GROUP_SIZE = 8
_SIGMA = 0.5  # completion lengths are log-normal


def make_samples(workload: str, tokenizer: Any, seed: int = 0, groups: int = 2) -> list[Sample]:
    """Groups of one chat prompt with eight completions. The template adds a few tokens to each.

    The lengths are the same for every seed, and the words are not. Give each repeat its own seed, or
    a prefix cache will have seen the samples before.
    """
    prompt_tokens, median = WORKLOADS[workload]
    lengths, choices = random.Random(0), random.Random(f"{workload} {seed}")
    words = _one_token_words(tokenizer)

    def text(tokens: int) -> str:
        return "".join(choices.choices(words, k=tokens))

    samples = []
    for _ in range(groups):
        prompt = [{"role": "user", "content": text(prompt_tokens)}]
        for _ in range(GROUP_SIZE):
            completion = text(max(1, round(lengths.lognormvariate(math.log(median), _SIGMA))))
            samples.append(Sample(prompt, [{"role": "assistant", "content": completion}]))
    return samples


def save_model(
    folder: Path, model: str = MODEL, layers: int | None = None, random_weights: bool = False
) -> str:
    """Save `model` with a random one-label head, and return the path.

    With `random_weights`, only the config and the tokenizer are fetched.
    """
    import torch
    from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    # A pad token that also closes a turn would make transformers read the score too early.
    if tokenizer.pad_token in (None, tokenizer.eos_token):
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    config = AutoConfig.from_pretrained(model, num_labels=1, pad_token_id=tokenizer.pad_token_id)
    if layers:
        config.num_hidden_layers = layers
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:layers]
    torch.manual_seed(0)
    if random_weights:
        classifier = AutoModelForSequenceClassification.from_config(config)
    else:
        classifier = AutoModelForSequenceClassification.from_pretrained(model, config=config)
    classifier.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _one_token_words(tokenizer: Any) -> list[str]:
    """Words with their leading space, which a byte-level tokenizer keeps whole."""
    pieces = (tokenizer.decode([token]) for token in range(min(4000, len(tokenizer))))
    return [piece for piece in pieces if piece.startswith(" ") and piece.isascii() and piece[1:].isalpha()]
