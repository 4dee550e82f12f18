"""ArmoRM and QRM, which score several objectives and weight them with a gate that reads only the prompt."""

import dataclasses
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, ClassVar

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import RewardError, UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.base import Family, FamilyOptions, policy_text
from rl_rewards.models.families.weights import Tensors, make_backbone, make_head, pop_tensor
from rl_rewards.models.network import Layer, Network, Outputs, Tokens

if TYPE_CHECKING:
    from torch import Tensor

# The names are from ArmoRM's model card. A model with five objectives has the first five, HelpSteer's.
_OBJECTIVES = (
    "helpsteer-helpfulness",
    "helpsteer-correctness",
    "helpsteer-coherence",
    "helpsteer-complexity",
    "helpsteer-verbosity",
    "ultrafeedback-overall_score",
    "ultrafeedback-instruction_following",
    "ultrafeedback-truthfulness",
    "ultrafeedback-honesty",
    "ultrafeedback-helpfulness",
    "beavertails-is_safe",
    "prometheus-score",
    "argilla-overall_quality",
    "argilla-judge_lm",
    "code-complexity",
    "code-style",
    "code-explanation",
    "code-instruction-following",
    "code-readability",
)
_BATCH_NORM_EPSILON = 1e-5


class ArmoRM(Family):
    """The head is read at two positions: at the end of the prompt for the gate, and at the last token.

    Its outputs come in three blocks, each with one value for each objective:

    1. The objectives as the authors report them. They become the score's parts.
    2. The terms of the weighted sum, which are the objectives after a linear transform.
    3. The gate's logits, whose softmax gives the weights.
    """

    adds_bos = False
    preferred_over = ("classifier",)
    runs_on_servers = False
    has_quantiles: ClassVar[bool] = False

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        super().__init__(checkpoint, options)
        count = checkpoint.raw_config.get("num_objectives", len(_OBJECTIVES))
        if count in (5, len(_OBJECTIVES)):
            self.part_names = _OBJECTIVES[:count]
        else:
            self.part_names = [f"objective_{index}" for index in range(count)]
        self._reply_header = self._find_reply_header()
        # The header must fit in what is left of the end of a prompt that is cut.
        if self.max_length < 3 * len(self._reply_header):
            raise UsageError(f"max_length is {self.max_length}, which leaves no room for text")

    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        architectures = checkpoint.raw_config.get("architectures") or ()
        has_gate = any("ForRewardModelWithGating" in name for name in architectures)
        return has_gate and ("num_quantiles" in checkpoint.raw_config) == cls.has_quantiles

    @classmethod
    def matches_tensors(cls, checkpoint: Checkpoint) -> bool:
        names = checkpoint.shapes
        has_gate = "regression_layer.weight" in names and "gating.logit_scale" in names
        return has_gate and ("num_quantiles" in checkpoint.raw_config) == cls.has_quantiles

    def load_network(self) -> Network:
        checkpoint = self.checkpoint
        tensors = checkpoint.tensors()
        count = len(self.part_names)
        hidden_size = self.config.hidden_size
        quantiles = checkpoint.raw_config.get("num_quantiles", 1)

        # Everything after the regression layer is linear, so it is folded into that layer's weight.
        regression = pop_tensor(
            checkpoint, tensors, "regression_layer.weight", count * quantiles, hidden_size
        )
        objectives = regression.unflatten(0, (count, quantiles)).mean(1)
        transformed = pop_tensor(checkpoint, tensors, "reward_transform_matrix", count, count).T @ objectives
        terms = transformed * pop_tensor(checkpoint, tensors, "gating.logit_scale", 1)
        # QRM's authors report the objectives after the transform, and ArmoRM's before it.
        reported = transformed if self.has_quantiles else objectives

        gate_width = checkpoint.raw_config.get("gating_hidden_dim", 1024)
        gate_depth = checkpoint.raw_config.get("gating_n_hidden", 3)
        gate = self._pop_gate(tensors, [hidden_size] + [gate_width] * gate_depth + [count])

        head = make_head([(reported, None)], extra_heads=[make_head([(terms, None)]), make_head(gate)])
        return make_backbone(checkpoint, self.config, tensors, head)

    def score(self, tokens: Tokens, outputs: Outputs) -> Score:
        at_prompt, at_end = outputs
        count = len(self.part_names)
        objectives = at_end[:count]
        terms = at_end[count:-count]
        gate_logits = at_prompt[-count:]
        if not all(math.isfinite(value) for value in (*objectives, *gate_logits)):
            return Score.failed("the model gave an objective or a weight that is not a finite number")

        temperature = self.checkpoint.raw_config.get("gating_temperature", 10)
        largest = max(gate_logits)
        weights = [math.exp((logit - largest) / temperature) for logit in gate_logits]
        value = sum(weight * term for weight, term in zip(weights, terms, strict=True)) / sum(weights)
        parts = {name: Score(objective) for name, objective in zip(self.part_names, objectives, strict=True)}
        return Score.of(value, self._truncation_note(tokens), parts)

    def _pop_gate(self, tensors: Tensors, widths: Sequence[int]) -> list[Layer]:
        """Remove the gate's layers from the tensors. `widths` runs from the gate's input to its output."""
        layers: list[Layer] = []
        for index, (inputs, outputs) in enumerate(pairwise(widths)):
            weight = self._pop_gate_tensor(tensors, index, "weight", outputs, inputs)
            bias = self._pop_gate_tensor(tensors, index, "bias", outputs)
            layers.append((weight, bias))
        return layers

    def _pop_gate_tensor(self, tensors: Tensors, layer: int, name: str, *shape: int) -> "Tensor":
        return pop_tensor(self.checkpoint, tensors, f"gating.layers.{layer}.{name}", *shape)

    def _encode(self, sample: Sample) -> Tokens:
        ids = self._token_ids(sample)
        if self._gate_position(ids) is None:
            # The policy must not be able to fail a sample by writing no assistant turn.
            ids = self._token_ids(dataclasses.replace(sample, completion=policy_text(sample)))

        tokens = self._truncate(sample, ids)
        gate = self._gate_position(list(tokens.ids))
        if gate is None:
            raise RewardError(f"the {self.name} family needs a user's turn before the reply")
        end = max(gate + 1, self._last_non_pad_position(tokens.ids))
        return dataclasses.replace(tokens, positions=(gate, end))

    def _prompt_length(self, sample: Sample) -> int:
        """End the prompt at the reply's header rather than after a prefill, so that the header is kept."""
        gate = self._gate_position(self._token_ids(dataclasses.replace(sample, completion="a")))
        return 0 if gate is None else gate + len(self._reply_header)

    def _gate_position(self, ids: list[int]) -> int | None:
        """Return where the last reply header starts, which is where the gate is read."""
        header = self._reply_header
        for position in reversed(range(len(ids))):
            if ids[position : position + len(header)] == header:
                return position
        return None

    def _find_reply_header(self) -> list[int]:
        """Return the tokens that the chat template puts between the user's text and the assistant's."""
        text = ""
        if self.tokenizer.has_template:
            messages = [{"role": role, "content": f"SLOT_{role}"} for role in ("user", "assistant")]
            text = self.tokenizer.render(messages)
        _, _, after_user = text.partition("SLOT_user")
        header, _, _ = after_user.partition("SLOT_assistant")
        if not header.strip():
            raise UsageError(f"the {self.name} family needs a chat template that marks turns. Set tokenizer=")
        return self.tokenizer.encode(header.strip())


