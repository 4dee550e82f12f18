"""Running one pack as several lanes of rows on a CPU, each on cores of its own.

torch shares every operation among the cores, and most of ours are too small for that to pay. A lane takes
its rows through the whole model, and meets the others once a layer, to pool their keys and values.
"""

import threading
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from rl_rewards.models.engines.transformers.forward_pass import Exchange
from rl_rewards.models.engines.transformers.pack import Pack
from rl_rewards.runtime.loop import Worker, run_sync, together

_MAX_LANES = 4  # they take turns at Python's interpreter lock
_MIN_ROWS = 128  # each lane reads all the weights, which must be worth it
_KEYS_PER_WIDTH = 3  # a row's attention costs as much as the rest when it sees this many times the width


class Lanes:
    """Made on the engine's thread, whose cores it shares out."""

    def __init__(self, width: int) -> None:
        cores = torch.get_num_threads()
        count = max(n for n in range(1, _MAX_LANES + 1) if cores % n == 0)
        self._keys_per_row = _KEYS_PER_WIDTH * width
        self._workers = [Worker() for _ in range(count)] if count > 1 else []
        run_sync(together(worker.run(_use_cores, cores // count) for worker in self._workers))
        torch.set_num_threads(cores)  # the last setting is also the default for the process's new threads

    def suit(self, pack: Pack) -> bool:
        return bool(self._workers) and len(pack.ids) >= _MIN_ROWS * len(self._workers)

    def run(self, forward: Callable[[slice, Exchange], Tensor], pack: Pack, exchange: Exchange) -> Tensor:
        """The same as `forward` on all the rows."""
        meeting = _Meeting(len(self._workers), exchange)

        def run_lane(lane: int, rows: slice) -> Tensor | BaseException:
            try:
                with torch.inference_mode():
                    return forward(rows, meeting.exchange_for(lane))
            except BaseException as error:
                meeting.cancel()
                return error  # raised only when no lane is using the model any more

        jobs = (self._workers[lane].run(run_lane, lane, rows) for lane, rows in enumerate(self._split(pack)))
        results = run_sync(together(jobs))
        if errors := [result for result in results if isinstance(result, BaseException)]:
            raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))  # the cause
        return torch.cat([result for result in results if isinstance(result, Tensor)])

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    def _split(self, pack: Pack) -> list[slice]:
        """Ranges of equal work, none of them empty."""
        rows, lanes = len(pack.ids), np.arange(len(self._workers) + 1)
        work = np.cumsum(self._keys_per_row + pack.depth[:rows])
        edges = np.searchsorted(work, work[-1] * lanes // lanes[-1], side="right")
        edges = np.clip(np.maximum.accumulate(edges - lanes), 0, rows - lanes[-1]) + lanes
        return [slice(start, stop) for start, stop in pairwise(edges.tolist())]


class _Meeting:
    """Each lane brings its rows' keys and values, and leaves with the whole pack's."""

    def __init__(self, lanes: int, exchange: Exchange) -> None:
        self._exchange = exchange
        self._brought: dict[int, tuple[int, Tensor, Tensor]] = {}
        self._all_here = threading.Barrier(lanes, action=self._pool)

    def exchange_for(self, lane: int) -> Exchange:
        def exchange(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            self._brought[lane] = layer, key, value
            self._all_here.wait()
            return self._pooled

        return exchange

    def cancel(self) -> None:
        self._all_here.abort()

    def _pool(self) -> None:
        layers, keys, values = zip(*(self._brought[lane] for lane in sorted(self._brought)), strict=True)
        self._pooled = self._exchange(layers[0], torch.cat(keys), torch.cat(values))


def _use_cores(count: int) -> None:
    torch.get_num_threads()  # a thread's first use of torch applies the default, which would undo ours
    torch.set_num_threads(count)
