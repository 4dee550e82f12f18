"""Skywork-o1-Open-PRM: a value head, read through a sigmoid at the end of every line."""

from collections.abc import Sequence

from rl_rewards.core.sample import Sample
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.base import has_architecture
from rl_rewards.models.families.layout import one_turn, plain_text
from rl_rewards.models.families.steps import ProcessFamily
from rl_rewards.models.families.value_head import with_value_head
from rl_rewards.models.network import Network, Tokens


class SkyworkPRM(ProcessFamily):
    outputs_by_token = True
    outranks = ("classifier",)

    @classmethod
    def matches_config(cls, checkpoint: Checkpoint) -> bool:
        return has_architecture(checkpoint, "Qwen2ForPrmModel")

    @classmethod
    def matches_tensors(cls, checkpoint: Checkpoint) -> bool:
        """The 7B model's files are those of any Qwen2 with TRL's value head."""
        return (
            checkpoint.raw_config.get("model_type") == "qwen2"
            and {"v_head.summary.weight", "model.norm.weight"} <= checkpoint.shapes.keys()
        )

    def network(self) -> Network:
        return with_value_head(self.checkpoint, self.config)

    def _log_odds(self, row: Sequence[float]) -> float:
        return row[0]

    def _encode(self, sample: Sample) -> Tokens:
        """Each line is tokenised apart, and even an empty one is a step."""
        tokenizer = self.tokenizer
        newline = tokenizer.encode("\n")[-1]
        ids = tokenizer.encode(f"{tokenizer.inner.bos_token or ''}{plain_text(sample.prompt)}\n")
        ends = []
        for line in one_turn(sample).split("\n"):
            ids += [*tokenizer.encode(tokenizer.quote(line)), newline]
            ends.append(len(ids) - 1)
        return self._fit_steps(ids, ends)
