"""What a family hands to an engine. Importing this needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rl_rewards.errors import require
from rl_rewards.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from torch import Tensor

Outputs = Sequence[Sequence[float]]  # for one input: the head's outputs at each scored position


@dataclass(frozen=True)
class Tokens:
    """One input. `positions` are the ones the head reads, in rising order."""

    ids: tuple[int, ...]
    positions: tuple[int, ...]
    cut: bool = False
    type_ids: tuple[int, ...] | None = None  # which text of a pair each token is in, for encoders

    @classmethod
    def read_at_end(cls, ids: Sequence[int], cut: bool = False) -> "Tokens":
        return cls(tuple(ids), (len(ids) - 1,), cut)


@dataclass(frozen=True)
class Head:
    """Linear layers in fp32, each a weight and maybe a bias, with a ReLU between them.

    `beside` reads the same hidden state, and its outputs follow this one's.
    """

    layers: Sequence[tuple["Tensor", "Tensor | None"]]
    beside: "Head | None" = None

    def __call__(self, hidden: "Tensor") -> "Tensor":
        outputs = hidden.float()
        for depth, (weight, bias) in enumerate(self.layers):
            outputs = (outputs.relu() if depth else outputs) @ weight.to(hidden.device).T
            if bias is not None:
                outputs = outputs + bias.to(hidden.device)
        return require("torch", "models").cat([outputs, self.beside(hidden)], -1) if self.beside else outputs

    def to(self, device: Any) -> "Head":
        layers = [(w.to(device), None if b is None else b.to(device)) for w, b in self.layers]
        return Head(layers, self.beside and self.beside.to(device))


@dataclass(frozen=True)
class Backbone:
    """A decoder that transformers has natively, and the head on its final hidden states.

    `weights` are named as in `AutoModel.from_config(config)`, with no prefix. Most are mapped from
    disk, so holding them costs no memory.
    """

    checkpoint: Checkpoint
    config: Any
    weights: Mapping[str, "Tensor"]
    head: Head


@dataclass(frozen=True)
class _Whole:
    checkpoint: Checkpoint

    @property
    def config(self) -> Any:
        return self.checkpoint.config


class Classifier(_Whole):
    """A model that is run whole, with a head of its own: an encoder, or remote code."""


class LanguageModel(_Whole):
    """A causal language model, for the judge."""


Network = Backbone | Classifier | LanguageModel
