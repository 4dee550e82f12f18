"""A causal language model with a value head, as TRL and LLaMA-Factory save it."""

from typing import Any

from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.base import Family
from rl_rewards.models.families.weights import backbone, take_head
from rl_rewards.models.network import Network


class ValueHead(Family):
    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.value_head_file is not None

    @classmethod
    def matches_tensors(cls, checkpoint: Checkpoint) -> bool:
        return any("v_head.summary." in name for name in checkpoint.shapes)

    def network(self) -> Network:
        return with_value_head(self.checkpoint, self.config)


def with_value_head(checkpoint: Checkpoint, config: Any) -> Network:
    tensors = {name.removeprefix("pretrained_model."): t for name, t in checkpoint.tensors().items()}
    head = take_head(checkpoint, tensors, "v_head.summary")
    if any(bias is None for _, bias in head.layers):
        raise UsageError(f"the value head of '{checkpoint.name}' lacks its v_head.summary.bias")
    return backbone(checkpoint, config, tensors, head)
