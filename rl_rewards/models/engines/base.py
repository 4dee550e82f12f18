"""The interface of an engine, which takes token ids and returns the model's outputs."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rl_rewards.models.network import Network, Outputs, Tokens
from rl_rewards.models.pictures import PromptTokens


@dataclass(frozen=True)
class EngineOptions:
    """The settings of `EngineReward` that an engine reads.

    `max_length` is always resolved to a number here. It bounds every input, generated tokens included.
    """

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
    """Runs a network. The constructor loads it.

    An `EngineThread` creates, uses and closes the engine on one thread. `score` needs a `Backbone` or a
    `Classifier`, and `logprobs` and `generate` need a `LanguageModel`, which must see if a prompt has
    pictures. All three return one result for each input, in order.
    """

    device: Any  # torch.device
    dtype: Any  # torch.dtype

    @abstractmethod
    def __init__(self, network: Network, options: EngineOptions) -> None: ...

    @property
    @abstractmethod
    def attention_path(self) -> str:
        """A few words on how attention has been computed so far."""

    @abstractmethod
    def score(self, inputs: Sequence[Tokens]) -> list[Outputs]:
        """Return the head's raw outputs at each input's scored positions."""

    @abstractmethod
    def logprobs(self, prompts: Sequence[PromptTokens], token_ids: Sequence[int]) -> list[list[float]]:
        """Return the log-probability, over the whole vocabulary, that each of `token_ids` comes next."""

    @abstractmethod
    def generate(
        self, prompts: Sequence[PromptTokens], max_new_tokens: int, stop_ids: Collection[int]
    ) -> list[list[int]]:
        """Return each prompt's greedy continuation, without the prompt and without the stop token."""

    @abstractmethod
    def sleep(self) -> None:
        """Keep the weights in host memory and free the GPU."""

    @abstractmethod
    def wake(self) -> None:
        """Move the weights back to the GPU after `sleep`."""

    @abstractmethod
    def close(self) -> None:
        """Free the engine's memory, threads and processes."""

    def interrupt(self) -> None:  # noqa: B027
        """Make a running call stop soon. Another thread calls this just before `close`."""
