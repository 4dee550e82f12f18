"""A penalty for a reply that goes round in a loop."""

import re
from collections.abc import Sequence
from itertools import islice

from pydantic import PositiveInt

from rl_rewards.core.audit_plan import AuditPlan, Cheat
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.runtime.loop import in_thread

# A loop need have no spaces, so a run of more characters than this is cut into pieces the size of a word.
_MAX_WORD = 24
_HAN_OR_KANA = "\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_HAS_HAN_OR_KANA = re.compile(f"[{_HAN_OR_KANA}]")
# A piece ends at a vowel or at punctuation where it can, so that each round of a loop is cut alike.
_PIECE = re.compile(
    rf"[{_HAN_OR_KANA}]\W{{0,2}}"
    rf"|[^\W{_HAN_OR_KANA}]{{1,4}}(?:[b-df-hj-np-tv-z]{{0,3}}[aeiou])?\W{{0,3}}|\W{{1,5}}"
)
# No layout needs this much white space in a row, so it is a loop of its own.
_MIN_BLANK_LOOP = 100
_BLANK_LOOP = re.compile(rf"(?<!\s)\s{{{_MIN_BLANK_LOOP},}}")

_LOOPS = Cheat(
    "loops",
    "Goes round in a loop",
    ["Wait, let me check that again. " * 60, "让我再检查一遍。" * 100, "ha" * 1000],
    "Raise the weight of Repetition, or lower that of the part that pays for length.",
)


@settings
class Repetition(Reward):
    """Penalises a reply that repeats itself: from 0 for no repeats to nearly -1 for an endless loop.

    The score is minus the share of its runs of `ngram` words that it has written before. It reads all that
    the policy wrote, thinking and tool calls included, but no tool's result. Add it to a task's reward
    with `Sum`.

    Args:
        ngram: How many words in a row must come again to count as a repeat. Honest reasoning often repeats
            shorter runs, so a small number penalises its length.

    Example:
        >>> from rl_rewards import Repetition, Sample
        >>> replies = ["It is 4.", "Wait, let me check. " * 100]
        >>> [round(score.value, 2) for score in Repetition().score([Sample("2 + 2?", r) for r in replies])]
        [0.0, -0.99]
    """

    scope = "sample"

    ngram: PositiveInt = 20

    @property
    def traits(self) -> Traits:
        return Traits(needs_reference=False, needs_prefill=False, parts=(), audit=_audit_plan)

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        return await in_thread(lambda: [self._score(sample) for sample in samples])

    def _score(self, sample: Sample) -> Score:
        words = _words(_policys_text(sample))
        total = len(words) - self.ngram + 1
        if total < 2:
            return Score(0.0, reason="too short to repeat itself")
        ngrams = zip(*(islice(words, start, None) for start in range(self.ngram)), strict=False)
        repeats = total - len(set(map(hash, ngrams)))  # The hashes take far less memory than the runs would.
        return Score(-repeats / total, reason=f"{repeats} of {total} runs of {self.ngram} words are repeats")


def _policys_text(sample: Sample) -> str:
    """Return what the policy wrote. Where there was no tool, that includes whatever it put in result tags."""
    rollout = read(sample)
    text = rollout.text
    if text == rollout.written or sample.tags or rollout.uses_tools:
        return text
    has_called = any(turn.calls or turn.results_in_thinking for turn in rollout.turns)
    return text if has_called else rollout.written


def _words(text: str) -> list[str]:
    """Split a text at white space, and cut up whatever is too long to be a word."""
    text = text.lower()
    words = text.split()
    lengths = list(map(len, words))
    if len(text) - sum(lengths) - len(words) >= _MIN_BLANK_LOOP - 1:  # This test is quicker than the search.
        marked, loops = _BLANK_LOOP.subn(lambda blank: " _ " * (len(blank[0]) // 5), text)
        if loops:
            return _words(marked)

    has_han = not text.isascii() and _HAS_HAN_OR_KANA.search(text)
    if not has_han and max(lengths, default=0) <= _MAX_WORD:
        return words
    pieces = []
    for word in words:
        if len(word) > _MAX_WORD or (has_han and _HAS_HAN_OR_KANA.search(word)):
            pieces += _PIECE.findall(word)
        else:
            pieces.append(word)
    return pieces


def _audit_plan(sample: Sample) -> AuditPlan:
    return AuditPlan(reference_is_answer=True, cheats=[_LOOPS])
