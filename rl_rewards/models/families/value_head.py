"""A causal language model with a value head, as TRL and LLaMA-Factory save it."""

from collections.abc import Collection

from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.base import Family
from rl_rewards.models.families.weights import backbone, take_head
from rl_rewards.models.network import Network


class ValueHead(Family):
    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.side_head is not None

    @classmethod
    def matches_tensors(cls, names: Collection[str]) -> bool:
        return any("v_head.summary." in name for name in names)

    def network(self) -> Network:
        tensors = {name.removeprefix("pretrained_model."): t for name, t in self.checkpoint.tensors().items()}
        head = take_head(self.checkpoint, tensors, "v_head.summary")
        if any(bias is None for _, bias in head.layers):
            raise UsageError(f"the value head of '{self.checkpoint.name}' lacks its v_head.summary.bias")
        return backbone(self.checkpoint, self.config, tensors, head)
