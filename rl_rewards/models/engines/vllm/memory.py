"""How much of a GPU the engine takes.

vLLM's default is nine tenths of it. A reward model keeps no sequence for long, so a small cache does,
and the rest is left to the trainer, whose needs grow once its optimizer has stepped.
"""

from dataclasses import dataclass
from typing import Any

from rl_rewards.errors import UsageError
from rl_rewards.models.engines.base import EngineOptions
from rl_rewards.models.engines.devices import GIB, Gpu, format_gib
from rl_rewards.models.engines.vllm.model import OTHER_ENGINE, Model

BATCH_TOKENS = 8192
BATCH_SEQUENCES = 256

_CONTEXT = GIB  # CUDA's and NCCL's own, which sleep does not return
_AMPLE_CACHE_TOKENS = 65536
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv")
_STATE_TOKENS = 2048  # a state fills a page of about 512 tokens' keys and values, and an input holds a few


@dataclass(frozen=True)
class Needs:
    """Estimated bytes on each of the engine's GPUs."""

    name: str
    weights: int
    workspace: int
    cache_a_token: int
    states: int  # what one input keeps in the recurrent layers, whatever its length
    options: EngineOptions

    @classmethod
    def of(cls, model: Model, options: EngineOptions, itemsize: int) -> "Needs":
        config, shards = model.config.get_text_config(), options.tensor_parallel_size
        if not (heads := getattr(config, "num_attention_heads", None)):
            raise UsageError(f"vLLM cannot run '{model.name}', which has no attention. {OTHER_ENGINE}")
        if heads % shards:
            raise UsageError(
                f"tensor_parallel_size is {shards}, but it must divide the {heads} attention heads "
                f"of '{model.name}'"
            )
        width = config.hidden_size
        cache_heads = max((getattr(config, "num_key_value_heads", None) or heads) // shards, 1)
        cache_width = cache_heads * (getattr(config, "head_dim", None) or width // heads)
        activations = 6 * width + 3 * (getattr(config, "intermediate_size", None) or 4 * width) // shards
        logits = 0 if model.head else 4 * BATCH_SEQUENCES * config.vocab_size
        kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
        recurrent = sum(kind in _RECURRENT_LAYERS for kind in kinds)
        a_layer = 2 * cache_width * itemsize
        return cls(
            name=model.name,
            weights=_weight_bytes(model, options, itemsize) // shards,
            workspace=(options.batch_tokens or BATCH_TOKENS) * activations * itemsize + 4 * logits,
            cache_a_token=(config.num_hidden_layers - recurrent) * a_layer,
            states=recurrent * _STATE_TOKENS * a_layer,
            options=options,
        )

    def arguments(self, gpu: Gpu | None) -> dict[str, Any]:
        """The arguments of `vllm.LLM` that size an engine to start on this GPU, or on the CPU."""
        share = self._share
        if gpu is None:
            return {"kv_cache_memory_bytes": self._cache(spare=2 * GIB)}
        if share:
            self._check_share(gpu, share)
            return {}  # vLLM measures what is left of the share for its cache
        least = self._cache(spare=0)
        gpu.require_free(self._total(least, _CONTEXT), self.name, self._advice(least, _CONTEXT))
        cache = self._cache(spare=gpu.free - self._total(least, _CONTEXT))
        # With the cache's size given, vLLM only checks that this share is free. It skips a measurement
        # that fails whenever another process frees memory meanwhile.
        share = self._total(cache, context=0) / gpu.total
        return {"kv_cache_memory_bytes": cache, "gpu_memory_utilization": share}

    def can_wake(self, gpu: Gpu, arguments: dict[str, Any]) -> bool:
        """Whether an engine that started with these arguments still fits."""
        if share := self._share:
            return share * gpu.total - _CONTEXT <= gpu.free
        return self._total(arguments["kv_cache_memory_bytes"], context=0) <= gpu.free

    @property
    def _share(self) -> float | None:
        share = self.options.engine_args.get("gpu_memory_utilization")
        if share is not None and not (isinstance(share, int | float) and 0 < share <= 1):
            raise UsageError(f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}")
        return share

    def _cache(self, spare: int) -> int:
        """Room for the longest input at least, and more from half of what is spare."""
        if self.options.cache_bytes:
            return max(int(self.options.cache_bytes), self._least_cache)
        ample = min(_AMPLE_CACHE_TOKENS * self.cache_a_token, self._least_cache + spare // 2)
        return max(ample, self._least_cache)

    @property
    def _least_cache(self) -> int:
        tokens = self.options.max_length * 17 // 16 + 512  # blocks are not all full
        return tokens * self.cache_a_token + self.states

    def _total(self, cache: int, context: int) -> int:
        return self.weights + cache + self.workspace + context

    def _check_share(self, gpu: Gpu, share: float) -> None:
        given, least = int(share * gpu.total), self._least_cache
        if (needed := self._total(least, context=0)) > given:
            raise UsageError(
                f"'{self.name}' needs {format_gib(needed)} on GPU {gpu.name}, but gpu_memory_utilization="
                f"{share:g} allows it {format_gib(given)}. {self._advice(least, context=0)} or that share"
            )
        gpu.require_free(given, self.name, "Lower gpu_memory_utilization")

    def _advice(self, cache: int, context: int) -> str:
        return (
            f"That is {format_gib(self.weights)} of weights, {format_gib(cache)} of cache and "
            f"{format_gib(self.workspace + context)} to work in. Lower max_length (now "
            f"{self.options.max_length}), cache_bytes or batch_tokens, or raise tensor_parallel_size"
        )


def _weight_bytes(model: Model, options: EngineOptions, itemsize: int) -> int:
    if model.packed_bytes or not options.engine_args.get("quantization"):
        return model.parameters * itemsize + model.packed_bytes
    # vLLM quantises as it loads, to a byte at most, and leaves the vocabulary alone.
    config = model.config.get_text_config()
    vocabulary = config.vocab_size * config.hidden_size * (1 if model.head else 2)
    return model.parameters + vocabulary * (itemsize - 1)
