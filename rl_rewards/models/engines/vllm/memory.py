"""Decides how much of a GPU the vLLM engine takes.

vLLM's default is nine tenths of the GPU. A reward model keeps no sequence for long, so a small KV cache is
enough. The rest is left to the trainer, which needs more memory once its optimizer has stepped.
"""

from dataclasses import dataclass
from typing import Any

from rl_rewards.errors import UsageError
from rl_rewards.models.engines.base import EngineOptions
from rl_rewards.models.engines.devices import GIB, Gpu, format_gib
from rl_rewards.models.engines.vllm.model import USE_TRANSFORMERS, VllmModel

DEFAULT_BATCH_TOKENS = 8192
MAX_BATCH_SEQUENCES = 256

_CONTEXT_BYTES = GIB  # CUDA and NCCL take this much, and keep it while the engine sleeps.
_VISION_WORKSPACE_BYTES = 2 * GIB  # This is an allowance for a vision tower's activations and outputs.
_MAX_DEFAULT_CACHE_TOKENS = 65536
_CPU_SPARE_BYTES = 2 * GIB  # Free host memory is not measured, so the cache is sized as if this were spare.
_RECURRENT_LAYER_TYPES = ("linear_attention", "mamba", "conv")
_FEED_FORWARD_LAYER_TYPES = ("mlp", "moe")
# These models have latent attention, but vLLM caches their keys and values at full size.
_UNCOMPRESSED_CACHE_MODELS = ("minicpm3",)
# A recurrent state fills a cache page of about 512 tokens, and one input holds a few such pages.
_RECURRENT_STATE_TOKENS = 2048


@dataclass(frozen=True)
class _Layer:
    """The sizes of one layer on one GPU, counted in numbers rather than bytes."""

    kind: str
    activations_per_token: int
    cache_per_token: int


