"""A forward pass, and the head in fp32 at the scored rows. Rows count through the flattened batch."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rl_rewards.models.engines.transformers.lean import forward_of, replace_forward
from rl_rewards.models.network import Head

Readout = Callable[..., Tensor]  # (rows, **the model's inputs) -> [rows, outputs]

_VOCABULARY_SLICE = 16_384


class _ReadoutState(threading.local):
    scored_rows: Tensor | None = None


_this_thread = _ReadoutState()


class HeadReadout:
    def __init__(self, model: nn.Module, head: Head) -> None:
        self._model, self._head = model, head
        self._placed: Head | None = None

    def __call__(self, rows: Tensor, **inputs: Tensor) -> Tensor:
        hidden = self._model(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)
        self._placed = self._placed or self._head.to(hidden.device)
        return self._placed(hidden[rows.to(hidden.device)])

    def free(self) -> None:
        self._placed = None


class ClassifierReadout:
    """The model pools for itself, so there is one row an input."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __call__(self, rows: Tensor, **inputs: Tensor) -> Tensor:
        return self._model(**inputs).logits.float().reshape(len(rows), -1)

    def free(self) -> None:
        """It keeps nothing between batches."""


class LogitsReadout:
    """Stands in for `lm_head`, so that the model still applies its own scale or soft cap afterwards."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._lm_head = model.get_output_embeddings()
        self._usual = forward_of(self._lm_head)
        replace_forward(self._lm_head, self._project)

    def __call__(self, rows: Tensor, **inputs: Any) -> Tensor:
        _this_thread.scored_rows = rows
        try:
            return self._model(**inputs, use_cache=False).logits[0]
        finally:
            _this_thread.scored_rows = None

    def free(self) -> None:
        """It keeps nothing between batches."""

    def _project(self, hidden: Tensor) -> Tensor:
        if (rows := _this_thread.scored_rows) is None:
            return self._usual(hidden)
        hidden = hidden.flatten(0, 1)[rows.to(hidden.device)][None]
        weight, bias = self._lm_head.weight, self._lm_head.bias
        slices = weight.split(_VOCABULARY_SLICE)  # an fp32 copy of the whole would take gigabytes
        logits = torch.cat([linear(hidden.float(), part.float()) for part in slices], -1)
        return logits if bias is None else logits + bias.float()
