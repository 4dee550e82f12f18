"""A reward for ending a reply before the token limit."""

from collections.abc import Sequence

from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import UsageError

CUT_OFF = "the reply was cut off"

_SCORES = {False: Score(1.0, reason="finished"), True: Score(0.0, reason=CUT_OFF)}


@settings
class Finished(Reward):
    """Checks how a reply ended: 1.0 if it ended by itself, and 0.0 if it was cut off at the token limit.

    `Gate(Finished(), reward, otherwise=0)` pays no cut-off reply at all. A sample that does not say how it
    ended is an error.

    Example:
        >>> from rl_rewards import Finished, Sample
        >>> samples = [Sample("Hi", "Hello.", truncated=False), Sample("Hi", "Hel", truncated=True)]
        >>> [score.value for score in Finished().score(samples)]
        [1.0, 0.0]
    """

    scope = "sample"
    traits = Traits(needs_reference=False, needs_prefill=False, parts=())

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        scores = []
        for sample in samples:
            if sample.truncated is None:
                raise UsageError(
                    f"'{self.__name__}' cannot tell whether a reply was cut off, because its source does not "
                    "say. Give each row `truncated` or `finish_reason`, or each Sample `truncated`."
                )
            scores.append(_SCORES[sample.truncated])
        return scores


def is_unfinished(sample: Sample) -> bool:
    """Tell whether a reply was cut off, or never closed its thinking."""
    return bool(sample.truncated) or _is_still_thinking(sample)


def no_answer(sample: Sample, reason: str) -> Score:
    """Return 0 for a reply in which no answer was found. If it is unfinished, the reason says so."""
    if _is_still_thinking(sample):
        reason = f"{CUT_OFF} while thinking" if sample.truncated else "the thinking never closed"
    elif sample.truncated:
        reason = f"{CUT_OFF}: {reason}"
    return Score(0.0, reason=reason)


def _is_still_thinking(sample: Sample) -> bool:
    return read(sample).turns[-1].is_still_thinking