class MemoryEstimate:
    """Estimates the bytes that a model needs on each of its GPUs. `itemsize` is the dtype's size."""

    def __init__(self, model: VllmModel, options: EngineOptions, itemsize: int) -> None:
        self._model_name = model.name
        self._options = options
        config = model.config.get_text_config()
        shards = options.tensor_parallel_size
        layers = _layers(model.name, config, shards)

        self.weight_bytes = _total_weight_bytes(model, options, itemsize) // shards

        # The workspace holds one batch's activations, and four copies of a language model's fp32 logits.
        activations_per_token = max(layer.activations_per_token for layer in layers)
        batch_tokens = options.batch_tokens or DEFAULT_BATCH_TOKENS
        self.workspace_bytes = batch_tokens * activations_per_token * itemsize
        if model.head is None:
            logit_bytes = MAX_BATCH_SEQUENCES * config.vocab_size * 4
            self.workspace_bytes += 4 * logit_bytes
        if model.sees:
            self.workspace_bytes += _VISION_WORKSPACE_BYTES

        self.cache_bytes_per_token = 0
        self.state_bytes = 0  # One input keeps this much in the recurrent layers, whatever its length.
        for layer in layers:
            if layer.kind in _RECURRENT_LAYER_TYPES:
                self.state_bytes += _RECURRENT_STATE_TOKENS * layer.cache_per_token * itemsize
            elif layer.kind not in _FEED_FORWARD_LAYER_TYPES:
                # A layer with a window, or with another layer's keys, counts in full. vLLM pads such layers
                # into groups, and it does not start if the cache is too small.
                self.cache_bytes_per_token += layer.cache_per_token * itemsize

        # The smallest cache holds the longest input, with a margin for blocks that are not full.
        min_cache_tokens = options.max_length * 17 // 16 + 512
        self._min_cache_bytes = min_cache_tokens * self.cache_bytes_per_token + self.state_bytes

        # The user can fix the engine's share of the GPU.
        share = options.engine_args.get("gpu_memory_utilization")
        if share is not None and not (isinstance(share, int | float) and 0 < share <= 1):
            raise UsageError(f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}")
        self._fixed_share = share

    def vllm_arguments(self, gpu: Gpu | None) -> dict[str, Any]:
        """Return the memory arguments of `vllm.LLM` for this GPU, or for the CPU if `gpu` is None.

        Raise an error if the model does not fit.
        """
        if gpu is None:
            return {"kv_cache_memory_bytes": self._choose_cache_bytes(_CPU_SPARE_BYTES)}
        if self._fixed_share:
            self._check_fixed_share(gpu, self._fixed_share)
            return {}  # vLLM gives its cache whatever is left of the share.

        min_cache_bytes = self._choose_cache_bytes(spare_bytes=0)
        needed = self._engine_bytes(min_cache_bytes) + _CONTEXT_BYTES
        advice = self._advice(min_cache_bytes, self.workspace_bytes + _CONTEXT_BYTES)
        gpu.require_free(needed, self._model_name, advice)

        cache_bytes = self._choose_cache_bytes(spare_bytes=gpu.free - needed)
        # Given the cache's size, vLLM only checks that this share is free. It then skips its own
        # measurement, which fails whenever another process frees memory at the same time.
        share = self._engine_bytes(cache_bytes) / gpu.total
        return {"kv_cache_memory_bytes": cache_bytes, "gpu_memory_utilization": share}

    def can_wake(self, gpu: Gpu, arguments: dict[str, Any]) -> bool:
        """Return whether a sleeping engine that was started with these arguments still fits."""
        if self._fixed_share:
            return self._fixed_share * gpu.total - _CONTEXT_BYTES <= gpu.free
        return self._engine_bytes(arguments["kv_cache_memory_bytes"]) <= gpu.free

    def _choose_cache_bytes(self, spare_bytes: int) -> int:
        """Return the `cache_bytes` setting, or else the minimum plus up to half of the spare memory."""
        if self._options.cache_bytes:
            wanted = int(self._options.cache_bytes)
        else:
            max_default = _MAX_DEFAULT_CACHE_TOKENS * self.cache_bytes_per_token
            wanted = min(max_default, self._min_cache_bytes + spare_bytes // 2)
        return max(wanted, self._min_cache_bytes)

    def _engine_bytes(self, cache_bytes: int) -> int:
        """Return the total for an awake engine, without the CUDA context."""
        return self.weight_bytes + cache_bytes + self.workspace_bytes

    def _check_fixed_share(self, gpu: Gpu, share: float) -> None:
        allowed = int(share * gpu.total)
        needed = self._engine_bytes(self._min_cache_bytes)
        if needed > allowed:
            advice = self._advice(self._min_cache_bytes, self.workspace_bytes)
            raise UsageError(
                f"'{self._model_name}' needs {format_gib(needed)} on GPU {gpu.name}, but "
                f"gpu_memory_utilization={share:g} allows it {format_gib(allowed)}. {advice} or that share"
            )
        gpu.require_free(allowed, self._model_name, "Lower gpu_memory_utilization")

    def _advice(self, cache_bytes: int, working_bytes: int) -> str:
        return (
            f"That is {format_gib(self.weight_bytes)} of weights, {format_gib(cache_bytes)} of cache and "
            f"{format_gib(working_bytes)} to work in. Lower max_length (now {self._options.max_length}), "
            "cache_bytes or batch_tokens, or raise tensor_parallel_size"
        )


def _layers(model_name: str, config: Any, shards: int) -> list[_Layer]:
    """Return the sizes of each layer, since layers need not be alike."""
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    layers = []
    for index in range(config.num_hidden_layers):
        kind = kinds[index] if index < len(kinds) else "full_attention"
        layer_config = (
            config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
        )
        heads = _size(layer_config, index, "num_attention_heads")
        if not heads:
            raise UsageError(f"vLLM cannot run '{model_name}', which has no attention. {USE_TRANSFORMERS}")
        if heads % shards != 0:
            raise UsageError(
                f"tensor_parallel_size is {shards}, but it must divide the {heads} attention heads "
                f"of '{model_name}'"
            )
        hidden_size = layer_config.hidden_size
        intermediate_size = _size(layer_config, index, "intermediate_size") or 4 * hidden_size
        activations = 6 * hidden_size + 3 * intermediate_size // shards
        layers.append(_Layer(kind, activations, _cache_per_token(layer_config, index, kind, shards)))
    return layers


def _cache_per_token(config: Any, index: int, kind: str, shards: int) -> int:
    """Return how many numbers one layer caches for a token on one GPU."""
    heads = _size(config, index, "num_attention_heads")
    key_heads = _size(config, index, "num_key_value_heads") or _size(config, index, "num_kv_heads") or heads
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False):
        key_heads = 1
    head_size = _size(config, index, "head_dim") or config.hidden_size // heads
    if kind == "full_attention":
        # Older releases of transformers keep the sizes of Gemma 4's global layers under these names.
        head_size = _size(config, index, "global_head_dim") or head_size
    elif "sliding" in kind:
        if config.model_type == "mimo_v2_flash":
            key_heads *= 2  # Its config does not say that these layers have more.
        key_heads = _size(config, index, "swa_num_key_value_heads") or key_heads
        head_size = _size(config, index, "swa_head_dim") or head_size

    latent_size = _size(config, index, "kv_lora_rank")
    if latent_size and kind not in _RECURRENT_LAYER_TYPES:
        rope_size = _size(config, index, "qk_rope_head_dim")
        if config.model_type not in _UNCOMPRESSED_CACHE_MODELS:
            # Every GPU holds the whole of a compressed cache, and the keys of any sparse attention's index.
            return latent_size + rope_size + _size(config, index, "index_head_dim")
        head_size = _size(config, index, "qk_nope_head_dim") + rope_size
    return 2 * max(key_heads // shards, 1) * head_size


def _size(config: Any, index: int, name: str) -> int:
    """Return a layer's value of a setting that may be a list with one for each layer, or 0 if it is unset."""
    value = getattr(config, name, None)
    return (value[index] if isinstance(value, list | tuple) else value) or 0


def _total_weight_bytes(model: VllmModel, options: EngineOptions, itemsize: int) -> int:
    quantises_on_load = options.engine_args.get("quantization") and not model.quantised_bytes
    if not quantises_on_load:
        return model.parameters * itemsize + model.quantised_bytes
    # vLLM quantises each weight to at most one byte, except for the embeddings and a language model's head.
    config = model.config.get_text_config()
    vocabulary_matrices = 1 if model.head else 2
    unquantised = vocabulary_matrices * config.vocab_size * config.hidden_size
    return (model.parameters - unquantised) + unquantised * itemsize
