"""Process reward models (PRMs), which score each step of a solution."""

import math
import re
import statistics
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.base import (
    Family,
    FamilyOptions,
    has_architecture,
    plain_text,
    policy_text,
    render_chat,
    to_messages,
)
from rl_rewards.models.families.outcome import QwenRM, load_value_head_network
from rl_rewards.models.families.truncation import kept_positions
from rl_rewards.models.families.weights import logit_head, make_backbone
from rl_rewards.models.network import Network, Outputs, Tokens

_REDUCTIONS: dict[str, Callable[[Sequence[float]], float]] = {
    "min": min,
    "mean": statistics.fmean,
    "product": math.prod,
    "last": lambda values: values[-1],
}
_BLANK_LINE = re.compile(r"\r?\n[ \t]*\r?\n")
_QWEN_STEP_TAG = "<extra_0>"
_SHEPHERD_STEP_TAG = " ки"

# A wrong step could hide in what the model does not read, so such a reply gets the lowest probability.
UNREAD_STEPS = Score(0.0, reason="the reply is too long for the model to read every step")


class ProcessFamily(Family):
    """Gives each step its probability of being right, and reduces the probabilities to one score."""

    scores_steps = True
    supported_options = ("reduce",)

    def score(self, tokens: Tokens, outputs: Outputs) -> Score:
        if tokens.loses_reply:
            return UNREAD_STEPS
        if not all(math.isfinite(logit) for row in outputs for logit in row):
            return Score.failed("the model gave a step a score that is not a finite number")
        # This is the sigmoid, in a form that cannot overflow.
        probabilities = [(1 + math.tanh(self._log_odds(row) / 2)) / 2 for row in outputs]
        parts = {f"step_{number}": Score(value) for number, value in enumerate(probabilities, 1)}

        reduction = self.options.reduce or "min"
        reason = f"{reduction} over {len(probabilities)} step(s)"
        if tokens.truncated:
            reason += f"; {self._truncation_note(tokens)}"
        return Score.of(_REDUCTIONS[reduction](probabilities), reason, parts)

    @abstractmethod
    def _log_odds(self, row: Sequence[float]) -> float:
        """Return the log-odds that a step is right, given the head's outputs at its end."""

    @abstractmethod
    def _steps(self, sample: Sample) -> tuple[list[int], list[int]]:
        """Return the input's ids before truncation, and the position at which each step ends."""

    def _token_ids(self, sample: Sample) -> list[int]:
        ids, _ = self._steps(sample)
        return ids

    def _encode(self, sample: Sample) -> Tokens:
        """Return an input that is scored at the end of each step."""
        ids, step_ends = self._steps(sample)
        step_ends = step_ends or [len(ids) - 1]
        ids = ids[: step_ends[-1] + 1]  # Tokens after the last step cannot change any score.
        if len(ids) <= self.max_length:
            return Tokens(tuple(ids), tuple(step_ends))

        prompt_length = min(self._prompt_length(sample), len(ids) - 1)
        reply_length = len(ids) - prompt_length
        kept = kept_positions(prompt_length, reply_length, self.max_length)
        ends = set(step_ends)
        return Tokens(
            tuple(ids[position] for position in kept),
            tuple(new for new, old in enumerate(kept) if old in ends),
            truncated=True,
            loses_reply=sum(position >= prompt_length for position in kept) < reply_length,
        )


class QwenPRM(ProcessFamily, QwenRM):
    """Qwen2.5-Math-PRM. A step is a paragraph, and the head reads a tag that follows it."""

    architecture = "Qwen2ForProcessRewardModel"
    head_outputs = 2

    def _reserved_ids(self, tokenizer: Any) -> Collection[int]:
        tag_id = tokenizer.convert_tokens_to_ids(_QWEN_STEP_TAG)
        if tag_id in (None, tokenizer.unk_token_id):
            raise UsageError(f"a qwen_prm model is read at each {_QWEN_STEP_TAG}, which its tokenizer lacks")
        return [tag_id]

    def _steps(self, sample: Sample) -> tuple[list[int], list[int]]:
        steps = [step for step in _BLANK_LINE.split(policy_text(sample)) if step.strip()]
        if not steps:
            steps = [""]
        reply = "".join(self.tokenizer.quote(step) + _QWEN_STEP_TAG for step in steps)
        if self.tokenizer.has_template:
            text = render_chat(self.tokenizer, sample.prompt, to_messages(reply, "assistant"))
        else:
            text = plain_text(sample.prompt) + self.options.separator + reply
        ids = self.tokenizer.encode(text)

        tag_id = self.tokenizer.inner.convert_tokens_to_ids(_QWEN_STEP_TAG)
        tag_positions = [position for position, token in enumerate(ids) if token == tag_id]
        # Any earlier tags are in the prompt.
        return ids, tag_positions[-len(steps) :]

    def _log_odds(self, row: Sequence[float]) -> float:
        wrong, right = row
        return right - wrong


