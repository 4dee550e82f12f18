"""The engine as its host sees it: what to ask of the vLLM process, and when to start a new one."""

import importlib.util
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch

from rl_rewards.errors import FatalError, RewardError, UsageError, require
from rl_rewards.models.engines.base import Engine, EngineOptions
from rl_rewards.models.engines.devices import Gpu, gpu_names, pick_device, pick_dtype
from rl_rewards.models.engines.vllm.memory import BATCH_SEQUENCES, BATCH_TOKENS, Needs
from rl_rewards.models.engines.vllm.model import OTHER_ENGINE, prepare
from rl_rewards.models.engines.vllm.process import EngineDied, EngineProcess
from rl_rewards.models.network import Network, Outputs, Tokens

logger = logging.getLogger(__name__)

_START_SECONDS = 3600.0
_CHUNK_TOKENS, _CHUNK_SEQUENCES = 1 << 22, 4096  # these bound the memory of one request and its reply

_SET_ELSEWHERE = {
    "model": "Set model instead",
    "revision": "Set revision instead",
    "trust_remote_code": "Set trust_remote_code instead",
    "dtype": "Set dtype instead",
    "max_model_len": "Set max_length instead",
    "max_num_batched_tokens": "Set batch_tokens instead",
    "kv_cache_memory_bytes": "Set cache_bytes instead",
    "enable_sleep_mode": "Set colocate instead",
    "tensor_parallel_size": "Set tensor_parallel_size instead",
    "pipeline_parallel_size": "Set tensor_parallel_size instead",
    "data_parallel_size": "Use RayPool for copies of a model",
    **dict.fromkeys(("tokenizer", "skip_tokenizer_init"), "vLLM is given token ids"),
    **dict.fromkeys(("runner", "convert", "pooler_config", "logprobs_mode"), "It would change the scores"),
}


