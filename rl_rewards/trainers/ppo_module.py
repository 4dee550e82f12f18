"""A reward in the shape of a sequence classifier. Importing this imports torch."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch


class Decoded(NamedTuple):
    query: str  # This is the prompt and the reply as one text.
    prompt: str | None
    fills_row: bool  # A reply that ended is followed by padding, or by an end token that its text shows.


class RewardAsModel(torch.nn.Module):
    """PPO runs the backbone, applies `score` to its hidden states, and reads the last response token."""

    base_model_prefix = "backbone"

    def __init__(self, score_texts: Callable[[Sequence[Decoded]], list[float]], tokenizer: Any) -> None:
        super().__init__()
        self.config = SimpleNamespace()  # TRL reads this when it prepares the model for DeepSpeed.
        self._score_texts, self._tokenizer = score_texts, tokenizer

    def backbone(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, **_: Any) -> SimpleNamespace:
        """Return hidden states of width one, which hold the sample's reward at every position."""
        # The caller is TRL's `get_reward`, which knows where the prompts end but does not pass that on.
        context_length = sys._getframe(1).f_locals.get("context_length")
        rewards = self._score_texts(self._decode(input_ids, attention_mask.bool(), context_length))
        values = torch.tensor(rewards, dtype=torch.float32, device=input_ids.device)
        return SimpleNamespace(hidden_states=(values[:, None, None].repeat(1, input_ids.shape[1], 1),))

    def score(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states

    def _decode(
        self, input_ids: torch.Tensor, attended: torch.Tensor, context_length: int | None
    ) -> list[Decoded]:
        # PPO zeroes every pad token. Where that token also ends a turn, the text needs it back.
        ids = input_ids.masked_fill(~attended, self._tokenizer.pad_token_id)
        # Only the padding at the two ends is dropped.
        inside = (attended.cumsum(1) > 0) & (attended.flip(1).cumsum(1).flip(1) > 0)
        decode = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        end = self._tokenizer.eos_token_id

        texts = []
        for row, keep in zip(ids.cpu(), inside.cpu(), strict=True):
            tokens, prompt = row[keep].tolist(), None
            if context_length is not None:
                prompt_length = int(keep[:context_length].sum())
                prompt = decode(tokens[:prompt_length])
                # Without `stop_token`, PPO generates past the end of the reply.
                if end in tokens[prompt_length:]:
                    tokens = tokens[: tokens.index(end, prompt_length) + 1]
            texts.append(Decoded(decode(tokens), prompt, fills_row=bool(keep[-1])))
        return texts
