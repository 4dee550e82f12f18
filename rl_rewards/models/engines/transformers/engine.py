"""The transformers engine, which cuts each call into batches that fit in memory and runs them."""

import gc
import itertools
import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import GenerationConfig

from rl_rewards.errors import RewardError
from rl_rewards.models.engines.base import Engine, EngineOptions
from rl_rewards.models.engines.devices import pick_device, pick_dtype
from rl_rewards.models.engines.transformers.forward_pass import ContextParallel
from rl_rewards.models.engines.transformers.layers import use_onednn
from rl_rewards.models.engines.transformers.loading import load_model
from rl_rewards.models.engines.transformers.offload import WeightOffloader
from rl_rewards.models.engines.transformers.pack import PrefixCache, cache_bytes_per_token
from rl_rewards.models.engines.transformers.pictures import PictureBatch, PictureRunner
from rl_rewards.models.engines.transformers.runners import (
    ClassifierReadout,
    HeadReadout,
    LogitsReadout,
    PackedRunner,
    PaddedBatch,
    PaddedRunner,
    Readout,
    can_pack,
)
from rl_rewards.models.network import Backbone, Classifier, LanguageModel, Network, Outputs, Tokens
from rl_rewards.models.pictures import PicturePrompt, PromptTokens
from rl_rewards.runtime.process import ProcessLock

logger = logging.getLogger(__name__)

T = TypeVar("T")
# Takes the remaining inputs and a token budget, and returns a `Pack`, a `PaddedBatch` or a `PictureBatch`.
NextBatch = Callable[[Iterable[Any], int], Any]

# A CPU is fastest if the activations stay in its caches. A GPU needs enough work to hide kernel launches.
_CPU_BATCH_TOKENS = 2048
_GPU_BATCH_TOKENS = 8192
_CPU_CACHE_BYTES = 2**29
_GPU_CACHE_BYTES = 2**30
_MAX_DEFAULT_CACHE_TOKENS = 32_768  # A small model needs no more cached tokens than a large one.
_GENERATION_BUDGET_FACTOR = 4  # Generating keeps only keys and values, so more tokens fit in a batch.
_BATCHES_TO_RECOVER = 200

_OUT_OF_MEMORY_MESSAGES = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
)

_cudnn_lock = ProcessLock()
_saved_cudnn_settings: list[bool] = []  # This stack has one entry for each running batch.