class SkyworkPRM(ProcessFamily):
    """Skywork-o1-Open-PRM. Every line is a step, even an empty one, and a value head reads its newline."""

    outputs_by_token = True
    preferred_over = ("classifier",)

    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        return has_architecture(checkpoint, "Qwen2ForPrmModel")

    @classmethod
    def matches_tensors(cls, checkpoint: Checkpoint) -> bool:
        # The 7B model's files look like those of any Qwen2 with TRL's value head.
        return (
            checkpoint.raw_config.get("model_type") == "qwen2"
            and "v_head.summary.weight" in checkpoint.shapes
            and "model.norm.weight" in checkpoint.shapes
        )

    def load_network(self) -> Network:
        return load_value_head_network(self.checkpoint, self.config)

    def _steps(self, sample: Sample) -> tuple[list[int], list[int]]:
        """Tokenise each line separately, as the authors do."""
        tokenizer = self.tokenizer
        newline = tokenizer.encode("\n")[-1]
        bos = tokenizer.inner.bos_token or ""
        ids = tokenizer.encode(f"{bos}{plain_text(sample.prompt)}\n")
        step_ends = []
        for line in policy_text(sample).split("\n"):
            ids += tokenizer.encode(tokenizer.quote(line))
            ids.append(newline)
            step_ends.append(len(ids) - 1)
        return ids, step_ends

    def _log_odds(self, row: Sequence[float]) -> float:
        return row[0]


class MathShepherd(ProcessFamily):
    """Math-Shepherd, a language model that predicts + or - after a tag at the end of each line."""

    head_outputs = 2
    runs_on_servers = False

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        super().__init__(checkpoint, options)
        self._verdict_ids = self.tokenizer.encode("+ -")
        self._tag_id = self.tokenizer.encode(f".{_SHEPHERD_STEP_TAG}")[-1]
        has_unknown = self.tokenizer.inner.unk_token_id in (self._tag_id, *self._verdict_ids)
        if len(self._verdict_ids) != 2 or has_unknown:
            raise UsageError(
                f"a math_shepherd model needs tokens for +, - and{_SHEPHERD_STEP_TAG}, which its tokenizer "
                "lacks"
            )

    def load_network(self) -> Network:
        tensors = self.checkpoint.tensors()
        head = logit_head(self.checkpoint, self.config, tensors, self._verdict_ids)
        return make_backbone(self.checkpoint, self.config, tensors, head)

    def _steps(self, sample: Sample) -> tuple[list[int], list[int]]:
        steps = []
        for line in policy_text(sample).split("\n"):
            step = line.rstrip().removesuffix(_SHEPHERD_STEP_TAG)
            if step:
                steps.append(self.tokenizer.quote(step) + _SHEPHERD_STEP_TAG)
        if not steps:
            steps = [_SHEPHERD_STEP_TAG]
        ids = self.tokenizer.encode(f"{plain_text(sample.prompt)} " + "\n".join(steps), add_bos=True)

        # The tag is also a Russian syllable, so it counts only at the end of a line.
        step_ends = []
        for position, token in enumerate(ids[:-1]):
            if token == self._tag_id and self.tokenizer.inner.decode(ids[position + 1]).startswith("\n"):
                step_ends.append(position)
        step_ends.append(len(ids) - 1)
        # Any earlier tags are in the prompt.
        return ids, step_ends[-len(steps) :]

    def _log_odds(self, row: Sequence[float]) -> float:
        right, wrong = row
        return right - wrong
