"""Runs one batch through the model.

A *runner* decides how inputs are laid out in a batch: packed or padded. It then calls a *readout*, which runs
the model and returns the head's outputs in fp32.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import AttentionInterface

from rl_rewards.models.engines.transformers.attention import upload
from rl_rewards.models.engines.transformers.forward_pass import (
    CacheGather,
    ContextParallel,
    ForwardPass,
    GatherKV,
    this_thread,
)
from rl_rewards.models.engines.transformers.layers import get_forward, set_forward, use_in_place_layers
from rl_rewards.models.engines.transformers.pack import Pack, PrefixCache
from rl_rewards.models.network import Head, Tokens

# In these decoders, tokens interact only through attention, and the attention function is told of any
# sliding window or soft cap. The tests compare each one with its plain forward pass.
PACKABLE = (
    "cohere",
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt_neox",
    "gptj",
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
)
# Nothing attends to the last layer's output, so in that layer these modules need only the scored rows.
_SCORED_ROWS_ONLY = ("q_proj", "o_proj", "out_proj", "dense", "mlp")
_PACKED_ATTENTION = "rl_rewards_packed"

_MAX_PADDING_SHARE = 0.25  # No input in a padded batch is more than this share padding.
_VOCABULARY_CHUNK = 16_384


class Readout(ABC):
    @abstractmethod
    def __call__(self, rows: Tensor, **inputs: Tensor) -> Tensor:
        """Run the model on `inputs`, and return [rows, outputs]. `rows` index the flattened batch."""

    def free(self) -> None:  # noqa: B027
        """Release any device memory that is kept between batches."""


class HeadReadout(Readout):
    """Applies a family's head to the backbone's final hidden states."""

    def __init__(self, model: nn.Module, head: Head) -> None:
        self._model = model
        self._head = head
        self._head_on_device: Head | None = None

    def __call__(self, rows: Tensor, **inputs: Tensor) -> Tensor:
        hidden = self._model(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)
        if self._head_on_device is None:
            self._head_on_device = self._head.to(hidden.device)
        return self._head_on_device(hidden[rows.to(hidden.device)])

    def free(self) -> None:
        self._head_on_device = None


class ClassifierReadout(Readout):
    """Returns the logits of a classifier that pools by itself, so each input has exactly one row."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __call__(self, rows: Tensor, **inputs: Tensor) -> Tensor:
        return self._model(**inputs).logits.float().reshape(len(rows), -1)


class LogitsReadout(Readout):
    """Returns a language model's logits.

    It replaces only the forward method of `lm_head`, so the model still applies its own scale or soft cap.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._lm_head = model.get_output_embeddings()
        self._original_forward = get_forward(self._lm_head)
        set_forward(self._lm_head, self._lm_head_forward)

    def __call__(self, rows: Tensor, **inputs: Tensor) -> Tensor:
        return self.run(rows, **inputs, use_cache=False).logits[0]

    def run(self, rows: Tensor, **inputs: Any) -> Any:
        """Return all of the model's outputs. The logits have the shape [1, rows, vocabulary]."""
        this_thread.logit_rows = rows
        try:
            return self._model(**inputs)
        finally:
            this_thread.logit_rows = None

    def _lm_head_forward(self, hidden: Tensor) -> Tensor:
        rows = this_thread.logit_rows
        if rows is None:  # The model is generating.
            return self._original_forward(hidden)
        hidden = hidden.flatten(0, 1)[rows.to(hidden.device)][None].float()
        # Convert the weight in chunks, because an fp32 copy of all of it would take gigabytes.
        chunks = self._lm_head.weight.split(_VOCABULARY_CHUNK)
        logits = torch.cat([linear(hidden, chunk.float()) for chunk in chunks], -1)
        if self._lm_head.bias is not None:
            logits = logits + self._lm_head.bias.float()
        return logits


def can_pack(config: Any) -> bool:
    return (
        config.model_type in PACKABLE
        and getattr(config, "is_causal", True)
        and not getattr(config, "use_bidirectional_attention", False)
        # LongRoPE encodes positions differently once the batch is long, so a pack would change the scores.
        and "longrope" not in str(getattr(config, "rope_parameters", ""))
    )


