"""A reward in the shape of a sequence classifier. Importing this imports torch."""

from types import SimpleNamespace
from typing import Any

import torch

from rl_rewards.core.reward import Reward
from rl_rewards.trainers.numbers import Numbers
from rl_rewards.trainers.reader import RolloutReader


class RewardAsModel(torch.nn.Module):
    """PPO runs the backbone, applies `score` to its hidden states, and reads the last response token."""

    base_model_prefix = "backbone"

    def __init__(self, reward: Reward, tokenizer: Any, reader: RolloutReader, numbers: Numbers) -> None:
        super().__init__()
        self.config = SimpleNamespace()  # read when TRL prepares it for DeepSpeed
        self._reward, self._tokenizer, self._reader, self._numbers = reward, tokenizer, reader, numbers

    def backbone(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, **_: Any) -> SimpleNamespace:
        """Hidden states of width one, which hold the sample's reward at every position."""
        samples = [self._reader.read(text) for text in self._decode(input_ids, attention_mask.bool())]
        rewards = self._numbers.rewards(samples, self._reward.score(samples))
        values = torch.tensor(rewards, dtype=torch.float32, device=input_ids.device)
        return SimpleNamespace(hidden_states=(values[:, None, None].repeat(1, input_ids.shape[1], 1),))

    def score(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states

    def _decode(self, input_ids: torch.Tensor, attended: torch.Tensor) -> list[str]:
        # PPO zeroes every pad token. Where that token also ends a turn, the text needs it back.
        ids = input_ids.masked_fill(~attended, self._tokenizer.pad_token_id)
        inside = (attended.cumsum(1) > 0) & (attended.flip(1).cumsum(1).flip(1) > 0)
        rows = [row[keep].tolist() for row, keep in zip(ids.cpu(), inside.cpu(), strict=True)]
        return [self._tokenizer.decode(row, clean_up_tokenization_spaces=False) for row in rows]
