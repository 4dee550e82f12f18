"""Reading a chat completion."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rl_rewards.chat.messages import content
from rl_rewards.errors import RewardError
from rl_rewards.rewards.judge.labels import Labels, Logprobs, plain

SENTINEL = -9999.0  # this or less means "not measured"
USAGE = ("prompt_tokens", "completion_tokens")


class ReplyToken(NamedTuple):
    text: str
    alternatives: Logprobs

    def measured(self) -> Logprobs:
        measured = [(text, logprob) for text, logprob in self.alternatives if logprob > SENTINEL]
        if not measured:
            raise RewardError(
                "the judge's top_logprobs are empty, or hold only sentinel values such as -9999"
            )
        if max(logprob for _, logprob in measured) > 1e-3:
            raise RewardError(
                "the judge's logprobs are above 0; start vLLM without a --logprobs-mode of logits"
            )
        return measured


class ChatReply(NamedTuple):
    text: str
    tokens: list[ReplyToken]
    cut_off: bool
    usage: dict[str, int]
    from_ollama: bool

    def with_logprobs(self) -> list[ReplyToken]:
        if not self.tokens:
            raise RewardError(
                "the judge's reply has null or empty logprobs. If the model or the server gives none, "
                'set verdict="text"'
            )
        return self.tokens


def parse_reply(reply: Any) -> ChatReply:
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    return ChatReply(
        content(choice.get("message") or {}),
        [_token(token) for token in (choice.get("logprobs") or {}).get("content") or ()],
        choice.get("finish_reason") == "length",
        {key: count for key in USAGE if type(count := usage.get(key)) is int and count >= 0},
        reply.get("system_fingerprint") == "fp_ollama",
    )


def along_the_verdict(tokens: Sequence[ReplyToken], labels: Labels) -> tuple[dict[str, Logprobs], str | None]:
    """What could have followed "" and each fork that the judge wrote, and the label that it ended at."""
    after, text = {"": tokens[0].measured()}, plain(tokens[0].text)
    for token in (*tokens[1:], None):
        if text not in labels.forks:
            break
        after[text] = token.measured() if token else []
        if not token or (longer := plain(text + token.text)) == text or not labels.begun_by(longer):
            break
        text = longer
    return after, labels.spelled_by(text.rstrip("."))


def _token(data: Any) -> ReplyToken:
    """Read one position of a reply: the token that was written, and the likeliest ones."""
    logprobs = []
    for entry in (*(data.get("top_logprobs") or ()), data):
        text, logprob = entry["token"], entry.get("logprob")
        if logprob is None:
            logprob = SENTINEL
        elif type(logprob) is int:
            logprob = float(logprob)
        if type(text) is not str or type(logprob) is not float or math.isnan(logprob):
            raise ValueError("a token is not text, or its logprob is NaN or not a number")
        logprobs.append((text, logprob))
    written, written_logprob = logprobs.pop()
    if logprobs and all(text != written for text, _ in logprobs):
        logprobs.append((written, written_logprob))  # OpenAI can leave it out of its own list.
    return ReplyToken(written, logprobs)
