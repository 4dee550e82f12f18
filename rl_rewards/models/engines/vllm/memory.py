"""Decides how much of a GPU the vLLM engine takes.

vLLM's default is nine tenths of the GPU. A reward model keeps no sequence for long, so a small KV cache is
enough. The rest is left to the trainer, which needs more memory once its optimizer has stepped.
"""

from typing import Any

from rl_rewards.errors import UsageError
from rl_rewards.models.engines.base import EngineOptions
from rl_rewards.models.engines.devices import GIB, Gpu, format_gib
from rl_rewards.models.engines.vllm.model import USE_TRANSFORMERS, VllmModel

DEFAULT_BATCH_TOKENS = 8192
MAX_BATCH_SEQUENCES = 256

_CONTEXT_BYTES = GIB  # CUDA and NCCL take this much, and keep it while the engine sleeps.
_MAX_DEFAULT_CACHE_TOKENS = 65536
_CPU_SPARE_BYTES = 2 * GIB  # Free host memory is not measured, so the cache is sized as if this were spare.
_RECURRENT_LAYER_TYPES = ("linear_attention", "mamba", "conv")
# A recurrent state fills a cache page of about 512 tokens, and one input holds a few such pages.
_RECURRENT_STATE_TOKENS = 2048


class MemoryEstimate:
    """Estimates the bytes that a model needs on each of its GPUs. `itemsize` is the dtype's size."""

    def __init__(self, model: VllmModel, options: EngineOptions, itemsize: int) -> None:
        self._model_name = model.name
        self._options = options
        config = model.config.get_text_config()
        shards = options.tensor_parallel_size
        heads = getattr(config, "num_attention_heads", None)
        if not heads:
            raise UsageError(f"vLLM cannot run '{model.name}', which has no attention. {USE_TRANSFORMERS}")
        if heads % shards != 0:
            raise UsageError(
                f"tensor_parallel_size is {shards}, but it must divide the {heads} attention heads "
                f"of '{model.name}'"
            )

        self.weight_bytes = _total_weight_bytes(model, options, itemsize) // shards

        # The workspace holds one batch's activations, and four copies of a language model's fp32 logits.
        intermediate_size = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        activations_per_token = 6 * config.hidden_size + 3 * intermediate_size // shards
        batch_tokens = options.batch_tokens or DEFAULT_BATCH_TOKENS
        self.workspace_bytes = batch_tokens * activations_per_token * itemsize
        if model.head is None:
            logit_bytes = MAX_BATCH_SEQUENCES * config.vocab_size * 4
            self.workspace_bytes += 4 * logit_bytes

        key_heads = getattr(config, "num_key_value_heads", None) or heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        layer_bytes_per_token = 2 * max(key_heads // shards, 1) * head_size * itemsize
        layer_types = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
        recurrent_layers = len([kind for kind in layer_types if kind in _RECURRENT_LAYER_TYPES])
        self.cache_bytes_per_token = (config.num_hidden_layers - recurrent_layers) * layer_bytes_per_token
        # One input keeps this much in the recurrent layers, whatever its length.
        self.state_bytes = recurrent_layers * _RECURRENT_STATE_TOKENS * layer_bytes_per_token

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


def _total_weight_bytes(model: VllmModel, options: EngineOptions, itemsize: int) -> int:
    quantises_on_load = options.engine_args.get("quantization") and not model.quantised_bytes
    if not quantises_on_load:
        return model.parameters * itemsize + model.quantised_bytes
    # vLLM quantises each weight to at most one byte, except for the embeddings and a language model's head.
    config = model.config.get_text_config()
    vocabulary_matrices = 1 if model.head else 2
    unquantised = vocabulary_matrices * config.vocab_size * config.hidden_size
    return (model.parameters - unquantised) + unquantised * itemsize