class VllmEngine(Engine):
    """With `start=False` the process waits for the first call, so that `use_gpus` can first give it GPUs."""

    def __init__(self, network: Network, options: EngineOptions, start: bool = True) -> None:
        for name in options.engine_args.keys() & _SET_ELSEWHERE.keys():
            raise UsageError(f"engine_args cannot have '{name}'. {_SET_ELSEWHERE[name]}")
        self._options = options
        self._model = prepare(network, options.max_length)
        if importlib.util.find_spec("vllm") is None:
            require("vllm", "vllm")
        self.device = pick_device(options.device)
        self.dtype = pick_dtype(options.dtype, self.device, network.config, network.checkpoint)
        self._needs = Needs.of(self._model, options, self.dtype.itemsize)
        self._lent: Sequence[Gpu] = ()
        self._sizes = self._needs.arguments(self._fullest_gpu())
        self._process: EngineProcess | None = None
        self._has_started = self._asleep = self._closed = False
        if start:
            self._running()
            if options.colocate:
                self.sleep()

    @property
    def attention_path(self) -> str:
        return "vLLM's own"

    def score(self, inputs: Sequence[Tokens]) -> list[Outputs]:
        # Sorted, so that inputs with a prefix in common run while it is in the cache.
        distinct = sorted(set(inputs), key=lambda tokens: tokens.ids)
        # Each position is the end of a request of its own, which recomputes one cache block at most.
        prefixes = (tokens.ids[: position + 1] for tokens in distinct for position in tokens.positions)
        rows = (row for chunk in _chunks(prefixes) for row in self._apply_head(chunk))
        outputs = {tokens: list(islice(rows, len(tokens.positions))) for tokens in distinct}
        return [outputs[tokens] for tokens in inputs]

    def logprobs(self, prompts: Sequence[Sequence[int]], token_ids: Sequence[int]) -> list[list[float]]:
        return self._call_once_each("logprobs", prompts, list(token_ids))

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, stop_ids: Collection[int]
    ) -> list[list[int]]:
        return self._call_once_each("generate", prompts, max_new_tokens, list(stop_ids))

    def use_gpus(self, gpus: Sequence[Gpu]) -> None:
        """Use these GPUs, as their own ranks have just measured them."""
        self._lent = gpus

    def wake(self) -> None:
        if self._process and (gpu := self._fullest_gpu()) and not self._needs.can_wake(gpu, self._sizes):
            self._needs.arguments(gpu)  # raises unless a smaller cache would fit
            self._process.kill()
            self._forget_process("the trainer has grown, so the cache has to be smaller")
        if self._asleep:
            self._switch("wake")
        self._running()

    def sleep(self) -> None:
        if not self._asleep:
            self._switch("sleep")

    def interrupt(self) -> None:
        self._closed = True
        if process := self._process:
            process.kill()

    def close(self) -> None:
        self.interrupt()

    def _apply_head(self, sequences: Sequence[Sequence[int]]) -> list[list[float]]:
        assert self._model.head, "only a reward model is asked to score"
        hidden, cached = self._call("hidden_states", sequences)
        logger.debug("The prefix cache supplied %d of %d tokens", cached, sum(map(len, sequences)))
        return self._model.head(torch.from_numpy(hidden)).tolist()

    def _call_once_each(self, method: str, prompts: Sequence[Sequence[int]], *arguments: Any) -> list[Any]:
        distinct = sorted(set(map(tuple, prompts)))
        replies = (reply for chunk in _chunks(distinct) for reply in self._call(method, chunk, *arguments))
        results = dict(zip(distinct, replies, strict=True))
        return [results[tuple(prompt)] for prompt in prompts]

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return self._running().call(method, *arguments)
        except EngineDied as error:
            self._forget_process(error)
        try:
            return self._running().call(method, *arguments)
        except EngineDied as error:
            self._process = None
            raise RewardError(f"vLLM crashed twice on the same inputs: {error}") from None

    def _switch(self, state: str) -> None:
        """If this fails the process is gone, so the GPU is free, and the next one starts awake."""
        try:
            if self._process:
                self._process.call(state)
                self._asleep = state == "sleep"
        except EngineDied as error:
            self._forget_process(error)

    def _forget_process(self, cause: EngineDied | str) -> None:
        self._process = None
        if not self._closed:
            logger.warning("vLLM stopped running '%s' and will be restarted: %s", self._model.name, cause)

    def _running(self) -> EngineProcess:
        if self._closed:
            raise RewardError("the reward was closed during the call")
        if self._process:
            return self._process
        self._sizes = self._needs.arguments(self._fullest_gpu())
        arguments = self._arguments()
        process = self._process = EngineProcess(self._variables())
        try:
            process.call("load", arguments, patience=_START_SECONDS)
        except EngineDied as error:
            self._process = None
            # Settings that have worked once are not at fault, so a later call may succeed.
            failure = RewardError if self._has_started or self._closed else FatalError
            raise failure(
                f"vLLM could not start '{self._model.name}': {error}\n"
                f"{OTHER_ENGINE} if vLLM cannot run this model."
            ) from None
        self._has_started, self._asleep = True, False
        return process

    def _arguments(self) -> dict[str, Any]:
        options, on_gpu = self._options, self.device.type == "cuda"
        batch_tokens = options.batch_tokens or BATCH_TOKENS
        defaults = {
            "enforce_eager": True,  # graphs do little for large batches, and keep their memory in sleep
            "max_num_seqs": min(BATCH_SEQUENCES, batch_tokens),
        }
        if not on_gpu:
            defaults["block_size"] = 32  # the CPU's default shares prefixes only in steps of 128 tokens
        return {
            **defaults,
            **options.engine_args,
            **self._model.arguments,
            **self._sizes,
            "hf_overrides": {"head_dtype": "float32", **(options.engine_args.get("hf_overrides") or {})},
            "dtype": str(self.dtype).removeprefix("torch."),
            "tensor_parallel_size": options.tensor_parallel_size,
            "max_num_batched_tokens": batch_tokens,
            "enable_sleep_mode": options.colocate and on_gpu,
        }

    def _fullest_gpu(self) -> Gpu | None:
        return min(self._lent, key=lambda gpu: gpu.free) if self._lent else Gpu.measure(self.device)

    def _variables(self) -> dict[str, str]:
        shards = self._options.tensor_parallel_size
        if self.device.type != "cuda":  # unless it is told a number, vLLM drops to one thread
            return {
                "CUDA_VISIBLE_DEVICES": "",
                "OMP_NUM_THREADS": str(max(torch.get_num_threads() // shards, 1)),
            }
        names = [gpu.name for gpu in self._lent] or gpu_names(self.device, shards)
        return {"CUDA_VISIBLE_DEVICES": ",".join(names)}


def _chunks(sequences: Iterable[Sequence[int]]) -> Iterator[list[Sequence[int]]]:
    chunk: list[Sequence[int]] = []
    tokens = 0
    for sequence in sequences:
        chunk.append(sequence)
        tokens += len(sequence)
        if tokens >= _CHUNK_TOKENS or len(chunk) == _CHUNK_SEQUENCES:
            yield chunk
            chunk, tokens = [], 0
    if chunk:
        yield chunk
