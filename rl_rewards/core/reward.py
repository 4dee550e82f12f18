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
    """The base of every reward: it takes samples and returns one score each.

    Call `score` or `ascore` yourself, or give the reward to a trainer as its reward function. To write your
    own, subclass it and implement `evaluate`; for a single function, `as_reward` is shorter. Rewards kept in
    its attributes are started, closed and audited with it: await their `ascore`.

    Load models and connect in `setup`, and keep the results in a `functools.cached_property`. A pickle or a
    forked process leaves those behind, and loads its own.

    Args:
        name: Its name in metrics and messages. The default comes from its class.
        reference_column: The column that holds the reference, for this reward and those inside it. By default
            it is whichever of `reference`, `solution`, `answer`, `label` and `ground_truth` the data has.
        prefill: The text with which the chat template opens the reply, such as "<think>", for this reward and
            those inside it. It is used where the caller does not show it.

    Attributes:
        scope: What `evaluate` is given. "sample": any samples, so that callers can share a batch. "call", the
            default: what one caller sent. "group": one whole group at a time, gathered from all ranks.
        traits: A `Traits` that tells trainers and the commands what it needs. It is optional.

    Example:
        >>> from rl_rewards import Reward, Sample
        >>> class Brief(Reward):
        ...     scope = "sample"
        ...
        ...     async def evaluate(self, samples):
        ...         return [len(sample.final_text) < 10 for sample in samples]
        >>> Brief().score([Sample("Hi", "Hello")])[0].value
        1.0
        >>> Brief()(prompts=["Hi", "Hi"], completions=["Hello", "Hello to you too"])
        [1.0, 0.0]
    """

    def score(self, samples: Iterable[Sample]) -> list[Score]:
        """One `Score` a sample, in order. A sample that fails gets a failed score, and raises nothing.

        It is safe from any thread, and never waits for a trainer's other ranks.
        """
        return run_sync(score_alone(self, _listed(samples)))

    async def ascore(self, samples: Iterable[Sample]) -> list[Score]:
        """As `score`, from any event loop. A combination awaits it in `evaluate` to call a reward inside."""
        return await run_async(score_within(self, _listed(samples)))

    def __call__(
        self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any
    ) -> list[float | None]:
        """Score a batch, as TRL calls a reward function.

        Args:
            prompts: One for each completion, as a string or as chat messages.
            completions: Each is a string or chat messages.
            **columns: The data set's other columns, each a list with one entry for each completion.

        Returns:
            A number for each completion, or None where it was skipped or masked.

        Raises:
            RewardError: If a sample failed.
        """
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
