"""Tiny checkpoints in each family's real file layout, made without a download.

Each builder takes a folder and returns a `Tiny`: `RewardModel(**tiny.settings)` loads it, and
`tiny.expected(prompt, completion)` is its score by a plain forward pass that shares no code with
the package. Heads are 32 wide, which vLLM's CPU backend can run.
"""

import copy
import io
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

_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
}
_GPT = {"vocab_size": VOCABULARY, "n_embd": HIDDEN, "n_layer": 2, "n_head": 4, "n_positions": 2048}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 64,
    "patch_size": 4,
}
ARCHITECTURES = {
    "gemma2": {**_DECODER, "sliding_window": 16, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "mistral": {**_DECODER, "sliding_window": 16},
    "gptj": {**_GPT, "rotary_dim": 16},
    "gpt2": _GPT,
    "gemma3_text": {**_DECODER, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "mixtral": {**_DECODER, "num_local_experts": 3, "sliding_window": 16},
    "phi3": {**_DECODER, "sliding_window": 16},
    "qwen3_moe": {**_DECODER, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_neox": {key: value for key, value in _DECODER.items() if key != "num_key_value_heads"},
    "gemma3": {"text_config": _DECODER | {"sliding_window": 16}, "vision_config": _VISION},
    "mistral3": {"text_config": _DECODER, "vision_config": _VISION | {"head_dim": 16}},
    "mamba": {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": 2, "state_size": 4},
}


@dataclass
class Tiny:
    path: str
    expected: Callable[[str, str], float]
    options: dict = field(default_factory=dict)

    @property
    def settings(self):
        return {"model": self.path, **self.options}


def tokenizer(template=BOS_AND_TURNS, adds_bos=True, pad="<pad>", eos="<|im_end|>"):
    """Byte-level BPE with ChatML's tokens. As with Llama 3, template and tokenizer both give a BOS."""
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
    """Seeded, with weights large enough that every token and position matters to the score."""
    settings = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None, "initializer_range": 0.08}
    shape = copy.deepcopy(ARCHITECTURES.get(architecture, _DECODER))
    if "text_config" in shape:
        shape["text_config"] |= settings
    settings |= shape | overrides
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(architecture, **settings)
        model = auto_class.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases start as constants
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def language_model(folder, architecture="llama", **overrides):
    """A plain causal language model with a chat template. Returns its path."""
    _save(folder, random_model(transformers.AutoModelForCausalLM, architecture, **overrides), tokenizer())
    return str(folder)


def classifier(folder, architecture="llama", tokens=None, shard_size="1GB", **overrides):
    """With several labels, `expected` is the last one's logit."""
    overrides = {"num_labels": 1, **overrides}
    model = random_model(transformers.AutoModelForSequenceClassification, architecture, **overrides)
    tokens = _save(folder, model, tokens or tokenizer(), shard_size)

    def expected(prompt, completion):
        ids = (
            chat_ids(tokens, prompt, completion)
            if tokens.chat_template
            else tokens.encode(prompt + completion)
        )
        return model(torch.tensor([ids]), use_cache=False).logits[0, -1].item()

    return Tiny(str(folder), expected)


def encoder(folder, architecture="deberta-v2"):
    """A DeBERTa like OpenAssistant's, or a BERT, which also has token types."""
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
    tokens = _save(folder, model, tokens)

    def expected(prompt, completion):
        return model(**tokens([(prompt, completion)], return_tensors="pt")).logits.item()

    return Tiny(str(folder), expected)


def nemotron(folder, architecture="llama", **overrides):
    model = random_model(transformers.AutoModelForCausalLM, architecture, **overrides)
    tokens = _save(folder, model, tokenizer())

    def expected(prompt, completion):
        return model(torch.tensor([chat_ids(tokens, prompt, completion)])).logits[0, -1, 0].item()

    return Tiny(str(folder), expected, {"family": "nemotron"})


def trlx(folder, filename="hf_ckpt.pt"):
    folder = Path(folder)
    model = random_model(transformers.AutoModelForCausalLM, "gptj")
    model.config.save_pretrained(folder / "base")
    tokens = tokenizer(template=None, adds_bos=False, pad=None, eos="<|endoftext|>")
    tokens.save_pretrained(folder / "tokenizer")
    head = _random(1, HIDDEN)
    tensors = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    tensors |= {f"transformer.{name}": tensor for name, tensor in model.transformer.state_dict().items()}
    tensors |= {"transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8), "v_head.weight": head}
    tensors |= {"transformer.h.0.attn.masked_bias": torch.tensor(-1e9)}
    torch.save(tensors, folder / filename)

    def expected(prompt, completion):
        ids = tokens.encode(prompt + completion + "<|endoftext|>")[-1024:]
        return (head @ hidden_states(model, ids)[-1]).item()

    options = {"base": str(folder / "base"), "tokenizer": str(folder / "tokenizer")}
    return Tiny(str(folder / filename), expected, options)


def openrlhf(folder, prefix="score", eos="<|im_end|>"):
    """Its config has a mean of 0.5 and a std of 2. `expected` is the raw score."""
    model = random_model(transformers.AutoModelForCausalLM)
    tokens = _save(folder, model, tokenizer(eos=eos))
    head = _random(1, HIDDEN)
    edit_weights(folder, {f"{prefix}.weight": head, "lm_head.weight": None})
    edit_config(folder, architectures=["RewardModel"], value_head_prefix=prefix, mean=0.5, std=2.0)

    def expected(prompt, completion):
        text = tokens.apply_chat_template(chat(prompt, completion), tokenize=False).rstrip("\n")
        text += "" if text.endswith(eos) else " " + eos
        return (head @ hidden_states(model, tokens.encode(text, add_special_tokens=False))[-1]).item()

    return Tiny(str(folder), expected)


def value_head(folder, side_file=None, architecture="llama"):
    """TRL's layout, or with `side_file` LLaMA-Factory's."""
    model = random_model(transformers.AutoModelForCausalLM, architecture)
    tokens = _save(folder, model, tokenizer())
    weight, bias = _random(1, HIDDEN), _random(1)
    head = {"v_head.summary.weight": weight, "v_head.summary.bias": bias}
    if side_file:
        (torch.save if side_file.endswith(".bin") else save_file)(head, Path(folder, side_file))
    else:
        edit_weights(folder, head)

    def expected(prompt, completion):
        return (weight @ hidden_states(model, chat_ids(tokens, prompt, completion))[-1] + bias).item()

    return Tiny(str(folder), expected)


def qwen_rm(folder):
    tokens, outputs = _qwen(folder, "Qwen2ForRewardModel", 1)
    return Tiny(str(folder), lambda *sample: outputs(chat_ids(tokens, *sample))[-1].item())


def qwen_prm(folder):
    """`expected` is the lowest step's score, or whatever its `reduce` makes of the steps."""
    tokens, outputs = _qwen(folder, "Qwen2ForProcessRewardModel", 2)

    def expected(prompt, completion, reduce=min):
        ids = chat_ids(tokens, prompt, "<extra_0>".join(completion.split("\n\n")) + "<extra_0>")
        markers = torch.tensor(ids) == tokens.convert_tokens_to_ids("<extra_0>")
        return reduce(outputs(ids)[markers].softmax(-1)[:, 1].tolist())

    return Tiny(str(folder), expected)


def internlm2(folder, bias=False, rope_scaling=None):
    """With a SentencePiece model for a tokenizer, and remote code that must not be run."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    pieces = _internlm2_tokenizer(folder)
    reward, end, start = (pieces.piece_to_id(f"[UNUSED_TOKEN_{n}]") for n in (130, 145, 146))
    config = {key: value for key, value in _DECODER.items() if key != "head_dim"} | {
        "model_type": "internlm2",
        "architectures": ["InternLM2ForRewardModel"],
        "auto_map": {"AutoConfig": "remote.Config", "AutoModel": "remote.InternLM2ForRewardModel"},
        "bias": bias,
        "hidden_act": "silu",
        "reward_token_id": reward,
        "rms_norm_eps": 1e-5,
        "rope_scaling": rope_scaling,
        "rope_theta": 1000000,
        "torch_dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "remote.py").write_text("raise SystemExit('the remote code was run')")
    shapes = {"model.tok_embeddings.weight": (VOCABULARY, HIDDEN), "model.norm.weight": (HIDDEN,)}
    layer = {"attention.wqkv.weight": (256, HIDDEN), "attention.wo.weight": (HIDDEN, HIDDEN)}
    layer |= {"attention.wqkv.bias": (256,), "attention.wo.bias": (HIDDEN,)} if bias else {}
    layer |= {f"feed_forward.w{n}.weight": (HIDDEN, 192) if n == 2 else (192, HIDDEN) for n in (1, 2, 3)}
    layer |= {"attention_norm.weight": (HIDDEN,), "ffn_norm.weight": (HIDDEN,)}
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes |= {"v_head.weight": (1, HIDDEN)}
    weights = {n: _random(*shape, seed=i) + ("norm" in n) for i, (n, shape) in enumerate(shapes.items())}
    save_file(weights, folder / "model.safetensors")
    stretch = rope_scaling["factor"] if rope_scaling and rope_scaling["type"] == "linear" else 1

    def expected(prompt, completion):
        ids = [pieces.bos_id()]
        for turn in chat(prompt, completion):
            ids += [start, *pieces.encode(f"{turn['role']}\n{turn['content']}"), end, *pieces.encode("\n")]
        return _internlm2_forward(weights, [*ids, reward], stretch)

    return Tiny(str(folder), expected)


def armorm(folder, objectives=19, quantiles=None):
    """With `quantiles` it is a QRM. `expected(..., parts=True)` gives the objectives."""
    model, tokens = random_model(transformers.AutoModelForCausalLM), llama_3_tokenizer()
    tokens = _save(folder, model, tokens)
    head, nn = torch.nn.Module(), torch.nn
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        head.regression_layer = nn.Linear(HIDDEN, objectives * (quantiles or 1), bias=False)
        head.reward_transform_matrix = nn.Parameter(torch.randn(objectives, objectives))
        head.gating, layers = nn.Module(), []
        for inputs in (HIDDEN, 48, 48):
            layers.append(nn.Linear(inputs, 48, bias=not quantiles))
            layers += [nn.ReLU(), nn.BatchNorm1d(48)] if quantiles else []
        head.gating.layers = nn.ModuleList([*layers, nn.Linear(48, objectives)])
        head.gating.logit_scale = nn.Parameter(torch.tensor([1.7]))
        for name, tensor in head.gating.layers.state_dict().items():
            if tensor.ndim == 1:
                tensor.uniform_(0.5, 1.5) if "var" in name or "weight" in name else tensor.normal_(0, 0.3)
    head.eval().requires_grad_(False)
    edit_weights(folder, head.state_dict() | {"lm_head.weight": None})
    edit_config(
        folder,
        architectures=["LlamaForRewardModelWithGating"],
        auto_map={"AutoModelForSequenceClassification": "modeling_custom.LlamaForRewardModelWithGating"},
        num_objectives=objectives,
        gating_hidden_dim=48,
        gating_temperature=0.2,
        **({"num_quantiles": quantiles} if quantiles else {}),
    )
    marker = tokens.encode(
        "<|im_end|><|start_header_id|>assistant<|end_header_id|>", add_special_tokens=False
    )

    def expected(prompt, completion, parts=False):
        ids = chat_ids(tokens, prompt, completion)
        hidden = hidden_states(model, ids)
        gate = hidden[None, max(i for i in range(len(ids)) if ids[i : i + len(marker)] == marker)]
        for layer in head.gating.layers:
            gate = layer(gate) if quantiles or layer is head.gating.layers[-1] else layer(gate).relu()
        rewards = head.regression_layer(hidden[-1]).view(objectives, -1).mean(-1)
        adjusted = rewards @ head.reward_transform_matrix
        if parts:
            return (adjusted if quantiles else rewards).tolist()
        return ((gate[0] / 0.2).softmax(-1) * 1.7 @ adjusted).item()

    return Tiny(str(folder), expected)


def qrm(folder, objectives=5):
    return armorm(folder, objectives, quantiles=7)


def athene(folder, architecture="CustomAutoModelForSequenceClassification"):
    model, tokens = random_model(transformers.AutoModelForCausalLM), llama_3_tokenizer()
    tokens.add_special_tokens({"cls_token": "<|reserved_special_token_1|>"})
    tokens, head = _save(folder, model, tokens), _random(1, HIDDEN)
    edit_weights(folder, {"v_head.weight": head, "lm_head.weight": None})
    edit_config(folder, architectures=[architecture])

    def expected(prompt, completion):
        text = tokens.apply_chat_template(chat(prompt, completion), tokenize=False) + tokens.cls_token
        return (head @ hidden_states(model, tokens.encode(text, add_special_tokens=False))[-1]).item()

    return Tiny(str(folder), expected)


def skywork_prm(folder, architecture="Qwen2ForPrmModel"):
    model = random_model(transformers.AutoModelForCausalLM, "qwen2")
    tokens, weight, bias = (
        _save(folder, model, tokenizer(TURNS, adds_bos=False)),
        _random(1, HIDDEN),
        _random(1),
    )
    edit_weights(folder, {"v_head.summary.weight": weight, "v_head.summary.bias": bias})
    edit_config(folder, architectures=[architecture])

    def expected(prompt, completion, reduce=min):
        ids, ends = tokens.encode(f"{tokens.bos_token}{prompt}\n"), []
        for line in completion.split("\n"):
            ids += tokens.encode(line) + tokens.encode("\n")
            ends.append(len(ids) - 1)
        return reduce((hidden_states(model, ids)[ends] @ weight[0] + bias).sigmoid().tolist())

    return Tiny(str(folder), expected)


def math_shepherd(folder):
    """Its tokenizer is of Mistral's kind: a space before the text, and bytes for what it lacks."""
    words = sorted({f"▁{word}" for word in [*" ".join(CORPUS).split(), "+", "-", "ки"]})
    special, spare = ["<unk>", "<s>", "</s>"], [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = dict.fromkeys([*special, *spare, "▁", *map(chr, range(33, 127)), *words])
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    names = dict(zip(("unk_token", "bos_token", "eos_token"), special, strict=True))
    model = random_model(transformers.AutoModelForCausalLM, "mistral")
    tokens = _save(folder, model, transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names))

    def expected(prompt, completion, reduce=min):
        steps = "\n".join(f"{line} ки" for line in completion.split("\n") if line) or " ки"
        ids = torch.tensor(tokens.encode(f"{prompt} {steps}"))
        right = model(ids[None]).logits[0][:, tokens.encode("+ -")[1:]].softmax(-1)[:, 0]
        return reduce(right[ids == tokens.encode("ки")[-1]].tolist())

    return Tiny(str(folder), expected, {"family": "math_shepherd"})


FAMILIES = {
    builder.__name__: builder
    for builder in (
        *(classifier, encoder, nemotron, internlm2, trlx, openrlhf, value_head, qwen_rm, qwen_prm),
        *(armorm, qrm, athene, skywork_prm, math_shepherd),
    )
}


def llama_3_tokenizer(**options):
    """A turn ends in the EOS, with no newline after it."""
    tokens = tokenizer(LLAMA_3_TURNS, **options)
    tokens.add_tokens(["<|start_header_id|>", "<|end_header_id|>"], special_tokens=True)
    return tokens


def chat(prompt, completion):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]


def chat_ids(tokens, prompt, completion):
    """The Skywork V2 card's recipe: take the template's BOS off, and let the tokenizer add its own."""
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


def _save(folder, model, tokens, shard_size="1GB"):
    """Returns the tokenizer as it loads again, which for some model types is by another class."""
    model.save_pretrained(folder, max_shard_size=shard_size)
    tokens.save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def _random(*shape, seed=1):
    return 0.1 * torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def _qwen(folder, architecture, outputs):
    model = random_model(transformers.AutoModelForCausalLM, "qwen2")
    tokens = _save(folder, model, tokenizer(TURNS, adds_bos=False))
    w0, b0, w2, b2 = (
        _random(HIDDEN, HIDDEN),
        _random(HIDDEN),
        _random(outputs, HIDDEN, seed=2),
        _random(outputs),
    )
    edit_weights(folder, {"score.0.weight": w0, "score.0.bias": b0, "score.2.weight": w2, "score.2.bias": b2})
    edit_config(
        folder, architectures=[architecture], auto_map={"AutoModel": f"modeling_qwen2_rm.{architecture}"}
    )
    return tokens, lambda ids: (hidden_states(model, ids) @ w0.T + b0).relu() @ w2.T + b2


def _internlm2_tokenizer(folder):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=[f"[UNUSED_TOKEN_{n}]" for n in (130, 145, 146)],
        num_threads=1,
        minloglevel=2,
    )
    # The real one has a piece that is a NUL, so this one gets it too, as a serialised `pieces` entry.
    (folder / "tokenizer.model").write_bytes(model.getvalue() + b"\x0a\x03\x0a\x01\x00")
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    added = {0: "<unk>", 1: "<s>", 2: "</s>"}
    added |= {pieces.piece_to_id("[UNUSED_TOKEN_145]"): "<|im_end|>"}
    added |= {pieces.piece_to_id("[UNUSED_TOKEN_146]"): "<|im_start|>"}
    config = {
        "tokenizer_class": "InternLM2Tokenizer",
        "auto_map": {"AutoTokenizer": ["remote.InternLM2Tokenizer", "remote.InternLM2TokenizerFast"]},
        "added_tokens_decoder": {
            i: {"content": t, "special": True, "normalized": False} for i, t in added.items()
        },
        "chat_template": BOS_AND_TURNS,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "</s>",
        "unk_token": "<unk>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return pieces


def _internlm2_forward(weights, ids, stretch):
    """InternLM2 written out from its own weights, with no Llama in it."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x, name):
        return weights[f"{name}.weight"] * x / (x.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()

    def rotate(x):
        angles = torch.arange(len(ids))[:, None] / stretch * 1e6 ** -(torch.arange(16) / 16)
        a, b, cos, sin = x[:, :16], x[:, 16:], angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    x = weights["model.tok_embeddings.weight"][ids]
    future = torch.full((len(ids), len(ids)), -torch.inf).triu(1)
    for layer in ("model.layers.0", "model.layers.1"):
        fused = linear(norm(x, f"{layer}.attention_norm"), f"{layer}.attention.wqkv").split(32, -1)
        heads = [
            (rotate(query) @ rotate(key).T / 32**0.5 + future).softmax(-1) @ value
            for *queries, key, value in (fused[:4], fused[4:])
            for query in queries
        ]
        x = x + linear(torch.cat(heads, -1), f"{layer}.attention.wo")
        h = norm(x, f"{layer}.ffn_norm")
        gated = torch.nn.functional.silu(linear(h, f"{layer}.feed_forward.w1"))
        x = x + linear(gated * linear(h, f"{layer}.feed_forward.w3"), f"{layer}.feed_forward.w2")
    return linear(norm(x[-1], "model.norm"), "v_head").item()
