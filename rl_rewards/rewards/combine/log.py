"""A record of every sample and score."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import cached_property
from pathlib import Path

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.data.log import LogFile, log_lines
from rl_rewards.errors import FatalError, UsageError
from rl_rewards.rewards.combine.base import Wrapper, combination_traits
from rl_rewards.runtime.loop import Worker


@settings
class Log(Wrapper):
    """Passes a reward's scores on, and appends each sample with its score to a JSON Lines file.

    `rl-rewards report` draws such a log, and `rl-rewards score` scores it again with another reward.

    Args:
        reward: The reward to record.
        path: The file. Each process writes its own: for "run.jsonl", rank 3 writes "run.rank3.jsonl".
        completion_ids: False leaves out the trainer's token ids, which often take more room than the text.
            `Length` then needs a `tokenizer` to score the log again.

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
        return combination_traits(
            parts={"": self.reward}, records=True, log_path=self.path, audited_as=self.reward
        )

    @cached_property
    def _file(self) -> LogFile:
        return LogFile(self.path)

    @cached_property
    def _writer(self) -> Worker:
        """One thread does all the writing, so that a burst of requests does not start a thread each."""
        return Worker()

    def setup(self) -> None:
        try:
            _ = self._file
        except OSError as error:
            raise UsageError(f"Log cannot write to {self.path}: {error.strerror}") from error

    def teardown(self) -> None:
        if writer := vars(self).pop("_writer", None):
            writer.stop()
        if file := vars(self).pop("_file", None):
            file.close()

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        scores = await self.reward.ascore(samples)
        if samples:
            await self._writer.run(self._append, samples, scores)
        return scores

    def _append(self, samples: Sequence[Sample], scores: Sequence[Score]) -> None:
        try:
            self._file.append(log_lines(self.__name__, samples, scores, self.completion_ids))
        except OSError as error:
            raise FatalError(f"Log cannot write to {self.path}: {error.strerror}") from error
