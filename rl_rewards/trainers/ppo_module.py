"""A reward in the shape of a sequence classifier. Importing this imports torch."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch


class RewardAsModel(torch.nn.Module):
    """PPO runs the backbone, applies `score` to its hidden states, and reads the last response token."""

    base_model_prefix = "backbone"

    def __init__(
        self, score_texts: Callable[[Sequence[str], Sequence[bool]], list[float]], tokenizer: Any
    ) -> None:
        super().__init__()
        self.config = SimpleNamespace()  # TRL reads this when it prepares the model for DeepSpeed.
        self._score_texts, self._tokenizer = score_texts, tokenizer

    def backbone(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, **_: Any) -> SimpleNamespace:
        """Return hidden states of width one, which hold the sample's reward at every position."""
        # A reply that ended is followed by padding, or by an end token that its text shows.
        fills_row = attention_mask[:, -1].bool().tolist()
        rewards = self._score_texts(self._decode(input_ids, attention_mask.bool()), fills_row)
        values = torch.tensor(rewards, dtype=torch.float32, device=input_ids.device)
        return SimpleNamespace(hidden_states=(values[:, None, None].repeat(1, input_ids.shape[1], 1),))

    def score(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states

    def _decode(self, input_ids: torch.Tensor, attended: torch.Tensor) -> list[str]:
        # PPO zeroes every pad token. Where that token also ends a turn, the text needs it back.
        ids = input_ids.masked_fill(~attended, self._tokenizer.pad_token_id)
        # Only the padding at the two ends is dropped.
        inside = (attended.cumsum(1) > 0) & (attended.flip(1).cumsum(1).flip(1) > 0)
        rows = [row[keep].tolist() for row, keep in zip(ids.cpu(), inside.cpu(), strict=True)]
        return [self._tokenizer.decode(row, clean_up_tokenization_spaces=False) for row in rows]
