"""Qwen2.5-Math's reward model, and its process reward model, which scores each step."""

import re
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.base import Family, has_architecture
from rl_rewards.models.families.layout import conversation, one_turn, plain_text, turns
from rl_rewards.models.families.steps import ProcessFamily
from rl_rewards.models.families.weights import backbone, take_head
from rl_rewards.models.network import Network, Tokens

_STEP_END = "<extra_0>"
_BLANK_LINE = re.compile(r"\r?\n[ \t]*\r?\n")


class QwenRM(Family):
    adds_bos = False
    architecture: ClassVar[str] = "Qwen2ForRewardModel"
    outputs_by_token = True
    outranks = ("classifier",)

    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        return has_architecture(checkpoint, cls.architecture)

    def network(self) -> Network:
        tensors = self.checkpoint.tensors()
        head = take_head(self.checkpoint, tensors, "score", self.head_outputs)
        if len(head.layers) != 2 or any(bias is None for _, bias in head.layers):
            raise UsageError(
                f"the head of '{self.checkpoint.name}' needs a weight and a bias under score.0 and score.2"
            )
        return backbone(self.checkpoint, self.config, tensors, head)


class QwenPRM(ProcessFamily, QwenRM):
    architecture = "Qwen2ForProcessRewardModel"
    head_outputs = 2

    def _log_odds(self, row: Sequence[float]) -> float:
        wrong, right = row
        return right - wrong

    def _encode(self, sample: Sample) -> Tokens:
        steps = [step for step in _BLANK_LINE.split(one_turn(sample)) if step.strip()] or [""]
        marked = "".join(self.tokenizer.quote(step) + _STEP_END for step in steps)
        if self.tokenizer.has_template:
            text = self.tokenizer.render(conversation(sample.prompt, turns(marked, "assistant")))
        else:
            text = plain_text(sample.prompt) + self.options.separator + marked
        ids = self.tokenizer.encode(text)
        marker = self.tokenizer.inner.convert_tokens_to_ids(_STEP_END)
        return self._fit_steps(ids, [i for i, token in enumerate(ids) if token == marker][-len(steps) :])

    def _reserved_ids(self, tokenizer: Any) -> Collection[int]:
        marker = tokenizer.convert_tokens_to_ids(_STEP_END)
        if marker in (None, tokenizer.unk_token_id):
            raise UsageError(f"a qwen_prm model is read at each {_STEP_END}, which its tokenizer lacks")
        return [marker]
