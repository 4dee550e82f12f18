"""Finding the verdict in what a judge wrote, among all the other times it said "yes"."""

import re
from collections.abc import Sequence
from itertools import accumulate

from rl_rewards.chat.quoting import defuse
from rl_rewards.chat.thinking import FORMATS, TAG, left_open
from rl_rewards.judge.labels import Labels
from rl_rewards.judge.prompt import Messages
from rl_rewards.judge.templates import verdict_request

NO_THINKING = {"enable_thinking": False}  # for the chat template, when the verdict is to come at once

_LOOK_BACK = 80  # characters
_ANNOUNCED = re.compile(
    r"(\b(verdict|judge?ment|rating|score|grade)( is\b|\W*:)|^\W*(final )?answer\W*:)\W*\Z",
    re.IGNORECASE | re.MULTILINE,
)
# What comes before the last label of "4/5" or "yes or no".
_NOT_A_VERDICT = re.compile(r"(/|\b(of|or|not|not a) |\d[.,-])[\s\"'*]*$", re.IGNORECASE)


def find_verdict(tokens: Sequence[str], labels: Labels) -> int | None:
    """The position of the token that gives the verdict, or None if that is not clear.

    It is the label that ends the text, or the last one announced as in "Verdict: no", outside any
    thinking. If there are both and they differ, it is not clear.
    """
    text = "".join(tokens)
    start = max(text.rfind(form.close) for form in FORMATS) + 1
    if left_open(text):
        return None
    words = re.sub(r"<[^\s<>]{1,40}>", lambda tag: " " * len(tag[0]), text)  # blank out tags and the EOS
    last_word = max((match.end() for match in re.finditer(r"\w+", words)), default=0)
    announced = closing = None
    for position, (token, end) in enumerate(zip(tokens, accumulate(map(len, tokens)), strict=True)):
        begin = end - len(token.lstrip())
        label = labels.spelled_by(token)
        if not label or begin < start or not _stands_at(label, words, begin):
            continue
        before = text[max(begin - _LOOK_BACK, 0) : begin]
        if _ANNOUNCED.search(before):
            announced = position
        if begin + len(label) >= last_word and not _NOT_A_VERDICT.search(before):
            closing = position
    if announced is None or closing is None:
        return closing if announced is None else announced
    return announced if labels.spelled_by(tokens[announced]) == labels.spelled_by(tokens[closing]) else None


def _stands_at(label: str, text: str, begin: int) -> bool:
    """Whether the whole label is there as a word: not "no" in "nothing" or "no/yes", nor "1" in "1.5"."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(label)}(?![a-z0-9]|[.,]\d|/[a-z]| or )", re.IGNORECASE)
    return bool(word.match(text, begin))


def ask_for_verdict(messages: Messages, reasoning: str, labels: Labels) -> Messages:
    """The conversation, continued so that the next token is the verdict."""
    # Chat templates drop a past turn's thinking, and the judge is to see its own.
    reasoning = TAG.sub("", reasoning)
    return [
        *messages,
        {"role": "assistant", "content": defuse(reasoning)},
        {"role": "user", "content": verdict_request(labels.ascending)},
    ]
