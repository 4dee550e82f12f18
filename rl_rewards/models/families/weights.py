"""Splits a checkpoint's tensors into a backbone and a head.

A family pops its head's tensors, and passes the rest to `make_backbone`. That function refuses any tensor
that would go unused, because the score would then be wrong.
"""

import copy
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rl_rewards.errors import UsageError, require
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.network import Backbone, Head, Layer

if TYPE_CHECKING:
    from torch import Tensor

Tensors = dict[str, "Tensor"]

# Older releases of transformers saved constants with the weights, such as "h.0.attn.masked_bias".
_SAVED_CONSTANT = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.rotary_emb\.inv_freq$")
_LM_HEAD_PREFIXES = ("lm_head.", "embed_out.")
_LM_HEAD_WEIGHTS = tuple(f"{prefix}weight" for prefix in _LM_HEAD_PREFIXES)
_EMBEDDING_WEIGHTS = (".embed_tokens.weight", ".wte.weight")

# transformers saves multimodal models under older names than they have in memory.
_MULTIMODAL_RENAMES = {
    r"^language_model\.lm_head\.": "lm_head.",
    r"^(model\.)?language_model\.(model\.)?": "model.language_model.",
    r"^(vision_tower|vision_model|visual|multi_modal_projector)\.": r"model.\1.",
}
_VISION_PREFIXES = ("model.vision_tower.", "model.multi_modal_projector.")
# On text, these multimodal models compute exactly what the decoder inside them does.
_DECODER_WRAPPERS = ("gemma3", "mistral3")


def pop_head(checkpoint: Checkpoint, tensors: Tensors, name: str, outputs: int = 1) -> Head:
    """Remove a head from the tensors and return it.

    The head is one linear layer called `name`, or the layers `name.0`, `name.2` and so on, between which
    the odd numbers are ReLUs.
    """
    layer_names = [name] if f"{name}.weight" in tensors else []
    while f"{name}.{2 * len(layer_names)}.weight" in tensors:
        layer_names.append(f"{name}.{2 * len(layer_names)}")
    if not layer_names:
        unnumbered = [key for key in tensors if not re.search(r"\.\d+\.", key)]
        raise UsageError(
            f"'{checkpoint.name}' has no reward head: {name}.weight is missing. Check family=, and that "
            f"the head was saved. Outside its layers it has: {format_names(unnumbered)}"
        )

    layers = [(tensors.pop(f"{layer}.weight"), tensors.pop(f"{layer}.bias", None)) for layer in layer_names]
    last_weight, _ = layers[-1]
    if len(last_weight) != outputs:
        raise UsageError(
            f"the head of '{checkpoint.name}' has {len(last_weight)} outputs, not the expected {outputs}"
        )
    return make_head(layers)


def pop_tensor(checkpoint: Checkpoint, tensors: Tensors, name: str, *shape: int) -> "Tensor":
    """Remove one of a head's tensors, check its shape, and return it in fp32."""
    tensor = tensors.pop(name, None)
    if tensor is None:
        raise UsageError(f"'{checkpoint.name}' has no whole reward head: {name} is missing. Check family=")
    if tuple(tensor.shape) != shape:
        raise UsageError(
            f"{name} of '{checkpoint.name}' has the shape {list(tensor.shape)}, "
            f"but its config says {list(shape)}"
        )
    return tensor.float()


def logit_head(checkpoint: Checkpoint, config: Any, tensors: Tensors, token_ids: Sequence[int]) -> Head:
    """Return a head whose outputs are a language model's logits for a few tokens."""
    names = [name for name in tensors if name.endswith(_LM_HEAD_WEIGHTS)]
    if not names and getattr(config, "tie_word_embeddings", False):
        names = [name for name in tensors if name.endswith(_EMBEDDING_WEIGHTS)]
    if not names:
        raise UsageError(f"'{checkpoint.name}' has no reward head: lm_head.weight is missing")

    rows = list(token_ids)
    weight = tensors[names[0]][rows]
    bias = tensors["lm_head.bias"][rows] if "lm_head.bias" in tensors else None
    return make_head([(weight, bias)])


def make_head(layers: Iterable[Layer], extra_heads: Sequence[Head] = ()) -> Head:
    """Return a head that holds fp32 copies of the layers."""
    copies: list[Layer] = []
    for weight, bias in layers:
        copies.append((weight.float().clone(), None if bias is None else bias.float().clone()))
    return Head(copies, extra_heads)


def make_backbone(
    checkpoint: Checkpoint, config: Any, tensors: Tensors, head: Head, prefix: str | None = None
) -> Backbone:
    """Build the backbone from the tensors that remain once the head is removed.

    Each must start with `prefix`, or belong to a language model's head. The default prefix is the one that
    transformers gives the architecture.
    """
    config, tensors = _text_model(config, tensors)
    if not prefix:
        prefix = f"{base_model_class(checkpoint, config).base_model_prefix}."
    unused = [name for name in tensors if not name.startswith((prefix, *_LM_HEAD_PREFIXES))]
    if unused:
        raise UsageError(
            f"'{checkpoint.name}' has weights that would not be loaded, so its score would be wrong: "
            f"{format_names(unused)}. Check family="
        )

    first_weight, _ = head.layers[0]
    head_width = first_weight.shape[-1]
    hidden_size = config.get_text_config().hidden_size
    # OPT projects its final hidden state to `word_embed_proj_dim`.
    if head_width != getattr(config, "word_embed_proj_dim", hidden_size):
        raise UsageError(
            f"the head of '{checkpoint.name}' is {head_width} wide, but its config's hidden size is "
            f"{hidden_size}"
        )

    weights = {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix) and not _SAVED_CONSTANT.search(name)
    }
    return Backbone(checkpoint, config, weights, head)


def _text_model(config: Any, tensors: Tensors) -> tuple[Any, Tensors]:
    """Return the config and tensors that run a multimodal model on text. Other models are unchanged.

    The vision parts are dropped where possible, because a plain decoder can be packed and can run on vLLM.
    """
    if config.get_text_config() is config or not any("language_model." in name for name in tensors):
        return config, tensors
    for pattern, replacement in _MULTIMODAL_RENAMES.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    if config.model_type not in _DECODER_WRAPPERS or getattr(config, "quantization_config", None):
        return config, tensors

    decoder_config = copy.deepcopy(config.get_text_config())
    decoder_config.dtype = config.dtype or decoder_config.dtype
    decoder_tensors = {
        name.replace("model.language_model.", "model."): tensor
        for name, tensor in tensors.items()
        if not name.startswith(_VISION_PREFIXES)
    }
    return decoder_config, decoder_tensors


def base_model_class(checkpoint: Checkpoint, config: Any) -> Any:
    """Return the transformers class of the architecture without any head, such as `LlamaModel`."""
    classes = require("transformers", "models").MODEL_MAPPING
    if type(config) not in classes:
        raise UsageError(
            f"transformers has no native {config.model_type} model for '{checkpoint.name}'. Remote code "
            "is run only for a model that has its own AutoModelForSequenceClassification"
        )
    return classes[type(config)]


def format_names(names: Iterable[str], limit: int = 6) -> str:
    """List the first few names for an error message, and count the rest."""
    names = sorted(names)
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit} more"
    return text
