"""Running any model on batches of inputs of about the same length."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_rewards.models.engines.transformers.readout import Readout
from rl_rewards.models.network import Tokens

_MAX_PADDING = 0.25  # of a row


@dataclass(frozen=True)
class Batch:
    inputs: Sequence[Tokens]
    cost: int


class PaddedRunner:
    """Padding goes on the right, where it cannot reach the real tokens of a causal or recurrent model."""

    def __init__(self, config: Any, readout: Readout, one_at_a_time: bool = False) -> None:
        self._readout, self._one_at_a_time = readout, one_at_a_time
        config = config.get_text_config()
        self.attention_path = (
            f"{'one at a time' if one_at_a_time else 'padded'}, {config._attn_implementation}"
        )
        pad = getattr(config, "pad_token_id", None)
        self.pad = pad if isinstance(pad, int) and 0 <= pad < config.vocab_size else 0
        # LongRoPE changes every position's encoding once the batch is longer than this.
        rope = getattr(config, "rope_parameters", None) or {}
        self._switch = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0

    def order(self, inputs: Iterable[Tokens]) -> list[Tokens]:
        return sorted(inputs, key=lambda tokens: -len(tokens.ids))

    def take(self, inputs: Iterable[Tokens], budget: int) -> Batch:
        inputs = iter(inputs)
        batch = [next(inputs)]
        width = len(batch[0].ids)
        for tokens in inputs:
            length = len(tokens.ids)
            fits = (len(batch) + 1) * width <= budget and length >= (1 - _MAX_PADDING) * width
            if self._one_at_a_time or not fits or length <= self._switch < width:
                break
            batch.append(tokens)
        return Batch(batch, len(batch) * width)

    def run(self, batch: Batch, device: torch.device) -> Tensor:
        width = len(batch.inputs[0].ids)

        def padded(rows: Iterable[Sequence[int]], filler: int) -> Tensor:
            table = torch.tensor([[*row, *[filler] * (width - len(row))] for row in rows])
            return table.to(device, non_blocking=True)

        arguments = {
            "input_ids": padded((tokens.ids for tokens in batch.inputs), self.pad),
            "attention_mask": padded(([1] * len(tokens.ids) for tokens in batch.inputs), 0),
        }
        if batch.inputs[0].type_ids:
            arguments["token_type_ids"] = padded((tokens.type_ids or () for tokens in batch.inputs), 0)
        rows = [
            i * width + position for i, tokens in enumerate(batch.inputs) for position in tokens.positions
        ]
        return self._readout(torch.tensor(rows).to(device, non_blocking=True), **arguments)

    def free(self) -> None:
        """It keeps nothing between batches."""
