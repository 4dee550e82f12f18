"""The one interface: samples in, one score each out."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from pydantic_core import CoreSchema, core_schema
from typing_extensions import Self

from rl_rewards.core import lifetime
from rl_rewards.core.base import BaseReward
from rl_rewards.core.running import score_alone, score_within
from rl_rewards.core.sample import Sample, Text
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.trainer_call import TrainerCalls
from rl_rewards.core.tree import Tree
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.runtime.loop import run_async, run_sync


@settings
class Reward(BaseReward):
    """Subclass it and implement `evaluate`. Rewards in its attributes are its children: await their `ascore`.

    A reward holds only settings until first use. What it loads or connects to belongs in `setup`,
    stored in a `cached_property`: pickling and forking leave those behind.
    """

    def score(self, samples: Iterable[Sample]) -> list[Score]:
        """One score a sample, in order. Safe from any thread; it never talks to other ranks."""
        return run_sync(score_alone(self, _listed(samples)))

    async def ascore(self, samples: Iterable[Sample]) -> list[Score]:
        """As `score`, from any event loop. In its parent's `evaluate`, it is a part of that call."""
        return await run_async(score_within(self, _listed(samples)))

    def __call__(
        self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any
    ) -> list[float | None]:
        """The trainers' call: None where skipped or masked, and `RewardError` if a sample failed."""
        return self._trainer_calls.answer(self, prompts, completions, columns)

    def start(self) -> None:
        """Load models and check settings now rather than at first use."""
        try:
            Tree(self)  # it refuses a tree that cannot work
            lifetime.start(self)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Free processes, connections and GPU memory. Safe to repeat; a later call starts afresh."""
        lifetime.close(self)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> CoreSchema:
        return core_schema.is_instance_schema(cls)

    @cached_property
    def _trainer_calls(self) -> TrainerCalls:
        return TrainerCalls()


def _listed(samples: Iterable[Sample]) -> list[Sample]:
    if isinstance(samples, Sample):
        raise UsageError("pass a list of samples: reward.score([sample])")
    samples = list(samples)
    for sample in samples:
        if not isinstance(sample, Sample):
            raise UsageError(f"expected Sample(prompt, completion, ...), not {excerpt(sample, 80)}")
    return samples
