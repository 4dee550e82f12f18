"""A model that can also see or hear, when it is given only text."""

import copy
import re
from typing import Any, TypeVar

T = TypeVar("T")

# transformers saves these models under older names than they have in memory.
_RENAMED = {
    r"^language_model\.lm_head\.": "lm_head.",
    r"^(model\.)?language_model\.(model\.)?": "model.language_model.",
    r"^(vision_tower|vision_model|visual|multi_modal_projector)\.": r"model.\1.",
}
_UNUSED = ("model.vision_tower.", "model.multi_modal_projector.")
# Given text, these are exactly the decoder inside them.
_PLAIN_WRAPPERS = ("gemma3", "mistral3")


def text_side(config: Any, tensors: dict[str, T]) -> tuple[Any, dict[str, T]]:
    """The config and tensors to run. Where the decoder alone will do, it is packed, and vLLM can run it."""
    if config.get_text_config() is config or not any("language_model." in name for name in tensors):
        return config, tensors
    for old, new in _RENAMED.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    if config.model_type not in _PLAIN_WRAPPERS or getattr(config, "quantization_config", None):
        return config, tensors
    decoder = copy.deepcopy(config.get_text_config())
    decoder.dtype = config.dtype or decoder.dtype
    return decoder, {
        name.replace("model.language_model.", "model."): tensor
        for name, tensor in tensors.items()
        if not name.startswith(_UNUSED)
    }
