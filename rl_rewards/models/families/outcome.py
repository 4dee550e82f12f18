"""Outcome reward models whose small head gives one number, at the last token of the input."""

import math
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from rl_rewards.core.sample import Sample, read
from rl_rewards.data.rrhf import SEPARATOR_COLUMN
from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.base import (
    Family,
    FamilyOptions,
    has_architecture,
    plain_completion,
    to_messages,
)
from rl_rewards.models.families.weights import logit_head, make_backbone, pop_head
from rl_rewards.models.network import Network, Tokens


class OpenRLHF(Family):
    """Reward models trained with OpenRLHF, which are read at a closing EOS."""

    supported_options = ("normalize",)

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        super().__init__(checkpoint, options)
        config = checkpoint.raw_config
        if options.normalize and (config.get("mean") is None or not config.get("std")):
            raise UsageError(f"normalize needs a mean and a std in the config of '{checkpoint.name}'")
        if self.tokenizer.inner.eos_token is None:
            raise UsageError("an OpenRLHF model is read at a closing EOS, but its tokenizer has no EOS token")

    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        return "value_head_prefix" in checkpoint.raw_config

    @classmethod
    def matches_tensors(cls, checkpoint: Checkpoint) -> bool:
        return "value_head.weight" in checkpoint.shapes

    def load_network(self) -> Network:
        tensors = self.checkpoint.tensors()
        # Older checkpoints do not name the head in their config.
        default_name = "value_head" if "value_head.weight" in tensors else "score"
        head_name = self.checkpoint.raw_config.get("value_head_prefix", default_name)
        head = pop_head(self.checkpoint, tensors, head_name)
        return make_backbone(self.checkpoint, self.config, tensors, head)

    def _token_ids(self, sample: Sample) -> list[int]:
        """As in training, strip final newlines, then add a space and an EOS unless the text ends in one."""
        text = self._text(sample).rstrip("\n")
        ids = self.tokenizer.encode(text)
        if ids[-1:] == [self.tokenizer.inner.eos_token_id]:
            return ids
        return self.tokenizer.encode(f"{text} {self.tokenizer.inner.eos_token}")

    def _value(self, row: Sequence[float]) -> float:
        if not self.options.normalize:
            return row[0]
        config = self.checkpoint.raw_config
        return (row[0] - config["mean"]) / config["std"]


class ValueHead(Family):
    """A causal language model with a value head, as TRL and LLaMA-Factory save it."""

    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.value_head_file is not None

    @classmethod
    def matches_tensors(cls, checkpoint: Checkpoint) -> bool:
        return any("v_head.summary." in name for name in checkpoint.shapes)

    def load_network(self) -> Network:
        return load_value_head_network(self.checkpoint, self.config)


def load_value_head_network(checkpoint: Checkpoint, config: Any) -> Network:
    """Load a checkpoint in the layout of TRL's `AutoModelForCausalLMWithValueHead`."""
    tensors = {
        name.removeprefix("pretrained_model."): tensor for name, tensor in checkpoint.tensors().items()
    }
    head = pop_head(checkpoint, tensors, "v_head.summary")
    if any(bias is None for _, bias in head.layers):
        raise UsageError(f"the value head of '{checkpoint.name}' lacks its v_head.summary.bias")
    return make_backbone(checkpoint, config, tensors, head)


