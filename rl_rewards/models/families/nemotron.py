"""Nemotron reward models: a causal language model whose reward is the logit of token 0."""

import math
from collections.abc import Sequence

from rl_rewards.errors import UsageError
from rl_rewards.models.families.base import Family
from rl_rewards.models.families.weights import backbone, make_head
from rl_rewards.models.network import Network

_EMBEDDINGS = (".embed_tokens.weight", ".wte.weight")


class Nemotron(Family):
    trained_length = 4096
    adds_bos = False

    def network(self) -> Network:
        tensors = self.checkpoint.tensors()
        vocabulary = tensors.get("lm_head.weight", tensors.get("embed_out.weight"))
        if vocabulary is None and getattr(self.config, "tie_word_embeddings", False):
            vocabulary = next((t for name, t in tensors.items() if name.endswith(_EMBEDDINGS)), None)
        if vocabulary is None:
            raise UsageError(f"'{self.checkpoint.name}' has no reward head: lm_head.weight is missing")
        bias = tensors.get("lm_head.bias")
        head = make_head([(vocabulary[:1], None if bias is None else bias[:1])])
        return backbone(self.checkpoint, self.config, tensors, head)

    def _value(self, row: Sequence[float]) -> float:
        """What the language model does to its logits after the head. Llama does nothing."""
        config = self.config.get_text_config()
        logit = row[0] * getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)
        cap = getattr(config, "final_logit_softcapping", None)
        return cap * math.tanh(logit / cap) if cap and math.isfinite(logit) else logit
