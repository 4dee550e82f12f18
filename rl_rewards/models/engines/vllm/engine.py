"""The vLLM engine, which sends requests to the vLLM process and restarts that process when it fails."""

import functools
import importlib.util
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any, Literal

import torch

from rl_rewards.errors import FatalError, RewardError, UsageError, require
from rl_rewards.models.engines.base import Engine, EngineOptions
from rl_rewards.models.engines.devices import Gpu, gpu_names, pick_device, pick_dtype
from rl_rewards.models.engines.vllm.memory import DEFAULT_BATCH_TOKENS, MAX_BATCH_SEQUENCES, MemoryEstimate
from rl_rewards.models.engines.vllm.model import USE_TRANSFORMERS, prepare_model
from rl_rewards.models.engines.vllm.process import EngineDied, EngineProcess
from rl_rewards.models.network import Network, Outputs, Tokens
from rl_rewards.models.pictures import Picture, PicturePrompt, PromptTokens

logger = logging.getLogger(__name__)

_MAX_START_SECONDS = 3600.0
# These bound the memory that one request and its reply take.
_MAX_REQUEST_TOKENS = 1 << 22
_MAX_REQUEST_SEQUENCES = 4096
_MAX_REQUEST_PICTURES = 32  # A processed picture can take 50 MB.

# The arguments of `vllm.LLM` that `engine_args` may not set, each with the advice for its error message.
_RESERVED_ARGUMENTS = {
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
    "tokenizer": "vLLM is given token ids",
    "skip_tokenizer_init": "vLLM is given token ids",
    "runner": "It would change the scores",
    "convert": "It would change the scores",
    "pooler_config": "It would change the scores",
    "logprobs_mode": "It would change the scores",
    "mm_processor_kwargs": "Resize the pictures, or change the settings in the model's processor files",
}


