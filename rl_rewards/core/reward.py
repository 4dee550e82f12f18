"""The one interface: samples in, one score each out."""

import asyncio
import atexit
import dataclasses
import os
import re
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from pydantic_core import CoreSchema, core_schema
from typing_extensions import Self

from rl_rewards.core.columns import ColumnReader
from rl_rewards.core.outcomes import Outcome, has_skips, outcome, refuse_partial_skips
from rl_rewards.core.sample import Sample, Text
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.trainer_call import trainer_call
from rl_rewards.errors import FatalError, RewardError, UsageError, describe, excerpt
from rl_rewards.runtime.loop import as_ordinary, cancels_this_task, in_thread, run_async, run_sync
from rl_rewards.runtime.ranks import with_ranks


@settings
class Reward(ABC):
    """Subclass it and implement `evaluate`.

    A reward holds only settings until first use. What it loads or connects to belongs in `setup`,
    stored in a `cached_property`: pickling leaves those behind.
    """

    _: dataclasses.KW_ONLY
    name: str | None = None
    reference_column: str | None = None

    @abstractmethod
    async def evaluate(self, samples: Sequence[Sample]) -> Sequence[Score | float | None]:
        """One result a sample, in order. It runs on a shared event loop, so it must not block."""

    def setup(self) -> None:  # noqa: B027
        """Load and connect, once, before the first `evaluate`. It may block."""

    def teardown(self) -> None:  # noqa: B027
        """Free what `setup` took."""

    def score(self, samples: Iterable[Sample]) -> list[Score]:
        """One score a sample, in order. Safe from any thread; it never talks to other ranks."""
        return run_sync(self._score_locally(_listed(samples)))

    async def ascore(self, samples: Iterable[Sample]) -> list[Score]:
        """As `score`, from any event loop."""
        return await run_async(self._score_locally(_listed(samples)))

    def __call__(
        self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any
    ) -> list[float | None]:
        """The trainers' call: None where skipped or masked, and `RewardError` if a sample failed."""
        return trainer_call(self, prompts, completions, columns)

    def start(self) -> None:
        """Load models and check settings now rather than at first use."""
        try:
            for child in self._children.values():
                child.start()
            self._set_up_once()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Free processes, connections and GPU memory. Safe to repeat; a later call starts afresh."""
        with ExitStack() as closing:  # one that raises does not leave the others open
            for child in self._children.values():
                closing.callback(child.close)
            if _live.pop(id(self), None) is not None:
                self.teardown()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def __name__(self) -> str:
        class_name: Any = type(self).__name__  # mypy takes this for the property being defined
        return self.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", class_name).lower()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.__name__!r}>"  # no settings: a URL can hold a secret

    def __getstate__(self) -> dict[str, Any]:
        cls = type(self)
        return {k: v for k, v in vars(self).items() if not isinstance(getattr(cls, k, None), cached_property)}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> CoreSchema:
        return core_schema.is_instance_schema(cls)

    # The rest is shared within the package and is not public.

    @property
    def _children(self) -> Mapping[str, "Reward"]:
        """The rewards inside, by their names in `Score.parts`; "" for one whose score is passed on."""
        return {}

    @property
    def _needs_reference(self) -> bool:
        """Whether its samples must come with a reference."""
        return any(c._needs_reference and not c.reference_column for c in self._children.values())

    @property
    def _needs_prompt(self) -> bool:
        return any(child._needs_prompt for child in self._children.values())

    @property
    def _needs_groups(self) -> bool:
        """Whether a sample's score depends on the rest of the batch."""
        return any(child._needs_groups for child in self._children.values())

    @property
    def _takes_turns(self) -> bool:
        """Whether it talks to other ranks or borrows the GPU. It is then run even with no samples."""
        return any(child._takes_turns for child in self._children.values())

    @property
    def _group_size(self) -> int | None:
        return next((child._group_size for child in self._children.values() if child._group_size), None)

    @property
    def _route_columns(self) -> list[str]:
        return [column for child in self._children.values() for column in child._route_columns]

    def _walk(self) -> Iterator["Reward"]:
        yield self
        for child in self._children.values():
            yield from child._walk()

    def _part_paths(self) -> Iterator[str]:
        """The paths that `walk_parts` can give for this tree, known before any scoring."""
        for name, child in self._children.items():
            if name:
                yield name
            yield from (f"{name}/{path}" if name else path for path in child._part_paths())

    def _column_reader(self) -> ColumnReader:
        named = dict.fromkeys(node.reference_column for node in self._walk() if node.reference_column)
        required = self._needs_reference and not self.reference_column
        return ColumnReader(tuple(named), required, self._route_columns)

    def _outcomes(self, samples: Sequence[Sample], scores: Sequence[Score]) -> list[Outcome]:
        columns = self._route_columns
        return [outcome(sample, score, columns) for sample, score in zip(samples, scores, strict=True)]

    async def _run(self, samples: Sequence[Sample]) -> list[Score]:
        """`evaluate`, guarded. This is how one reward calls another."""
        if not samples and not self._takes_turns:
            return []
        if id(self) not in _live:
            await in_thread(self._set_up_once)
        if column := self.reference_column:
            samples = [dataclasses.replace(s, reference=s.info.get(column, s.reference)) for s in samples]
        try:
            return self._as_scores(await self.evaluate(samples), len(samples))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, FatalError) or cancels_this_task(error):
                raise
            return [Score.failed(as_ordinary(error))] * len(samples)

    def _as_scores(self, results: Any, count: int) -> list[Score]:
        if isinstance(results, Mapping | set) or not isinstance(results, Iterable):
            raise RewardError(f"'{self.__name__}' returned {excerpt(results, 80)}, not a list of scores")
        if len(scores := [Score.of(result) for result in results]) != count:
            raise RewardError(f"'{self.__name__}' returned {len(scores)} scores for {count} samples")
        return scores

    async def _score_locally(self, samples: Sequence[Sample]) -> list[Score]:
        async with with_ranks(join=False):
            scores = await self._run(samples)
        if any(map(has_skips, scores)):
            refuse_partial_skips(self.__name__, self._outcomes(samples, scores))
        return scores

    def _set_up_once(self) -> None:
        with self._setup_lock:
            if id(self) in _live:
                return
            try:
                self.setup()
            except FatalError:
                raise
            except Exception as error:
                raise FatalError(f"'{self.__name__}' could not start: {describe(error)}") from error
            _live[id(self)] = self

    @cached_property
    def _setup_lock(self) -> threading.Lock:
        return vars(self).setdefault("_setup_lock", threading.Lock())  # racing threads get the same one


def _listed(samples: Iterable[Sample]) -> list[Sample]:
    if isinstance(samples, Sample):
        raise UsageError("pass a list of samples: reward.score([sample])")
    samples = list(samples)
    for sample in samples:
        if not isinstance(sample, Sample):
            raise UsageError(f"expected Sample(prompt, completion, ...), not {excerpt(sample, 80)}")
    return samples


# The rewards that are set up. By id, since a user's subclass need not be hashable.
_live: weakref.WeakValueDictionary[int, Reward] = weakref.WeakValueDictionary()


@atexit.register
def close_all() -> None:
    with ExitStack() as closing:
        for reward in list(_live.values()):
            closing.callback(reward.close)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_live.clear)  # a child must not close what its parent owns
