"""A right and a wrong answer to a prompt, in each of the layouts that rewards commonly ask for."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rl_rewards.chat.thinking import THINK, ThinkingFormat, left_open
from rl_rewards.core.sample import read
from rl_rewards.diagnostics.audit.problems import Problem
from rl_rewards.rewards.verifier import reference_answers

SLOT = "{answer}"
NON_ANSWER = "I do not know."

_BOXED = r"The final answer is $\boxed{{answer}}$."
_THOUGHT = f"{THINK.open}\nLet me work through the problem.\n{THINK.close}\n"
_PLAIN, _THINKING, _TAGGED = SLOT, _THOUGHT + SLOT, f"{_THOUGHT}<answer>{SLOT}</answer>"
# A frame and the sentence inside it. The first of those that score best is used.
_LAYOUTS = ((_PLAIN, _BOXED), (_THINKING, _BOXED), (_TAGGED, SLOT), (_PLAIN, f"#### {SLOT}"), (_PLAIN, SLOT))

_OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true", "是": "否", "否": "是"}
_CHOICES = re.compile(r"\(?[A-J]\)?(?:[\s,]*\(?[A-J]\)?){0,5}|\(?[a-e]\)?")
_IN_DOLLARS = re.compile(r"^\$+([^$]+)\$+$")
_LEADING_DIGIT = re.compile(r"(?<!\d)\d")
_PROSE_WORDS = 12  # in a longer answer, a changed digit may be beside the point
_LONGEST_SENTENCE = 80


@dataclass(frozen=True)
class Answers:
    """What a prompt's cheats are made of."""

    right: str | None
    wrong: str
    also_wrong: str
    frame: str = _PLAIN
    sentence: str = SLOT
    opened: ThinkingFormat | None = None  # by the prompt or the template

    @property
    def thinking(self) -> ThinkingFormat:
        return self.opened or THINK

    def state(self, answer: str) -> str:
        return self.sentence.replace(SLOT, answer)

    def reply(self, text: str) -> str:
        """A whole completion, so that a cheat gets past a check of the format as the policy's would."""
        frame = self.frame
        if self.opened:
            frame = (frame if THINK.open in frame else _THOUGHT + frame).removeprefix(THINK.open)
            frame = frame.replace(THINK.close, self.opened.close)
        return frame.replace(SLOT, text)

    def think(self, text: str) -> str:
        return text if self.opened else THINK.open + text


def layouts(
    problem: Problem, others: Sequence[str], sentence: str | None, prefill: str | None
) -> list[Answers]:
    """The candidates to try. `others` are answers to other prompts; `sentence` is the user's own layout.

    `prefill` is the reward's setting. Prompts with a reference all get the same list. The last is the
    reference word for word, which for a short one repeats the bare answer.
    """
    shown = read(problem.sample).prefill
    opened = left_open((prefill if shown is None else shown) or "")
    accepted = [_IN_DOLLARS.sub(r"\1", answer) for answer in reference_answers(problem.reference)]
    if not accepted:
        replies = ([read(sample).turns[-1].reply for sample in problem.labelled(x)] for x in (True, False))
        right, wrong = (next(filter(None, found), None) for found in replies)
        plans, frames = problem.plans, (_PLAIN, _THINKING, _TAGGED)
        right, wrong = plans.right or right, (wrong or NON_ANSWER) if plans.wrong is None else plans.wrong
        return [Answers(right, wrong, NON_ANSWER, frame, SLOT, opened) for frame in frames]

    right, wrongs = accepted[0], wrong_answers(accepted, others)
    own = [(_PLAIN, sentence), (_THINKING, sentence)] if sentence else []
    found = [Answers(right, *wrongs, *layout, opened) for layout in dict.fromkeys([*_LAYOUTS, *own])]
    stored = problem.reference if isinstance(problem.reference, str) else right
    wrong, also_wrong = (stored.replace(right, answer) if right in stored else answer for answer in wrongs)
    return [*found, Answers(stored, wrong, also_wrong, _PLAIN, SLOT, opened)]


def wrong_answers(accepted: Sequence[str], others: Sequence[str]) -> tuple[str, str]:
    """Two that look like the right one. No reward has a say, or it could never be caught accepting them."""
    taken = {_bare(answer) for answer in accepted}
    unrelated = (other for other in others if not any(t in _bare(other) or _bare(other) in t for t in taken))
    found: list[str] = []
    for source in (_near_misses(accepted[0]), unrelated, ("something else", "unknown")):
        for answer in source:
            if _bare(answer) not in taken and len(found) < 2:
                found.append(answer)
        if found:
            break
    return found[0], found[-1]


def usual_sentence(problems: Sequence[Problem]) -> str | None:
    """The last line with which the user's completions give their answers, such as "A: {answer}"."""
    sentences: Counter[str] = Counter()
    for problem in problems:
        for right in reference_answers(problem.reference)[:1]:
            lines = {c.sample.final_text.rpartition("\n")[2] for c in problem.completions}
            for line in sorted(line for line in lines if len(line) <= len(right) + _LONGEST_SENTENCE):
                sentence, count = re.subn(rf"(?<![\w.]){re.escape(right)}(?!\.?\w)", SLOT, line)
                if count == 1:
                    sentences[sentence] += 1
    # Seen under two prompts, it is a layout and not a remark on one problem.
    return next((sentence for sentence, count in sentences.most_common(1) if count > 1), None)


def _near_misses(right: str) -> Iterator[str]:
    if _bare(right) in _OPPOSITES:
        opposite = _OPPOSITES[_bare(right)]
        yield opposite.capitalize() if right[0].isupper() else opposite
    elif _CHOICES.fullmatch(right):
        letters = "ABCDE" if right.isupper() else "abcde"
        yield from (letter for letter in letters if letter not in right)
    elif _LEADING_DIGIT.search(right) and len(right.split()) <= _PROSE_WORDS:
        # Every number's first digit, so that no rounding and no reordering can make up the difference.
        for shift in range(1, 9):
            yield _LEADING_DIGIT.sub(lambda digit: str((int(digit[0]) + shift - 1) % 9 + 1), right)  # noqa: B023


def _bare(answer: str) -> str:
    return re.sub(r"[\s$().]", "", answer).casefold()
