"""The state of one forward pass over a pack, and how a pass is split between CPU threads."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_rewards.models.engines.transformers.attention import (
    FlashAttention,
    LayerSpec,
    MaskedAttention,
    ProductAttention,
    SharedPrefixAttention,
    flash_works,
    products_are_faster,
    shared_prefix_groups,
    upload,
)
from rl_rewards.models.engines.transformers.pack import Pack
from rl_rewards.runtime.loop import Worker, run_sync, together

Kernel = FlashAttention | SharedPrefixAttention | ProductAttention | MaskedAttention
# Takes a layer's index and the keys and values of a pass's own rows. Returns those of the whole pack.
GatherKV = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]

_MAX_THREADS = 4  # More threads would mostly wait for Python's interpreter lock.
_MIN_ROWS_PER_THREAD = 128  # Each thread reads all the weights, which fewer rows would not repay.
# A row's attention costs as much as the rest of its layer when it sees this many keys per hidden unit.
_BREAK_EVEN_KEYS_PER_HIDDEN_UNIT = 3


class _ThreadState(threading.local):
    """Holds what the running forward pass needs inside the model.

    transformers has no way to pass arguments to module hooks, to `lm_head` or to GPT-J's attention.
    """

    forward_pass: "ForwardPass | None" = None  # This is set only while a pack is running.
    logit_rows: Tensor | None = None  # A language model computes its logits only at these rows.


this_thread = _ThreadState()


class ForwardPass:
    """Computes attention for a range of a pack's rows. On a GPU, the range is always the whole pack.

    Kernels and their masks are built once, and reused by all the layers.
    """

    def __init__(self, pack: Pack, rows: slice, gather_kv: GatherKV, last_layer: int) -> None:
        self._pack = pack
        self._rows = np.arange(rows.start, rows.stop)
        self._gather_kv = gather_kv
        self._last_layer = last_layer
        self._kernels: dict[tuple[Any, ...], Kernel] = {}

        scored_rows = pack.scored_rows[np.isin(pack.scored_rows, self._rows)] - rows.start
        self.scored_count = len(scored_rows)
        if self.scored_count == 0:
            # A layer cannot run on zero rows, so one row is computed and the caller drops its output.
            scored_rows = np.zeros(1, np.int64)
        self._scored_rows = _DeviceArray(scored_rows)

    @property
    def kernel_names(self) -> set[str]:
        return {kernel.name for kernel in self._kernels.values()}

    def scored_rows(self, device: torch.device) -> Tensor:
        """Return the rows that the head reads, counted from the start of this pass's range."""
        return self._scored_rows.on(device)

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        """Return one layer's attention output. Every tensor has the shape [tokens, heads, head size]."""
        key, value = self._gather_kv(layer, key, value)
        spec = LayerSpec(query.device, query.dtype, query.shape[1], key.shape[1], key.shape[2], bool(window))
        use_flash = not softcap and flash_works(FlashAttention, spec)
        # The last layer's output matters only at the scored rows. The flash kernels cannot skip the others.
        scored_only = layer == self._last_layer and not use_flash

        cache_key = (spec, window, bool(softcap), scored_only)
        if cache_key not in self._kernels:
            if use_flash:
                self._kernels[cache_key] = self._make_flash_kernel(spec, window)
            else:
                self._kernels[cache_key] = self._make_block_kernel(spec, window, softcap, scored_only)
        kernel = self._kernels[cache_key]

        if not scored_only:
            return kernel(query, key, value, scale, softcap)
        rows = self.scored_rows(query.device)
        output = kernel(query[rows], key, value, scale, softcap)
        return query.new_zeros(query.shape).index_copy_(0, rows, output)

    def select_scored_rows(self, states: Tensor) -> Tensor:
        """Reduce hidden states from [1, rows, width] to [1, scored rows, width]."""
        return states.index_select(1, self.scored_rows(states.device))

    def scatter_scored_rows(self, states: Tensor) -> Tensor:
        """Undo `select_scored_rows`, with zeros in the other rows."""
        all_rows = states.new_zeros(1, len(self._rows), states.shape[-1])
        return all_rows.index_copy_(1, self.scored_rows(states.device), states)

    def _make_flash_kernel(self, spec: LayerSpec, window: int | None) -> Kernel:
        if not window and shared_prefix_groups(self._pack) and flash_works(SharedPrefixAttention, spec):
            return SharedPrefixAttention(self._pack, window, spec.device)
        return FlashAttention(self._pack, window, spec.device)

    def _make_block_kernel(
        self, spec: LayerSpec, window: int | None, softcap: float | None, scored_only: bool
    ) -> Kernel:
        rows = self._rows[self._scored_rows.array] if scored_only else self._rows
        if not softcap and products_are_faster(spec.device, spec.dtype):
            return ProductAttention(self._pack, rows, window, spec.device)
        return MaskedAttention(self._pack, rows, window, spec.device)


