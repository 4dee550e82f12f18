"""Proving an engine on this machine, for a reward model and a local judge alike."""

import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch

from rl_rewards.core.check import Check
from rl_rewards.core.sample import Sample
from rl_rewards.errors import describe
from rl_rewards.models.check.plain import plain_outputs
from rl_rewards.models.colocate import ColocatedHost
from rl_rewards.models.colocate.gpu import GIB, gibibytes
from rl_rewards.models.host import Host
from rl_rewards.models.network import Tokens
from rl_rewards.runtime.loop import run_sync
from rl_rewards.runtime.process import fork_safe

# Of the largest output, or of 1. Half precision rounds differently from one kernel to another.
_TOLERANCE = {torch.float32: 0.001, torch.float16: 0.02, torch.bfloat16: 0.08}
_MEMORY_SLACK = GIB // 16
_TIMED_SECONDS, _MAX_TIMED_GROUPS = 1.0, 32
_TEXT = "the sea is wide and we first add two numbers then check each step of a long answer with care"

Rows = list[list[float]]  # one for each input


@fork_safe
class EngineCheck:
    """`encode` gives a sample's tokens. With `token_ids`, the outputs are their log-probabilities."""

    def __init__(
        self, host: Host, kind: str, encode: Callable[[Sample], Tokens], token_ids: Sequence[int] = ()
    ) -> None:
        assert host.engine
        self._host, self._kind, self._encode, self._token_ids = host, kind, encode, list(token_ids)
        self._engine, self._device, self._dtype = host.engine, host.engine.device, host.engine.dtype
        self._random = random.Random(0)
        self._inputs = [*self._group(48, (1, 5, 20, 60)), *self._group(8, (3, 30))]

    def while_loaded(self) -> Iterator[Check]:
        yield _guarded("model", self._model)
        yield _guarded("over-long input", self._over_long)
        yield _guarded("speed", self._speed)
        if isinstance(host := self._host, ColocatedHost):
            yield _guarded("colocation", lambda name: self._colocation(name, host))

    def once_closed(self) -> Iterator[Check]:
        """It loads the model again, and two copies may not fit."""
        if "_fast" in vars(self):
            yield _guarded("plain forward", self._agreement)

    @cached_property
    def _fast(self) -> Rows:
        """The second call finds the group's prompt in the cache."""
        return run_sync(self._run(self._inputs[:2], self._inputs[2:]))

    def _model(self, name: str) -> Check:
        _ = self._fast
        host, dtype = self._host, str(self._dtype).removeprefix("torch.")
        device = host.options.device_map and f"device_map={host.options.device_map}"
        place = f"{self._kind} on {host.engine_name}, {device or self._device}, {dtype}"
        return Check(name, f"{place}; attention: {self._engine.attention_path}")

    def _over_long(self, name: str) -> Check:
        """Behind a short one, so that it is split over steps."""
        limit = self._host.options.max_length
        long = self._group(8, (limit + 8,))
        outputs = run_sync(self._run([*self._inputs[:1], *long]))
        length, finite = len(long[0].ids), _finite(outputs)
        found = f"cut to {length:,} tokens, and scored" + ("" if finite else " as NaN or infinity")
        return Check(name, found, finite and length <= limit, figures={"tokens": length})

    def _speed(self, name: str) -> Check:
        groups = 1
        while True:
            inputs = [tokens for _ in range(groups) for tokens in self._group(128, range(32, 160, 16))]
            began = time.perf_counter()
            run_sync(self._run(inputs))
            seconds = time.perf_counter() - began
            if isinstance(self._host, ColocatedHost):
                seconds = self._host.last_seconds["score"]
            if seconds > _TIMED_SECONDS or groups == _MAX_TIMED_GROUPS:
                break
            groups *= 2
        rate = sum(len(tokens.ids) for tokens in inputs) / seconds
        return Check(name, f"{rate:,.0f} tokens a second, in groups of 8", figures={"tokens_a_second": rate})

    def _colocation(self, name: str, host: ColocatedHost) -> Check:
        used = [self._used_memory()]
        run_sync(self._run(self._inputs, while_awake=lambda: used.append(self._used_memory())))
        before, during, after = *used, self._used_memory()
        figures = {f"{stage}_seconds": host.last_seconds[stage] for stage in ("wake", "sleep")}
        found = "wake {:.2f} s, sleep {:.2f} s; ".format(*figures.values())
        if self._device.type != "cuda":
            return Check(name, found + "there is no GPU to give back", figures=figures)
        found += (
            f"GPU memory {gibibytes(before)} before, {gibibytes(during)} during, {gibibytes(after)} after"
        )
        figures |= {"bytes_before": before, "bytes_during": during, "bytes_after": after}
        returned = after < during and after <= before + _MEMORY_SLACK
        advice = "" if returned else ". It was not given back, or another process is using this GPU"
        return Check(name, found + advice, returned, figures=figures)

    def _agreement(self, name: str) -> Check:
        host = self._host
        plain = plain_outputs(host, self._device, self._dtype, self._inputs, self._token_ids)
        if not _finite([*self._fast, *plain]):
            return Check(name, "an output is NaN or infinite. Try a dtype with a wider range", False)
        pairs = list(zip(itertools.chain(*self._fast), itertools.chain(*plain), strict=True))
        difference = max(abs(ours - theirs) for ours, theirs in pairs)
        allowed = _TOLERANCE[self._dtype] * max(1, *(abs(theirs) for _, theirs in pairs))
        found = f"outputs differ by up to {difference:.2g} from those of one input at a time"
        figures = {"difference": difference, "allowed": allowed}
        if host.engine_name == "vllm" and host.options.engine_args.get("quantization"):
            return Check(name, f"{found}, unquantised", figures=figures)
        return Check(name, f"{found}; {allowed:.2g} is allowed", difference <= allowed, figures=figures)

    async def _run(self, *calls: Sequence[Tokens], while_awake: Callable[[], None] = lambda: None) -> Rows:
        host, rows = self._host, []
        async with host.awake():
            for inputs in calls:
                if self._token_ids:
                    rows += await host.call("logprobs", [tokens.ids for tokens in inputs], self._token_ids)
                else:
                    rows += [[*itertools.chain(*outputs)] for outputs in await host.call("score", inputs)]
            while_awake()
        return rows

    def _group(self, prompt_words: int, completion_words: Sequence[int]) -> list[Tokens]:
        prompt = self._text(prompt_words)
        return [self._encode(Sample(prompt, self._text(words))) for words in completion_words]

    def _text(self, words: int) -> str:
        return " ".join(self._random.choices(_TEXT.split(), k=words))

    def _used_memory(self) -> int:
        """As the driver sees it, so vLLM's process and torch's cached blocks count."""
        free, total = torch.cuda.mem_get_info(self._device) if self._device.type == "cuda" else (0, 0)
        return total - free


def _guarded(name: str, row: Callable[[str], Check]) -> Check:
    """One row's error does not hide the others."""
    try:
        return row(name)
    except Exception as error:
        return Check(name, describe(error), False)


def _finite(rows: Rows) -> bool:
    return all(map(math.isfinite, itertools.chain(*rows)))
