"""A reward for the shape of a completion."""

from collections.abc import Sequence

import regex

from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.text import THINK_CLOSE, THINK_OPEN, assistant_turns
from rl_rewards.core.traits import Traits
from rl_rewards.errors import UsageError
from rl_rewards.runtime.loop import in_thread

ANSWER_OPEN, ANSWER_CLOSE = "<answer>", "</answer>"

_PATTERN_SECONDS = 1.0


@settings
class Format(Reward):
    """1.0 for thinking in <think> tags followed by an answer, or for a match of `pattern`; else 0.0.

    `think` defaults to true unless there is a pattern. `answer` demands <answer> tags.
    """

    scope = "sample"
    traits = Traits(parts=())

    pattern: str | None = None
    think: bool | None = None
    answer: bool = False

    def __post_init__(self) -> None:
        if self.think is None:
            self.think = self.pattern is None
        if not (self.pattern or self.think or self.answer):
            raise UsageError("Format has nothing to check: set think, answer or pattern")
        try:
            regex.compile(self.pattern or "")
        except regex.error as error:
            raise UsageError(f"Format: the pattern is not a regular expression: {error}") from None

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        flaws = await in_thread(lambda: [self._flaw(assistant_turns(s.completion) or [""]) for s in samples])
        return [Score(0.0, reason=flaw) if flaw else Score(1.0, reason="well formed") for flaw in flaws]

    def _flaw(self, turns: list[str]) -> str | None:
        """Thinking opens the first turn and may open later ones. The answer ends the last."""
        reply = turns[-1]
        if self.think:
            for number, turn in enumerate(turns):
                if (number == 0 or THINK_OPEN in turn or THINK_CLOSE in turn) and (
                    flaw := _thinking_flaw(turn)
                ):
                    return flaw
            reply = reply.rpartition(THINK_CLOSE)[2]
            if not reply.strip():
                return "no answer after the thinking"
        tagged = self.think and (ANSWER_OPEN in reply or ANSWER_CLOSE in reply)
        if (self.answer or tagged) and (flaw := _answer_flaw(reply)):
            return flaw
        return _pattern_flaw(self.pattern, turns[-1]) if self.pattern else None


def _thinking_flaw(turn: str) -> str | None:
    # The opening tag is optional, because many chat templates put it in the prompt.
    text = turn.lstrip().removeprefix(THINK_OPEN)
    if THINK_OPEN in text:
        return f"{THINK_OPEN} is repeated or does not come first"
    if text.count(THINK_CLOSE) != 1:
        return f"expected one {THINK_CLOSE}, found {text.count(THINK_CLOSE)}"
    return None


def _answer_flaw(reply: str) -> str | None:
    if reply.count(ANSWER_OPEN) != 1 or reply.count(ANSWER_CLOSE) != 1:
        return f"expected one pair of {ANSWER_OPEN} tags"
    answer, closed, rest = reply.partition(ANSWER_OPEN)[2].partition(ANSWER_CLOSE)
    if not closed or not answer.strip():
        return f"nothing between the {ANSWER_OPEN} tags"
    return f"text after {ANSWER_CLOSE}" if rest.strip() else None


def _pattern_flaw(pattern: str, text: str) -> str | None:
    # `regex` rather than `re`, for its time limit: a completion can make a pattern backtrack for ever.
    try:
        found = regex.search(pattern, text, regex.DOTALL, timeout=_PATTERN_SECONDS, concurrent=True)
    except TimeoutError:
        return f"the pattern did not match within {_PATTERN_SECONDS:g} s"
    return None if found else "the pattern does not match"
