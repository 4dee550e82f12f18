"""A record of every sample and score."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import cached_property
from pathlib import Path

from rl_rewards.core.running import with_other_callers
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.data.log import log_lines
from rl_rewards.data.log_files import LogFile
from rl_rewards.errors import FatalError, UsageError
from rl_rewards.rewards.combine.base import Wrapper
from rl_rewards.runtime.batcher import Deliver
from rl_rewards.runtime.loop import in_thread


@settings
class Log(Wrapper):
    """Passes a reward's scores on, and appends each sample with its score to a JSON Lines file.

    `rl-rewards report` draws such a log, and `rl-rewards score` scores it again with another reward.

    Args:
        reward: The reward to record.
        path: The file. Each process writes its own: for "run.jsonl", rank 3 writes "run.rank3.jsonl".
        completion_ids: False leaves out the trainer's token ids, which often take more room than the text.

    Example:
        >>> import json
        >>> from rl_rewards import Log, Verifier
        >>> with Log(Verifier(), "run.jsonl") as reward:
        ...     reward(prompts=["2 + 2?"], completions=["4"], answer=["4"])
        [1.0]
        >>> with open("run.jsonl") as log:
        ...     [(row["completion"], row["score"]) for row in map(json.loads, log)]
        [('4', 1.0)]
    """

    path: Path
    _: KW_ONLY
    completion_ids: bool = True

    @property
    def traits(self) -> Traits:
        return Traits(parts={"": self.reward}, records=True, audited_as=self.reward)

    @cached_property
    def _file(self) -> LogFile:
        return LogFile(self.path)

    def setup(self) -> None:
        try:
            _ = self._file
        except OSError as error:
            raise UsageError(f"Log cannot write to {self.path}: {error.strerror}") from error

    def teardown(self) -> None:
        if file := vars(self).pop("_file", None):
            file.close()

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        records = list(zip(samples, await self.reward.ascore(samples), strict=True))
        return await with_other_callers(self._record, records) if records else []

    async def _record(self, records: Sequence[tuple[Sample, Score]], _: Deliver[Score]) -> list[Score]:
        samples, scores = zip(*records, strict=True)
        await in_thread(self._append, samples, scores)
        return list(scores)

    def _append(self, samples: Sequence[Sample], scores: Sequence[Score]) -> None:
        try:
            self._file.append(log_lines(self.__name__, samples, scores, self.completion_ids))
        except OSError as error:
            raise FatalError(f"Log cannot write to {self.path}: {error.strerror}") from error
