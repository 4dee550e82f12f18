"""What a wire protocol must say: where to post, what to send, and how to read the reply."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from yarl import URL

from rl_rewards.core.columns import Missing
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.models.families.base import FamilyOptions
from rl_rewards.runtime.http.client import Client, Request
from rl_rewards.runtime.http.faults import Fault


class Protocol(ABC):
    """Built when the reward starts, so its constructor may load a tokenizer."""

    model_settings: ClassVar[Sequence[str]] = ()  # which of `RewardModel`'s settings it takes
    whole_batch: bool | None = False  # whether the server's score for a sample depends on its batch mates
    holds_requests = False  # whether the server answers a request only once others have come

    def __init__(self, options: FamilyOptions) -> None:
        self.options = options  # its `model` is empty if none was named

    @staticmethod
    @abstractmethod
    def base_url(url: URL) -> URL:
        """What a request's route is added to."""

    @abstractmethod
    def encode(self, sample: Sample) -> Any:
        """All that a sample's score depends on, as data that JSON can hold. It may block."""

    @abstractmethod
    def request(self, items: Sequence[Any], missing: Missing) -> Request[list[Score]]:
        """The request for some encoded samples."""

    async def prepare(self, client: Client, began: float) -> None:  # noqa: B027
        """Ask the server whatever is still unknown about it. This comes first in every call."""

    def check_fault(self, fault: Fault) -> None:  # noqa: B027
        """Raise if a fault must end the call, and not only fail its samples."""


def one_each(results: Any, count: int) -> list[Any]:
    if not isinstance(results, list):
        raise ValueError("the scores are not a list")
    if len(results) != count:
        raise ValueError(f"it has {len(results)} scores for {count} samples")
    return results


def number(value: Any) -> Score:
    """NaN, null and the like fail their own sample only."""
    if type(value) in (int, float):
        return Score.of(value)
    return Score.failed(f"the server sent {'null' if value is None else type(value).__name__}, not a number")
