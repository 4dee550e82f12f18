"""trlX-style reward models, such as Dahoas/gptj-rm-static: a raw state dict, read at a closing EOS."""

from rl_rewards.core.sample import Sample, read
from rl_rewards.data.rrhf import SEPARATOR_COLUMN
from rl_rewards.errors import UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.families.base import Family
from rl_rewards.models.families.layout import plain_completion, turns
from rl_rewards.models.families.weights import backbone, take_head
from rl_rewards.models.network import Network


class Trlx(Family):
    trained_length = 1024

    @classmethod
    def matches_tensors(cls, checkpoint: Checkpoint) -> bool:
        names = checkpoint.shapes
        return "v_head.weight" in names and any(name.startswith("transformer.") for name in names)

    def network(self) -> Network:
        # Their class keeps the language model as well as its body, so `model.*` is a second copy.
        tensors = {name: t for name, t in self.checkpoint.tensors().items() if not name.startswith("model.")}
        head = take_head(self.checkpoint, tensors, "v_head")
        return backbone(self.checkpoint, self.config, tensors, head, prefix="transformer.")

    def _ids(self, sample: Sample) -> list[int]:
        if (eos := self.tokenizer.inner.eos_token_id) is None:
            raise UsageError("a trlx model is read at a closing EOS, but its tokenizer has no EOS token")
        ids = self.tokenizer.encode(self._text(sample), add_bos=True)
        return ids if ids[-1:] == [eos] else [*ids, eos]

    def _separator(self, sample: Sample) -> str:
        return super()._separator(sample) or str(sample.info.get(SEPARATOR_COLUMN) or "")

    def _text(self, sample: Sample) -> str:
        if self.tokenizer.has_template or isinstance(sample.prompt, str):
            return super()._text(sample)
        # Messages are laid out as in Anthropic's HH dialogues, on which these models were trained.
        reply = read(sample).for_template()
        if not any(turn["role"] == "user" for turn in reply):
            reply = turns(plain_completion(sample), "assistant")
        return "".join(
            f"\n\n{'Assistant' if turn['role'] == 'assistant' else 'Human'}: {turn['content']}"
            for turn in (*turns(sample.prompt, "user"), *self.tokenizer.quote(reply))
        )
