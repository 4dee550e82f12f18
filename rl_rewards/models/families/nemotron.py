"""Nemotron reward models: a causal language model whose reward is the logit of token 0."""

import math
from collections.abc import Sequence

from rl_rewards.models.families.base import Family
from rl_rewards.models.families.weights import backbone, token_head
from rl_rewards.models.network import Network


class Nemotron(Family):
    trained_length = 4096
    adds_bos = False

    def network(self) -> Network:
        tensors = self.checkpoint.tensors()
        head = token_head(self.checkpoint, self.config, tensors, [0])
        return backbone(self.checkpoint, self.config, tensors, head)

    def _value(self, row: Sequence[float]) -> float:
        """What the language model does to its logits after the head. Llama does nothing."""
        config = self.config.get_text_config()
        logit = row[0] * getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)
        cap = getattr(config, "final_logit_softcapping", None)
        return cap * math.tanh(logit / cap) if cap and math.isfinite(logit) else logit
