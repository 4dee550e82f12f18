"""Finding the verdict in what a judge wrote, among all the other times it said "yes"."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

from rl_rewards.chat.quoting import escape_control_tokens
from rl_rewards.chat.thinking import FORMATS, TAG, left_open, outside_thinking
from rl_rewards.rewards.judge.labels import Labels
from rl_rewards.rewards.judge.prompt import Messages
from rl_rewards.rewards.judge.templates import verdict_request

NO_THINKING = {"enable_thinking": False}  # for the chat template, when the verdict is to come at once

_LOOK_BACK = 80  # characters
_ANNOUNCED = re.compile(
    r"(\b(verdict|judge?ment|rating|score|grade)( is\b|\W*:)|^\W*(final )?answer\W*:)\W*\Z",
    re.IGNORECASE | re.MULTILINE,
)
# What comes before the last label of "4/5", "yes or no" or "A is better than B".
_NOT_A_VERDICT = re.compile(
    r"(/|\b(of|or|not|not a|than|over|to|beats|outperforms|unlike) (response )?|\d[.,-])[\s\"'*]*$",
    re.IGNORECASE,
)
# What follows a label that only begins a phrase: "Score: 7-8", "Verdict: A and B are equal", "no reason to".
_PHRASE_GOES_ON = re.compile(
    r"[-–]\d| +(?!(?:because|since|as|it|the|this|out of|points?|wins|is (?:the )?better)\b)[a-z]",
    re.IGNORECASE,
)
_NUMBERED_LIST = re.compile(r"1\.\s.*?\n\s*2\.\s", re.DOTALL)
_DECORATION = re.compile(r"</?\w+>|\\boxed|[*_`\"'()\[\]{}!。]|^\W*response ", re.IGNORECASE)


def find_verdict(tokens: Sequence[str], labels: Labels) -> int | None:
    """The position of the token that begins the verdict, or None if that is not clear.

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
        label = next((label for label in labels.begun_by(token) if _stands_at(label, words, begin)), None)
        if not label or begin < start:
            continue
        before = text[max(begin - _LOOK_BACK, 0) : begin]
        if _ANNOUNCED.search(before):
            announced = position, label
        if begin + len(label) >= last_word and not _NOT_A_VERDICT.search(before):
            closing = position, label
    if announced and closing and announced[1] != closing[1]:
        return None
    return found[0] if (found := announced or closing) else None


def verdict_in_text(text: str, labels: Labels) -> str | None:
    """The label in a reply that has no logprobs: in JSON, announced, or alone at its start or end."""
    text = outside_thinking(text)[-1].strip()
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        verdict = json.loads(text.strip("`").removeprefix("json"), parse_float=str)["verdict"]
        return labels.spelled_by(str(verdict))
    opening = "" if _NUMBERED_LIST.match(text) else re.split(r"\n|[.!]\s", text, maxsplit=1)[0]
    alone = (opening, text.rpartition("\n")[2])
    found = {
        labels.spelled_by(line) or labels.spelled_by(_DECORATION.sub("", line).strip(".")) for line in alone
    }
    by_length = sorted(labels.values, key=len, reverse=True)
    announced = [
        None if _PHRASE_GOES_ON.match(text, word.start() + len(label)) else label
        for word in re.finditer(r"(?<![\w-])-?\w", text)
        if _ANNOUNCED.search(text[max(word.start() - _LOOK_BACK, 0) : word.start()])
        and (label := next((each for each in by_length if _stands_at(each, text, word.start())), None))
    ]
    found = {*found, *announced[-1:]} - {None}
    return found.pop() if len(found) == 1 else None


def _stands_at(label: str, text: str, begin: int) -> bool:
    """Whether the whole label is there as a word: not "no" in "nothing" or "no/yes", nor "1" in "1.5"."""
    spelling = f"(?-i:{label})" if label in ("A", "I") else re.escape(label)  # "a" is also a word
    word = re.compile(rf"(?<![a-z0-9])(?<!\d\.){spelling}(?![a-z0-9]|[.,]\d|/[a-z]| or )", re.IGNORECASE)
    return bool(word.match(text, begin))


def ask_for_verdict(messages: Messages, reasoning: str, labels: Labels) -> Messages:
    """The conversation, continued so that the next token is the verdict."""
    # Chat templates drop a past turn's thinking, and the judge is to see its own.
    reasoning = TAG.sub("", reasoning)
    return [
        *messages,
        {"role": "assistant", "content": escape_control_tokens(reasoning)},
        {"role": "user", "content": verdict_request(labels.ascending)},
    ]
