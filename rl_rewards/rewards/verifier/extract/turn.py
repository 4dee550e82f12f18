"""The part of a reply that is meant as its answer to this question."""

import re

from rl_rewards.rewards.verifier.limits import MAX_REPLY

_NEXT_QUESTION = re.compile(r"\n(?:Human|User|Question|Problem):")
_ANSWERED = re.compile(r"boxed\{[^}]|\n#### [-\d]|final answer is|</answer>")
_END_TOKEN = re.compile(
    r"<(?:[|｜](?!\w+_of_box)[^<>]{1,30}[|｜]|/s|eo[aes]|end_of_turn|pad|/?(?:p|br|final))>"
)
_CALCULATOR_NOTE = re.compile(r"<<[^<>=]{1,80}=[^<>]{1,40}>>")  # GSM8K's <<3+4=7>>
_OPENING = re.compile(r"(?i)(?:the )?(?:final )?answer(?: is:?|:)")


def own_words(reply: str, question: str) -> str:
    """Without the question, special tokens, and the further questions that a base model makes up."""
    reply = (reply.replace(question, "\n") if len(question) > 12 else reply)[-MAX_REPLY:]
    answered = _NEXT_QUESTION.search(reply) and _ANSWERED.search(reply)
    if following := answered and _NEXT_QUESTION.search(reply, answered.end()):
        reply = reply[: following.start()]
    return (_CALCULATOR_NOTE.sub("", _END_TOKEN.sub("\n", reply)) if "<" in reply else reply).rstrip()


def ends_on(text: str, answer: str, strict: bool) -> bool:
    """Whether its one answer is this very text, which may be more sentences than an extractor would take."""
    untagged = text.removesuffix("</answer>")
    ending = next(filter(untagged.endswith, (answer, f"{answer}.", f"{answer}\n")), None)
    if ending is None:
        return False
    if not (lead := untagged.removesuffix(ending)):
        return not strict
    earlier, _, opening = lead.rstrip().rpartition("\n")
    is_marker = _OPENING.fullmatch(opening) if untagged == text else opening == "<answer>"
    return bool(is_marker) and not re.search("(?i)answer|boxed|####", earlier)
