"""The settings and life cycle that `RewardModel` and the local `Judge` share."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, PositiveInt, StringConstraints

from rl_rewards.core.reward import Reward
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import RewardError, UsageError, suggest
from rl_rewards.models.engine_thread import EngineThread
from rl_rewards.models.engines import ENGINES
from rl_rewards.models.engines.base import EngineOptions
from rl_rewards.models.network import Network
from rl_rewards.runtime.process import ProcessLock

_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

# Importing transformers and building a model both change process-wide state, so only one thread
# may load at a time.
LOADING = ProcessLock()


def one_of(table: Mapping[str, Any]) -> AfterValidator:
    """Return a validator that accepts only the table's keys, and suggests the nearest one otherwise."""

    def check(name: str) -> str:
        if name not in table:
            raise ValueError(f"there is no {name!r}. {suggest(name, table)}")
        return name

    return AfterValidator(check)


def _path_as_string(name: object) -> object:
    return os.fspath(name) if isinstance(name, os.PathLike) else name


def _device_name(device: object) -> str:
    return f"cuda:{device}" if isinstance(device, int) else str(device)


def _dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


ModelName = Annotated[str, StringConstraints(min_length=1), BeforeValidator(_path_as_string)]
EngineName = Annotated[str, one_of(ENGINES)]
Dtype = Annotated[Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(_dtype_name)]
Device = Annotated[str, BeforeValidator(_device_name)]


@settings
class EngineReward(Reward):
    """The base of rewards that run a model on this machine.

    A subclass calls `_start_engine` in `setup`. In `evaluate`, it calls the engine inside
    `async with self._engine_thread.awake()`.
    """

    scope = "sample"

    _: dataclasses.KW_ONLY
    engine: EngineName = "transformers"
    dtype: Dtype = "auto"
    device: Device = "auto"
    colocate: bool = False
    revision: str | None = None
    trust_remote_code: bool = False
    max_length: PositiveInt | None = None
    device_map: str | Mapping[str, int | str] | None = None
    tensor_parallel_size: PositiveInt = 1
    batch_tokens: PositiveInt | None = None
    cache_bytes: ByteSize | None = None
    engine_args: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.engine == "transformers" and self.tensor_parallel_size > 1:
            raise UsageError(
                'tensor_parallel_size needs engine="vllm". With transformers, device_map="auto" spreads '
                "a model over several GPUs"
            )
        if self.device_map is not None and self.engine != "transformers":
            raise UsageError('device_map needs engine="transformers". Set tensor_parallel_size instead')
        if self.device_map is not None and (self.device != "auto" or self.colocate):
            raise UsageError("device_map places the model itself, so leave device and colocate unset")

    def teardown(self) -> None:
        engine_thread = vars(self).pop("_engine_thread", None)
        if engine_thread:
            engine_thread.close()

    @property
    def traits(self) -> Traits:
        return Traits(needs_reference=False, needs_prompt=True, borrows_gpu=self.colocate, parts=())

    @cached_property
    def _engine_thread(self) -> EngineThread:
        # `_start_engine` assigns this attribute, so the body runs only after `teardown` has removed it.
        raise RewardError(f"'{self.__name__}' was closed during the call")

    def _start_engine(self, load_network: Callable[[], Network], max_length: int) -> None:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(EngineOptions)}
        values["max_length"] = max_length

        thread_class = EngineThread
        if self.colocate:
            from rl_rewards.models.colocate import ColocatedEngineThread, SharedEngineThread

            thread_class = SharedEngineThread if self.tensor_parallel_size > 1 else ColocatedEngineThread

        engine_thread = thread_class(self.engine, load_network, EngineOptions(**values))
        try:
            with LOADING:
                engine_thread.start()
        except Exception:
            engine_thread.close()
            raise
        self._engine_thread = engine_thread
