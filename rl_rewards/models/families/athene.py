"""Athene-RM: `v_head` at a CLS token that follows the conversation."""

from collections.abc import Collection
from typing import Any

from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.base import Family, has_architecture
from rl_rewards.models.families.weights import backbone, take_head
from rl_rewards.models.network import Network

_ARCHITECTURES = ("AtheneForSequenceClassification", "CustomAutoModelForSequenceClassification")


class Athene(Family):
    trained_length = 4096
    outranks = ("classifier",)

    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        """Its config passes for a classifier's, so the head has to tell."""
        hinted = any(has_architecture(checkpoint, name) for name in _ARCHITECTURES) or _has_cls(checkpoint)
        return hinted and checkpoint.raw_config.get("model_type") == "llama" and _has_head(checkpoint)

    def network(self) -> Network:
        tensors = self.checkpoint.tensors()
        head = take_head(self.checkpoint, tensors, "v_head")
        return backbone(self.checkpoint, self.config, tensors, head)

    def _ids(self, sample: Sample) -> list[int]:
        return [*super()._ids(sample), self.tokenizer.inner.cls_token_id]

    def _reserved_ids(self, tokenizer: Any) -> Collection[int]:
        if tokenizer.cls_token_id is None:
            raise UsageError("an athene model is read at a closing CLS token, which its tokenizer lacks")
        return [tokenizer.cls_token_id]


def _has_cls(checkpoint: Checkpoint) -> bool:
    return bool((checkpoint.json("tokenizer_config.json") or {}).get("cls_token"))


def _has_head(checkpoint: Checkpoint) -> bool:
    return {"v_head.weight", "model.norm.weight"} <= checkpoint.shapes.keys()
