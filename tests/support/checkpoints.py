"""Builds tiny models and tokenizers without a download. `families.py` has the other families' layouts.

Attention heads are 32 wide, because vLLM's CPU backend can run that size.
"""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

HIDDEN, VOCABULARY = 128, 512
CORPUS = [
    "What is 1+1? The answer is 2. Is the response right? Answer yes or no. Yes No YES NO yes no",
    "system user assistant Human: Assistant: You are a helpful assistant. Rate it 1 2 3 4 5",
    "Tell me about the sea and the sky. First add the numbers, then check the result step by step.",
    *["yes", "no", "Yes", "No"],
] * 4
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BOS_AND_TURNS = "{{ bos_token }}" + TURNS
LLAMA_3_TURNS = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content | trim }}<|im_end|>{% endfor %}"
)

DECODER_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
}
_GPT_SIZES = {"vocab_size": VOCABULARY, "n_embd": HIDDEN, "n_layer": 2, "n_head": 4, "n_positions": 2048}
_VISION_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 64,
    "patch_size": 4,
}
_GEMMA_SIZES = {
    **DECODER_SIZES,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 16,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 16,
}
ARCHITECTURES = {
    "gemma2": {
        **DECODER_SIZES,
        "sliding_window": 16,
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 16,
    },
    "mistral": {**DECODER_SIZES, "sliding_window": 16},
    "gptj": {**_GPT_SIZES, "rotary_dim": 16},
    "gpt2": _GPT_SIZES,
    "gemma3_text": {
        **DECODER_SIZES,
        "sliding_window": 16,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gemma3n_text": {
        **_GEMMA_SIZES,
        "intermediate_size": [192, 128, 192, 256],
        "activation_sparsity_pattern": [0.0] * 4,
        "laurel_rank": 8,
    },
    "gemma4_text": {**_GEMMA_SIZES, "global_head_dim": 64},
    "gemma4": {
        "text_config": {**_GEMMA_SIZES, "global_head_dim": 64},
        "vision_config": _VISION_SIZES | {"num_key_value_heads": 2, "head_dim": 16},
    },
    "mixtral": {**DECODER_SIZES, "num_local_experts": 3, "sliding_window": 16},
    "phi3": {**DECODER_SIZES, "sliding_window": 16},
    "qwen3_moe": {**DECODER_SIZES, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_neox": {key: value for key, value in DECODER_SIZES.items() if key != "num_key_value_heads"},
    "gemma3": {"text_config": DECODER_SIZES | {"sliding_window": 16}, "vision_config": _VISION_SIZES},
    "mistral3": {"text_config": DECODER_SIZES, "vision_config": _VISION_SIZES | {"head_dim": 16}},
    "mamba": {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": 2, "state_size": 4},
}


@dataclass
class TinyCheckpoint:
    """`RewardModel(**checkpoint.settings)` loads it.

    `expected(prompt, completion)` returns the score from a plain forward pass, which shares no code with the
    package.
    """

    path: str
    expected: Callable[[str, str], float]
    options: dict = field(default_factory=dict)

    @property
    def settings(self):
        return {"model": self.path, **self.options}


def tokenizer(template=BOS_AND_TURNS, adds_bos=True, pad="<pad>", eos="<|im_end|>"):
    """Return a byte-level BPE with ChatML's tokens. As in Llama 3, template and tokenizer both add a BOS."""
    special = ["<pad>", "<s>", "<|im_end|>", "<|im_start|>", "<|endoftext|>", "<extra_0>"]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, pad_token=pad, chat_template=template
    )


def random_model(auto_class, architecture="llama", **overrides):
    """Return a seeded model whose weights are large enough for every token and position to matter."""
    settings = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None, "initializer_range": 0.08}
    shape = copy.deepcopy(ARCHITECTURES.get(architecture, DECODER_SIZES))
    if "text_config" in shape:
        shape["text_config"] |= settings
    settings |= shape | overrides
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(architecture, **settings)
        model = auto_class.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # Norms and biases would otherwise be constants.
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def language_model(folder, architecture="llama", **overrides):
    """Save a plain causal language model with a chat template, and return its path."""
    save(folder, random_model(transformers.AutoModelForCausalLM, architecture, **overrides), tokenizer())
    return str(folder)


def classifier(folder, architecture="llama", tokens=None, shard_size="1GB", **overrides):
    """Save a decoder classifier. If it has several labels, `expected` returns the last one's logit."""
    overrides = {"num_labels": 1, **overrides}
    model = random_model(transformers.AutoModelForSequenceClassification, architecture, **overrides)
    tokens = save(folder, model, tokens or tokenizer(), shard_size)

    def expected(prompt, completion):
        if tokens.chat_template:
            ids = chat_ids(tokens, prompt, completion)
        else:
            ids = tokens.encode(prompt + completion)
        return model(torch.tensor([ids]), use_cache=False).logits[0, -1].item()

    return TinyCheckpoint(str(folder), expected)


def encoder(folder, architecture="deberta-v2"):
    """Save a DeBERTa like OpenAssistant's, or a BERT, which also has token types."""
    special = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]"]
    pieces = ["▁", *map(chr, range(33, 127)), *sorted({f"▁{word}" for word in " ".join(CORPUS).split()})]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in special + pieces], unk_id=3))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[("[CLS]", 1), ("[SEP]", 2)],
    )
    tokens = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        **{f"{name[1:-1].lower()}_token": name for name in special},
    )
    settings = {"num_labels": 1, "pad_token_id": 0, "max_position_embeddings": 512}
    if architecture == "deberta-v2":
        settings |= {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 32}
        settings |= {"position_biased_input": False, "pooler_hidden_size": HIDDEN}
    model = random_model(transformers.AutoModelForSequenceClassification, architecture, **settings)
    tokens = save(folder, model, tokens)

    def expected(prompt, completion):
        return model(**tokens([(prompt, completion)], return_tensors="pt")).logits.item()

    return TinyCheckpoint(str(folder), expected)


def llama_3_tokenizer(**options):
    """Return a tokenizer whose template ends each turn with the EOS, and no newline after it."""
    tokens = tokenizer(LLAMA_3_TURNS, **options)
    tokens.add_tokens(["<|start_header_id|>", "<|end_header_id|>"], special_tokens=True)
    return tokens


def chat(prompt, completion):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]


def chat_ids(tokens, prompt, completion):
    """Tokenise as Skywork V2's card does: remove the template's BOS, and let the tokenizer add its own."""
    text = tokens.apply_chat_template(chat(prompt, completion), tokenize=False)
    if tokens.encode("a")[0] == tokens.bos_token_id:
        text = text.removeprefix(tokens.bos_token)
    return tokens.encode(text)


def hidden_states(model, ids):
    return model.base_model(input_ids=torch.tensor([ids]), use_cache=False).last_hidden_state[0]


def edit_config(folder, filename="config.json", **changes):
    path = Path(folder, filename)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, changes):
    """Add or replace tensors, and remove those given as None."""
    path = Path(folder, "model.safetensors")
    tensors = {name: t.clone() for name, t in (load_file(path) | changes).items() if t is not None}
    path.unlink()
    save_file(tensors, path, metadata={"format": "pt"})


def save(folder, model, tokens, shard_size="1GB"):
    """Save both, and return the reloaded tokenizer. Some model types load it with another class."""
    model.save_pretrained(folder, max_shard_size=shard_size)
    tokens.save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)
