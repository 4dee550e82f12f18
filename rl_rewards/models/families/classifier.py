"""`*ForSequenceClassification` models: a decoder read at its last token, or an encoder given a text pair."""

import dataclasses
import re
from collections.abc import Mapping
from functools import cached_property
from itertools import groupby

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import UsageError, require, suggest
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.base import (
    Family,
    FamilyOptions,
    has_architecture,
    plain_completion,
    plain_text,
)
from rl_rewards.models.families.truncation import kept_positions
from rl_rewards.models.families.weights import make_backbone, pop_head
from rl_rewards.models.network import Classifier, Network, Outputs, Tokens
from rl_rewards.models.tokenizer import Tokenizer
from rl_rewards.runtime.process import fork_safe

# This matches "score.weight", "score.2.weight" and an adapter's "base_model.model.score.weight".
_HEAD_WEIGHT = re.compile(r"(^|\.)score(\.\d)?\.weight$")


@fork_safe
class SequenceClassifier(Family):
    """The score is one label's logit, or a weighted sum of several labels' logits."""

    supported_options = ("label",)

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        super().__init__(checkpoint, options)
        self.head_outputs = self.config.num_labels
        self._labels = self._read_labels()
        self._label_weights = self._resolve_label_setting()
        if isinstance(options.label, Mapping):
            self.part_names = self._labels
        self._pair_template = PairTemplate(self.tokenizer, self.max_length) if self._is_encoder else None

    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        return has_architecture(checkpoint, "ForSequenceClassification") or _has_remote_code(checkpoint)

    @classmethod
    def matches_tensors(cls, checkpoint: Checkpoint) -> bool:
        return "score.weight" in checkpoint.shapes or "base_model.model.score.weight" in checkpoint.shapes

    def load_network(self) -> Network:
        if self._runs_own_head:
            return Classifier(self.checkpoint)
        tensors = self.checkpoint.tensors()
        if _has_remote_code(self.checkpoint) and not has_architecture(self.checkpoint, "Classification"):
            raise UsageError(
                f"'{self.checkpoint.name}' needs code of its own. Read it, then set trust_remote_code=True"
            )
        head = pop_head(self.checkpoint, tensors, "score", len(self._labels))
        return make_backbone(self.checkpoint, self.config, tensors, head)

    def score(self, tokens: Tokens, outputs: Outputs) -> Score:
        logits = outputs[-1]
        value = sum(weight * logits[index] for index, weight in self._label_weights.items())
        parts = {name: Score.of(logits[index]) for index, name in enumerate(self.part_names)}
        return Score.of(value, self._truncation_note(tokens), parts)

    def _default_max_length(self) -> int | None:
        # RoBERTa's config counts two positions that no token can use, but its tokenizer has the true limit.
        return self.tokenizer.inner.model_max_length if self._is_encoder else None

    def _encode(self, sample: Sample) -> Tokens:
        if self._pair_template:
            return self._pair_template.encode(plain_text(sample.prompt), plain_completion(sample))
        tokens = super()._encode(sample)
        if self._runs_own_head:
            return tokens
        position = self._last_non_pad_position(tokens.ids)
        # A server reads the last token that it is sent. In a causal model, later tokens cannot matter.
        ids = tokens.ids[: position + 1] if self._is_causal else tokens.ids
        return dataclasses.replace(tokens, ids=ids, positions=(position,))

    @property
    def _runs_own_head(self) -> bool:
        """Whether the model pools and applies its head by itself."""
        return self._is_encoder or (self.options.trust_remote_code and _has_remote_code(self.checkpoint))

    @cached_property
    def _is_causal(self) -> bool:
        config = self.config.get_text_config()
        is_bidirectional = getattr(config, "use_bidirectional_attention", False)
        return getattr(config, "is_causal", True) and not is_bidirectional

    @cached_property
    def _is_encoder(self) -> bool:
        auto = require("transformers.models.auto.modeling_auto", "models")
        is_masked_lm = self.config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        return is_masked_lm or self.config.is_encoder_decoder

    def _read_labels(self) -> list[str]:
        """Return the labels' names in the order of the head's outputs."""
        raw_config = self.checkpoint.raw_config
        states_labels = "id2label" in raw_config or "num_labels" in raw_config
        if (states_labels and not self.checkpoint.adapter_config) or self._is_encoder:
            return [name for _, name in sorted(self.config.id2label.items())]
        # transformers assumes two labels if the config states none, and an adapter has only its base
        # model's config. In both cases the head's shape gives the true number.
        widths = [shape[0] for name, shape in self.checkpoint.shapes.items() if _HEAD_WEIGHT.search(name)]
        return [f"LABEL_{index}" for index in range(min(widths, default=1))]

    def _resolve_label_setting(self) -> dict[int, float]:
        """Return the weight of each label that counts, by the label's index."""
        setting = self.options.label
        if setting is None:
            if len(self._labels) > 1:
                raise UsageError(
                    f"'{self.checkpoint.name}' has {len(self._labels)} labels: {', '.join(self._labels)}. "
                    "Set label= to the name or the index of the one that is the reward, or to a weight for "
                    "each that counts"
                )
            setting = 0
        if not isinstance(setting, Mapping):
            return {self._label_index(setting): 1.0}

        weights = {self._label_index(label): weight for label, weight in setting.items()}
        if len(weights) < len(setting) or not any(weights.values()):
            raise UsageError("label must name each label at most once, and some weight must differ from 0")
        return weights

    def _label_index(self, label: int | str) -> int:
        model = self.checkpoint.name
        if label in self._labels:
            return self._labels.index(label)
        # An index can arrive as a string, because JSON's keys are strings.
        if isinstance(label, str) and not label.isdecimal():
            raise UsageError(f"'{model}' has no label {label!r}. {suggest(label, self._labels)}")
        index = int(label)
        if not 0 <= index < len(self._labels):
            raise UsageError(f"label is {label}, but those of '{model}' go from 0 to {len(self._labels) - 1}")
        return index


