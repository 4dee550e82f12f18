"""Builds a tiny checkpoint in each model family's real file layout, without a download.

Each builder takes a folder and returns a `TinyCheckpoint`.
"""

import io
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.checkpoints import (
    BOS_AND_TURNS,
    CORPUS,
    DECODER_SIZES,
    HIDDEN,
    TURNS,
    VOCABULARY,
    TinyCheckpoint,
    chat,
    chat_ids,
    classifier,
    edit_config,
    edit_weights,
    encoder,
    hidden_states,
    llama_3_tokenizer,
    random_model,
    save,
    tokenizer,
)


def nemotron(folder, architecture="llama", **overrides):
    model = random_model(transformers.AutoModelForCausalLM, architecture, **overrides)
    tokens = save(folder, model, tokenizer())

    def expected(prompt, completion):
        return model(torch.tensor([chat_ids(tokens, prompt, completion)])).logits[0, -1, 0].item()

    return TinyCheckpoint(str(folder), expected, {"family": "nemotron"})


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
    return TinyCheckpoint(str(folder / filename), expected, options)


def openrlhf(folder, prefix="score", eos="<|im_end|>"):
    """The config has a mean of 0.5 and a std of 2, but `expected` returns the raw score."""
    model = random_model(transformers.AutoModelForCausalLM)
    tokens = save(folder, model, tokenizer(eos=eos))
    head = _random(1, HIDDEN)
    edit_weights(folder, {f"{prefix}.weight": head, "lm_head.weight": None})
    edit_config(folder, architectures=["RewardModel"], value_head_prefix=prefix, mean=0.5, std=2.0)

    def expected(prompt, completion):
        text = tokens.apply_chat_template(chat(prompt, completion), tokenize=False).rstrip("\n")
        if not text.endswith(eos):
            text += " " + eos
        return (head @ hidden_states(model, tokens.encode(text, add_special_tokens=False))[-1]).item()

    return TinyCheckpoint(str(folder), expected)


def value_head(folder, side_file=None, architecture="llama"):
    """Use TRL's layout. With `side_file`, save the head in that file, as LLaMA-Factory does."""
    model = random_model(transformers.AutoModelForCausalLM, architecture)
    tokens = save(folder, model, tokenizer())
    weight, bias = _random(1, HIDDEN), _random(1)
    head = {"v_head.summary.weight": weight, "v_head.summary.bias": bias}
    if side_file is None:
        edit_weights(folder, head)
    elif side_file.endswith(".bin"):
        torch.save(head, Path(folder, side_file))
    else:
        save_file(head, Path(folder, side_file))

    def expected(prompt, completion):
        return (weight @ hidden_states(model, chat_ids(tokens, prompt, completion))[-1] + bias).item()

    return TinyCheckpoint(str(folder), expected)


def qwen_rm(folder):
    tokens, outputs = _qwen(folder, "Qwen2ForRewardModel", 1)
    return TinyCheckpoint(str(folder), lambda *sample: outputs(chat_ids(tokens, *sample))[-1].item())


def qwen_prm(folder):
    """`expected` returns the lowest step's score, unless it is given another `reduce` function."""
    tokens, outputs = _qwen(folder, "Qwen2ForProcessRewardModel", 2)

    def expected(prompt, completion, reduce=min):
        ids = chat_ids(tokens, prompt, "<extra_0>".join(completion.split("\n\n")) + "<extra_0>")
        markers = torch.tensor(ids) == tokens.convert_tokens_to_ids("<extra_0>")
        return reduce(outputs(ids)[markers].softmax(-1)[:, 1].tolist())

    return TinyCheckpoint(str(folder), expected)


def _qwen(folder, architecture, outputs):
    """Return the tokenizer, and a function from ids to the head's outputs at every position."""
    model = random_model(transformers.AutoModelForCausalLM, "qwen2")
    tokens = save(folder, model, tokenizer(TURNS, adds_bos=False))
    w0, b0 = _random(HIDDEN, HIDDEN), _random(HIDDEN)
    w2, b2 = _random(outputs, HIDDEN, seed=2), _random(outputs)
    edit_weights(folder, {"score.0.weight": w0, "score.0.bias": b0, "score.2.weight": w2, "score.2.bias": b2})
    edit_config(
        folder, architectures=[architecture], auto_map={"AutoModel": f"modeling_qwen2_rm.{architecture}"}
    )
    return tokens, lambda ids: (hidden_states(model, ids) @ w0.T + b0).relu() @ w2.T + b2


