"""Makes the reward-model benchmarks' inputs: GRPO groups of random text, and a model to score them."""

import itertools
import math
import random
import string
from pathlib import Path
from typing import Any, NamedTuple

from rl_rewards import Sample

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8


class Workload(NamedTuple):
    """Completion lengths are log-normal, with the given median and sigma."""

    prompt_tokens: int
    median_completion_tokens: int
    sigma: float = 0.5
    groups: int = 2


WORKLOADS = {
    "512/64": Workload(512, 64),
    "128/128": Workload(128, 128),
    "48/256": Workload(48, 256),
    "1000/2000": Workload(1000, 2000, sigma=0.15, groups=1),
}
_QWEN3 = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40_960}
SHAPES = {
    "qwen3-1.7b": {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 16,
        "num_hidden_layers": 28,
    },
    "qwen3-8b": {
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_attention_heads": 32,
        "num_hidden_layers": 36,
    },
}
_CHAT_TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


def make_samples(workload: str, tokenizer: Any, seed: int = 0, groups: int | None = None) -> list[Sample]:
    """Return groups of one chat prompt and eight completions. The template adds a few tokens to each.

    The seed changes the words but not the lengths. Give each repeat its own seed, or
    a prefix cache will have seen the samples before.
    """
    prompt_tokens, median, sigma, default_groups = WORKLOADS[workload]
    length_rng = random.Random(0)
    word_rng = random.Random(f"{workload} {seed}")
    words = _one_token_words(tokenizer)

    def text(tokens: int) -> str:
        return "".join(word_rng.choices(words, k=tokens))

    samples = []
    for _ in range(groups or default_groups):
        prompt = [{"role": "user", "content": text(prompt_tokens)}]
        for _ in range(GROUP_SIZE):
            length = round(length_rng.lognormvariate(math.log(median), sigma))
            completion = text(max(1, length))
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


def save_shape(folder: Path, shape: str, layers: int | None = None) -> str:
    """Save a classifier with a real model's layers, random weights and a small vocabulary, offline."""
    import torch
    from transformers import AutoModelForSequenceClassification, Qwen3Config

    tokenizer = _train_tokenizer()
    sizes = _QWEN3 | SHAPES[shape]
    if layers:
        sizes["num_hidden_layers"] = layers
    config = Qwen3Config(
        **sizes, vocab_size=len(tokenizer), num_labels=1, pad_token_id=tokenizer.pad_token_id
    )
    torch.manual_seed(0)
    # A CPU takes minutes to draw 8B random weights, so use a GPU if there is one.
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        classifier = AutoModelForSequenceClassification.from_config(config, dtype=torch.bfloat16)
    classifier.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _train_tokenizer() -> Any:
    """Return a byte-level BPE tokenizer, like Qwen's, that has a token for every two-letter word."""
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import PreTrainedTokenizerFast

    words = [f" {a}{b}" for a, b in itertools.product(string.ascii_letters, repeat=2)]
    special = ["<pad>", "<|im_start|>", "<|im_end|>"]
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(words, min_frequency=1, show_progress=False, special_tokens=special)
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(trained.to_str()),
        pad_token="<pad>",
        eos_token="<|im_end|>",
        chat_template=_CHAT_TEMPLATE,
    )


def _one_token_words(tokenizer: Any) -> list[str]:
    """Return words that are one token each. They have a leading space, so they stay apart when joined."""
    pieces = (tokenizer.decode([token]) for token in range(min(4000, len(tokenizer))))
    return [piece for piece in pieces if piece.startswith(" ") and piece.isascii() and piece[1:].isalpha()]
