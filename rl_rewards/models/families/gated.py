"""ArmoRM and QRM: several objectives at the last token, weighted by a gate that has read only the prompt."""

import dataclasses
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, ClassVar

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import RewardError, UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.base import Family, FamilyOptions
from rl_rewards.models.families.layout import one_turn
from rl_rewards.models.families.weights import Layer, Tensors, backbone, make_head, take
from rl_rewards.models.network import Network, Outputs, Tokens

if TYPE_CHECKING:
    from torch import Tensor

# As on ArmoRM's model card. A model with five objectives has HelpSteer's.
_OBJECTIVES = (
    *("helpsteer-helpfulness", "helpsteer-correctness", "helpsteer-coherence", "helpsteer-complexity"),
    *("helpsteer-verbosity", "ultrafeedback-overall_score", "ultrafeedback-instruction_following"),
    *("ultrafeedback-truthfulness", "ultrafeedback-honesty", "ultrafeedback-helpfulness"),
    *("beavertails-is_safe", "prometheus-score", "argilla-overall_quality", "argilla-judge_lm"),
    *("code-complexity", "code-style", "code-explanation", "code-instruction-following", "code-readability"),
)
_BATCH_NORM_EPSILON = 1e-5


class ArmoRM(Family):
    """At each of the two positions, the head gives the parts, the terms of the sum, and the gate's logits."""

    adds_bos = False
    outranks = ("classifier",)
    runs_on_servers = False
    has_quantiles: ClassVar[bool] = False

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        super().__init__(checkpoint, options)
        count = checkpoint.raw_config.get("num_objectives", len(_OBJECTIVES))
        numbered = [f"objective_{i}" for i in range(count)]
        self.part_names = _OBJECTIVES[:count] if count in (5, len(_OBJECTIVES)) else numbered
        self._reply_opening = self._find_reply_opening()
        if self.max_length < len(self._reply_opening) + 2:
            raise UsageError(f"max_length is {self.max_length}, which leaves no room for text")

    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        raw = checkpoint.raw_config
        gated = any("ForRewardModelWithGating" in name for name in raw.get("architectures") or ())
        return gated and ("num_quantiles" in raw) == cls.has_quantiles

    @classmethod
    def matches_tensors(cls, checkpoint: Checkpoint) -> bool:
        gated = {"regression_layer.weight", "gating.logit_scale"} <= checkpoint.shapes.keys()
        return gated and ("num_quantiles" in checkpoint.raw_config) == cls.has_quantiles

    def network(self) -> Network:
        checkpoint, raw, count = self.checkpoint, self.checkpoint.raw_config, len(self.part_names)
        tensors = checkpoint.tensors()
        width, quantiles = self.config.hidden_size, raw.get("num_quantiles", 1)
        regression = take(checkpoint, tensors, "regression_layer.weight", count * quantiles, width)
        objectives = regression.unflatten(0, (count, quantiles)).mean(1)
        adjusted = take(checkpoint, tensors, "reward_transform_matrix", count, count).T @ objectives
        terms = adjusted * take(checkpoint, tensors, "gating.logit_scale", 1)
        sizes = [width, *[raw.get("gating_hidden_dim", 1024)] * raw.get("gating_n_hidden", 3), count]
        heads = [[(self._shown(objectives, adjusted), None)], [(terms, None)], self._gate(tensors, sizes)]
        return backbone(checkpoint, self.config, tensors, make_head(*heads))

    def score(self, tokens: Tokens, outputs: Outputs) -> Score:
        (at_prompt, at_end), count = outputs, len(self.part_names)
        objectives, terms, logits = at_end[:count], at_end[count:-count], at_prompt[-count:]
        if not all(map(math.isfinite, (*objectives, *logits))):
            return Score.failed("the model gave an objective or a weight that is not a finite number")
        temperature = self.checkpoint.raw_config.get("gating_temperature", 10)
        weights = [math.exp((logit - max(logits)) / temperature) for logit in logits]
        value = sum(weight * term for weight, term in zip(weights, terms, strict=True)) / sum(weights)
        parts = dict(zip(self.part_names, map(Score, objectives), strict=True))
        return Score.of(value, self._reason(tokens), parts)

    def _shown(self, objectives: "Tensor", adjusted: "Tensor") -> "Tensor":
        """What the authors' class returns as `rewards`."""
        return objectives

    def _gate(self, tensors: Tensors, sizes: Sequence[int]) -> list[Layer]:
        return [
            (
                take(self.checkpoint, tensors, f"gating.layers.{i}.weight", outputs, sizes[i]),
                take(self.checkpoint, tensors, f"gating.layers.{i}.bias", outputs),
            )
            for i, outputs in enumerate(sizes[1:])
        ]

    def _encode(self, sample: Sample) -> Tokens:
        whole, opening = self._ids(sample), self._reply_opening
        if self._gate_position(whole) is None:  # the policy must not fail a sample by writing no turn
            whole = self._ids(dataclasses.replace(sample, completion=one_turn(sample)))
        if (gate := self._gate_position(whole)) is None:
            raise RewardError(f"the {self.name} family needs a user's turn before the reply")
        tokens, kept = self._fit(whole), self._kept_start(whole)
        gate -= len(whole) - len(tokens.ids)
        if gate < kept:  # the cut took the whole prompt, but the gate must be read
            ids = (*tokens.ids[:kept], *opening, *tokens.ids[kept + len(opening) :])
            tokens, gate = dataclasses.replace(tokens, ids=ids), kept
        return dataclasses.replace(tokens, positions=(gate, max(gate + 1, self._last_unpadded(tokens.ids))))

    def _gate_position(self, ids: list[int]) -> int | None:
        opening = self._reply_opening
        return next((i for i in reversed(range(len(ids))) if ids[i : i + len(opening)] == opening), None)

    def _find_reply_opening(self) -> list[int]:
        """The end of the user's turn and the assistant's header. The gate is read at its first token."""
        turns = [{"role": role, "content": f"SLOT_{role}"} for role in ("user", "assistant")]
        text = self.tokenizer.render(turns) if self.tokenizer.has_template else ""
        if not (between := text.partition("SLOT_user")[2].partition("SLOT_assistant")[0].strip()):
            raise UsageError(f"the {self.name} family needs a chat template that marks turns. Set tokenizer=")
        return self.tokenizer.encode(between)


class QRM(ArmoRM):
    """An objective is the mean of its quantiles, and the gate has a batch norm after each ReLU."""

    has_quantiles = True

    def _shown(self, objectives: "Tensor", adjusted: "Tensor") -> "Tensor":
        return adjusted

    def _gate(self, tensors: Tensors, sizes: Sequence[int]) -> list[Layer]:
        """A trained batch norm scales and shifts, so it is folded into the layer after it."""

        def part(layer: int, name: str, *shape: int) -> "Tensor":
            return take(self.checkpoint, tensors, f"gating.layers.{layer}.{name}", *shape)

        layers: list[Layer] = []
        for depth, (inputs, outputs) in enumerate(pairwise(sizes)):
            at = 3 * depth
            weight = part(at, "weight", outputs, inputs)
            bias = part(at, "bias", outputs) if depth == len(sizes) - 2 else weight.new_zeros(outputs)
            if depth:
                gain, shift, mean, variance = (
                    part(at - 1, name, inputs) for name in ("weight", "bias", "running_mean", "running_var")
                )
                tensors.pop(f"gating.layers.{at - 1}.num_batches_tracked", None)
                scale = gain / (variance + _BATCH_NORM_EPSILON).sqrt()
                weight, bias = weight * scale, bias + weight @ (shift - mean * scale)
            layers.append((weight, bias))
        return layers
