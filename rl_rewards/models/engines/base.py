"""What every engine does: token ids in, numbers out."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rl_rewards.models.network import Network, Outputs, Tokens


@dataclass(frozen=True)
class EngineOptions:
    """`max_length` bounds every input, generated tokens included. The rest are `EngineReward`'s settings."""

    max_length: int
    dtype: str = "auto"
    device: str = "auto"
    device_map: str | Mapping[str, int | str] | None = None
    colocate: bool = False
    tensor_parallel_size: int = 1
    batch_tokens: int | None = None
    cache_bytes: int | None = None
    engine_args: Mapping[str, Any] = field(default_factory=dict)


class Engine(ABC):
    """Building one loads the network. It is built, used and closed on one thread, its host's.

    `score` is for a `Backbone` or a `Classifier`; `logprobs` and `generate` are for a `LanguageModel`.
    Each gives one result an input, in order.
    """

    device: Any  # torch's, as is the dtype
    dtype: Any

    @abstractmethod
    def __init__(self, network: Network, options: EngineOptions) -> None: ...

    @property
    @abstractmethod
    def attention_path(self) -> str:
        """How attention has been computed so far, in a few words."""

    @abstractmethod
    def score(self, inputs: Sequence[Tokens]) -> list[Outputs]:
        """The head's raw outputs at each input's positions."""

    @abstractmethod
    def logprobs(self, prompts: Sequence[Sequence[int]], token_ids: Sequence[int]) -> list[list[float]]:
        """The log-probability, over the whole vocabulary, that each of `token_ids` comes next."""

    @abstractmethod
    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, stop_ids: Collection[int]
    ) -> list[list[int]]:
        """Greedy continuations, without the prompt and without the stop token that ended them."""

    @abstractmethod
    def sleep(self) -> None:
        """Keep the weights in host memory and free the GPU."""

    @abstractmethod
    def wake(self) -> None:
        """Undo `sleep`."""

    @abstractmethod
    def close(self) -> None:
        """Free everything."""

    def interrupt(self) -> None:  # noqa: B027
        """Give up the work in hand soon, because `close` is next. Called from another thread."""
