"""`*ForSequenceClassification`: a decoder read at its last token, or an encoder given a text pair."""

import dataclasses
import re
from collections.abc import Mapping
from functools import cached_property

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import UsageError, require, suggest
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.base import Family, FamilyOptions, has_architecture
from rl_rewards.models.families.layout import plain_completion, plain_text
from rl_rewards.models.families.text_pair import PairLayout
from rl_rewards.models.families.weights import backbone, take_head
from rl_rewards.models.network import Classifier, Network, Outputs, Tokens
from rl_rewards.runtime.process import fork_safe

_HEAD = re.compile(r"(^|\.)score(\.\d)?\.weight$")


@fork_safe
class SequenceClassifier(Family):
    own_options = ("label",)

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        super().__init__(checkpoint, options)
        self.head_outputs = self.config.num_labels
        self._labels = self._read_labels()
        self._weights = self._choose_labels()
        self.part_names = self._labels if isinstance(options.label, Mapping) else ()
        self._pair = PairLayout(self.tokenizer, self.max_length) if self._is_encoder else None

    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        return has_architecture(checkpoint, "ForSequenceClassification") or _has_own_code(checkpoint)

    @classmethod
    def matches_tensors(cls, checkpoint: Checkpoint) -> bool:
        return not {"score.weight", "base_model.model.score.weight"}.isdisjoint(checkpoint.shapes)

    def network(self) -> Network:
        if self._runs_whole:
            return Classifier(self.checkpoint)
        tensors = self.checkpoint.tensors()
        if _has_own_code(self.checkpoint) and not has_architecture(self.checkpoint, "Classification"):
            raise UsageError(
                f"'{self.checkpoint.name}' needs code of its own. Read it, then set trust_remote_code=True"
            )
        head = take_head(self.checkpoint, tensors, "score", len(self._labels))
        return backbone(self.checkpoint, self.config, tensors, head)

    def _encode(self, sample: Sample) -> Tokens:
        if self._pair:
            return self._pair.encode(plain_text(sample.prompt), plain_completion(sample))
        tokens = super()._encode(sample)
        if self._runs_whole:
            return tokens
        position = self._last_unpadded(tokens.ids)
        # A server reads the last token that it is sent, and in a causal model the rest cannot matter.
        ids = tokens.ids[: position + 1] if self._is_causal else tokens.ids
        return dataclasses.replace(tokens, ids=ids, positions=(position,))

    def score(self, tokens: Tokens, outputs: Outputs) -> Score:
        row = outputs[-1]
        value = sum(weight * row[index] for index, weight in self._weights.items())
        parts = {name: Score.of(row[index]) for index, name in enumerate(self.part_names)}
        return Score.of(value, self._reason(tokens), parts)

    @property
    def _runs_whole(self) -> bool:
        return self._is_encoder or (self.options.trust_remote_code and _has_own_code(self.checkpoint))

    @cached_property
    def _is_causal(self) -> bool:
        config = self.config.get_text_config()
        looks_ahead = getattr(config, "use_bidirectional_attention", False)
        return getattr(config, "is_causal", True) and not looks_ahead

    @cached_property
    def _is_encoder(self) -> bool:
        masked = require("transformers.models.auto.modeling_auto", "models").MODEL_FOR_MASKED_LM_MAPPING_NAMES
        return self.config.model_type in masked or self.config.is_encoder_decoder

    def _default_length(self) -> int | None:
        # RoBERTa's config counts two positions that no token can use. Its tokenizer knows better.
        return self.tokenizer.inner.model_max_length if self._is_encoder else None

    def _read_labels(self) -> list[str]:
        """A config that is silent about labels reads as two, and an adapter's is its base model's."""
        stated = {"id2label", "num_labels"} & self.checkpoint.raw_config.keys()
        if (stated and not self.checkpoint.adapter_config) or self._is_encoder:
            return [name for _, name in sorted(self.config.id2label.items())]
        widths = [shape[0] for name, shape in self.checkpoint.shapes.items() if _HEAD.search(name)]
        return [f"LABEL_{i}" for i in range(min(widths, default=1))]

    def _choose_labels(self) -> dict[int, float]:
        """The weight of each label that counts, by its index."""
        label, labels, model = self.options.label, self._labels, self.checkpoint.name
        if label is None and len(labels) > 1:
            raise UsageError(
                f"'{model}' has {len(labels)} labels: {', '.join(labels)}. Set label= to the name or the "
                "index of the one that is the reward, or to a weight for each that counts"
            )
        if not isinstance(label, Mapping):
            return {self._index_of(0 if label is None else label): 1.0}
        weights = {self._index_of(name): weight for name, weight in label.items()}
        if len(weights) < len(label) or not any(weights.values()):
            raise UsageError("label must name each label at most once, and some weight must differ from 0")
        return weights

    def _index_of(self, label: int | str) -> int:
        labels, model = self._labels, self.checkpoint.name
        if label in labels:
            return labels.index(label)
        if isinstance(label, str) and not label.isdecimal():  # JSON's keys are strings
            raise UsageError(f"'{model}' has no label {label!r}. {suggest(label, labels)}")
        if not 0 <= int(label) < len(labels):
            raise UsageError(f"label is {label}, but those of '{model}' go from 0 to {len(labels) - 1}")
        return int(label)


def _has_own_code(checkpoint: Checkpoint) -> bool:
    return "AutoModelForSequenceClassification" in checkpoint.raw_config.get("auto_map", {})