class QRM(ArmoRM):
    """An objective is the mean of its quantiles, and the gate has a batch norm after each ReLU."""

    has_quantiles = True

    def _pop_gate(self, tensors: Tensors, widths: Sequence[int]) -> list[Layer]:
        """A trained batch norm only scales and shifts, so each is folded into the linear layer after it."""
        layers: list[Layer] = []
        last_depth = len(widths) - 2
        for depth, (inputs, outputs) in enumerate(pairwise(widths)):
            linear = 3 * depth  # The checkpoint numbers its layers: linear, ReLU, batch norm, linear...
            weight = self._pop_gate_tensor(tensors, linear, "weight", outputs, inputs)
            if depth == last_depth:
                bias = self._pop_gate_tensor(tensors, linear, "bias", outputs)
            else:
                bias = weight.new_zeros(outputs)

            if depth > 0:
                norm = linear - 1
                gain = self._pop_gate_tensor(tensors, norm, "weight", inputs)
                shift = self._pop_gate_tensor(tensors, norm, "bias", inputs)
                mean = self._pop_gate_tensor(tensors, norm, "running_mean", inputs)
                variance = self._pop_gate_tensor(tensors, norm, "running_var", inputs)
                tensors.pop(f"gating.layers.{norm}.num_batches_tracked", None)
                scale = gain / (variance + _BATCH_NORM_EPSILON).sqrt()
                bias = bias + weight @ (shift - mean * scale)
                weight = weight * scale
            layers.append((weight, bias))
        return layers
