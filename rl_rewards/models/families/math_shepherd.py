"""Math-Shepherd: a language model that answers a tag at the end of each line with + or -."""

from collections.abc import Sequence

from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.base import FamilyOptions
from rl_rewards.models.families.layout import one_turn, plain_text
from rl_rewards.models.families.steps import ProcessFamily
from rl_rewards.models.families.weights import backbone, token_head
from rl_rewards.models.network import Network, Tokens

_TAG = " ки"


class MathShepherd(ProcessFamily):
    head_outputs = 2
    runs_on_servers = False

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        super().__init__(checkpoint, options)
        self._verdicts = self.tokenizer.encode("+ -")
        self._tag = self.tokenizer.encode(f".{_TAG}")[-1]
        if len(self._verdicts) != 2 or self.tokenizer.inner.unk_token_id in (self._tag, *self._verdicts):
            raise UsageError(
                f"a math_shepherd model needs tokens for +, - and{_TAG}, which its tokenizer lacks"
            )

    def network(self) -> Network:
        tensors = self.checkpoint.tensors()
        head = token_head(self.checkpoint, self.config, tensors, self._verdicts)
        return backbone(self.checkpoint, self.config, tensors, head)

    def _log_odds(self, row: Sequence[float]) -> float:
        right, wrong = row
        return right - wrong

    def _encode(self, sample: Sample) -> Tokens:
        lines = (line.rstrip().removesuffix(_TAG) for line in one_turn(sample).split("\n"))
        steps = [self.tokenizer.quote(line) + _TAG for line in lines if line] or [_TAG]
        ids = self.tokenizer.encode(f"{plain_text(sample.prompt)} " + "\n".join(steps), add_bos=True)
        # The tag is also a syllable of Russian, but only ours can end a line.
        decode = self.tokenizer.inner.decode
        ends = [
            i for i, token in enumerate(ids[:-1]) if token == self._tag and decode(ids[i + 1])[:1] == "\n"
        ]
        return self._fit_steps(ids, [*ends, len(ids) - 1][-len(steps) :])