class PackedRunner:
    """Runs a decoder on packs, which have no padding and hold each shared prefix once."""

    def __init__(
        self, model: nn.Module, readout: Readout, cache: PrefixCache, parallel: ContextParallel | None
    ) -> None:
        self._model = model
        self._readout = readout
        self._cache = cache
        self._parallel = parallel
        self._kernels_used: set[str] = set()
        use_in_place_layers(model)
        self._layers = next(
            child for child in model.base_model.children() if isinstance(child, nn.ModuleList)
        )

    @property
    def attention_path(self) -> str:
        return ", ".join(["packed", *sorted(self._kernels_used)])

    def sort(self, inputs: Iterable[Tokens]) -> list[Tokens]:
        """Put inputs with a common prefix next to each other."""
        return sorted(inputs, key=lambda tokens: tokens.ids)

    def next_batch(self, inputs: Iterable[Tokens], budget: int) -> Pack:
        """Take a batch from the sorted inputs. A budget of 0 takes one input, and bypasses the cache."""
        return Pack(inputs, budget, self._cache if budget else PrefixCache(0))

    def run(self, pack: Pack, device: torch.device) -> Tensor:
        """Return the outputs at the pack's scored rows."""

        def forward(rows: slice, gather_kv: GatherKV) -> Tensor:
            forward_pass = ForwardPass(pack, rows, gather_kv, last_layer=len(self._layers) - 1)
            this_thread.forward_pass = forward_pass
            try:
                outputs = self._readout(
                    forward_pass.scored_rows(device),
                    input_ids=upload(pack.ids[rows], device)[None],
                    position_ids=upload(pack.position_ids[rows], device)[None],
                )
            finally:
                this_thread.forward_pass = None
            self._kernels_used.update(forward_pass.kernel_names)
            return outputs[: forward_pass.scored_count]

        try:
            with self._patched_for_packs():
                if self._parallel and self._parallel.should_split(pack):
                    return self._parallel.run(forward, pack, CacheGather(pack))
                return forward(slice(0, len(pack.ids)), CacheGather(pack))
        except BaseException:
            self._cache.clear()  # The cache now lists tokens that some layers have not written.
            raise

    def free(self) -> None:
        """Release the memory that is kept between batches."""
        self._cache.clear()

    @contextmanager
    def _patched_for_packs(self) -> Iterator[None]:
        """Route the model's attention to the running pass. Afterwards the model can generate as usual."""
        hooks = []
        for name, module in self._layers[-1].named_modules():
            if name.split(".")[-1] in _SCORED_ROWS_ONLY:
                hooks.append(module.register_forward_pre_hook(_select_scored_rows))
                hooks.append(module.register_forward_hook(_scatter_scored_rows))

        # In transformers 5.15, GPT-J calls its own `_attn` method rather than the attention interface.
        gptj_modules = [
            layer.attn for layer in self._layers if hasattr(getattr(layer, "attn", None), "_attn")
        ]
        for module in gptj_modules:
            module._attn = MethodType(_gptj_attention, module)

        config = self._model.config
        original_attention = config._attn_implementation
        config._attn_implementation = _PACKED_ATTENTION
        try:
            yield
        finally:
            config._attn_implementation = original_attention
            for hook in hooks:
                hook.remove()
            for module in gptj_modules:
                del module._attn


def _running_pass() -> ForwardPass:
    assert this_thread.forward_pass
    return this_thread.forward_pass


def _select_scored_rows(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return _running_pass().select_scored_rows(*inputs)


def _scatter_scored_rows(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return _running_pass().scatter_scored_rows(output)


def _packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    """Implement transformers' attention interface, whose tensors are [1, heads, tokens, head size]."""
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    window = options.get("sliding_window")
    softcap = options.get("softcap")
    output = _running_pass().attend(module.layer_idx, query, key, value, scaling, window, softcap)
    return output[None], None


def _gptj_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None
) -> tuple[Tensor, None]:
    output, _ = _packed_attention(module, query, key, value, None, scaling=module.head_dim**-0.5)
    return output.transpose(1, 2), None


AttentionInterface.register(_PACKED_ATTENTION, _packed_attention)


@dataclass(frozen=True)
class PaddedBatch:
    """Inputs, longest first, and how much of the token budget they use."""

    inputs: Sequence[Tokens]
    cost: int


class PaddedRunner:
    """Runs any model on batches of inputs that have about the same length.

    Padding goes on the right, where it cannot affect the real tokens of a causal or recurrent model.
    """

    def __init__(self, config: Any, readout: Readout, one_at_a_time: bool = False) -> None:
        config = config.get_text_config()
        self._readout = readout
        self._one_at_a_time = one_at_a_time
        layout = "one at a time" if one_at_a_time else "padded"
        self.attention_path = f"{layout}, {config._attn_implementation}"

        pad_id = getattr(config, "pad_token_id", None)
        self.pad_id = pad_id if isinstance(pad_id, int) and 0 <= pad_id < config.vocab_size else 0

        # LongRoPE changes the encoding of every position once the batch is wider than this threshold.
        self._longrope_threshold = 0
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            self._longrope_threshold = rope["original_max_position_embeddings"]

    def sort(self, inputs: Iterable[Tokens]) -> list[Tokens]:
        """Put the longest inputs first."""
        return sorted(inputs, key=lambda tokens: -len(tokens.ids))

    def next_batch(self, inputs: Iterable[Tokens], budget: int) -> PaddedBatch:
        """Take as many of the sorted inputs as fit the budget, and at least one."""
        inputs = iter(inputs)
        batch = [next(inputs)]
        width = len(batch[0].ids)
        for tokens in inputs:
            length = len(tokens.ids)
            over_budget = (len(batch) + 1) * width > budget
            too_much_padding = length < (1 - _MAX_PADDING_SHARE) * width
            changes_rope = length <= self._longrope_threshold < width
            if self._one_at_a_time or over_budget or too_much_padding or changes_rope:
                break
            batch.append(tokens)
        return PaddedBatch(batch, len(batch) * width)

    def run(self, batch: PaddedBatch, device: torch.device) -> Tensor:
        """Return the outputs at the batch's scored positions."""
        width = len(batch.inputs[0].ids)

        def pad(sequences: list[Sequence[int]], filler: int) -> Tensor:
            padded = [list(sequence) + [filler] * (width - len(sequence)) for sequence in sequences]
            return torch.tensor(padded).to(device, non_blocking=True)

        model_inputs = {
            "input_ids": pad([tokens.ids for tokens in batch.inputs], self.pad_id),
            "attention_mask": pad([[1] * len(tokens.ids) for tokens in batch.inputs], 0),
        }
        if batch.inputs[0].type_ids:
            model_inputs["token_type_ids"] = pad([tokens.type_ids or () for tokens in batch.inputs], 0)

        scored_rows = []
        for index, tokens in enumerate(batch.inputs):
            scored_rows += [index * width + position for position in tokens.positions]
        return self._readout(torch.tensor(scored_rows).to(device, non_blocking=True), **model_inputs)

    def free(self) -> None:
        """Do nothing, because this runner keeps no memory between batches."""
