"""The one interface: samples in, one score each out."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY
from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import PlainValidator
from pydantic_core import CoreSchema, core_schema
from typing_extensions import Self

from rl_rewards.chat.tags import TagsSetting, read_tags
from rl_rewards.core import tree
from rl_rewards.core.call import score_batch, score_in_call, start_for
from rl_rewards.core.check import Check
from rl_rewards.core.sample import Sample, Text
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.trl_call import answer_trl
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.runtime.loop import run_async, run_sync
from rl_rewards.runtime.process import fork_safe


def _checked_tags(tags: Any) -> Any:
    read_tags(tags)
    return tags


@fork_safe
@settings
class Reward(ABC):
    """The base of every reward: it takes samples and returns one score each.

    Call `score` or `ascore` yourself, or give the reward to a trainer as its reward function. To write your
    own, subclass it and implement `evaluate`; for a single function, `as_reward` is shorter. Rewards kept in
    its attributes are started, closed and audited with it: await their `ascore`.

    Load models and connect in `setup`, and keep the results in a `functools.cached_property`. A pickle or a
    forked process leaves those behind, and loads its own.

    Args:
        name: The reward's name in metrics and messages. The default comes from its class or function.
        reference_column: The column that holds the reference, for this reward and those inside it. By default
            it is whichever of `reference`, `solution`, `answer`, `label` and `ground_truth` the data has.
            Rewards beside this one read that column too, unless one of them requires its own reference.
        prefill: The text with which the chat template opens the reply, such as "<think>", for this reward and
            those inside it. A prefill that comes with the sample overrides it.
        tags: The policy's own markup, where no known format has it, for this reward and those inside it. The
            keys are "thinking", "call" and "result". A value is a tag's name, such as "search", or a pair of
            opening and closing texts.

    Attributes:
        scope: What `evaluate` is given. "sample": any samples, so that callers can share a batch. "call", the
            default: what one caller sent. "group": one whole group at a time, gathered from all ranks. A
            column that cannot be pickled does not travel between ranks.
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

    _: KW_ONLY
    name: str | None = None
    reference_column: str | None = None
    prefill: str | None = None
    tags: Annotated[TagsSetting | None, PlainValidator(_checked_tags)] = None

    # Each may be a class attribute, an instance attribute or a property. They are read once, at the start.
    scope: ClassVar[Any] = "call"
    traits: ClassVar[Any]

    # A subclass implements the next four methods. Only `evaluate` is required.

    @abstractmethod
    async def evaluate(self, samples: Sequence[Sample]) -> Sequence[Score | float | None]:
        """Return a `Score` or a number for each sample, or None to skip it. An exception fails them all.

        It runs on an event loop that all rewards share, so it must not block.
        """

    def setup(self) -> None:  # noqa: B027
        """Load and connect, once, before the first `evaluate`. It may block."""

    def teardown(self) -> None:  # noqa: B027
        """Free what `setup` took."""

    def self_check(self) -> Iterable[Check]:
        """Yield this reward's rows for `rl-rewards check`. It runs after `setup`, and may block."""
        return ()

    # Callers use the rest.

    def score(self, samples: Iterable[Sample]) -> list[Score]:
        """Return one `Score` a sample, in order. A sample that fails gets a failed score, and raises nothing.

        It is safe from any thread, and never waits for a trainer's other ranks.
        """
        samples = _as_list(samples)
        if not samples:
            return []
        if self._reward_lifetime.root is None:
            start_for(self, samples)
        return run_sync(score_batch(self, samples))

    async def ascore(self, samples: Iterable[Sample]) -> list[Score]:
        """Do as `score` does, from any event loop. A combination awaits it in `evaluate` to call a child."""
        return await run_async(score_in_call(self, _as_list(samples)))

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
        return answer_trl(self, prompts, completions, columns)

    def validate(self) -> None:
        """Raise if this reward and those inside it cannot work together. It loads nothing.

        `start` does this too. A combination can call it when it is built, to refuse a bad child at once.
        """
        tree.build(self)

    def start(self) -> None:
        """Load models and check settings now rather than at the first call."""
        tree.start(self)

    def close(self) -> None:
        """Free processes, connections and GPU memory. It is safe to repeat. A later call starts afresh."""
        tree.close(self)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def __name__(self) -> str:
        class_name: Any = type(self).__name__  # mypy takes this for the property that is being defined.
        return self.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", class_name).lower()

    @cached_property
    def _reward_lifetime(self) -> tree.Lifetime:
        # Two threads that come here at once must get the same one.
        return vars(self).setdefault("_reward_lifetime", tree.Lifetime())

    def __repr__(self) -> str:
        # The settings are left out, because a URL can hold a secret.
        return f"<{type(self).__name__} {self.__name__!r}>"

    def __getstate__(self) -> dict[str, Any]:
        loaded = tree.loaded_attributes(self)
        return {name: value for name, value in vars(self).items() if name not in loaded}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        fork_safe(cls)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> CoreSchema:
        return core_schema.is_instance_schema(cls)


def _as_list(samples: Iterable[Sample]) -> list[Sample]:
    if isinstance(samples, Sample):
        raise UsageError("pass a list of samples: reward.score([sample])")
    samples = list(samples)
    for sample in samples:
        if not isinstance(sample, Sample):
            raise UsageError(f"expected Sample(prompt, completion, ...), not {excerpt(sample, 80)}")
    return samples
