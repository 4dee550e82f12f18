"""The types that pass from a family to an engine. Importing them does not import torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rl_rewards.errors import require
from rl_rewards.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from torch import Tensor

# The head's outputs for one input, with one row for each scored position.
Outputs = Sequence[Sequence[float]]
# A linear layer's weight and bias.
Layer = tuple["Tensor", "Tensor | None"]


@dataclass(frozen=True)
class Tokens:
    """One tokenised input."""

    ids: tuple[int, ...]
    positions: tuple[int, ...]  # The head is applied at these positions. They are in ascending order.
    truncated: bool = False
    type_ids: tuple[int, ...] | None = None  # An encoder's token types, which tell a pair's texts apart.
    loses_reply: bool = False  # For a model that scores steps, truncation took some of the reply.

    @classmethod
    def read_at_end(cls, ids: Sequence[int], truncated: bool = False) -> "Tokens":
        """Return an input that is scored at its last token."""
        return cls(tuple(ids), (len(ids) - 1,), truncated)


@dataclass(frozen=True)
class Head:
    """Linear layers in fp32, with a ReLU between each two.

    `extra_heads` read the same hidden state, and their outputs are appended to this head's.
    """

    layers: Sequence[Layer]
    extra_heads: Sequence["Head"] = ()

    def __call__(self, hidden: "Tensor") -> "Tensor":
        outputs = hidden.float()
        for index, (weight, bias) in enumerate(self.layers):
            if index > 0:
                outputs = outputs.relu()
            outputs = outputs @ weight.to(hidden.device).T
            if bias is not None:
                outputs = outputs + bias.to(hidden.device)
        if not self.extra_heads:
            return outputs
        extra_outputs = [head(hidden) for head in self.extra_heads]
        return require("torch", "models").cat([outputs, *extra_outputs], -1)

    def to(self, device: Any) -> "Head":
        layers: list[Layer] = []
        for weight, bias in self.layers:
            layers.append((weight.to(device), None if bias is None else bias.to(device)))
        return Head(layers, [head.to(device) for head in self.extra_heads])


@dataclass(frozen=True)
class Backbone:
    """A decoder that is built into transformers, and the head that reads its final hidden states.

    `weights` are named as in `AutoModel.from_config(config)`, with no prefix. Most are memory-mapped, so
    holding them costs no memory.
    """

    checkpoint: Checkpoint
    config: Any
    weights: Mapping[str, "Tensor"]
    head: Head


@dataclass(frozen=True)
class _PretrainedModel:
    """A model that an engine loads straight from its checkpoint, head included."""

    checkpoint: Checkpoint

    @property
    def config(self) -> Any:
        return self.checkpoint.config


class Classifier(_PretrainedModel):
    """A classifier that pools and applies its head by itself: an encoder, or a model with remote code."""


@dataclass(frozen=True)
class LanguageModel(_PretrainedModel):
    """A causal language model, which the local judge uses."""

    sees: bool = False  # Its prompts may have pictures, so its vision tower is loaded too.


Network = Backbone | Classifier | LanguageModel
