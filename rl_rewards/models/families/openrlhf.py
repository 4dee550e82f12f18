"""Reward models trained with OpenRLHF."""

from collections.abc import Sequence

from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.base import Family, FamilyOptions
from rl_rewards.models.families.weights import backbone, take_head
from rl_rewards.models.network import Network


class OpenRLHF(Family):
    own_options = ("normalize",)

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        super().__init__(checkpoint, options)
        raw = checkpoint.raw_config
        if options.normalize and (raw.get("mean") is None or not raw.get("std")):
            raise UsageError(f"normalize needs a mean and a std in the config of '{checkpoint.name}'")
        if self.tokenizer.inner.eos_token is None:
            raise UsageError("an OpenRLHF model is read at a closing EOS, but its tokenizer has no EOS token")

    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        return "value_head_prefix" in checkpoint.raw_config

    @classmethod
    def matches_tensors(cls, checkpoint: Checkpoint) -> bool:
        return "value_head.weight" in checkpoint.shapes

    def network(self) -> Network:
        tensors = self.checkpoint.tensors()
        former = "value_head" if "value_head.weight" in tensors else "score"
        head = take_head(
            self.checkpoint, tensors, self.checkpoint.raw_config.get("value_head_prefix", former)
        )
        return backbone(self.checkpoint, self.config, tensors, head)

    def _ids(self, sample: Sample) -> list[int]:
        """As in training: no newline at the end, then a space and an EOS unless there is one already."""
        inner, text = self.tokenizer.inner, self._text(sample).rstrip("\n")
        ids = self.tokenizer.encode(text)
        return ids if ids[-1:] == [inner.eos_token_id] else self.tokenizer.encode(f"{text} {inner.eos_token}")

    def _value(self, row: Sequence[float]) -> float:
        raw = self.checkpoint.raw_config
        return (row[0] - raw["mean"]) / raw["std"] if self.options.normalize else row[0]