class Trlx(Family):
    """trlX-style models such as Dahoas/gptj-rm-static: a raw state dict, read at a closing EOS."""

    trained_length = 1024

    @classmethod
    def matches_tensors(cls, checkpoint: Checkpoint) -> bool:
        names = checkpoint.shapes
        return "v_head.weight" in names and any(name.startswith("transformer.") for name in names)

    def load_network(self) -> Network:
        # trlX saves the whole language model under "model." as well as its backbone under "transformer.".
        tensors = {
            name: tensor
            for name, tensor in self.checkpoint.tensors().items()
            if not name.startswith("model.")
        }
        head = pop_head(self.checkpoint, tensors, "v_head")
        return make_backbone(self.checkpoint, self.config, tensors, head, prefix="transformer.")

    def _token_ids(self, sample: Sample) -> list[int]:
        eos = self.tokenizer.inner.eos_token_id
        if eos is None:
            raise UsageError("a trlx model is read at a closing EOS, but its tokenizer has no EOS token")
        ids = self.tokenizer.encode(self._text(sample), add_bos=True)
        if ids[-1:] != [eos]:
            ids.append(eos)
        return ids

    def _kept_positions(self, sample: Sample, ids: list[int]) -> list[int]:
        """Cut the start, as the authors' script does, but keep any BOS."""
        has_bos = ids[0] == self.tokenizer.inner.bos_token_id
        start = [0] if has_bos and self.max_length > 1 else []
        return [*start, *range(len(ids) - self.max_length + len(start), len(ids))]

    def _truncation_note(self, tokens: Tokens) -> str:
        return (
            f"truncated: the input was cut to its last {self.max_length} tokens" if tokens.truncated else ""
        )

    def _text(self, sample: Sample) -> str:
        if self.tokenizer.has_template or isinstance(sample.prompt, str):
            return super()._text(sample)

        # Format the messages like Anthropic's HH dialogues, on which these models were trained.
        reply = read(sample).for_template()
        if not any(turn["role"] == "user" for turn in reply):
            reply = to_messages(plain_completion(sample), "assistant")
        text = ""
        for turn in [*to_messages(sample.prompt, "user"), *self.tokenizer.quote(reply)]:
            speaker = "Assistant" if turn["role"] == "assistant" else "Human"
            text += f"\n\n{speaker}: {turn['content']}"
        return text

    def _separator(self, sample: Sample) -> str:
        """Without a `separator` setting, use the one that a row in RRHF's format carries."""
        if self.options.separator:
            return self.options.separator
        return str(sample.info.get(SEPARATOR_COLUMN) or "")


class Nemotron(Family):
    """A causal language model whose reward is the next-token logit of token 0."""

    trained_length = 4096
    adds_bos = False

    def load_network(self) -> Network:
        tensors = self.checkpoint.tensors()
        head = logit_head(self.checkpoint, self.config, tensors, [0])
        return make_backbone(self.checkpoint, self.config, tensors, head)

    def _value(self, row: Sequence[float]) -> float:
        """Apply the scale and soft cap that some architectures put on their logits. Llama has neither."""
        config = self.config.get_text_config()
        logit = row[0] * getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)
        cap = getattr(config, "final_logit_softcapping", None)
        # An infinite logit stays uncapped, so that an overflow is reported as a failure.
        if cap and math.isfinite(logit):
            return cap * math.tanh(logit / cap)
        return logit


class QwenRM(Family):
    """Qwen2.5-Math-RM, whose head has two layers."""

    adds_bos = False
    outputs_by_token = True
    preferred_over = ("classifier",)
    architecture: ClassVar[str] = "Qwen2ForRewardModel"

    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        return has_architecture(checkpoint, cls.architecture)

    def load_network(self) -> Network:
        tensors = self.checkpoint.tensors()
        head = pop_head(self.checkpoint, tensors, "score", self.head_outputs)
        if len(head.layers) != 2 or any(bias is None for _, bias in head.layers):
            raise UsageError(
                f"the head of '{self.checkpoint.name}' needs a weight and a bias under score.0 and score.2"
            )
        return make_backbone(self.checkpoint, self.config, tensors, head)


class Athene(Family):
    """Athene-RM, whose `v_head` reads a CLS token that follows the conversation."""

    trained_length = 4096
    preferred_over = ("classifier",)

    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        # Athene's config looks like an ordinary classifier's, so only the weights can confirm a match.
        # They are fetched only if the architecture or a CLS token suggests Athene.
        architectures = ("AtheneForSequenceClassification", "CustomAutoModelForSequenceClassification")
        if not any(has_architecture(checkpoint, name) for name in architectures):
            tokenizer_config = checkpoint.json("tokenizer_config.json") or {}
            if not tokenizer_config.get("cls_token"):
                return False
        if checkpoint.raw_config.get("model_type") != "llama":
            return False
        return "v_head.weight" in checkpoint.shapes and "model.norm.weight" in checkpoint.shapes

    def load_network(self) -> Network:
        tensors = self.checkpoint.tensors()
        head = pop_head(self.checkpoint, tensors, "v_head")
        return make_backbone(self.checkpoint, self.config, tensors, head)

    def _reserved_ids(self, tokenizer: Any) -> Collection[int]:
        if tokenizer.cls_token_id is None:
            raise UsageError("an athene model is read at a closing CLS token, which its tokenizer lacks")
        return [tokenizer.cls_token_id]

    def _token_ids(self, sample: Sample) -> list[int]:
        return [*super()._token_ids(sample), self.tokenizer.inner.cls_token_id]
