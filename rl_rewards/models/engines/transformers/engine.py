"""The transformers engine: loads the model, cuts the work into batches and runs them."""

import gc
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import GenerationConfig

from rl_rewards.errors import RewardError
from rl_rewards.models.engines.base import Engine, EngineOptions
from rl_rewards.models.engines.devices import pick_device, pick_dtype
from rl_rewards.models.engines.transformers.budget import TokenBudget, is_out_of_memory, too_long
from rl_rewards.models.engines.transformers.cudnn import without_cudnn_attention
from rl_rewards.models.engines.transformers.lanes import Lanes
from rl_rewards.models.engines.transformers.loading import load_model
from rl_rewards.models.engines.transformers.onednn import use_onednn
from rl_rewards.models.engines.transformers.packed import PackedRunner, can_pack
from rl_rewards.models.engines.transformers.padded import Batch, PaddedRunner
from rl_rewards.models.engines.transformers.prefix_cache import PrefixCache, bytes_per_token
from rl_rewards.models.engines.transformers.readout import ClassifierReadout, HeadReadout, LogitsReadout
from rl_rewards.models.network import Backbone, Classifier, Network, Outputs, Tokens

T = TypeVar("T")
Take = Callable[[Iterable[Tokens], int], Any]  # the inputs that are left and a budget -> the next batch

# A CPU wants activations that stay in its caches, and a GPU enough work to hide the launches.
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 2048, 8192
_CPU_CACHE_BYTES, _GPU_CACHE_BYTES = 2**29, 2**30
_MAX_CACHED_TOKENS = 32_768  # by default; a small model needs no more than a large one
_GENERATION_BUDGETS = 4  # generating holds only keys and values, so more tokens fit


