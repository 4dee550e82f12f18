"""The rows of `rl-rewards check` that test an engine on this machine, for a reward model or a local judge."""

import dataclasses
import gc
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch

from rl_rewards.core.check import Check
from rl_rewards.core.sample import Sample
from rl_rewards.errors import describe
from rl_rewards.models.colocate import ColocatedEngineThread
from rl_rewards.models.engine_reward import LOADING
from rl_rewards.models.engine_thread import EngineThread
from rl_rewards.models.engines.devices import GIB, TOLERANCE, format_gib
from rl_rewards.models.engines.transformers.loading import load_model
from rl_rewards.models.network import Backbone, Classifier, Network, Tokens
from rl_rewards.runtime.loop import run_sync

_MAX_UNRETURNED_BYTES = GIB // 16
_MIN_TIMED_SECONDS = 1.0
_MAX_TIMED_GROUPS = 32
_TEXT = "the sea is wide and we first add two numbers then check each step of a long answer with care"

Rows = list[list[float]]  # Each row holds all of one input's outputs.


class EngineCheck:
    """Runs made-up inputs through a loaded engine.

    `description` names the model in the first row, and `encode` tokenises a sample. If `token_ids` are
    given, the outputs under test are those tokens' log-probabilities rather than a head's outputs.
    """

    def __init__(
        self,
        engine_thread: EngineThread,
        description: str,
        encode: Callable[[Sample], Tokens],
        token_ids: Sequence[int] = (),
    ) -> None:
        assert engine_thread.engine
        self._thread = engine_thread
        self._engine = engine_thread.engine
        # A closed engine forgets these, and the last check needs them.
        self._device = self._engine.device
        self._dtype = self._engine.dtype
        self._description = description
        self._encode = encode
        self._token_ids = list(token_ids)
        self._random = random.Random(0)
        self._inputs = self._make_group(48, (1, 5, 20, 60)) + self._make_group(8, (3, 30))
        self._engine_outputs: Rows | None = None

    def while_loaded(self) -> Iterator[Check]:
        """Yield the checks that use the loaded engine."""
        yield _run_check("model", self._check_model)
        yield _run_check("over-long input", self._check_over_long_input)
        yield _run_check("speed", self._check_speed)
        if isinstance(self._thread, ColocatedEngineThread):
            yield _run_check("colocation", partial(self._check_colocation, self._thread))

    def once_closed(self) -> Iterator[Check]:
        """Yield the check that loads the model again. Close the reward first: two copies may not fit."""
        if self._engine_outputs is not None:
            yield _run_check("plain forward", partial(self._check_plain_forward, self._engine_outputs))

    def _check_model(self, name: str) -> Check:
        # The inputs go in two calls, so that the second finds the group's prompt in the prefix cache.
        self._engine_outputs = run_sync(self._run(self._inputs[:2], self._inputs[2:]))
        device_map = self._thread.options.device_map
        device = f"device_map={device_map}" if device_map else self._device
        dtype = str(self._dtype).removeprefix("torch.")
        placement = f"{self._description} on {self._thread.engine_name}, {device}, {dtype}"
        return Check(name, f"{placement}; attention: {self._engine.attention_path}")

    def _check_over_long_input(self, name: str) -> Check:
        max_length = self._thread.options.max_length
        [long_input] = self._make_group(8, [max_length + 8])
        # A short input goes first, so that vLLM has to split the long one over scheduler steps.
        outputs = run_sync(self._run([self._inputs[0], long_input]))
        length = len(long_input.ids)
        finite = _all_finite(outputs)
        found = f"cut to {length:,} tokens, and scored"
        if not finite:
            found += " as NaN or infinity"
        return Check(name, found, finite and length <= max_length, figures={"tokens": length})

    def _check_speed(self, name: str) -> Check:
        """Double the batch until it runs for long enough to time."""
        groups = 1
        while True:
            inputs = []
            for _ in range(groups):
                inputs += self._make_group(128, range(32, 160, 16))
            started = time.perf_counter()
            run_sync(self._run(inputs))
            seconds = time.perf_counter() - started
            if isinstance(self._thread, ColocatedEngineThread):
                seconds = self._thread.last_stage_seconds["score"]  # This leaves out waking and sleeping.
            if seconds > _MIN_TIMED_SECONDS or groups == _MAX_TIMED_GROUPS:
                break
            groups *= 2
        rate = sum(len(tokens.ids) for tokens in inputs) / seconds
        return Check(name, f"{rate:,.0f} tokens a second, in groups of 8", figures={"tokens_a_second": rate})

    def _check_colocation(self, thread: ColocatedEngineThread, name: str) -> Check:
        before = self._used_gpu_bytes()
        while_awake: list[int] = []
        run_sync(self._run(self._inputs, before_sleep=lambda: while_awake.append(self._used_gpu_bytes())))
        [during] = while_awake
        after = self._used_gpu_bytes()

        wake_seconds = thread.last_stage_seconds["wake"]
        sleep_seconds = thread.last_stage_seconds["sleep"]
        figures = {"wake_seconds": wake_seconds, "sleep_seconds": sleep_seconds}
        found = f"wake {wake_seconds:.2f} s, sleep {sleep_seconds:.2f} s; "
        if self._device.type != "cuda":
            return Check(name, found + "there is no GPU to give back", figures=figures)

        figures |= {"bytes_before": before, "bytes_during": during, "bytes_after": after}
        found += (
            f"GPU memory {format_gib(before)} before, {format_gib(during)} during, {format_gib(after)} after"
        )
        returned = after < during and after <= before + _MAX_UNRETURNED_BYTES
        if not returned:
            found += ". It was not given back, or another process is using this GPU"
        return Check(name, found, returned, figures=figures)

    def _check_plain_forward(self, engine_outputs: Rows, name: str) -> Check:
        reference_outputs = self._reference_outputs()
        if not _all_finite(engine_outputs + reference_outputs):
            return Check(name, "an output is NaN or infinite. Try a dtype with a wider range", False)

        pairs = list(zip(chain(*engine_outputs), chain(*reference_outputs), strict=True))
        difference = max(abs(actual - expected) for actual, expected in pairs)
        largest_output = max(abs(expected) for _, expected in pairs)
        allowed = TOLERANCE[self._dtype] * max(1, largest_output)
        found = f"outputs differ by up to {difference:.2g} from those of one input at a time"
        figures = {"difference": difference, "allowed": allowed}
        if self._thread.engine_name == "vllm" and self._thread.options.engine_args.get("quantization"):
            return Check(name, f"{found}, unquantised", figures=figures)
        return Check(name, f"{found}; {allowed:.2g} is allowed", difference <= allowed, figures=figures)

    def _reference_outputs(self) -> Rows:
        """Load the model again and run one input at a time, with no packing, cache or replaced layers."""
        options = self._thread.options
        if self._thread.engine_name != "transformers":
            device_map = "auto" if options.tensor_parallel_size > 1 else None
            options = dataclasses.replace(options, engine_args={}, device_map=device_map)
        with LOADING:
            network = self._thread.load_network()
            model = load_model(network, options, self._device, self._dtype)
        try:
            with torch.inference_mode():
                return [_plain_forward(model, network, tokens, self._token_ids) for tokens in self._inputs]
        finally:
            del model
            gc.collect()
            torch.cuda.empty_cache()

    async def _run(self, *calls: Sequence[Tokens], before_sleep: Callable[[], None] | None = None) -> Rows:
        """Send each list of inputs to the engine as one call, and return all of their outputs."""
        rows: Rows = []
        async with self._thread.awake():
            for inputs in calls:
                if self._token_ids:
                    prompts = [tokens.ids for tokens in inputs]
                    rows += await self._thread.call("logprobs", prompts, self._token_ids)
                else:
                    for outputs in await self._thread.call("score", inputs):
                        rows.append(list(chain(*outputs)))
            if before_sleep:
                before_sleep()
        return rows

    def _make_group(self, prompt_words: int, completion_words: Sequence[int]) -> list[Tokens]:
        """Return inputs that share one random prompt, with a completion of each given length."""
        prompt = self._random_text(prompt_words)
        return [self._encode(Sample(prompt, self._random_text(words))) for words in completion_words]

    def _random_text(self, words: int) -> str:
        return " ".join(self._random.choices(_TEXT.split(), k=words))

    def _used_gpu_bytes(self) -> int:
        """Ask the driver, so that vLLM's process and torch's cached blocks count too."""
        if self._device.type != "cuda":
            return 0
        free, total = torch.cuda.mem_get_info(self._device)
        return total - free


def _run_check(name: str, check: Callable[[str], Check]) -> Check:
    """Turn an error into a failed row, so that the other checks still run."""
    try:
        return check(name)
    except Exception as error:
        return Check(name, describe(error), False)


def _plain_forward(model: Any, network: Network, tokens: Tokens, token_ids: list[int]) -> list[float]:
    # A model whose first weights are offloaded reports the "meta" device.
    device = "cpu" if model.device.type == "meta" else model.device
    input_ids = torch.tensor([tokens.ids], device=device)
    inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
    if tokens.type_ids:
        inputs["token_type_ids"] = torch.tensor([tokens.type_ids], device=device)

    result = model(**inputs)
    if isinstance(network, Backbone):
        outputs = network.head(result.last_hidden_state[0, list(tokens.positions)])
    elif isinstance(network, Classifier):
        outputs = result.logits
    else:
        outputs = result.logits[0, -1].float().log_softmax(-1)[token_ids]
    return outputs.flatten().tolist()


def _all_finite(rows: Rows) -> bool:
    return all(math.isfinite(value) for value in chain(*rows))
