"""A reward for the shape of a completion."""

from collections.abc import Sequence
from functools import cached_property

import regex

from rl_rewards.chat.code_blocks import without_code
from rl_rewards.chat.rollout import Rollout
from rl_rewards.chat.thinking import TAG, THINK
from rl_rewards.chat.turns import Turn
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import UsageError
from rl_rewards.rewards.finished import CUT_OFF
from rl_rewards.rewards.pattern import MAX_CPU_SECONDS, Pattern
from rl_rewards.runtime.loop import in_thread

ANSWER_OPEN, ANSWER_CLOSE = "<answer>", "</answer>"
_NO_ANSWER_AFTER_THINKING = "no answer after the thinking"
_NO_THINKING = f"expected one {THINK.close}, found 0"


@settings
class Format(Reward):
    """Checks the shape of a reply: 1.0 if it is well formed, else 0.0, with the flaw as the reason.

    By default a reply must think once, as in `<think>...</think>`, and then answer. The opening tag may be
    missing, since many chat templates write it. What the answer says is not checked. A reply that was
    cut off gets 0.0.

    Args:
        pattern: A regular expression that must match somewhere in the policy's last turn, with or without
            its prefill. In it, `.` also matches a line break.
        think: Demand thinking before the answer. It is true unless there is a `pattern`. Of several turns,
            only the first must think.
        answer: Demand that the reply ends with one pair of `<answer>` tags. With `think` alone the tags
            are optional, but must be well formed.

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
        find_flaw = self._find_flaw if self.pattern else self._find_flaw_in_tags
        flaws = await in_thread(lambda: [CUT_OFF if s.truncated else find_flaw(read(s)) for s in samples])
        # A batch has few distinct verdicts, and a `Score` is slow to build.
        scores = {flaw: Score(0.0 if flaw else 1.0, reason=flaw or "well formed") for flaw in set(flaws)}
        return [scores[flaw] for flaw in flaws]

    def _find_flaw(self, rollout: Rollout) -> str | None:
        """Return the first thing that is wrong with the reply's shape, or None."""
        flaw = self._find_flaw_in_tags(rollout) if self.think or self.answer else None
        if flaw:
            return flaw
        *earlier_turns, last_turn = rollout.turn_texts
        trailing_results = "".join(rollout.trailing_results)
        flaw = _pattern_flaw(self._pattern, last_turn, trailing_results)
        if flaw and rollout.prefill and not earlier_turns:
            # The pattern may have been written to include the prefill.
            return _pattern_flaw(self._pattern, rollout.prefill + last_turn, trailing_results) and flaw
        return flaw

    def _find_flaw_in_tags(self, rollout: Rollout) -> str | None:
        simple = rollout.read_simple() if self.think else None
        if simple is None:
            return self._find_flaw_in_turns(rollout)
        # Most replies are simple, and for those the same checks come down to these few.
        tags, reply = simple
        if THINK.close not in tags:
            return _NO_THINKING
        if not reply:
            return _NO_ANSWER_AFTER_THINKING
        return self._find_flaw_in_answer(reply) if self.answer or _has_answer_tag(reply) else None

    def _find_flaw_in_turns(self, rollout: Rollout) -> str | None:
        turns = rollout.turns
        last = turns[-1]
        # The policy may have made up an inline tool result, so a flaw inside one counts too.
        results = " ".join(rollout.inline_results)

        if self.think:
            # The first turn must think, and later turns may.
            if not turns[0].thinking:
                return _NO_THINKING
            for turn in turns:
                flaw = _thinking_flaw(turn)
                if flaw:
                    return flaw
            if TAG.search(results):
                return "thinking tags in a tool's result"

        if not last.reply:
            return _NO_ANSWER_AFTER_THINKING if last.thinking else "no answer"
        if _has_answer_tag(results):
            return f"{ANSWER_OPEN} tags in a tool's result"
        if not (self.answer or _has_answer_tag(last.reply)):
            return None
        pieces = last.reply_pieces if self.think else last.pieces
        # A tag inside a call's arguments is content.
        reply = "".join([piece.text if piece.kind != "call" else "(a call)" for piece in pieces])
        reply += "".join(rollout.trailing_results)
        return self._find_flaw_in_answer(reply) if self.answer or _has_answer_tag(reply) else None

    def _find_flaw_in_answer(self, reply: str) -> str | None:
        """Answer tags that were not demanded must still be well formed. Those inside code are content."""
        if "`" not in reply and "~" not in reply:
            return _answer_flaw(reply)
        reply = without_code(reply)
        return _answer_flaw(reply) if self.answer or _has_answer_tag(reply) else None


def _thinking_flaw(turn: Turn) -> str | None:
    """Check that a turn's thinking, if it has any, is one block at its start."""
    form, tags = turn.thinking, turn.thinking_tags
    if form is None:
        return None
    # The opening tag is optional, because many chat templates put it in the prompt.
    if tags[0] == form.open and turn.thinks_first:
        tags = tags[1:]
    if form.open in tags:
        return f"{form.open} is repeated or does not come first"
    if tags.count(form.close) != 1:
        return f"expected one {form.close}, found {tags.count(form.close)}"
    if tags[-1] != form.close:
        return "thinking tags after the thinking"
    return None


def _has_answer_tag(text: str) -> bool:
    if text.endswith(ANSWER_CLOSE):
        return True
    # Most other texts have neither tag, which a search for what the two share shows faster.
    if ">" not in text or "answer>" not in text:
        return False
    return ANSWER_OPEN in text or ANSWER_CLOSE in text


def _answer_flaw(reply: str) -> str | None:
    if reply.count(ANSWER_OPEN) != 1 or reply.count(ANSWER_CLOSE) != 1:
        return f"expected one pair of {ANSWER_OPEN} tags"
    _, _, after_opening = reply.rpartition(ANSWER_OPEN)
    answer, closed, rest = after_opening.partition(ANSWER_CLOSE)
    if not closed or not answer.strip():
        return f"nothing between the {ANSWER_OPEN} tags"
    if rest.strip():
        return f"text after {ANSWER_CLOSE}"
    return None


def _pattern_flaw(pattern: Pattern, turn: str, trailing_results: str) -> str | None:
    """Check that the pattern matches the turn, both without and with the results that follow it."""
    try:
        found = pattern.found_in(turn)
        if found and trailing_results:
            found = pattern.found_in(turn + trailing_results)
    except TimeoutError:
        return f"the pattern did not match within {MAX_CPU_SECONDS:g} s"
    return None if found else "the pattern does not match"