class TransformersEngine(Engine):
    def __init__(self, network: Network, options: EngineOptions) -> None:
        self.device = pick_device(options.device)
        on_cpu = self.device.type == "cpu"
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # for this thread
        dtype = self.dtype = pick_dtype(options.dtype, self.device, network.config, network.checkpoint)
        self.model = load_model(
            network, options, torch.device("cpu") if options.colocate else self.device, dtype
        )
        self._interrupted = False
        self._budget = TokenBudget(
            options.batch_tokens or (_CPU_BATCH_TOKENS if on_cpu else _GPU_BATCH_TOKENS)
        )

        self._readout: HeadReadout | ClassifierReadout | LogitsReadout
        if isinstance(network, Backbone):
            self._readout = HeadReadout(self.model, network.head)
        else:
            self._readout = (ClassifierReadout if isinstance(network, Classifier) else LogitsReadout)(
                self.model
            )

        # Nothing is known of how remote code treats padding.
        remote = not type(self.model).__module__.startswith("transformers.")
        self._padded = PaddedRunner(self.model.config, self._readout, one_at_a_time=remote)
        self._runner: Any = self._padded
        self._lanes: Lanes | None = None
        self._cache, self._cache_tokens, self._token_bytes = PrefixCache(0), 0, 1
        if can_pack(self.model.config) and not remote and not isinstance(network, Classifier):
            size = self._token_bytes = bytes_per_token(self.model.config, dtype)
            default = min(_CPU_CACHE_BYTES if on_cpu else _GPU_CACHE_BYTES, _MAX_CACHED_TOKENS * size)
            self._cache_tokens = (default if options.cache_bytes is None else options.cache_bytes) // size
            self._cache = PrefixCache(self._cache_tokens)
            if on_cpu and not options.device_map and not options.colocate:  # those move the weights
                use_onednn(self.model)
                self._lanes = Lanes(self.model.config.hidden_size)
            self._runner = PackedRunner(self.model, self._readout, self._cache, self._lanes)

        self._offload = None
        if options.colocate:
            from rl_rewards.models.engines.transformers.offload import WeightOffloader

            self._offload = WeightOffloader(self.model, self.device)

    @property
    def attention_path(self) -> str:
        """The layout of a batch and the kernels that have run so far: "packed, flash" or "padded, sdpa"."""
        return self._runner.attention_path

    def score(self, inputs: Sequence[Tokens]) -> list[Outputs]:
        return self._read(inputs, lambda outputs: outputs)

    def logprobs(self, prompts: Sequence[Sequence[int]], token_ids: Sequence[int]) -> list[list[float]]:
        inputs = [Tokens.read_at_end(prompt) for prompt in prompts]
        return [
            list(row) for (row,) in self._read(inputs, lambda logits: logits.log_softmax(-1)[:, token_ids])
        ]

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, stop_ids: Collection[int]
    ) -> list[list[int]]:
        # This replaces the checkpoint's settings, whose repetition penalty would apply even when greedy.
        self.model.generation_config = GenerationConfig(
            max_new_tokens=max_new_tokens, eos_token_id=list(stop_ids) or None, pad_token_id=self._padded.pad
        )

        def take(inputs: Iterable[Tokens], budget: int) -> Batch:
            batch = self._padded.take(inputs, _GENERATION_BUDGETS * budget)
            each = len(batch.inputs[0].ids) + max_new_tokens
            fitting = batch.inputs[: max(1, _GENERATION_BUDGETS * budget // each)]
            return Batch(fitting, len(fitting) * each // _GENERATION_BUDGETS)

        inputs = [Tokens.read_at_end(prompt) for prompt in prompts]
        ordered = self._padded.order(dict.fromkeys(inputs))
        rows = itertools.chain.from_iterable(self._in_batches(ordered, take, self._continue))
        written = dict(zip(ordered, rows, strict=True))
        return [list(itertools.takewhile(lambda i: i not in stop_ids, written[tokens])) for tokens in inputs]

    def wake(self) -> None:
        if self._offload:
            self._offload.wake()
            room = self._offload.limit_cache_bytes(self._cache_tokens * self._token_bytes)
            self._cache.capacity = room // self._token_bytes  # sleep has emptied it

    def sleep(self) -> None:
        self._free()
        if self._offload:
            self._offload.sleep()

    def interrupt(self) -> None:
        self._interrupted = True

    def close(self) -> None:
        on_gpu = self.device.type == "cuda"
        if self._lanes:
            self._lanes.close()
        vars(self).clear()
        if on_gpu:
            gc.collect()  # hooks tie the model into cycles
            torch.cuda.empty_cache()

    def _read(self, inputs: Sequence[Tokens], reduce: Callable[[Tensor], Tensor]) -> list[Outputs]:
        def read(distinct: Iterable[Tokens], take: Take) -> dict[Tokens, Outputs]:
            ordered = self._runner.order(distinct)
            batches = self._in_batches(ordered, take, lambda *batch: reduce(self._runner.run(*batch)))
            # The one wait for the GPU. Until here, each batch was prepared while the one before it ran.
            rows = iter(torch.cat(list(batches)).tolist() if ordered else ())
            return {tokens: list(itertools.islice(rows, len(tokens.positions))) for tokens in ordered}

        outputs = read(dict.fromkeys(inputs), self._runner.take)
        # A mask does not stop a NaN, so one input that overflows spoils its batch mates and the cache.
        if spoilt := [tokens for tokens, rows in outputs.items() if not math.isfinite(sum(map(sum, rows)))]:
            self._runner.free()
            outputs |= read(spoilt, lambda rest, _: self._runner.take(rest, 0))
        return [outputs[tokens] for tokens in inputs]

    def _in_batches(
        self,
        inputs: Sequence[Tokens],
        take: Take,
        run: Callable[[Any, torch.device], T],
    ) -> Iterator[T]:
        done, last_resort = 0, False
        while done < len(inputs):
            if self._interrupted:
                raise RewardError("the reward was closed during the call")
            rest = (inputs[i] for i in range(done, len(inputs)))
            batch = take(rest, 0 if last_resort else self._budget.tokens)
            result = self._unless_out_of_memory(run, batch)
            if result is not None:
                yield result
                done, last_resort = done + len(batch.inputs), False
                self._budget.sufficed()
            elif len(batch.inputs) > 1:
                self._budget.halve(batch.cost)
            elif last_resort:
                raise too_long(len(batch.inputs[0].ids))
            else:
                last_resort = True

    def _unless_out_of_memory(self, run: Callable[[Any, torch.device], T], batch: Any) -> T | None:
        device = self.model.get_input_embeddings().weight.device
        try:
            with torch.inference_mode(), without_cudnn_attention(self.device):
                return run(batch, self.device if device.type == "meta" else device)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        self._free()  # only now, when the traceback has let go of the activations
        return None

    def _continue(self, batch: Batch, device: torch.device) -> list[list[int]]:
        width = len(batch.inputs[0].ids)
        rows = [tokens.ids for tokens in batch.inputs]
        ids = torch.tensor(
            [[self._padded.pad] * (width - len(row)) + list(row) for row in rows], device=device
        )
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
        return self.model.generate(input_ids=ids, attention_mask=mask)[:, width:].tolist()

    def _free(self) -> None:
        self._runner.free()
        self._readout.free()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