class VllmEngine(Engine):
    """With `start=False`, the process starts at the first call, so that `use_gpus` can be called first."""

    def __init__(self, network: Network, options: EngineOptions, start: bool = True) -> None:
        for name in options.engine_args:
            if name in _RESERVED_ARGUMENTS:
                raise UsageError(f"engine_args cannot have '{name}'. {_RESERVED_ARGUMENTS[name]}")
        self._options = options
        self._model = prepare_model(network, options.max_length)
        # This process does not import vLLM. `require` is called only for its error, which names the extra.
        if importlib.util.find_spec("vllm") is None:
            require("vllm", "vllm")
        self.device = pick_device(options.device)
        self.dtype = pick_dtype(options.dtype, self.device, network.config, network.checkpoint)

        self._group_gpus: Sequence[Gpu] = ()
        self._memory = MemoryEstimate(self._model, options, self.dtype.itemsize)
        self._memory_arguments = self._memory.vllm_arguments(self._fullest_gpu())

        self._process: EngineProcess | None = None
        self._has_started = False
        self._is_asleep = False
        self._is_closed = False
        if start:
            self._ensure_process()
            if options.colocate:
                self.sleep()

    @property
    def attention_path(self) -> str:
        return "vLLM's own"

    def use_gpus(self, gpus: Sequence[Gpu]) -> None:
        """Run on the GPUs of a group of ranks, each of which has just measured its own."""
        self._group_gpus = gpus

    def score(self, inputs: Sequence[Tokens]) -> list[Outputs]:
        assert self._model.head, "only a reward model is asked to score"
        # Sorting makes inputs with a common prefix run while that prefix is in vLLM's cache.
        distinct = sorted(set(inputs), key=lambda tokens: tokens.ids)
        rows: list[list[float]] = []
        for sequences in _split_into_requests(_scored_prefixes(distinct)):
            hidden, cached_tokens = self._call("hidden_states", sequences)
            logger.debug("The prefix cache supplied %d of %d tokens", cached_tokens, sum(map(len, sequences)))
            rows += self._model.head(torch.from_numpy(hidden)).tolist()

        unread = iter(rows)
        outputs = {tokens: list(islice(unread, len(tokens.positions))) for tokens in distinct}
        return [outputs[tokens] for tokens in inputs]

    def logprobs(self, prompts: Sequence[PromptTokens], token_ids: Sequence[int]) -> list[list[float]]:
        return self._call_for_distinct_prompts("logprobs", prompts, list(token_ids))

    def generate(
        self, prompts: Sequence[PromptTokens], max_new_tokens: int, stop_ids: Collection[int]
    ) -> list[list[int]]:
        return self._call_for_distinct_prompts("generate", prompts, max_new_tokens, list(stop_ids))

    def wake(self) -> None:
        if self._process:
            gpu = self._fullest_gpu()
            if gpu and not self._memory.can_wake(gpu, self._memory_arguments):
                self._memory.vllm_arguments(gpu)  # This raises an error unless a smaller cache would fit.
                self._process.kill()
                self._discard_process("the trainer has grown, so the cache has to be smaller")
        if self._is_asleep:
            self._sleep_or_wake("wake")
        self._ensure_process()

    def sleep(self) -> None:
        if not self._is_asleep:
            self._sleep_or_wake("sleep")

    def interrupt(self) -> None:
        self._is_closed = True
        process = self._process  # The engine's thread may clear the attribute at any moment.
        if process:
            process.kill()

    def close(self) -> None:
        self.interrupt()

    def _call_for_distinct_prompts(
        self, method: str, prompts: Sequence[PromptTokens], *arguments: Any
    ) -> list[Any]:
        keys = [prompt if isinstance(prompt, PicturePrompt) else tuple(prompt) for prompt in prompts]
        results: dict[Any, Any] = {}
        with_pictures = {key for key in keys if isinstance(key, PicturePrompt)}
        for request in _split_by_pictures(sorted(with_pictures, key=PicturePrompt.sort_key)):
            results.update(zip(request, self._call_with_pictures(method, request, *arguments), strict=True))
        for texts in _split_into_requests(sorted({key for key in keys if isinstance(key, tuple)})):
            results.update(zip(texts, self._call(method, texts, *arguments), strict=True))
        return [results[key] for key in keys]

    def _call_with_pictures(
        self, method: str, prompts: Sequence[PicturePrompt], *arguments: Any
    ) -> list[Any]:
        reason = "it runs only the text model of Gemma 4, Gemma 3n or an unmerged adapter"
        if self._model.sees:
            try:
                return self._call(method, _as_vllm_prompts(prompts), *arguments)
            except UsageError as refusal:
                reason = str(refusal)
        raise UsageError(
            f"vLLM cannot show pictures to '{self._model.name}', because {reason}. {USE_TRANSFORMERS}, "
            "or set images=False if the text is enough"
        )

    def _call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the worker. If the process dies, restart it and try once more."""
        try:
            return self._ensure_process().call(method, *arguments)
        except EngineDied as error:
            self._discard_process(error)
        try:
            return self._ensure_process().call(method, *arguments)
        except EngineDied as error:
            self._process = None
            raise RewardError(f"vLLM crashed twice on the same inputs: {error}") from None

    def _sleep_or_wake(self, method: Literal["sleep", "wake"]) -> None:
        """A crash here is not an error: a dead process has freed the GPU, and the next one starts awake."""
        if self._process is None:
            return
        try:
            self._process.call(method)
        except EngineDied as error:
            self._discard_process(error)
        else:
            self._is_asleep = method == "sleep"

    def _discard_process(self, cause: EngineDied | str) -> None:
        self._process = None
        if not self._is_closed:
            logger.warning("vLLM stopped running '%s' and will be restarted: %s", self._model.name, cause)

    def _ensure_process(self) -> EngineProcess:
        """Return the running process, after starting one if there is none."""
        if self._is_closed:
            raise RewardError("the reward was closed during the call")
        if self._process:
            return self._process

        self._memory_arguments = self._memory.vllm_arguments(self._fullest_gpu())
        arguments = self._llm_arguments()
        process = EngineProcess(self._environment_variables())
        self._process = process  # This lets `interrupt` kill a process that is still loading.
        try:
            process.call("load", arguments, stall_seconds=_MAX_START_SECONDS)
        except EngineDied as error:
            self._process = None
            # Settings that have worked once are not at fault, so a later call may succeed.
            error_class = RewardError if self._has_started or self._is_closed else FatalError
            raise error_class(
                f"vLLM could not start '{self._model.name}': {error}\n"
                f"{USE_TRANSFORMERS} if vLLM cannot run this model."
            ) from None
        self._has_started = True
        self._is_asleep = False
        return process

    def _llm_arguments(self) -> dict[str, Any]:
        """Return the arguments of `vllm.LLM`."""
        options = self._options
        on_gpu = self.device.type == "cuda"
        batch_tokens = options.batch_tokens or DEFAULT_BATCH_TOKENS
        defaults: dict[str, Any] = {
            # CUDA graphs do little for large batches, and they keep their memory while the engine sleeps.
            "enforce_eager": True,
            "max_num_seqs": min(MAX_BATCH_SEQUENCES, batch_tokens),
        }
        if not on_gpu:
            defaults["block_size"] = 32  # The CPU's default shares prefixes only in steps of 128 tokens.
        if self._model.sees:
            defaults["limit_mm_per_prompt"] = {"video": 0, "audio": 0}
            defaults["skip_mm_profiling"] = True  # The cache's size is given, so nothing has to be measured.
        elif hasattr(self._model.config, "vision_config"):
            defaults["language_model_only"] = True
        model_overrides = self._model.arguments.get("hf_overrides", {})
        user_overrides = options.engine_args.get("hf_overrides") or {}
        return {
            **defaults,
            **options.engine_args,
            **self._model.arguments,
            **self._memory_arguments,
            "hf_overrides": {"head_dtype": "float32", **model_overrides, **user_overrides},
            "dtype": str(self.dtype).removeprefix("torch."),
            "tensor_parallel_size": options.tensor_parallel_size,
            "max_num_batched_tokens": batch_tokens,
            "enable_sleep_mode": options.colocate and on_gpu,
        }

    def _environment_variables(self) -> dict[str, str]:
        """Return the variables that tell the process which GPUs or how many cores to use."""
        shards = self._options.tensor_parallel_size
        if self.device.type != "cuda":
            # vLLM uses only one thread unless it is given a number.
            threads = max(torch.get_num_threads() // shards, 1)
            return {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(threads)}
        names = [gpu.name for gpu in self._group_gpus] if self._group_gpus else gpu_names(self.device, shards)
        return {"CUDA_VISIBLE_DEVICES": ",".join(names)}

    def _fullest_gpu(self) -> Gpu | None:
        """Return the GPU whose free memory limits the engine, or None on a CPU."""
        if self._group_gpus:
            return min(self._group_gpus, key=lambda gpu: gpu.free)
        return Gpu.measure(self.device)


def _scored_prefixes(inputs: Iterable[Tokens]) -> Iterator[Sequence[int]]:
    """Yield each input up to each of its scored positions, because vLLM returns only the last hidden state.

    With the prefix cache, each further position recomputes at most one cache block.
    """
    for tokens in inputs:
        for position in tokens.positions:
            yield tokens.ids[: position + 1]


def _as_vllm_prompts(prompts: Sequence[PicturePrompt]) -> list[dict[str, Any]]:
    """Name each picture by its digest, under which vLLM caches its pixels, its embeddings and its keys."""
    pixels = functools.cache(Picture.pixels)  # A pickle holds an object once, however often it is used.
    return [
        {
            "prompt_token_ids": [*prompt.opening.placeholder_ids, *prompt.rest],
            "multi_modal_data": {"image": [pixels(picture) for picture in prompt.opening.pictures]},
            "multi_modal_uuids": {"image": [picture.digest for picture in prompt.opening.pictures]},
            "expected_ids": prompt.ids,
        }
        for prompt in prompts
    ]


def _split_by_pictures(prompts: Sequence[PicturePrompt]) -> Iterator[list[PicturePrompt]]:
    """Yield requests of the sorted prompts. Those with the same pictures stay together."""
    request: list[PicturePrompt] = []
    picture_count = 0
    for opening, alike in groupby(prompts, key=lambda prompt: prompt.opening):
        request += alike
        picture_count += len(opening.pictures)
        if picture_count >= _MAX_REQUEST_PICTURES or len(request) >= _MAX_REQUEST_SEQUENCES:
            yield request
            request = []
            picture_count = 0
    if request:
        yield request


def _split_into_requests(sequences: Iterable[Sequence[int]]) -> Iterator[list[Sequence[int]]]:
    request: list[Sequence[int]] = []
    token_count = 0
    for sequence in sequences:
        request.append(sequence)
        token_count += len(sequence)
        if token_count >= _MAX_REQUEST_TOKENS or len(request) == _MAX_REQUEST_SEQUENCES:
            yield request
            request = []
            token_count = 0
    if request:
        yield request
