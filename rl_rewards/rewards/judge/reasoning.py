"""Finding the verdict in what a judge wrote, among all the other times that it said "yes"."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from rl_rewards.chat.quoting import escape_control_tokens
from rl_rewards.chat.rollout import Rollout
from rl_rewards.chat.thinking import FORMATS, TAG, left_open, prefill_ending
from rl_rewards.errors import UsageError
from rl_rewards.rewards.judge.labels import Labels
from rl_rewards.rewards.judge.prompts import Messages
from rl_rewards.rewards.judge.templates import verdict_request

NO_THINKING = {"enable_thinking": False}  # With this argument, a chat template asks for the verdict at once.
# This shows how a judge behaves, with no text of the policy's. No model is certain of its answer.
TRIAL_CHAT = [{"role": "user", "content": "Name any one animal, at random. Reply with only its name."}]

# After these endings of a prompt, gpt-oss, Muse and Inkling choose a channel, and thinking comes first.
_CHANNEL_CHOICES = ("<|start|>assistant", "<|message_model|>")

_LOOK_BACK_CHARS = 80
# This matches what announces a label: "Verdict: ", "the score is " or "Final answer: ".
_ANNOUNCEMENT = re.compile(
    r"(\b(verdict|judge?ment|rating|score|grade)( is\b|\W*:)|^\W*(final )?answer\W*:)\W*\Z",
    re.IGNORECASE | re.MULTILINE,
)
# This matches what comes before the last label of "4/5", "yes or no" or "A is better than B".
_BEFORE_NON_VERDICT = re.compile(
    r"(/|\b(of|or|not|not a|than|over|to|beats|outperforms|unlike) (response )?|\d[.,-])[\s\"'*]*$",
    re.IGNORECASE,
)
# This matches what follows the first label of "Score: 7-8", "A and B are equal" or "no reason to".
_AFTER_NON_VERDICT = re.compile(
    r"[-–]\d| +(?!(?:because|since|as|it|the|this|out of|points?|wins|is (?:the )?better)\b)[a-z]",
    re.IGNORECASE,
)
_NUMBERED_LIST = re.compile(r"1\.\s.*?\n\s*2\.\s", re.DOTALL)
# This matches the markup around a label, as in "**Yes**", "\boxed{4}", "<b>no</b>" or "Response A".
_DECORATION = re.compile(r"</?\w+>|\\boxed|[*_`\"'()\[\]{}!。]|^\W*response ", re.IGNORECASE)
_TAG_OR_SPECIAL_TOKEN = re.compile(r"<[^\s<>]{1,40}>")
_WORD_START = re.compile(r"(?<![\w-])-?\w")


def starts_with_thinking(rendered_prompt: str) -> bool:
    """Tell whether a prompt, as its chat template wrote it, leaves the model no way to answer at once."""
    return bool(prefill_ending(rendered_prompt)) or rendered_prompt.endswith(_CHANNEL_CHOICES)


def thinking_judge_error(model: str) -> UsageError:
    return UsageError(
        f"the judge '{model}' thinks before it answers, and could not be told not to. "
        "Set reasoning_tokens, such as 2048, or choose a model that answers at once."
    )


def find_verdict(tokens: Sequence[str], labels: Labels) -> int | None:
    """Return the position of the token that begins the verdict, or None if there is no clear verdict.

    The verdict is the label that ends the text, or the last one that is announced, as in "Verdict: no".
    Labels inside thinking do not count. If there are both kinds and they differ, neither counts.
    """
    text = "".join(tokens)
    if left_open(text):
        return None
    after_thinking = max(text.rfind(thinking.close) for thinking in FORMATS) + 1
    words = _TAG_OR_SPECIAL_TOKEN.sub(lambda tag: " " * len(tag[0]), text)
    last_word_end = max((word.end() for word in re.finditer(r"\w+", words)), default=0)

    announced = None  # Each of these is a token's position and its label.
    closing = None
    token_end = 0
    for position, token in enumerate(tokens):
        token_end += len(token)
        start = token_end - len(token.lstrip())
        label = _label_at(words, start, labels.begun_by(token))
        if label is None or start < after_thinking:
            continue
        before = _text_before(text, start)
        if _ANNOUNCEMENT.search(before):
            announced = (position, label)
        if start + len(label) >= last_word_end and not _BEFORE_NON_VERDICT.search(before):
            closing = (position, label)

    if announced and closing and announced[1] != closing[1]:
        return None
    verdict = announced or closing
    return verdict[0] if verdict else None


def verdict_in_text(text: str, labels: Labels) -> str | None:
    """Return the label in a reply that has no logprobs, or None if there is none or there are several.

    The label may be in JSON, be announced, or stand alone at the reply's start or end.
    """
    text = Rollout("", text, "").reply
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        data = json.loads(text.strip("`").removeprefix("json"), parse_float=str)
        return labels.spelled_by(str(data["verdict"]))

    lone_texts = [text.rpartition("\n")[2]]
    if not _NUMBERED_LIST.match(text):  # The "1." of a list is no verdict.
        first_sentence = re.split(r"\n|[.!]\s", text, maxsplit=1)[0]
        lone_texts.append(first_sentence)
    found = {_last_announced_label(text, labels)}
    for lone_text in lone_texts:
        undecorated = _DECORATION.sub("", lone_text).strip(".")
        found.add(labels.spelled_by(lone_text) or labels.spelled_by(undecorated))
    found.discard(None)
    return found.pop() if len(found) == 1 else None


def ask_for_verdict(messages: Messages, reasoning: str, labels: Labels) -> Messages:
    """Return the conversation, continued so that the judge's next token is its verdict."""
    # A chat template would drop the thinking of a past turn, but the judge should see its own.
    reasoning = TAG.sub("", reasoning)
    return [
        *messages,
        {"role": "assistant", "content": escape_control_tokens(reasoning)},
        {"role": "user", "content": verdict_request(labels.ascending)},
    ]


def _last_announced_label(text: str, labels: Labels) -> str | None:
    """Return the last label that is announced, unless it only begins a phrase."""
    longest_first = sorted(labels.values, key=len, reverse=True)
    announced = None
    for word in _WORD_START.finditer(text):
        if not _ANNOUNCEMENT.search(_text_before(text, word.start())):
            continue
        label = _label_at(text, word.start(), longest_first)
        if label:
            begins_phrase = _AFTER_NON_VERDICT.match(text, word.start() + len(label))
            announced = None if begins_phrase else label
    return announced


def _label_at(text: str, start: int, candidates: Sequence[str]) -> str | None:
    """Return the first candidate that stands at this position as a word of its own.

    So "no" is not found in "nothing", "no/yes" or "no or yes", and "1" is not found in "1.5".
    """
    for label in candidates:
        # "A" and "I" must be capitals, because "a" is also a word.
        spelling = f"(?-i:{label})" if label in ("A", "I") else re.escape(label)
        word = re.compile(rf"(?<![a-z0-9])(?<!\d\.){spelling}(?![a-z0-9]|[.,]\d|/[a-z]| or )", re.IGNORECASE)
        if word.match(text, start):
            return label
    return None


def _text_before(text: str, position: int) -> str:
    return text[max(position - _LOOK_BACK_CHARS, 0) : position]
