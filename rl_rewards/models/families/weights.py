"""Splitting a checkpoint's tensors into backbone and head, so that none is left unaccounted for."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rl_rewards.errors import UsageError, require
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.multimodal import text_side
from rl_rewards.models.network import Backbone, Head

if TYPE_CHECKING:
    from torch import Tensor

Tensors = dict[str, "Tensor"]
Layer = tuple["Tensor", "Tensor | None"]  # a weight and its bias

# Older releases of transformers saved these constants with the weights.
_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.rotary_emb\.inv_freq$")
_LM_HEADS = ("lm_head.", "embed_out.")
_LM_WEIGHTS = tuple(f"{head}weight" for head in _LM_HEADS)
_EMBEDDINGS = (".embed_tokens.weight", ".wte.weight")


def take_head(checkpoint: Checkpoint, tensors: Tensors, name: str, outputs: int = 1) -> Head:
    """Remove a head from the tensors: one linear layer, or a sequence with a ReLU between each two."""
    layers = [name] if f"{name}.weight" in tensors else []
    while f"{name}.{2 * len(layers)}.weight" in tensors:
        layers.append(f"{name}.{2 * len(layers)}")
    if not layers:
        outside = [key for key in tensors if not re.search(r"\.\d+\.", key)]
        raise UsageError(
            f"'{checkpoint.name}' has no reward head: {name}.weight is missing. Check family=, and that "
            f"the head was saved. Outside its layers it has: {some(outside)}"
        )
    head = make_head((tensors.pop(f"{n}.weight"), tensors.pop(f"{n}.bias", None)) for n in layers)
    if (found := len(head.layers[-1][0])) != outputs:
        raise UsageError(f"the head of '{checkpoint.name}' has {found} outputs, not the expected {outputs}")
    return head


def token_head(checkpoint: Checkpoint, config: Any, tensors: Tensors, token_ids: Sequence[int]) -> Head:
    """A language model's logits for a few tokens."""
    vocabulary = next((t for name, t in tensors.items() if name.endswith(_LM_WEIGHTS)), None)
    if vocabulary is None and getattr(config, "tie_word_embeddings", False):
        vocabulary = next((t for name, t in tensors.items() if name.endswith(_EMBEDDINGS)), None)
    if vocabulary is None:
        raise UsageError(f"'{checkpoint.name}' has no reward head: lm_head.weight is missing")
    bias, rows = tensors.get("lm_head.bias"), list(token_ids)
    return make_head([(vocabulary[rows], None if bias is None else bias[rows])])


def take(checkpoint: Checkpoint, tensors: Tensors, name: str, *shape: int) -> "Tensor":
    """Remove one of a head's tensors, and give it in fp32."""
    if (tensor := tensors.pop(name, None)) is None:
        raise UsageError(f"'{checkpoint.name}' has no whole reward head: {name} is missing. Check family=")
    if tuple(tensor.shape) != shape:
        raise UsageError(
            f"{name} of '{checkpoint.name}' has the shape {list(tensor.shape)}, "
            f"but its config says {list(shape)}"
        )
    return tensor.float()


def make_head(layers: Iterable[Layer], *beside: Iterable[Layer]) -> Head:
    copies = [(w.float().clone(), None if b is None else b.float().clone()) for w, b in layers]
    return Head(copies, [make_head(extra) for extra in beside])


def backbone(
    checkpoint: Checkpoint, config: Any, tensors: Tensors, head: Head, prefix: str | None = None
) -> Backbone:
    """The tensors left after the head was taken. All but a language model's head must be under `prefix`."""
    config, tensors = text_side(config, tensors)
    prefix = prefix or f"{base_model_class(checkpoint, config).base_model_prefix}."
    if strays := [name for name in tensors if not name.startswith((prefix, *_LM_HEADS))]:
        raise UsageError(
            f"'{checkpoint.name}' has weights that would not be loaded, so its score would be wrong: "
            f"{some(strays)}. Check family="
        )
    width, needed = head.layers[0][0].shape[-1], config.get_text_config().hidden_size
    if width != getattr(config, "word_embed_proj_dim", needed):
        raise UsageError(
            f"the head of '{checkpoint.name}' is {width} wide, but its config's hidden size is {needed}"
        )
    weights = {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix) and not _BUFFERS.search(name)
    }
    return Backbone(checkpoint, config, weights, head)


def base_model_class(checkpoint: Checkpoint, config: Any) -> Any:
    classes = require("transformers", "models").MODEL_MAPPING
    if type(config) not in classes:
        raise UsageError(
            f"transformers has no native {config.model_type} model for '{checkpoint.name}'. Remote code "
            "is run only for a model that has its own AutoModelForSequenceClassification"
        )
    return classes[type(config)]


def some(names: Iterable[str], limit: int = 6) -> str:
    """A few names for a message."""
    names = sorted(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