def _has_remote_code(checkpoint: Checkpoint) -> bool:
    return "AutoModelForSequenceClassification" in checkpoint.raw_config.get("auto_map", {})


class PairTemplate:
    """Builds an encoder's input, such as "[CLS] prompt [SEP] completion [SEP]".

    It learns the special tokens and the token types by tokenising one example pair.
    """

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        self._tokenizer = tokenizer
        example = tokenizer.inner("a", "b", return_special_tokens_mask=True)
        ids = example["input_ids"]
        special_mask = example["special_tokens_mask"]
        type_ids = example.get("token_type_ids") or [0] * len(ids)
        self._has_type_ids = "token_type_ids" in example

        # Each segment has its special tokens, or None where a text goes, and then its token type.
        self._segments: list[tuple[list[int] | None, int]] = []
        runs = groupby(range(len(ids)), key=lambda position: (special_mask[position], type_ids[position]))
        for (is_special, type_id), positions in runs:
            special_ids = [ids[position] for position in positions] if is_special else None
            self._segments.append((special_ids, type_id))

        text_segments = [segment for segment in self._segments if segment[0] is None]
        if len(text_segments) != 2:
            raise UsageError("the model is an encoder, but its tokenizer does not separate a pair of texts")
        self._max_text_tokens = max_length - sum(special_mask)
        if self._max_text_tokens < 1:
            raise UsageError(f"max_length is {max_length}, which leaves no room for text")

    def encode(self, prompt: str, completion: str) -> Tokens:
        """Return the pair's tokens. A long pair is cut as a decoder's input is."""
        prompt_ids = self._tokenizer.encode(prompt)
        completion_ids = self._tokenizer.encode(self._tokenizer.quote(completion))
        both = prompt_ids + completion_ids
        kept = kept_positions(len(prompt_ids), len(completion_ids), self._max_text_tokens)
        kept_prompt = [both[position] for position in kept if position < len(prompt_ids)]
        kept_completion = [both[position] for position in kept if position >= len(prompt_ids)]
        texts = iter([kept_prompt, kept_completion])

        ids: list[int] = []
        type_ids: list[int] = []
        for special_ids, type_id in self._segments:
            segment_ids = next(texts) if special_ids is None else special_ids
            ids += segment_ids
            type_ids += [type_id] * len(segment_ids)
        return Tokens(
            tuple(ids),
            positions=(0,),
            truncated=len(kept) < len(both),
            type_ids=tuple(type_ids) if self._has_type_ids else None,
        )
