"""Splitting a checkpoint's tensors into backbone and head, so that none is left unaccounted for."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from rl_rewards.errors import UsageError, require
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.network import Backbone, Head

if TYPE_CHECKING:
    from torch import Tensor

Tensors = dict[str, "Tensor"]

# Older releases of transformers saved these constants with the weights.
_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.rotary_emb\.inv_freq$")
_LM_HEADS = ("lm_head.", "embed_out.")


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


def make_head(layers: Iterable[tuple["Tensor", "Tensor | None"]]) -> Head:
    return Head([(w.float().clone(), None if b is None else b.float().clone()) for w, b in layers])


def backbone(
    checkpoint: Checkpoint, config: Any, tensors: Tensors, head: Head, prefix: str | None = None
) -> Backbone:
    """The tensors left after the head was taken. All but a language model's head must be under `prefix`."""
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