class TransformersEngine(Engine):
    def __init__(self, network: Network, options: EngineOptions) -> None:
        self.device = pick_device(options.device)
        on_cpu = self.device.type == "cpu"
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # This affects only the engine's thread.
        self.dtype = pick_dtype(options.dtype, self.device, network.config, network.checkpoint)
        load_device = torch.device("cpu") if options.colocate else self.device
        self.model = load_model(network, options, load_device, self.dtype)

        self._interrupted = False
        default_batch_tokens = _CPU_BATCH_TOKENS if on_cpu else _GPU_BATCH_TOKENS
        self._budget = TokenBudget(options.batch_tokens or default_batch_tokens)

        self._readout: Readout
        if isinstance(network, Backbone):
            self._readout = HeadReadout(self.model, network.head)
        elif isinstance(network, Classifier):
            self._readout = ClassifierReadout(self.model)
        else:
            self._readout = LogitsReadout(self.model)

        # Remote code may mishandle padding, so it gets one input at a time.
        is_remote_code = not type(self.model).__module__.startswith("transformers.")
        self._padded_runner = PaddedRunner(self.model.config, self._readout, one_at_a_time=is_remote_code)
        self._runner: Any = self._padded_runner
        self._parallel: ContextParallel | None = None
        self._cache = PrefixCache(0)
        self._wanted_cache_tokens = 0
        self._cache_bytes_per_token = 1
        if can_pack(self.model.config) and not is_remote_code and not isinstance(network, Classifier):
            self._enable_packing(options)

        self._pictures: PictureRunner | None = None
        default_cache_bytes = _CPU_CACHE_BYTES if on_cpu else _GPU_CACHE_BYTES
        self._picture_cache_bytes = (
            default_cache_bytes if options.cache_bytes is None else options.cache_bytes
        )
        if isinstance(network, LanguageModel) and network.sees:
            assert isinstance(self._readout, LogitsReadout)
            pad_id = self._padded_runner.pad_id
            self._pictures = PictureRunner(
                network.checkpoint, self.model, self._readout, pad_id, self._picture_cache_bytes
            )

        self._offloader = WeightOffloader(self.model, self.device) if options.colocate else None

    def _enable_packing(self, options: EngineOptions) -> None:
        on_cpu = self.device.type == "cpu"
        self._cache_bytes_per_token = cache_bytes_per_token(self.model.config, self.dtype)
        if options.cache_bytes is not None:
            self._wanted_cache_tokens = options.cache_bytes // self._cache_bytes_per_token
        else:
            default_bytes = _CPU_CACHE_BYTES if on_cpu else _GPU_CACHE_BYTES
            default_tokens = default_bytes // self._cache_bytes_per_token
            self._wanted_cache_tokens = min(default_tokens, _MAX_DEFAULT_CACHE_TOKENS)
        self._cache = PrefixCache(self._wanted_cache_tokens)

        # These speed-ups need weights that stay in place, and both a device map and colocation move them.
        if on_cpu and not options.device_map and not options.colocate:
            use_onednn(self.model)
            self._parallel = ContextParallel(self.model.config.hidden_size)
        self._runner = PackedRunner(self.model, self._readout, self._cache, self._parallel)

    @property
    def attention_path(self) -> str:
        """The batch layout and the kernels used so far, such as "packed, flash" or "padded, sdpa"."""
        return self._runner.attention_path

    def score(self, inputs: Sequence[Tokens]) -> list[Outputs]:
        return self._forward(inputs, postprocess=lambda outputs: outputs)

    def logprobs(self, prompts: Sequence[PromptTokens], token_ids: Sequence[int]) -> list[list[float]]:
        texts = [prompt for prompt in prompts if not isinstance(prompt, PicturePrompt)]
        inputs = [Tokens.read_at_end(prompt) for prompt in texts]
        outputs = self._forward(inputs, postprocess=lambda logits: logits.log_softmax(-1)[:, token_ids])
        text_rows = [list(row) for [row] in outputs]
        return self._add_picture_results(prompts, text_rows, PictureRunner.logprobs, token_ids)

    def generate(
        self, prompts: Sequence[PromptTokens], max_new_tokens: int, stop_ids: Collection[int]
    ) -> list[list[int]]:
        texts = [prompt for prompt in prompts if not isinstance(prompt, PicturePrompt)]
        continuations = self._generate_from_text(texts, max_new_tokens, stop_ids)
        return self._add_picture_results(
            prompts, continuations, PictureRunner.generate, max_new_tokens, stop_ids
        )

    def _add_picture_results(
        self,
        prompts: Sequence[PromptTokens],
        text_results: list[T],
        method: Callable[..., list[T]],
        *arguments: Any,
    ) -> list[T]:
        """Return a result for every prompt. A method of `PictureRunner` gives those with pictures."""
        with_pictures = {prompt for prompt in prompts if isinstance(prompt, PicturePrompt)}
        if not with_pictures:
            return text_results
        assert self._pictures, "only a model that sees is given pictures"

        def run_batch(batch: PictureBatch, device: torch.device) -> list[T]:
            return method(self._pictures, batch, device, *arguments)

        ordered = sorted(with_pictures, key=PicturePrompt.sort_key)
        batches = self._run_in_batches(ordered, self._pictures.next_batch, run_batch)
        results = dict(zip(ordered, itertools.chain(*batches), strict=True))
        unused = iter(text_results)
        return [results[prompt] if isinstance(prompt, PicturePrompt) else next(unused) for prompt in prompts]

    def _generate_from_text(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, stop_ids: Collection[int]
    ) -> list[list[int]]:
        # Replace the checkpoint's settings, whose repetition penalty would apply even to greedy decoding.
        self.model.generation_config = GenerationConfig(
            max_new_tokens=max_new_tokens,
            eos_token_id=list(stop_ids) or None,
            pad_token_id=self._padded_runner.pad_id,
        )

        def next_batch(remaining: Iterable[Tokens], budget: int) -> PaddedBatch:
            """Take as many prompts as fit together with the tokens that they will generate."""
            max_tokens = _GENERATION_BUDGET_FACTOR * budget
            candidates = self._padded_runner.next_batch(remaining, max_tokens).inputs
            final_width = len(candidates[0].ids) + max_new_tokens
            taken = candidates[: max(1, max_tokens // final_width)]
            return PaddedBatch(taken, cost=len(taken) * final_width // _GENERATION_BUDGET_FACTOR)

        inputs = [Tokens.read_at_end(prompt) for prompt in prompts]
        distinct = self._padded_runner.sort(dict.fromkeys(inputs))
        batches = self._run_in_batches(distinct, next_batch, self._generate_batch)
        generated = dict(zip(distinct, itertools.chain(*batches), strict=True))

        continuations = []
        for tokens in inputs:
            before_stop = itertools.takewhile(lambda token: token not in stop_ids, generated[tokens])
            continuations.append(list(before_stop))
        return continuations

    def wake(self) -> None:
        if self._offloader is None:
            return
        self._offloader.wake()
        wanted_bytes = self._wanted_cache_tokens * self._cache_bytes_per_token
        # The capacity can change here, because `sleep` has emptied the cache.
        self._cache.capacity = self._offloader.limit_cache_bytes(wanted_bytes) // self._cache_bytes_per_token
        if self._pictures:
            self._pictures.cache_bytes = self._offloader.limit_cache_bytes(self._picture_cache_bytes)

    def sleep(self) -> None:
        self._free_memory()
        if self._offloader:
            self._offloader.sleep()

    def interrupt(self) -> None:
        self._interrupted = True

    def close(self) -> None:
        on_gpu = self.device.type == "cuda"
        if self._parallel:
            self._parallel.close()
        vars(self).clear()  # Drop every reference to the model and the cache.
        if on_gpu:
            gc.collect()  # The replaced forward methods put the model in reference cycles.
            torch.cuda.empty_cache()

    def _forward(self, inputs: Sequence[Tokens], postprocess: Callable[[Tensor], Tensor]) -> list[Outputs]:
        """Return each input's outputs. `postprocess` runs on each batch's outputs, on the device."""
        outputs = self._forward_distinct(dict.fromkeys(inputs), self._runner.next_batch, postprocess)

        # A mask does not stop a NaN, so one input that overflows corrupts its whole batch and the cache.
        # Clear the cache, and run each affected input again alone.
        not_finite = [tokens for tokens, rows in outputs.items() if not math.isfinite(sum(map(sum, rows)))]
        if not_finite:
            self._runner.free()
            outputs |= self._forward_distinct(not_finite, self._next_single_input, postprocess)
        return [outputs[tokens] for tokens in inputs]

    def _next_single_input(self, remaining: Iterable[Tokens], budget: int) -> Any:
        return self._runner.next_batch(remaining, 0)

    def _forward_distinct(
        self, inputs: Iterable[Tokens], next_batch: NextBatch, postprocess: Callable[[Tensor], Tensor]
    ) -> dict[Tokens, Outputs]:
        ordered = self._runner.sort(inputs)
        if not ordered:
            return {}

        def run_batch(batch: Any, device: torch.device) -> Tensor:
            return postprocess(self._runner.run(batch, device))

        batches = self._run_in_batches(ordered, next_batch, run_batch)
        # `tolist` is the only wait for the GPU. Until here, each batch was prepared while the last one ran.
        rows = iter(torch.cat(batches).tolist())
        return {tokens: list(itertools.islice(rows, len(tokens.positions))) for tokens in ordered}

    def _generate_batch(self, batch: PaddedBatch, device: torch.device) -> list[list[int]]:
        width = len(batch.inputs[0].ids)
        ids = []
        mask = []
        for tokens in batch.inputs:
            # Generation continues from the last column, so here the padding goes on the left.
            padding = width - len(tokens.ids)
            ids.append([self._padded_runner.pad_id] * padding + list(tokens.ids))
            mask.append([0] * padding + [1] * len(tokens.ids))
        sequences = self.model.generate(
            input_ids=torch.tensor(ids, device=device), attention_mask=torch.tensor(mask, device=device)
        )
        return sequences[:, width:].tolist()

    def _run_in_batches(
        self, inputs: Sequence[Any], next_batch: NextBatch, run_batch: Callable[[Any, torch.device], T]
    ) -> list[T]:
        """Return the result of each batch.

        When memory runs out, the token budget is halved and the inputs are tried again. A single input gets
        one last attempt with a budget of 0, which also bypasses the prefix cache.
        """
        results = []
        done = 0
        is_last_attempt = False
        while done < len(inputs):
            if self._interrupted:
                raise RewardError("the reward was closed during the call")
            remaining = (inputs[index] for index in range(done, len(inputs)))
            batch = next_batch(remaining, 0 if is_last_attempt else self._budget.tokens)
            result = self._try_batch(run_batch, batch)
            if result is not None:
                results.append(result)
                done += len(batch.inputs)
                is_last_attempt = False
                self._budget.record_success()
            elif len(batch.inputs) > 1:
                self._budget.halve(batch.cost)
            elif not is_last_attempt:
                is_last_attempt = True
            else:
                raise RewardError(
                    f"out of memory on one input of {len(batch.inputs[0].ids)} tokens. Lower max_length, or "
                    "free some memory"
                )
        return results

    def _try_batch(self, run_batch: Callable[[Any, torch.device], T], batch: Any) -> T | None:
        """Return the batch's result, or None if memory ran out."""
        input_device = self.model.get_input_embeddings().weight.device
        if input_device.type == "meta":  # A device map has offloaded the embeddings.
            input_device = self.device
        try:
            with torch.inference_mode(), without_cudnn_attention(self.device):
                return run_batch(batch, input_device)
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
                raise
        # This must follow the except block, because the traceback keeps the activations alive inside it.
        self._free_memory()
        return None

    def _free_memory(self) -> None:
        self._runner.free()
        self._readout.free()
        if self._pictures:
            self._pictures.free()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()


class TokenBudget:
    """The most tokens in one batch.

    It halves when memory runs out. It doubles again after a long run of successful batches, so that one
    bad moment does not slow down the rest of the training run.
    """

    def __init__(self, max_tokens: int) -> None:
        self.tokens = max_tokens
        self._max_tokens = max_tokens
        self._successes = 0

    def record_success(self) -> None:
        self._successes += 1
        if self._successes % _BATCHES_TO_RECOVER == 0:
            self.tokens = min(self._max_tokens, 2 * self.tokens)

    def halve(self, failed_tokens: int) -> None:
        self.tokens = max(1, min(self.tokens, failed_tokens) // 2)
        self._successes = 0
        logger.warning(
            "Out of memory with %d tokens in a batch. Going on with %d.", failed_tokens, self.tokens
        )


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)


@contextmanager
def without_cudnn_attention(device: torch.device) -> Iterator[None]:
    """Stop torch from using cuDNN for attention, which it prefers on H100 and later GPUs.

    cuDNN makes a new plan for each shape, and a batch's shape rarely repeats. The setting belongs to the
    whole process, so if engines overlap, the last to finish restores the value that the first one found.
    """
    if device.type == "cpu":
        yield
        return
    with _cudnn_lock:
        _saved_cudnn_settings.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _cudnn_lock:
            torch.backends.cuda.enable_cudnn_sdp(_saved_cudnn_settings.pop())