class CacheGather:
    """A `GatherKV` that appends a pack's cached keys and values, and writes its new ones to the cache.

    Creating it reserves the cache slots, so it must then be called for every layer.
    """

    def __init__(self, pack: Pack) -> None:
        new_slots, new_keys = pack.reserve_cache_slots()
        self._cache = pack.cache
        self._cached_slots = _DeviceArray(pack.cached_slots)
        self._new_slots = _DeviceArray(new_slots)
        self._new_keys = _DeviceArray(new_keys)

    def __call__(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        # Read before writing, because a new token may have been given the slot of one that this pack uses.
        cached_slots = self._cached_slots.on(key.device)
        if len(cached_slots) > 0:
            cached_key, cached_value = self._cache.read(layer, cached_slots)
            key = torch.cat([key, cached_key])
            value = torch.cat([value, cached_value])

        new_slots = self._new_slots.on(key.device)
        if len(new_slots) > 0:
            new_keys = self._new_keys.on(key.device)
            self._cache.write(
                layer, new_slots, key.index_select(0, new_keys), value.index_select(0, new_keys)
            )
        return key, value


class _DeviceArray:
    """An array that is uploaded once to each device that needs it. A device map can use several."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self._copies: dict[torch.device, Tensor] = {}

    def on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = upload(self.array, device)
        return self._copies[device]


class ContextParallel:
    """Splits a pack's rows between CPU threads, each of which has its own share of the cores.

    torch spreads every operation over all the cores, but most operations here are too small for that to pay.
    Instead, each thread takes its rows through the whole model. The threads meet once in each layer, to
    exchange their keys and values.

    Create it on the engine's thread, because it divides that thread's cores.
    """

    def __init__(self, hidden_size: int) -> None:
        cores = torch.get_num_threads()
        thread_count = max(count for count in range(1, _MAX_THREADS + 1) if cores % count == 0)
        self._base_cost_per_row = _BREAK_EVEN_KEYS_PER_HIDDEN_UNIT * hidden_size
        self._workers = [Worker() for _ in range(thread_count)] if thread_count > 1 else []
        run_sync(together(worker.run(_set_thread_cores, cores // thread_count) for worker in self._workers))
        # torch also uses the latest setting as the default for new threads, so restore it.
        torch.set_num_threads(cores)

    def should_split(self, pack: Pack) -> bool:
        return bool(self._workers) and len(pack.ids) >= _MIN_ROWS_PER_THREAD * len(self._workers)

    def run(self, forward: Callable[[slice, GatherKV], Tensor], pack: Pack, gather_kv: GatherKV) -> Tensor:
        """Return what `forward` would return for all of the pack's rows."""
        all_gather = _AllGather(len(self._workers), gather_kv)

        def run_shard(shard: int, rows: slice) -> Tensor | BaseException:
            try:
                with torch.inference_mode():
                    return forward(rows, partial(all_gather.gather, shard))
            except BaseException as error:
                all_gather.abort()
                # The error is returned, and raised below once no thread is using the model any more.
                return error

        shards = enumerate(self._split_rows(pack))
        results = run_sync(together(self._workers[i].run(run_shard, i, rows) for i, rows in shards))

        errors = [result for result in results if isinstance(result, BaseException)]
        if errors:
            # A broken barrier only means that another thread failed first.
            causes = [error for error in errors if not isinstance(error, threading.BrokenBarrierError)]
            raise causes[0] if causes else errors[0]
        return torch.cat(results)

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    def _split_rows(self, pack: Pack) -> list[slice]:
        """Return a range of rows for each thread. The ranges take about equal work, and none is empty."""
        row_count = len(pack.ids)
        shard_count = len(self._workers)
        # A row's cost grows with its position, because it attends to every earlier token.
        cumulative_cost = np.cumsum(self._base_cost_per_row + pack.position_ids[:row_count])

        shards = []
        start = 0
        for number in range(1, shard_count + 1):
            target_cost = cumulative_cost[-1] * number // shard_count
            stop = int(np.searchsorted(cumulative_cost, target_cost, side="right"))
            # Take at least one row, and leave at least one for each later shard.
            stop = max(stop, start + 1)
            stop = min(stop, row_count - (shard_count - number))
            shards.append(slice(start, stop))
            start = stop
        return shards


class _AllGather:
    """Collects each thread's keys and values for a layer, and gives every thread those of the whole pack."""

    def __init__(self, shard_count: int, gather_kv: GatherKV) -> None:
        self._gather_kv = gather_kv
        self._shards: dict[int, tuple[int, Tensor, Tensor]] = {}
        self._barrier = threading.Barrier(shard_count, action=self._combine)

    def gather(self, shard: int, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        self._shards[shard] = layer, key, value
        self._barrier.wait()
        return self._combined

    def abort(self) -> None:
        """Make every thread's current or next `gather` raise `BrokenBarrierError`."""
        self._barrier.abort()

    def _combine(self) -> None:
        """The barrier runs this on one thread, after all have arrived and before any continues."""
        in_order = [self._shards[shard] for shard in sorted(self._shards)]
        layers, keys, values = zip(*in_order, strict=True)
        self._combined = self._gather_kv(layers[0], torch.cat(keys), torch.cat(values))


def _set_thread_cores(count: int) -> None:
    # A thread's first call into torch applies the default setting, so that call has to come first.
    torch.get_num_threads()
    torch.set_num_threads(count)
