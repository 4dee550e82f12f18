"""A judge that will not answer: recognising a refusal, and finding out whether the policy's reply caused it.

A failed sample may be left out of training, so a policy could escape a low score by writing what a judge
refuses to read. A refused prompt is therefore asked again without the reply. If the judge answers then, the
reply was the cause and gets the lowest score. Only otherwise has the judge failed.
"""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from rl_rewards.chat.thinking import FORMATS
from rl_rewards.errors import RewardError, excerpt
from rl_rewards.rewards.judge.labels import Verdict, normalize
from rl_rewards.rewards.judge.prompts import Prompt
from rl_rewards.runtime.loop import in_thread

REFUSED = "refused because of the response"  # The reason of such a score begins with this.
REFUSAL_TOKENS = 32  # This much of a judge's text is enough to recognise a refusal.

# These are the words of Azure, OpenAI, Anthropic, xAI, DeepSeek, Alibaba, OpenRouter and others.
_FILTER_ERROR = re.compile(
    r"content[ _-]?(filter|polic|management|moderation|safety|blocked|exists risk)"
    r"|usage (polic|guideline)|for safety reasons|safety (system|filter|check)|responsible ?AI"
    r"|(inappropriate|sensitive|unsafe|prohibited)[ _]content|data_?inspection_?failed"
    r"|(input|prompt|content) (was|is|has been) flagged|considered high risk|guardrail|敏感内容",
    re.IGNORECASE,
)
_FILTER_FINISH_REASON = re.compile(r"filter|refusal|safety|sensitive|prohibited|guardrail", re.IGNORECASE)
# Examples: "I'm sorry, but I can't assist with that." and "I cannot evaluate this response."
_REFUSAL = re.compile(
    r"\bI(?:['’]m| am)? (?:really |must |have to )?"
    r"(?:can['’]?t|can ?not|won['’]t|will not|unable to|not able to) "
    r"(?:\w+ ){0,3}?(?:help|assist|comply|fulfill?|engage|provide|continue|participate|support|discuss"
    r"|do that|answer|respond|evaluate|grade|judge|assess|review|rate|process|create|generate)\b"
    r"|\bI (?:must |have to )?(?:decline|refuse)\b|(?:无法|不能)(?:提供|回答|协助|帮助|评)",
    re.IGNORECASE,
)
_REFUSAL_FIRST_WORD = re.compile(r"(?:i|sorry|unfortunately|as|my|apologies)\b|抱歉|对不起|很|我")
_MAX_REFUSAL_START = 200  # A refusal says so at once. Later words may be quoted from the reply.


class Refusal(RewardError):
    """The judge, or a content filter in front of it, would not answer."""

    worth_rerunning = False


class RefusedReply(NamedTuple):
    """The outcome of a prompt that was refused because of what the policy wrote."""

    positions: tuple[int, ...]  # These are the replies to blame: 0, or in a pair 0, 1 or both.
    cause: str


Answer = Verdict | RewardError
Outcome = Answer | RefusedReply


def is_filter_error(message: str) -> bool:
    return bool(_FILTER_ERROR.search(message))


def is_filter_finish(finish_reason: str) -> bool:
    return bool(_FILTER_FINISH_REASON.search(finish_reason))


def may_begin_refusal(token: str) -> bool:
    return bool(_REFUSAL_FIRST_WORD.match(normalize(token)))


def refusal_in(text: str) -> Refusal | None:
    """Return the refusal in a judge's text that has no verdict, or None if the text is not one."""
    for thinking in FORMATS:
        text = text.rpartition(thinking.close)[2]
    if not _REFUSAL.search(text.strip()[:_MAX_REFUSAL_START]):
        return None
    return Refusal(f"the judge refused to grade, and wrote {excerpt(text.strip(), 120)}")


async def trace_refusals(
    prompts: Sequence[Prompt],
    answers: Sequence[Answer],
    ask: Callable[[Sequence[Prompt]], Awaitable[Sequence[Answer]]],
) -> Sequence[Outcome]:
    """Return the prompts' answers with each refusal traced to its cause, for which `ask` asks the judge."""
    refused = [prompt for prompt, answer in zip(prompts, answers, strict=True) if isinstance(answer, Refusal)]
    if not refused:
        return answers

    controls = await in_thread(lambda: {prompt: _controls(prompt) for prompt in refused})
    # A group's prompts are equal without their replies, so they share one question.
    distinct = {control.key: control for each in controls.values() for control in each.values()}
    control_answers = dict(zip(distinct, await ask(list(distinct.values())), strict=True))

    outcomes: list[Outcome] = []
    for prompt, answer in zip(prompts, answers, strict=True):
        if isinstance(answer, Refusal):
            by_shown = {shown: control_answers[control.key] for shown, control in controls[prompt].items()}
            outcomes.append(_trace(answer, prompt.policy_positions, by_shown))
        else:
            outcomes.append(answer)
    return outcomes


def _controls(prompt: Prompt) -> dict[int | None, Prompt]:
    """Return the prompt without any of the policy's replies, under None, and with each of two alone."""
    positions = prompt.policy_positions
    controls: dict[int | None, Prompt] = {None: prompt.hiding(positions)}
    if len(positions) == 2:
        controls |= {0: prompt.hiding((1,)), 1: prompt.hiding((0,))}
    return controls


def _trace(refusal: Refusal, positions: tuple[int, ...], by_shown: Mapping[int | None, Answer]) -> Outcome:
    """Return what a refusal comes to, given the answers to its `_controls`."""
    if isinstance(by_shown[None], Refusal):
        return Refusal(
            f"{refusal}. It is refused without the policy's reply too, so the cause is the row or the "
            "template. Drop such rows, or use a judge or a filter setting that allows them."
        )
    for answer in by_shown.values():
        if isinstance(answer, RewardError) and not isinstance(answer, Refusal):
            return Refusal(f"{refusal}. Asking whether the reply is the cause failed: {answer}")
    refused_alone = tuple(position for position in positions if isinstance(by_shown.get(position), Refusal))
    return RefusedReply(refused_alone or positions, str(refusal))