def internlm2(folder, bias=False, rope_scaling=None):
    """The checkpoint's tokenizer is a SentencePiece model, and its remote code must not be run."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    pieces = _internlm2_tokenizer(folder)
    reward, end, start = (pieces.piece_to_id(f"[UNUSED_TOKEN_{n}]") for n in (130, 145, 146))
    config = {key: value for key, value in DECODER_SIZES.items() if key != "head_dim"} | {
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
    if bias:
        layer |= {"attention.wqkv.bias": (256,), "attention.wo.bias": (HIDDEN,)}
    layer |= {f"feed_forward.w{n}.weight": (HIDDEN, 192) if n == 2 else (192, HIDDEN) for n in (1, 2, 3)}
    layer |= {"attention_norm.weight": (HIDDEN,), "ffn_norm.weight": (HIDDEN,)}
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes |= {"v_head.weight": (1, HIDDEN)}
    weights = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        weights[name] = _random(*shape, seed=seed)
        if "norm" in name:
            weights[name] += 1
    save_file(weights, folder / "model.safetensors")
    rope_factor = rope_scaling["factor"] if rope_scaling and rope_scaling["type"] == "linear" else 1

    def expected(prompt, completion):
        ids = [pieces.bos_id()]
        for turn in chat(prompt, completion):
            ids += [start, *pieces.encode(f"{turn['role']}\n{turn['content']}"), end, *pieces.encode("\n")]
        return _internlm2_forward(weights, [*ids, reward], rope_factor)

    return TinyCheckpoint(str(folder), expected)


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
    # The real tokenizer has a piece that is a NUL. These bytes add such a piece to the serialised model.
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


def _internlm2_forward(weights, ids, rope_factor):
    """Run InternLM2 from its own weights, without converting it to a Llama."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x, name):
        return weights[f"{name}.weight"] * x / (x.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()

    def rotate(x):
        angles = torch.arange(len(ids))[:, None] / rope_factor * 1e6 ** -(torch.arange(16) / 16)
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


def armorm(folder, objectives=19, quantiles=None):
    """With `quantiles`, the model is a QRM. `expected(..., parts=True)` returns the objectives."""
    model, tokens = random_model(transformers.AutoModelForCausalLM), llama_3_tokenizer()
    tokens = save(folder, model, tokens)
    head, nn = torch.nn.Module(), torch.nn
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        head.regression_layer = nn.Linear(HIDDEN, objectives * (quantiles or 1), bias=False)
        head.reward_transform_matrix = nn.Parameter(torch.randn(objectives, objectives))
        head.gating, layers = nn.Module(), []
        for inputs in (HIDDEN, 48, 48):
            layers.append(nn.Linear(inputs, 48, bias=not quantiles))
            if quantiles:
                layers += [nn.ReLU(), nn.BatchNorm1d(48)]
        head.gating.layers = nn.ModuleList([*layers, nn.Linear(48, objectives)])
        head.gating.logit_scale = nn.Parameter(torch.tensor([1.7]))
        for name, tensor in head.gating.layers.state_dict().items():
            if tensor.ndim != 1:
                continue
            if "var" in name or "weight" in name:
                tensor.uniform_(0.5, 1.5)
            else:
                tensor.normal_(0, 0.3)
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
        gate_position = max(i for i in range(len(ids)) if ids[i : i + len(marker)] == marker)
        gate = hidden[None, gate_position]
        for layer in head.gating.layers:
            gate = layer(gate)
            if not quantiles and layer is not head.gating.layers[-1]:
                gate = gate.relu()
        rewards = head.regression_layer(hidden[-1]).view(objectives, -1).mean(-1)
        adjusted = rewards @ head.reward_transform_matrix
        if parts:
            return (adjusted if quantiles else rewards).tolist()
        return ((gate[0] / 0.2).softmax(-1) * 1.7 @ adjusted).item()

    return TinyCheckpoint(str(folder), expected)


def qrm(folder, objectives=5):
    return armorm(folder, objectives, quantiles=7)


def athene(folder, architecture="CustomAutoModelForSequenceClassification"):
    model, tokens = random_model(transformers.AutoModelForCausalLM), llama_3_tokenizer()
    tokens.add_special_tokens({"cls_token": "<|reserved_special_token_1|>"})
    tokens, head = save(folder, model, tokens), _random(1, HIDDEN)
    edit_weights(folder, {"v_head.weight": head, "lm_head.weight": None})
    edit_config(folder, architectures=[architecture])

    def expected(prompt, completion):
        text = tokens.apply_chat_template(chat(prompt, completion), tokenize=False) + tokens.cls_token
        return (head @ hidden_states(model, tokens.encode(text, add_special_tokens=False))[-1]).item()

    return TinyCheckpoint(str(folder), expected)


def skywork_prm(folder, architecture="Qwen2ForPrmModel"):
    model = random_model(transformers.AutoModelForCausalLM, "qwen2")
    tokens = save(folder, model, tokenizer(TURNS, adds_bos=False))
    weight, bias = _random(1, HIDDEN), _random(1)
    edit_weights(folder, {"v_head.summary.weight": weight, "v_head.summary.bias": bias})
    edit_config(folder, architectures=[architecture])

    def expected(prompt, completion, reduce=min):
        ids, ends = tokens.encode(f"{tokens.bos_token}{prompt}\n"), []
        for line in completion.split("\n"):
            ids += tokens.encode(line) + tokens.encode("\n")
            ends.append(len(ids) - 1)
        return reduce((hidden_states(model, ids)[ends] @ weight[0] + bias).sigmoid().tolist())

    return TinyCheckpoint(str(folder), expected)


def math_shepherd(folder):
    """Like Mistral's, the tokenizer adds a space before the text, and falls back on bytes."""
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
    tokens = save(folder, model, transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names))

    def expected(prompt, completion, reduce=min):
        steps = "\n".join(f"{line} ки" for line in completion.split("\n") if line) or " ки"
        ids = torch.tensor(tokens.encode(f"{prompt} {steps}"))
        right = model(ids[None]).logits[0][:, tokens.encode("+ -")[1:]].softmax(-1)[:, 0]
        return reduce(right[ids == tokens.encode("ки")[-1]].tolist())

    return TinyCheckpoint(str(folder), expected, {"family": "math_shepherd"})


def _random(*shape, seed=1):
    return 0.1 * torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


BUILDERS = {
    "classifier": classifier,
    "encoder": encoder,
    "nemotron": nemotron,
    "internlm2": internlm2,
    "trlx": trlx,
    "openrlhf": openrlhf,
    "value_head": value_head,
    "qwen_rm": qwen_rm,
    "qwen_prm": qwen_prm,
    "armorm": armorm,
    "qrm": qrm,
    "athene": athene,
    "skywork_prm": skywork_prm,
    "math_shepherd": math_shepherd,
}
