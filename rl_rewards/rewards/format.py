"""A reward for the shape of a completion."""

from collections.abc import Sequence
from functools import cached_property

import regex

from rl_rewards.chat.rollout import Rollout, Turn
from rl_rewards.chat.thinking import THINK, formats_in, opening
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import UsageError
from rl_rewards.rewards.pattern import MAX_CPU_SECONDS, Pattern
from rl_rewards.runtime.loop import in_thread

ANSWER_OPEN, ANSWER_CLOSE = "<answer>", "</answer>"


@settings
class Format(Reward):
    """Checks the shape of a reply: 1.0 if it is well formed, else 0.0, with the flaw as the reason.

    By default a reply must think once, as in `<think>...</think>`, and then answer. The opening tag may be
    missing, since many chat templates write it. What the answer says is not checked.

    Args:
        pattern: A regular expression that must match somewhere in the policy's last turn.
        think: Demand thinking before the answer. It is true unless there is a `pattern`.
        answer: Demand that the reply ends with one pair of `<answer>` tags.

    Example:
        >>> from rl_rewards import Format, Sample
        >>> replies = ["<think>3 + 4 = 7</think>It is 7.", "<think>3 + 4 = 7</think>"]
        >>> scores = Format().score([Sample("What is 3 + 4?", reply) for reply in replies])
        >>> [(score.value, score.reason) for score in scores]
        [(1.0, 'well formed'), (0.0, 'no answer after the thinking')]
    """

    scope = "sample"
    traits = Traits(needs_reference=False, parts=())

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

    @cached_property
    def _pattern(self) -> Pattern:
        return Pattern(self.pattern or "")

    def setup(self) -> None:
        if self.pattern:
            _ = self._pattern

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        flaws = await in_thread(lambda: [self._flaw(read(sample)) for sample in samples])
        scores = {flaw: Score(0.0 if flaw else 1.0, reason=flaw or "well formed") for flaw in set(flaws)}
        return [scores[flaw] for flaw in flaws]

    def _flaw(self, rollout: Rollout) -> str | None:
        """Thinking opens the first turn and may open later ones. The answer ends the last."""
        turns, results = rollout.turns, rollout.flat_results
        last = turns[-1]
        # The policy may have made a tool's result up, so one must not hide what would otherwise be a flaw.
        hidden, trailing = (" ".join(results), "".join(rollout.trailing_results)) if results else ("", "")
        if self.think:
            for number, turn in enumerate(turns):
                if (turn.thinks or not number) and (flaw := _thinking_flaw(turn)):
                    return flaw
            if hidden and formats_in(hidden):
                return "thinking tags in a tool's result"
        if (self.think or self.answer) and not last.reply:
            return "no answer after the thinking" if last.thinks else "no answer"
        if self.answer or (self.think and _has_answer_tag(last.reply + hidden)):
            if _has_answer_tag(hidden):
                return f"{ANSWER_OPEN} tags in a tool's result"
            if flaw := _answer_flaw((last.reply if self.think else last.tagged) + trailing):
                return flaw
        if not self.pattern:
            return None
        prefills = dict.fromkeys(("", "" if turns[1:] else rollout.prefill or ""))
        flaws = [_pattern_flaw(self._pattern, prefill + last.text, trailing) for prefill in prefills]
        return flaws[0] if all(flaws) else None


def _thinking_flaw(turn: Turn) -> str | None:
    if not turn.thinks:
        return f"expected one {THINK.close}, found 0"
    # The opening tag is optional, because many chat templates put it in the prompt.
    form = opening(turn.tagged) or formats_in(turn.tagged)[0]
    thought, closed, rest = turn.tagged.lstrip().removeprefix(form.open).partition(form.close)
    if form.open in thought or form.open in rest:
        return f"{form.open} is repeated or does not come first"
    if not closed or form.close in rest:
        return f"expected one {form.close}, found {turn.tagged.count(form.close)}"
    return "thinking tags after the thinking" if formats_in(rest) else None


def _has_answer_tag(text: str) -> bool:
    return ANSWER_OPEN in text or ANSWER_CLOSE in text


def _answer_flaw(reply: str) -> str | None:
    if reply.count(ANSWER_OPEN) != 1 or reply.count(ANSWER_CLOSE) != 1:
        return f"expected one pair of {ANSWER_OPEN} tags"
    answer, closed, rest = reply.partition(ANSWER_OPEN)[2].partition(ANSWER_CLOSE)
    if not closed or not answer.strip():
        return f"nothing between the {ANSWER_OPEN} tags"
    return f"text after {ANSWER_CLOSE}" if rest.strip() else None


def _pattern_flaw(pattern: Pattern, turn: str, trailing: str) -> str | None:
    try:
        found = pattern.found_in(turn) and (not trailing or pattern.found_in(turn + trailing))
    except TimeoutError:
        return f"the pattern did not match within {MAX_CPU_SECONDS:g} s"
    return None if found else "the pattern does not match"
